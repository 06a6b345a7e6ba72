"""A LIBERO environment that renders only on request. Lengths are in meters."""

import gc
import pickle
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from dvla.errors import UserError
from dvla.sim.libero.bootstrap import initialize_libero
from dvla.sim.libero.controller import OscStepper
from dvla.sim.libero.mesh_simplification import simplify_meshes
from dvla.sim.libero.sensors import ROBOT, SceneSensors
from dvla.sim.libero.task_catalog import DRAWER_REGION, Task

CONTROL_HZ = 20
IDLE_ACTION = np.array([0, 0, 0, 0, 0, 0, -1.0])  # No motion, with the gripper open.
GRIPPER_INDEX = 6  # In an action. A positive value closes the gripper.
SETTLE_STEP_COUNT = 10  # Objects are placed above their support, and fall for this long.
MAX_PLACEMENT_ATTEMPTS = 20  # LIBERO's own wrapper retries without a limit.
RAY_ORIGIN_HEIGHT_M = 2


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles a NumPy array, the format of LIBERO's initial states, and rejects any other class."""

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "encode": str.encode,
        }
        if name not in allowed_globals:
            raise UserError(f"an initial-state file holds {module}.{name}, not an array; reinstall hf-libero")
        return allowed_globals[name]


def load_initial_states(task: Task) -> np.ndarray:
    """Returns the benchmark's simulator states for `task`, (50, 1 + nq + nv). They are for evaluation only."""
    path = initialize_libero() / "init_files" / task.family / f"{task.name}.pruned_init"
    with zipfile.ZipFile(path) as archive:
        member = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        return np.asarray(_ArrayUnpickler(archive.open(member)).load())


def get_bddl_path(task: Task) -> Path:
    """Returns the path of LIBERO's definition of `task`."""
    return initialize_libero() / "bddl_files" / task.family / f"{task.name}.bddl"


def _build_bddl(task: Task) -> str:
    """Returns LIBERO's definition of `task`, with a bowl in each of `task.bowl_regions` if it has any."""
    bddl = get_bddl_path(task).read_text(encoding="utf-8")
    if not task.bowl_regions:
        return bddl
    regions = {f"akita_black_bowl_{number}": region for number, region in enumerate(task.bowl_regions, 1)}
    facts = [f"({'In' if region == DRAWER_REGION else 'On'} {bowl} {region})" for bowl, region in regions.items()]
    if DRAWER_REGION in task.bowl_regions:
        facts.append(f"(Open {DRAWER_REGION})")
    bddl = bddl.replace("akita_black_bowl_1 akita_black_bowl_2", " ".join(regions))
    setup, goal = bddl.split("(:goal")
    setup = re.sub(r"\((On|In) akita_black_bowl_\d \w+\)|\(Open \w+\)", "", setup)
    setup = setup.replace("(:init", f"(:init {' '.join(facts)} ")
    return f"{setup}(:goal{goal}"


def _create_libero_environment(task: Task) -> Any:
    bddl = _build_bddl(task)  # This initializes LIBERO, so it precedes the import.
    from libero.libero.envs.env_wrapper import ControlEnv

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / f"{task.name}.bddl"
        path.write_text(bddl, encoding="utf-8")
        wrapper = ControlEnv(
            str(path), use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False, ignore_done=True
        )
    return wrapper.env


class LiberoEnvironment(SceneSensors):
    """The simulation of one task. A policy receives only what SceneSensors provides; the rest is ground truth.

    Args:
        task: The task whose scene to build.
        draft: Whether to render simplified meshes. The physics is the same.

    Attributes:
        libero: LIBERO's own environment.
        data: The MjData of the physics.
        objects: The names of the movable objects.
    """

    def __init__(self, task: Task, draft: bool = False) -> None:
        self.task = task
        self.draft = draft
        self.libero = _create_libero_environment(task)
        super().__init__(self.libero.sim.model._model)
        self.data = self.libero.sim.data._data
        self.robot = self.libero.robots[0]
        if draft:
            simplify_meshes(self.model)
        self.stepper = OscStepper(self.robot)
        self.libero.object_property_initializers *= 2  # The stock environment's first reset adds them again.
        self.objects: list[str] = list(self.libero.objects_dict)
        self.finger_geom_masks = [self._get_finger_geom_mask(side) for side in ("left", "right")]

    def _get_finger_geom_mask(self, side: str) -> np.ndarray:
        names = self.robot.gripper.important_geoms[f"{side}_finger"]
        return np.isin(range(self.model.ngeom), [self.model.geom(name).id for name in names])

    def reset(self, rng: np.random.Generator, state: np.ndarray | None = None) -> None:
        """Samples LIBERO's placement of objects and fixtures. A snapshot `state` then sets all but the fixtures."""
        from robosuite.utils.errors import RandomizationError

        np.random.seed(rng.integers(2**32))  # LIBERO samples from the global generator.
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            self._reset_model_state()
            try:
                self.libero._reset_internal()
            except RandomizationError:
                continue
            self.libero.sim.forward()
            if state is None:
                self.set_observed_pose(self.data.qpos, self.data.qpos)
            else:
                self.restore(state)
            return
        raise RuntimeError(
            f"LIBERO found no room for the objects of {self.task.name} in {MAX_PLACEMENT_ATTEMPTS} attempts"
        )

    def _reset_model_state(self) -> None:
        """Reproduces the state of a newly built model, including the solver's warm start, which affects rounding."""
        for fixture in self.libero.fixtures_dict.values():
            body = self.model.body(fixture.root_body)
            body.pos = (0, 0, 0)
            body.quat = (1, 0, 0, 0)
        self.robot.gripper.current_action = np.zeros(1)
        self.libero.sim.reset()
        # The stock environment runs one forward pass when it builds the model, and one when it builds the renderer.
        self.libero.sim.forward()
        self.libero.sim.forward()

    def settle(self) -> None:
        """Idles until newly placed objects have come to rest."""
        for _ in range(SETTLE_STEP_COUNT):
            self.step(IDLE_ACTION)

    def step(self, action: np.ndarray) -> None:
        """Executes `action` for one control step: six OSC_POSE deltas in [-1, 1], then the gripper command."""
        qpos_before, qpos_after = self.stepper.step(action)
        self.set_observed_pose(qpos_before, qpos_after)

    def get_snapshot(self) -> np.ndarray:
        """Returns the time, qpos and qvel, (1 + nq + nv,)."""
        return np.array(self.libero.sim.get_state().flatten())

    def restore(self, snapshot: np.ndarray) -> None:
        """Sets the physics state to a result of `get_snapshot`."""
        self.libero.sim.set_state_from_flattened(snapshot)
        self.libero.sim.forward()
        self.set_observed_pose(self.data.qpos, self.data.qpos)

    def get_pose(self, name: str) -> np.ndarray:
        """Returns a writable view of the position and the wxyz quaternion of the object `name`, (7,)."""
        return np.asarray(self.data.joint(self.libero.objects_dict[name].joints[-1]).qpos)

    def get_z_range(self, name: str) -> tuple[float, float]:
        """Returns the minimum and the maximum height of the collision geoms of the object `name`."""
        is_selected = self.geom_masks[name] & (self.model.geom_contype > 0)
        world_z_axes = self.data.geom_xmat[is_selected, 6:]  # In each geom's frame.
        boxes = self.model.geom_aabb[is_selected]
        centers = self.data.geom_xpos[is_selected, 2] + (world_z_axes * boxes[:, :3]).sum(1)
        half_heights = (abs(world_z_axes) * boxes[:, 3:]).sum(1)
        return float((centers - half_heights).min()), float((centers + half_heights).max())

    def raycast_heights(self, positions: np.ndarray, ignored_object: str) -> np.ndarray:
        """Returns the height (...) of the top collision geom at the xy `positions` (..., 2), or 0 where there is none.

        The robot and `ignored_object` are excluded.
        """
        original_groups = self.model.geom_group.copy()
        # Excluded geoms are put in group 1, and the rays test only group 0.
        self.model.geom_group[:] = (
            self.geom_masks[ROBOT] | self.geom_masks[ignored_object] | (self.model.geom_contype == 0)
        )
        group_filter = np.array([1, 0, 0, 0, 0, 0], np.uint8)
        direction = np.array([0, 0, -1.0])
        hit_geom_id = np.zeros(1, np.int32)
        heights = []
        for position in positions.reshape(-1, 2):
            origin = np.append(position, RAY_ORIGIN_HEIGHT_M)
            distance = self.mujoco.mj_ray(self.model, self.data, origin, direction, group_filter, 1, -1, hit_geom_id)
            heights.append(0.0 if distance < 0 else RAY_ORIGIN_HEIGHT_M - distance)
        self.model.geom_group[:] = original_groups
        return np.reshape(heights, positions.shape[:-1])

    def get_grasped_object(self) -> str | None:
        """Returns the name of the object that both fingers touch, or None."""
        contact_pairs = self.data.contact.geom  # (contacts, 2) geom ids.
        other_geom_ids = contact_pairs[:, ::-1]
        left_contacts, right_contacts = (other_geom_ids[mask[contact_pairs]] for mask in self.finger_geom_masks)
        for name in self.objects:
            if self.geom_masks[name][left_contacts].any() and self.geom_masks[name][right_contacts].any():
                return name
        return None

    def is_goal_satisfied(self, name: str) -> bool:
        """Evaluates LIBERO's success predicates, with the object `name` substituted for the task's target."""
        for predicate in self.libero.parsed_problem["goal_state"]:
            terms = [name if term == self.task.target else term for term in predicate]
            if not self.libero._eval_predicate(terms):
                return False
        return True


_environment_cache: dict[tuple[Task, bool], LiberoEnvironment] = {}  # Holds at most one entry.


def get_environment(task: Task, draft: bool = False) -> LiberoEnvironment:
    """Returns this process's environment, which is replaced if the arguments differ from the previous call's.

    Building an environment takes seconds and hundreds of MB.
    """
    key = (task, draft)
    if key not in _environment_cache:
        if _environment_cache:
            _environment_cache.popitem()[1].close()
            gc.collect()  # robosuite's objects form reference cycles, which hold the meshes and textures.
        _environment_cache[key] = LiberoEnvironment(task, draft)
    return _environment_cache[key]
