"""UR5e policies for the tests of the control loop and the pages."""

from dataclasses import replace
from functools import cache

import numpy as np

from dvla import Policy, PolicyMetadata
from dvla.embodiment import EMBODIMENTS
from dvla.instruction import MODES, ROLES
from support.common import make_tiny_checkpoint

HORIZON = 30
RATE_HZ = 30
LATENCY_STEPS = 3  # A ramp chunk starts this far ahead of the state.

get_tiny_checkpoint = cache(make_tiny_checkpoint)


def make_ur5e_embodiment(**overrides):
    embodiment = replace(EMBODIMENTS["ur5e"], **overrides)
    return embodiment.with_statistics([(np.zeros((2, 7)), np.zeros((2, 2, 7)))])


def make_ramp_chunk(state, instruction=None, joint=0, speed=0.3, steps=HORIZON):
    """Returns `steps` actions that turn `joint` from `state` at `speed` rad/s."""
    step_offsets = np.arange(1, steps + 1) + LATENCY_STEPS
    return state + np.outer(step_offsets, np.eye(7)[joint]) * speed / RATE_HZ


class FakePolicy:
    """Implements only PolicyProtocol, and is not a dvla.Policy. Chunks come from `make_chunk(state, instruction)`."""

    def __init__(self, make_chunk=make_ramp_chunk):
        self.make_chunk = make_chunk
        self.metadata = PolicyMetadata(make_ur5e_embodiment(), (HORIZON, 7), modes=MODES, roles=ROLES)

    def validate_prompt(self, prompt):
        pass

    def act(self, images, state, instruction, *, robot_mask=None, noise=None):
        return self.make_chunk(np.array(state), instruction)

    def act_batch(self, images, states, instructions, *, robot_mask=None, noise=None):
        return np.stack([self.act(None, *arguments) for arguments in zip(states, instructions, strict=True)])


def make_tiny_ur5e_policy(method="mp-late", **embodiment_overrides):
    """Returns a real dvla.Policy with random weights."""
    checkpoint = get_tiny_checkpoint(method)
    checkpoint = replace(
        checkpoint,
        weights=dict(checkpoint.weights),
        embodiment=make_ur5e_embodiment(**embodiment_overrides),
        config=replace(checkpoint.config, horizon=HORIZON),
    )
    return Policy(checkpoint, "cpu")
