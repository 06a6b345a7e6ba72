"""Synchronizes action playback and the gripper with an arm that its speed limits or the pendant slow down."""

from collections import deque
from collections.abc import Sequence

import numpy as np

FULL_RATE_BACKLOG_RAD = 0.01
ZERO_RATE_BACKLOG_RAD = 0.07
ARRIVAL_TOLERANCE_RAD = 0.03
HISTORY_LENGTH = 1024  # In control steps.


def compute_playback_rate(backlog_rad: float, speed_fraction: float) -> float:
    """Returns the fraction of real time, from 0 to 1, at which actions should be played.

    Args:
        backlog_rad: The distance by which the speed limits hold the arm's command behind its target.
        speed_fraction: The pendant's speed slider, from 0 to 1.
    """
    backlog_rate = np.interp(backlog_rad, [FULL_RATE_BACKLOG_RAD, ZERO_RATE_BACKLOG_RAD], [1, 0])
    return speed_fraction * float(backlog_rate)


class PlaybackClock:
    """Counts the seconds of actions that have been played, in `position`.

    Args:
        now: The robot's time in seconds at position 0.
        max_step_s: The maximum advance in one call, which bounds the actions that a stalled control loop skips.
    """

    def __init__(self, now: float, max_step_s: float) -> None:
        self.position = 0.0
        self._max_step_s = max_step_s
        self._history = deque([(now, self.position)], HISTORY_LENGTH)

    def advance(self, now: float, rate: float) -> None:
        """Adds the time from the previous call until `now`, scaled by `rate`."""
        previous_time, _ = self._history[-1]
        elapsed_s = now - previous_time
        if elapsed_s > 0:
            self.position += rate * min(elapsed_s, self._max_step_s)
            self._history.append((now, self.position))

    def get_position_at(self, time: float) -> float:
        """Returns the position at a past `time` on the robot's clock."""
        times, positions = zip(*self._history, strict=True)
        return float(np.interp(time, times, positions))


class GripperSchedule:
    """Delays each action's gripper command until the measured pose reaches that action's joint angles.

    Args:
        gripper_dims: The gripper's one index in an action, as in `Embodiment.gripper_dims`.
    """

    def __init__(self, gripper_dims: Sequence[int]) -> None:
        (self._gripper_dim,) = gripper_dims
        self._pending_actions: deque[np.ndarray] = deque(maxlen=HISTORY_LENGTH)

    def add_action(self, action: np.ndarray) -> None:
        """Queues an `action` (action_dim,) whose joint angles have been sent to the arm."""
        self._pending_actions.append(action)

    def pop_closure(self, pose: np.ndarray) -> float | None:
        """Removes the actions up to the latest one that `pose` (rad) has reached, and returns its gripper command."""
        if not self._pending_actions:
            return None
        actions = np.array(self._pending_actions)
        joint_angles = np.delete(actions, self._gripper_dim, axis=1)
        distances = np.abs(joint_angles - pose).max(axis=1)
        reached_indices = np.flatnonzero(distances <= ARRIVAL_TOLERANCE_RAD)
        if len(reached_indices) == 0:
            return None
        latest_index = reached_indices[-1]
        for _ in range(latest_index + 1):
            self._pending_actions.popleft()
        return float(actions[latest_index, self._gripper_dim])
