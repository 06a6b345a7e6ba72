"""Interpolates between the actions of a chunk, and crossfades from one chunk to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CROSSFADE_STEPS = 3
EPSILON = 1e-6  # Absorbs rounding errors in comparisons of times and step indices.


class ActionChunk(NamedTuple):
    """`actions` (horizon, action_dim), of which action k is due k control steps after `time`, in seconds."""

    time: float
    actions: np.ndarray


class ActionBuffer:
    """Holds the latest two chunks. All times are in seconds on the playback clock.

    Args:
        control_hz: The rate of a chunk's actions.
        gripper_dims: The indices of the action that are never interpolated.
        crossfade_steps: The number of control steps over which a chunk replaces the previous one.
    """

    def __init__(self, control_hz: float, gripper_dims: Sequence[int], crossfade_steps: int = CROSSFADE_STEPS) -> None:
        self._control_hz = control_hz
        self._gripper_dims = list(gripper_dims)
        self._crossfade_steps = crossfade_steps
        self._crossfade_start_time = 0.0
        self._previous_chunk: ActionChunk | None = None
        self._current_chunk: ActionChunk | None = None

    def add_chunk(self, chunk: ActionChunk, now: float) -> None:
        """Begins the crossfade to `chunk` at `now`."""
        self._previous_chunk = self._current_chunk
        self._current_chunk = chunk
        self._crossfade_start_time = now

    def get_action(self, now: float) -> np.ndarray | None:
        """Returns the action (action_dim,) that is due at `now`, or None after the end of the latest chunk."""
        previous_action = self._sample_chunk(self._previous_chunk, now)
        current_action = self._sample_chunk(self._current_chunk, now)
        if previous_action is None or current_action is None:
            return current_action
        elapsed_steps = (now - self._crossfade_start_time) * self._control_hz
        weight = min((elapsed_steps + 1) / (self._crossfade_steps + 1), 1)
        return self._interpolate(previous_action, current_action, weight, gripper_source=current_action)

    def _sample_chunk(self, chunk: ActionChunk | None, now: float) -> np.ndarray | None:
        if chunk is None:
            return None
        position = max((now - chunk.time) * self._control_hz, 0) + EPSILON
        if position >= len(chunk.actions):
            return None
        index = int(position)
        action = chunk.actions[index]
        next_action = chunk.actions[min(index + 1, len(chunk.actions) - 1)]
        return self._interpolate(action, next_action, position % 1 - EPSILON, gripper_source=action)

    def _interpolate(self, start: np.ndarray, end: np.ndarray, weight: float, gripper_source: np.ndarray) -> np.ndarray:
        action = start + weight * (end - start)
        action[self._gripper_dims] = gripper_source[self._gripper_dims]
        return action
