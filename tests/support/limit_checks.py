"""The motion limits that the tests use, and an independent check that servo commands keep them."""

from dataclasses import replace

import numpy as np

from dvla.robot.ur5e.config import MotionLimits

SERVO_PERIOD_S = 0.002
LIMITS = MotionLimits(tool_length=0.25, x=(-0.8, 0.8), y=(-0.8, 0.8), z=(0.02, 0.9))
TIGHT_LIMITS = replace(LIMITS, x=(-0.6, -0.4), y=(-0.2, 0), z=(0.2, 0.3), joint_max=(0.3, 0, 2, 0, 0, 0.2))


def compute_flange_poses(poses):
    """Returns the flange's positions (N, 3) in meters and its axes (N, 3), in closed form, for `poses` (N, 6)."""
    base, shoulder, elbow, wrist_1, wrist_2, _ = poses.T
    forearm_pitch = shoulder + elbow
    wrist_pitch = forearm_pitch + wrist_1
    radial_axis = np.stack([np.cos(base), np.sin(base), np.zeros_like(base)], axis=1)
    lateral_axis = np.stack([np.sin(base), -np.cos(base), np.zeros_like(base)], axis=1)

    def convert_to_world(radial, lateral, vertical):
        return radial[:, None] * radial_axis + lateral[:, None] * lateral_axis + np.outer(vertical, [0, 0, 1])

    radius = -0.425 * np.cos(shoulder) - 0.3922 * np.cos(forearm_pitch) + 0.0997 * np.sin(wrist_pitch)
    height = 0.1625 - 0.425 * np.sin(shoulder) - 0.3922 * np.sin(forearm_pitch) - 0.0997 * np.cos(wrist_pitch)
    wrist_positions = convert_to_world(radius, np.full_like(base, 0.1333), height)
    axes = convert_to_world(
        -np.cos(wrist_pitch) * np.sin(wrist_2), np.cos(wrist_2), -np.sin(wrist_pitch) * np.sin(wrist_2)
    )
    return wrist_positions + 0.0996 * axes, axes


def compute_tool_speeds(limits, commands):
    """Returns the speed in m/s of the fingertips or of the flange, whichever is higher, between `commands` (N, 6)."""
    positions, axes = compute_flange_poses(commands)
    points = np.stack([positions, positions + limits.tool_length * axes])
    return np.linalg.norm(np.diff(points, axis=1), axis=-1).max(0) / SERVO_PERIOD_S


def assert_within_limits(limits, commands):
    """Checks consecutive servo `commands` (N, 6) against every one of `limits`."""
    assert commands.shape[1] == 6
    assert np.isfinite(commands).all()
    assert (commands >= np.array(limits.joint_min) - 1e-9).all()
    assert (commands <= np.array(limits.joint_max) + 1e-9).all()
    assert abs(np.diff(commands, 1, axis=0)).max() / SERVO_PERIOD_S <= limits.speed + 1e-6
    assert abs(np.diff(commands, 2, axis=0)).max() / SERVO_PERIOD_S**2 <= limits.acceleration + 1e-3
    assert compute_tool_speeds(limits, commands).max() <= limits.tool_speed
    positions, axes = compute_flange_poses(commands)
    fingertips = positions + limits.tool_length * axes
    lower_bounds, upper_bounds = np.array([limits.x, limits.y, limits.z]).T
    assert (fingertips >= lower_bounds).all()
    assert (fingertips <= upper_bounds).all()
    assert positions[:, 2].min() >= lower_bounds[2]
