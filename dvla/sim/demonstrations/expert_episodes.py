"""Runs the scripted expert in randomized scenes, and records its episodes."""

import itertools
import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dvla.data import schema
from dvla.data.writer import EpisodeData
from dvla.errors import UserError
from dvla.sim.demonstrations.config import DemonstrationConfig
from dvla.sim.demonstrations.recorder import SceneRecorder, encode_role_masks
from dvla.sim.libero.environment import GRIPPER_INDEX, LiberoEnvironment, get_environment
from dvla.sim.libero.grasp_planner import GraspPlan, plan_grasp
from dvla.sim.libero.layouts import MAX_LAYOUT_ATTEMPTS, SUITES, create_rng, settle_and_check_stability
from dvla.sim.libero.scripted_expert import ScriptedExpert
from dvla.sim.libero.sensors import ROBOT
from dvla.sim.libero.task_catalog import BOWL_REGIONS, GOAL_TASKS, OBJECT_TASKS_BY_TARGET, SPATIAL_TASKS, Task

MAX_EPISODE_ATTEMPTS = 20
ARM_JOINT_COUNT = 7
JOINT_NOISE_STD_RAD = 0.02
MAX_OBJECT_SHIFT_M = 0.015
STACK_DISTANCE_M = 0.02  # Objects that are horizontally closer than this are stacked, and shift together.
RELEASE_STEP_COUNT = 10  # For this long after a grasp, a frame is not relabeled for other targets.

ACTION_NOISE_STDS = (0.05, 0.15, 0.25)  # Each episode uses one of them.
ACTION_NOISE_CORRELATION = 0.8  # Between consecutive steps.
ACTION_NOISE_SCALE = np.array([1, 1, 1, 0.15, 0.15, 0.15])
# Within this distance of the grasp, each step has this probability of closing the gripper early for this long.
EARLY_CLOSE_DISTANCE_M = 0.08
EARLY_CLOSE_PROBABILITY = 0.012
EARLY_CLOSE_STEP_COUNT = 7


class ExpertStep(NamedTuple):
    """The simulator's state and the expert's state before one action."""

    snapshot: np.ndarray
    expert: ScriptedExpert


class ActionPerturbation:
    """Perturbs the executed actions of one episode, so that the recorded, unperturbed ones demonstrate recovery."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.noise_std = rng.choice(ACTION_NOISE_STDS)
        self.noise = np.zeros(len(ACTION_NOISE_SCALE))
        self.remaining_close_steps = 0

    def perturb_action(self, action: np.ndarray, expert: ScriptedExpert) -> np.ndarray:
        """Returns `action` (7,) with autoregressive noise, and sometimes with the gripper closed early."""
        innovation = self.rng.normal(0, self.noise_std, len(self.noise))
        self.noise = ACTION_NOISE_CORRELATION * self.noise + np.sqrt(1 - ACTION_NOISE_CORRELATION**2) * innovation
        distance = np.linalg.norm(expert.grasp_position - expert.gripper_position)
        is_approaching = expert.closed_step_count == 0 and distance < EARLY_CLOSE_DISTANCE_M
        if is_approaching and self.rng.random() < EARLY_CLOSE_PROBABILITY:
            self.remaining_close_steps = EARLY_CLOSE_STEP_COUNT
        action = action + np.append(self.noise * ACTION_NOISE_SCALE, 0)
        if self.remaining_close_steps > 0:
            action[GRIPPER_INDEX] = 1
            self.remaining_close_steps -= 1
        return action


def run_expert(environment: LiberoEnvironment, task: Task, rng: np.random.Generator | None) -> list[ExpertStep] | None:
    """Runs the expert from the current state, perturbed if `rng` is given. Returns its steps, or None on failure."""
    perturbation = ActionPerturbation(rng) if rng else None
    expert = ScriptedExpert.from_state(environment, task, plan_grasp(environment, task))
    steps = []
    for _ in range(task.max_steps):
        steps.append(ExpertStep(environment.get_snapshot(), expert))
        action = expert.compute_action()
        if perturbation:
            action = perturbation.perturb_action(action, expert)
        environment.step(np.clip(action, -1, 1))
        if environment.is_goal_satisfied(task.target):
            return steps
        expert = expert.advance(environment, task, action[GRIPPER_INDEX] > 0)
    return None


def list_possible_tasks(environment: LiberoEnvironment) -> list[Task]:
    """Returns all of the paper's tasks that are possible in the scene of `environment`."""
    if environment.task.family == "libero_object":
        return [OBJECT_TASKS_BY_TARGET[name] for name in environment.objects if name != environment.task.goal]
    if environment.task.family == "libero_goal":
        return list(GOAL_TASKS.values())
    facts = environment.libero.parsed_problem["initial_state"]  # Such as ("on", object, region).
    bowls_by_region = {fact[2]: fact[1] for fact in facts if "bowl" in fact[1]}
    return [
        replace(SPATIAL_TASKS[task_id], target=bowls_by_region[region])
        for task_id, region in BOWL_REGIONS.items()
        if region in bowls_by_region
    ]


def randomize_scene(environment: LiberoEnvironment, suite: str, rng: np.random.Generator) -> None:
    """Resets to a new sample of the layout of `suite`, with noise on the arm's joints and the objects' positions.

    It never uses the benchmark's initial states.
    """
    for _ in range(MAX_LAYOUT_ATTEMPTS):
        environment.reset(rng)
        SUITES[suite].permute_objects(environment, rng)
        environment.data.qpos[:ARM_JOINT_COUNT] += rng.normal(0, JOINT_NOISE_STD_RAD, ARM_JOINT_COUNT)
        positions = np.array([environment.get_pose(name)[:2] for name in environment.objects])
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        stack_indices = (distances < STACK_DISTANCE_M).argmax(1)  # The first object of each object's stack.
        shifts = rng.uniform(-MAX_OBJECT_SHIFT_M, MAX_OBJECT_SHIFT_M, positions.shape)
        for name, shift in zip(environment.objects, shifts[stack_indices], strict=True):
            environment.get_pose(name)[:2] += shift
        if settle_and_check_stability(environment):
            return
    raise RuntimeError(f"no layout of {environment.task.name} was stable in {MAX_LAYOUT_ATTEMPTS} attempts")


def run_until_success(
    config: DemonstrationConfig, episode_index: int
) -> tuple[LiberoEnvironment, Task, list[ExpertStep]]:
    """Returns the environment, the task and the steps of the expert's first successful attempt at an episode."""
    suite_tasks = list(SUITES[config.suite].tasks.values())
    environment = get_environment(suite_tasks[episode_index * len(suite_tasks) // config.episodes], config.draft)
    for attempt in range(MAX_EPISODE_ATTEMPTS):
        rng = create_rng("demos", config.suite, config.seed, episode_index, attempt)
        randomize_scene(environment, config.suite, rng)
        candidate_tasks = [environment.task]
        if config.any_target and config.suite != "goal":  # The Goal tasks already share one scene.
            candidate_tasks = list_possible_tasks(environment)
        task = candidate_tasks[rng.integers(len(candidate_tasks))]
        steps = run_expert(environment, task, rng)
        if steps:
            return environment, task, steps
    raise UserError(f"the expert failed {MAX_EPISODE_ATTEMPTS} times on episode {episode_index}; try another --seed")


def _create_alternative_experts(
    environment: LiberoEnvironment, task: Task, recent_steps: list[ExpertStep], plans: dict[Task, GraspPlan]
) -> dict[Task, ScriptedExpert]:
    """Returns an expert for each task of `plans` that can continue from the last of `recent_steps`."""
    expert = recent_steps[-1].expert
    is_gripper_empty = not any(step.expert.closed_step_count for step in recent_steps)
    experts = {}
    for other_task, plan in plans.items():
        if other_task.target == task.target:  # The same grasp, with another goal.
            shared_plan = expert.plan._replace(carry_height=plan.carry_height)
            other_expert = ScriptedExpert.from_state(environment, other_task, shared_plan)
            experts[other_task] = replace(other_expert, closed_step_count=expert.closed_step_count)
        elif is_gripper_empty:
            experts[other_task] = ScriptedExpert.from_state(environment, other_task, plan)
    return experts


def _encode_alternatives(experts: dict[Task, ScriptedExpert], masks: dict[str, np.ndarray], horizon: int) -> str:
    """Returns the value of schema.ALTERNATIVES_COLUMN: the masks, prompts and actions of each task of `experts`."""
    alternatives = []
    for task, expert in experts.items():
        actions = expert.predict_actions(horizon).astype(float).round(5).tolist()
        alternatives.append({**encode_role_masks(task.roles, masks), "modes": task.prompts_by_mode, "actions": actions})
    return json.dumps(alternatives)


def record_episode(config: DemonstrationConfig, episode_index: int) -> EpisodeData:
    """Records one episode. It renders only the successful attempt, because rendering is most of the cost."""
    environment, task, steps = run_until_success(config, episode_index)
    environment.restore(steps[0].snapshot)
    other_tasks = list_possible_tasks(environment) if config.relabel else []
    other_plans = {other: plan_grasp(environment, other) for other in other_tasks if other.name != task.name}
    recorder = SceneRecorder(environment, task)
    for step_index in range(episode_index % config.every, len(steps), config.every):
        snapshot, expert = steps[step_index]
        environment.restore(snapshot)
        recent_steps = steps[max(step_index - RELEASE_STEP_COUNT, 0) : step_index + 1]
        other_experts = _create_alternative_experts(environment, task, recent_steps, other_plans)
        names = {ROBOT}
        for annotated_task in (task, *other_experts):
            names.update(itertools.chain(*annotated_task.roles.values()))
        masks = environment.render_masks(names)

        columns: dict[str, Any] = {}
        if config.every == 1:
            columns[schema.ACTION_COLUMN] = expert.compute_action().astype(np.float32)
        else:
            columns[schema.STEP_COLUMN] = step_index
            columns[schema.CHUNK_COLUMN] = expert.predict_actions(config.horizon).ravel()
        if config.relabel:
            columns[schema.ALTERNATIVES_COLUMN] = _encode_alternatives(other_experts, masks, config.horizon)
        recorder.add_frame(columns, masks)
    return recorder.build_episode()
