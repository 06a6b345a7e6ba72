"""One episode of a policy in LIBERO, under openpi's evaluation protocol."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dvla.data.mask_noise import MaskNoise
from dvla.data.schema import PromptSpec
from dvla.errors import UserError
from dvla.grounding import Tracker
from dvla.instruction import Instruction
from dvla.policy_protocol import REPLAN_STEPS, PolicyProtocol
from dvla.results.evaluation_schema import POLICY_FAILURE, RolloutKey, Row
from dvla.sim.evaluation.outcome_tracker import OutcomeTracker
from dvla.sim.evaluation.policy_errors import PolicyError, convert_policy_errors
from dvla.sim.evaluation.simulated_user import SimulatedUser
from dvla.sim.evaluation.video_overlay import draw_frame
from dvla.sim.libero.environment import (
    GRIPPER_INDEX,
    IDLE_ACTION,
    LiberoEnvironment,
    get_environment,
    load_initial_states,
)
from dvla.sim.libero.layouts import SUITES, create_rng
from dvla.sim.libero.sensors import ROBOT
from dvla.sim.libero.task_catalog import Task

NON_TARGET_PREFIXES = ("basket", "plate", "cookies", "glazed")  # Of the objects that no task of the paper moves.


class RolloutSpec(RolloutKey):
    """A rollout to run: its stored key, with the task, the prompt and the random streams that the key determines."""

    @property
    def definition(self) -> Task:
        """The task that `suite` and `task` refer to."""
        return SUITES[self.suite].tasks[self.task]

    @property
    def prompt_spec(self) -> PromptSpec:
        """The paper's prompt for `mode`, and the roles whose masks the policy receives."""
        prompt, roles = self.definition.prompts_by_mode[self.mode][0]
        return PromptSpec(prompt, roles if self.masks else ())

    def create_rng(self, purpose: str, seed: int) -> np.random.Generator:
        """Returns a generator that is the same for every mode and control, so that their rollouts are paired."""
        return create_rng(purpose, self.suite, seed, self.task, self.trial)


@dataclass(frozen=True)
class RolloutOptions:
    """The conditions that all rollouts of an evaluation share.

    Attributes:
        seed: The seed of every random stream.
        mask_noise: The perturbation of the instruction's masks.
        tracker: If given, it produces the masks from simulated clicks, in place of the simulator's exact ones.
        draft: Whether to render simplified meshes.
    """

    seed: int = 0
    mask_noise: MaskNoise = field(default_factory=MaskNoise)
    tracker: Tracker | None = None
    draft: bool = False


def reset_for_trial(spec: RolloutSpec, seed: int, draft: bool = False) -> LiberoEnvironment:
    """Returns this process's environment in the initial state, which depends only on `spec.scene` and `seed`."""
    environment = get_environment(spec.definition, draft)
    initial_state = load_initial_states(environment.task)[spec.trial]
    SUITES[spec.suite].sample_layout(environment, spec.create_rng("scene", seed), initial_state)
    return environment


def _select_target(environment: LiberoEnvironment, spec: RolloutSpec, seed: int) -> str:
    """Returns the object that gets the target mask: the task's target, or a random other for the wrong-mask control."""
    task = environment.task
    if not spec.wrong_mask:
        return task.target
    excluded_prefixes = (task.target, task.goal, *NON_TARGET_PREFIXES)
    candidates = [name for name in environment.objects if not name.startswith(excluded_prefixes)]
    return candidates[spec.create_rng("decoy", seed).integers(len(candidates))]


class InstructionProvider:
    """Builds the instruction for each observation of a rollout, with the target mask on the object `target`."""

    def __init__(
        self,
        environment: LiberoEnvironment,
        spec: RolloutSpec,
        target: str,
        options: RolloutOptions,
        requires_robot_mask: bool,
    ) -> None:
        self.environment = environment
        self.mode = spec.mode
        self.prompt, roles = spec.prompt_spec
        self.mask_noise = options.mask_noise
        self.rng = spec.create_rng("masks", options.seed)
        task_roles = environment.task.roles | {"target": (target,)}
        self.names_by_role = {role: task_roles[role] for role in roles}
        self.mask_names = list(itertools.chain(*self.names_by_role.values()))
        if requires_robot_mask:
            self.mask_names.append(ROBOT)
        self.user = SimulatedUser(environment, self.mask_names, options.tracker) if options.tracker else None

    def build_instruction(self, base_image: np.ndarray) -> tuple[Instruction, np.ndarray | None]:
        """Returns the instruction for the current `base_image`, and the robot's mask if the policy requires it."""
        if not self.names_by_role:
            return Instruction(self.prompt), None
        masks = self.user.track_masks(base_image) if self.user else self.environment.render_masks(self.mask_names)
        masks_by_role = {}
        for role, names in self.names_by_role.items():
            masks_by_role[role] = [self.mask_noise(masks[name], self.rng) for name in names]
        text = None if self.mode == "vi" else self.prompt
        return Instruction(text, **masks_by_role), masks.get(ROBOT)

    def compute_mean_iou(self) -> float | None:
        """Returns the mean IoU of the tracked masks with the exact ones, or None if no mask was tracked."""
        if self.user is None or not self.user.mask_ious:
            return None
        return round(float(np.mean(self.user.mask_ious)), 3)


def _validate_actions(actions: Any) -> np.ndarray:
    """Returns `actions` as a (horizon, 7) float64 array. MuJoCo must never receive a value that is not finite."""
    chunk = np.asarray(actions, np.float64)
    if chunk.shape[1:] != IDLE_ACTION.shape or len(chunk) == 0:
        raise UserError(f"the policy's actions have shape {chunk.shape}; expected (horizon, {len(IDLE_ACTION)})")
    if not np.isfinite(chunk).all():
        raise FloatingPointError("the policy's actions are not finite")
    return chunk


def run_rollout(
    policy: PolicyProtocol,
    spec: RolloutSpec,
    options: RolloutOptions,
    add_video_frame: Callable[[np.ndarray], None] | None = None,
    video_every: int = REPLAN_STEPS,
) -> Row:
    """Runs one episode. It fails at once if the policy raises or returns invalid actions.

    Args:
        policy: Called every REPLAN_STEPS control steps.
        spec: The scene, the mode and the control.
        options: The seed and the source of the masks.
        add_video_frame: Receives annotated RGB frames, which show the masks that the policy last received. It does
            not affect the result.
        video_every: The number of control steps between video frames.

    Returns:
        The outcome fields of the rollout's row, except "video".
    """
    metadata = policy.metadata
    environment = reset_for_trial(spec, options.seed, options.draft)
    noise_rng = spec.create_rng("noise", options.seed)
    target = _select_target(environment, spec, options.seed)
    outcome = OutcomeTracker(environment, target)
    provider = InstructionProvider(environment, spec, target, options, metadata.requires_robot_mask)
    policy_error = None
    while not outcome.is_done:
        images = environment.render_images()
        state = environment.get_state()
        instruction, robot_mask = provider.build_instruction(images["base"])
        noise = noise_rng.standard_normal(metadata.noise_shape)
        try:
            with convert_policy_errors():
                actions = _validate_actions(policy.act(images, state, instruction, robot_mask=robot_mask, noise=noise))
        except PolicyError as error:
            policy_error = str(error)
            break
        for action_index, action in enumerate(actions[:REPLAN_STEPS]):
            if add_video_frame and outcome.step_count % video_every == 0:
                current_images = images if action_index == 0 else environment.render_images()
                add_video_frame(draw_frame(current_images, instruction, spec.label))
            environment.step(action)
            outcome.record_step(is_closing=action[GRIPPER_INDEX] > 0)
            if outcome.is_done:
                break
    if add_video_frame:
        add_video_frame(draw_frame(environment.render_images(), instruction, spec.label))
    row = outcome.build_row()
    if policy_error:
        row["failure"] = POLICY_FAILURE
    return row | {"mask_iou": provider.compute_mean_iou(), "policy_error": policy_error}
