"""LIBERO behind the Robot protocol. An OpenGL context belongs to one thread, so the simulator runs in its own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dvla.embodiment import EMBODIMENTS
from dvla.robot.protocol import Hold, Observation, TaskFinished
from dvla.sim.evaluation.config import INITIAL_STATE_COUNT
from dvla.sim.evaluation.rollout import RolloutSpec, reset_for_trial
from dvla.sim.libero.bootstrap import initialize_libero
from dvla.sim.libero.environment import CONTROL_HZ
from dvla.sim.libero.layouts import SUITES

SCENE_SUITES = ("object-full-shuffle", "object", "spatial", "goal", "spatial-zs")
SCENES = {f"{suite} {task_index}": (suite, task_index) for suite in SCENE_SUITES for task_index in SUITES[suite].tasks}
RUN_TIMEOUT_S = 20


def _format_object_name(name: str) -> str:
    """Converts "orange_juice_1" to "orange juice"."""
    category, _, _ = name.rpartition("_")
    return category.replace("_", " ")


class SimulatedRobot:
    """LIBERO's Franka arm. It implements `Robot` and `TaskMonitor`, which document its methods.

    Args:
        scene: A key of `SCENES`, which is a suite and a task index, such as "object 3".
        seed: Seeds the layouts.

    Attributes:
        render_on_demand: Whether `observe` skips rendering while actions keep arriving, which is faster.
    """

    embodiment = EMBODIMENTS["libero"]
    waits = True
    patience = 3.0

    def __init__(self, scene: str, seed: int = 0) -> None:
        initialize_libero()
        self.seed = seed
        self.render_on_demand = False
        self._executor = ThreadPoolExecutor(1, "simulator")
        self._layout_count = 0
        self._step_count = 0
        self._is_moving = False  # Whether an action has been sent since the last `observe`.
        self._run_start_time = 0.0
        self._initially_delivered: set[str] = set()
        self.reset(scene)

    def reset(self, scene: str) -> None:
        """Loads `scene`, a key of `SCENES`, with the next layout."""
        self._call_in_thread(lambda: self._load_scene(scene))

    def now(self) -> float:
        return self._step_count / CONTROL_HZ

    def observe(self) -> Observation:
        is_stale = self._observation.number != self._step_count
        if is_stale and not (self.render_on_demand and self._is_moving):
            self._call_in_thread(self._render_observation)
        self._is_moving = False
        return self._observation

    def engage(self) -> None:
        self._initially_delivered = self._call_in_thread(self._get_delivered_objects)
        self._run_start_time = self.now()

    def get_task_result(self) -> TaskFinished | None:
        """Returns None until any object has reached the task's goal since `engage`."""
        delivered = self._call_in_thread(self._get_delivered_objects) - self._initially_delivered
        if not delivered:
            return None
        object_name = _format_object_name(min(delivered))
        goal_name = _format_object_name(self.environment.task.goal)
        return TaskFinished(f"success: the {object_name} has reached the {goal_name}")

    def check(self) -> None:
        if self.now() - self._run_start_time > RUN_TIMEOUT_S:
            raise Hold(f"nothing was delivered in {RUN_TIMEOUT_S} s; reset the scene, or start again")

    def vet(self, actions: np.ndarray, state: np.ndarray) -> None:
        """Accepts every chunk, because the simulator's controller clips its input."""

    def send(self, action: np.ndarray) -> None:
        self._call_in_thread(lambda: self.environment.step(action))
        self._step_count += 1
        self._is_moving = True

    def hold(self) -> None:
        """Does nothing, because the simulation advances only in `send`."""

    def close(self) -> None:
        self._call_in_thread(self.environment.close)
        self._executor.shutdown()

    def _call_in_thread[T](self, function: Callable[[], T]) -> T:
        return self._executor.submit(function).result()

    def _load_scene(self, scene: str) -> None:
        suite, task_index = SCENES[scene]
        layout_index = self._layout_count % INITIAL_STATE_COUNT
        self.environment = reset_for_trial(RolloutSpec(suite, task_index, layout_index, "li", False), self.seed)
        self.scene = scene
        self._layout_count += 1
        self._step_count += 1  # Gives the new scene's observation a new sequence number.
        self._render_observation()

    def _render_observation(self) -> None:
        images = self.environment.render_images()
        state = self.environment.get_state()
        self._observation = Observation(self._step_count, self.now(), images, state, captured={})

    def _get_delivered_objects(self) -> set[str]:
        environment = self.environment
        candidates = [name for name in environment.objects if name != environment.task.goal]
        return {name for name in candidates if environment.is_goal_satisfied(name)}
