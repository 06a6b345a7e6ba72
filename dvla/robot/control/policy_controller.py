"""The controller that plays a policy's action chunks while the next one is computed in another thread."""

import time
from concurrent.futures import Executor, Future

import numpy as np

from dvla.policy_protocol import REPLAN_STEPS, PolicyProtocol
from dvla.robot.control.action_buffer import CROSSFADE_STEPS, EPSILON, ActionBuffer, ActionChunk
from dvla.robot.control.async_tracker import AsyncTracker, ObjectMask, TrackingResult
from dvla.robot.control.instruction_validation import build_instruction, validate_masks
from dvla.robot.control.pacing import PlaybackClock
from dvla.robot.protocol import Hold, MotionFeedback, Observation, Robot

FIRST_CHUNK_TIMEOUT_S = 5.0
GRASP_TIMEOUT_FACTOR = 10  # Multiplies Robot.patience for a lost target that the gripper holds, and may occlude.
GRIPPER_CLOSED_THRESHOLD = 0.5
MAX_PLAYBACK_STEPS_PER_TICK = 2


def warm_up_policy(policy: PolicyProtocol, observation: Observation, executor: Executor) -> None:
    """Runs one inference in `executor` and waits for it, because the first call on a GPU compiles the network."""
    executor.submit(policy.act, observation.images, observation.state, "warm up").result()


class PolicyController:
    """Runs asynchronous inference for one run. Chunks that complete after the run ends are discarded.

    Args:
        policy: Computes the chunks.
        robot: Validates each chunk, and provides the clock and any motion feedback.
        tracker: Provides the instruction's masks.
        text: The instruction's text, which may be empty.
        executor: Runs `policy.act`.

    Attributes:
        start_time: The start of the run, in seconds on the robot's clock.
        last_action: The latest action (action_dim,), or None before the first.
        pending_chunk: The inference in progress.
        blocking_mask: The invalid mask that the run is paused for, or None.
        latency_s: The duration of the latest inference.
        action_age_s: The age of the latest chunk's observation when that chunk arrived.
    """

    def __init__(
        self, policy: PolicyProtocol, robot: Robot, tracker: AsyncTracker, text: str, executor: Executor
    ) -> None:
        self.start_time = robot.now()
        self.control_hz = robot.embodiment.control_hz or 1
        self.last_action: np.ndarray | None = None
        self.pending_chunk: Future[ActionChunk] | None = None
        self.blocking_mask: ObjectMask | None = None
        self.latency_s = 0.0
        self.action_age_s = 0.0
        self._policy = policy
        self._robot = robot
        self._tracker = tracker
        self._text = text
        self._executor = executor
        self._feedback = robot if isinstance(robot, MotionFeedback) else None
        # A robot that waits gets each chunk without latency, so a crossfade would only add the old chunk's error.
        crossfade_steps = 0 if robot.waits else CROSSFADE_STEPS
        self._buffer = ActionBuffer(self.control_hz, robot.embodiment.gripper_dims, crossfade_steps)
        self._playback = PlaybackClock(self.start_time, max_step_s=MAX_PLAYBACK_STEPS_PER_TICK / self.control_hz)
        self._is_playing = False
        self._horizon = policy.metadata.horizon
        self._replan_position = 0.0  # The first observation from this playback position starts the next inference.
        self._first_chunk_deadline = self.start_time + FIRST_CHUNK_TIMEOUT_S
        self._mask_loss_times: dict[int, float] = {}  # By the index of each object whose mask is invalid.

    def __call__(self, observation: Observation, now: float) -> np.ndarray | None:
        """Returns the action (action_dim,) that is due at `now`, or None while waiting for a chunk or a mask."""
        self._advance_playback(now)
        self._collect_chunk(now)
        if not self._robot.waits or self._is_replan_due():
            self._tracker.submit_frame(observation)
        tracking_result = self._tracker.result
        self.blocking_mask = self._find_blocking_mask(tracking_result.object_masks, now)
        if self.blocking_mask is not None:
            self._first_chunk_deadline = now + FIRST_CHUNK_TIMEOUT_S
            return None
        self._request_chunk(tracking_result)
        if self._robot.waits and (self.pending_chunk or self._is_replan_due()):
            return None
        return self._play_action(now)

    def _advance_playback(self, now: float) -> None:
        """Playback advances only if the previous tick produced an action."""
        rate = self._feedback.get_playback_rate() if self._feedback else 1.0
        self._playback.advance(now, rate if self._is_playing else 0.0)
        self._is_playing = False

    def _play_action(self, now: float) -> np.ndarray | None:
        action = self._buffer.get_action(self._playback.position)
        if action is not None:
            self.last_action = action
            self._is_playing = True
        elif self.last_action is not None or now > self._first_chunk_deadline:
            raise Hold(
                "the actions ran out: the policy and the tracker have stalled, or are too slow for a horizon of "
                f"{self._horizon} steps at {self.control_hz:g} Hz"
            )
        return action

    def _is_replan_due(self) -> bool:
        return self._playback.position >= self._replan_position - EPSILON

    def _request_chunk(self, tracking_result: TrackingResult) -> None:
        observation_time = tracking_result.observation.time
        if self.pending_chunk or observation_time < self.start_time - EPSILON:
            return
        position = self._playback.get_position_at(observation_time)
        if position >= self._replan_position - EPSILON:
            self.pending_chunk = self._executor.submit(self._infer_chunk, tracking_result)
            replan_steps = min(REPLAN_STEPS, max(self._horizon // 2, 1))
            self._replan_position = position + replan_steps / self.control_hz

    def _infer_chunk(self, tracking_result: TrackingResult) -> ActionChunk:
        """Runs in the executor. The chunk's time is on the robot's clock."""
        instruction, robot_mask = build_instruction(self._text, tracking_result)
        observation = tracking_result.observation
        start_time = time.perf_counter()
        output = self._policy.act(observation.images, observation.state, instruction, robot_mask=robot_mask)
        self.latency_s = time.perf_counter() - start_time
        actions = np.asarray(output, float)
        action_dim = self._robot.embodiment.action_dim
        if actions.shape[1:] != (action_dim,) or len(actions) == 0:
            raise Hold(f"the policy returned actions of shape {actions.shape}; expected (horizon, {action_dim})")
        if not np.isfinite(actions).all():
            raise Hold("the policy returned actions that are not finite")
        self._robot.vet(actions, observation.state)
        return ActionChunk(observation.time, actions)

    def _collect_chunk(self, now: float) -> None:
        if self.pending_chunk is None or not self.pending_chunk.done():
            return
        chunk = self.pending_chunk.result()
        self.pending_chunk = None
        self.action_age_s = now - chunk.time
        if self.last_action is None and self.action_age_s * self.control_hz >= len(chunk.actions):
            self._replan_position = 0.0  # At this latency the buffer would underrun, so retry without moving.
            return
        chunk_position = self._playback.get_position_at(chunk.time)
        self._buffer.add_chunk(ActionChunk(chunk_position, chunk.actions), self._playback.position)

    def _is_grasping(self) -> bool:
        if self._feedback:
            return self._feedback.is_grasping()
        if self.last_action is None:
            return False
        return any(self.last_action[dim] > GRIPPER_CLOSED_THRESHOLD for dim in self._robot.embodiment.gripper_dims)

    def _find_blocking_mask(self, object_masks: list[ObjectMask], now: float) -> ObjectMask | None:
        """Returns an invalid mask that the run must pause for. Raises Hold once a mask exceeds its timeout."""
        invalid_indices = [index for index, object_mask in enumerate(object_masks) if object_mask.status != "ok"]
        self._mask_loss_times = {index: self._mask_loss_times.get(index, now) for index in invalid_indices}
        blocking_mask = None
        can_be_grasped = self._is_grasping()
        for index, loss_time in self._mask_loss_times.items():
            object_mask = object_masks[index]
            timeout_s = self._robot.patience
            if can_be_grasped and object_mask.role == "target" and object_mask.status == "lost":
                timeout_s *= GRASP_TIMEOUT_FACTOR
                can_be_grasped = self._robot.waits  # A real gripper accounts for one object only.
            elif not self._robot.waits:  # A paused simulator would never reveal the object again.
                blocking_mask = object_mask
            if now - loss_time > timeout_s:
                validate_masks([object_mask])
        return blocking_mask
