"""Decides which of the initial checkpoint's modes, roles, examples and suites remain valid in a training run.

A policy accepts the instructions that its checkpoint lists, so the list may hold only what it learned for this robot.
"""

import logging
from dataclasses import replace
from fractions import Fraction

import numpy as np

from dvla.checkpoints.checkpoint import Checkpoint
from dvla.embodiment import EMBODIMENTS, Embodiment

log = logging.getLogger(__name__)


def _describe_embodiment(embodiment: Embodiment) -> dict[str, object]:
    """Returns the properties that change what a policy sees or how its actions move the robot, if they are known."""
    names = ("name", "state_dim", "action_dim", "control_hz", "mirror", "delta_dims")
    description = {name: getattr(embodiment, name) for name in names}
    description["cameras"] = set(embodiment.cameras)
    for camera, height, width in embodiment.camera_shapes:
        description[f"{camera} camera aspect ratio"] = Fraction(width, height)
    if embodiment.servo_settings:
        description["servo_settings"] = embodiment.servo_settings
    return description


def find_embodiment_change(initial: Embodiment, current: Embodiment) -> str | None:
    """Returns the name of a property that differs, or None. `current` has the statistics of the run's datasets."""
    if initial.state_stats is None:
        return "statistics"
    current_description = _describe_embodiment(current)
    for name, value in _describe_embodiment(initial).items():
        if current_description.get(name, value) != value:
            return name
    # All robots without a preset are named "custom", so only identical training data shows that two are the same.
    current_state_stats, _ = current.require_statistics()
    if current.name not in EMBODIMENTS and not np.allclose(initial.state_stats.mean, current_state_stats.mean):
        return "training data"
    return None


def remove_mask_modes(initial: Checkpoint) -> Checkpoint:
    """Returns `initial` for a run with another method, in which it has learned at most LI."""
    modes = tuple(mode for mode in initial.modes if mode == "li")
    examples = tuple(example for example in initial.examples if example.mode == "li")
    return replace(initial, modes=modes, roles=(), examples=examples)


def remove_other_embodiment_modes(initial: Checkpoint, current: Embodiment) -> Checkpoint:
    """Returns `initial` without any mode, unless it was trained for the embodiment `current`."""
    change = find_embodiment_change(initial.embodiment, current)
    if change is None:
        return initial
    if initial.roles:
        log.info(f"--init has another embodiment ({change}), so the policy will accept only the modes of this run")
    # With other cameras or actions, a LIBERO policy has still seen its suites, and no report may call them zero-shot.
    suites = initial.suites if initial.embodiment.name == current.name else ()
    return replace(initial, modes=(), roles=(), examples=(), suites=suites)
