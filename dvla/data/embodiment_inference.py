"""Infers which robot a dataset was recorded on, from its `robot_type` and from sample states and actions."""

import re
from dataclasses import replace

import numpy as np

from dvla.data.column_mapping import ColumnMapping
from dvla.data.metadata import DatasetMetadata
from dvla.embodiment import EMBODIMENTS, Embodiment, is_libero_state
from dvla.errors import UserError

LIBERO = EMBODIMENTS["libero"]
UR5E = EMBODIMENTS["ur5e"]
UR5_TYPE_PATTERN = "ur5e?(?![a-z])"
RANGE_TOLERANCE = 0.01  # by which a gripper command or a joint angle may exceed its nominal range
MAX_MEDIAN_TARGET_OFFSET_RAD = 0.1  # between a joint target and the measured angle
MIN_JOINT_STD_RAD = 0.1  # over all joints and frames


def _has_dimensions(embodiment: Embodiment, states: np.ndarray, actions: np.ndarray) -> bool:
    return (states.shape[1], actions.shape[1]) == (embodiment.state_dim, embodiment.action_dim)


def _is_in_unit_interval(values: np.ndarray) -> bool:
    return bool(values.min() > -RANGE_TOLERANCE and values.max() < 1 + RANGE_TOLERANCE)


def _has_ur5e_conventions(states: np.ndarray, actions: np.ndarray) -> bool:
    """Whether the actions are absolute joint targets in radians and a gripper command from 0 to 1."""
    if not _has_dimensions(UR5E, states, actions):
        return False
    joint_angles = np.delete(states, UR5E.gripper_dims, axis=1)
    joint_targets = np.delete(actions, UR5E.gripper_dims, axis=1)
    return bool(
        np.median(np.abs(joint_targets - joint_angles)) < MAX_MEDIAN_TARGET_OFFSET_RAD
        and joint_angles.std() > MIN_JOINT_STD_RAD
        and np.abs(joint_angles).max() < 2 * np.pi + RANGE_TOLERANCE
        and _is_in_unit_interval(actions[:, UR5E.gripper_dims])
    )


def _detect_embodiment_name(metadata: DatasetMetadata, states: np.ndarray, actions: np.ndarray) -> str:
    if _has_dimensions(LIBERO, states, actions) and is_libero_state(states.mean(0, np.float64).tolist()):
        return LIBERO.name
    robot_type = str(metadata.info.get("robot_type"))
    if not re.search(UR5_TYPE_PATTERN, robot_type.lower()):
        return "custom"
    if not _has_ur5e_conventions(states, actions):
        raise UserError(
            f"{metadata.root} has robot_type {robot_type!r:.40}, but its actions are not six joint targets in rad and "
            "a gripper command from 0 to 1; pass --embodiment"
        )
    return UR5E.name


def infer_embodiment(
    metadata: DatasetMetadata,
    overrides: ColumnMapping,
    cameras: tuple[str, ...],
    states: np.ndarray,
    actions: np.ndarray,
) -> Embodiment:
    """Returns LIBERO's embodiment, the UR5e's, or else a custom one, whose actions are used as stored.

    Args:
        metadata: Of the dataset.
        overrides: Its `embodiment` and `delta_dims` take precedence, if set.
        cameras: The names of the selected cameras.
        states: Of some episodes, (frame count, state_dim).
        actions: Of the same frames, (frame count, action_dim).
    """
    state_dim = states.shape[1]
    action_dim = actions.shape[1]
    name = overrides.embodiment or _detect_embodiment_name(metadata, states, actions)
    embodiment = EMBODIMENTS.get(name) or Embodiment("custom", cameras, state_dim, action_dim)
    if not _has_dimensions(embodiment, states, actions):
        raise UserError(
            f"{metadata.root} has {state_dim} state and {action_dim} action dimensions, and {name} has "
            f"{embodiment.state_dim} and {embodiment.action_dim}; pass --embodiment custom, or --state and --action"
        )
    control_hz: float | None = metadata.fps
    if name == LIBERO.name:
        control_hz = LIBERO.control_hz  # openpi's datasets declare 10 fps for LIBERO's 20 Hz.
        gripper_commands = actions[:, LIBERO.gripper_dims]
        # Commands that are all 1 are valid in both conventions.
        if _is_in_unit_interval(gripper_commands) and gripper_commands.min() < 0.5:
            raise UserError(
                f"{metadata.root} has gripper actions from 0 to 1, not LIBERO's -1 and 1; pass --embodiment custom"
            )
    delta_dims = embodiment.delta_dims if overrides.delta_dims is None else overrides.delta_dims
    return replace(embodiment, cameras=cameras, control_hz=control_hz, delta_dims=delta_dims)
