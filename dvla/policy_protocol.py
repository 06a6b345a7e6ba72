"""All that the simulator, the robot and the pages know of a policy. It imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.instruction import Instruction

REPLAN_STEPS = 5  # control steps between two calls of `act`, as in openpi's LIBERO evaluation


class TrainedPrompt(NamedTuple):
    """An instruction that a policy was trained on."""

    mode: str
    prompt: str
    roles: tuple[str, ...]


@dataclass(frozen=True)
class PolicyMetadata:
    """What a policy takes and returns, and what it was trained on.

    Attributes:
        embodiment: The robot's cameras, dimensions and control rate.
        noise_shape: The shape of `act`'s `noise` argument: (horizon, padded action size).
        modes: The instruction modes that it was trained in, from "li", "vli" and "vi".
        roles: The mask roles that it was trained on.
        suites: The simulation suites whose layouts it was trained on, so that no report calls them zero-shot.
        examples: Some of its training instructions, with every set of roles that each mode had.
        method: The name of its mask prompting method, for reports; None for a policy without one.
        requires_robot_mask: Whether `act` needs `robot_mask` along with any masks.
        fingerprint: Identifies its weights in stored results; None if they were not read from files.
    """

    embodiment: Embodiment
    noise_shape: tuple[int, int]
    modes: tuple[str, ...] = ("li",)
    roles: tuple[str, ...] = ()
    suites: tuple[str, ...] = ()
    examples: tuple[TrainedPrompt, ...] = ()
    method: str | None = None
    requires_robot_mask: bool = False
    fingerprint: str | None = None

    @property
    def horizon(self) -> int:
        """The number of actions in a chunk."""
        return self.noise_shape[0]

    def validate_mode(self, mode: str, roles: Sequence[str]) -> None:
        """Raises UserError unless the policy was trained in `mode`, and on masks of each of `roles`."""
        if roles and not self.roles:
            raise UserError(
                "this policy was never trained on masks; give it text alone, or train it with --strategy 2s"
            )
        for role in roles:
            if role not in self.roles:
                raise UserError(f"this policy was never trained on {role} masks; use {' or '.join(self.roles)}")
        if (roles or mode == "li") and mode not in self.modes:
            raise UserError(f"this policy was never trained in {mode} mode; use {' or '.join(self.modes)}")


class PolicyProtocol(Protocol):
    """A policy. `dvla.Policy` implements it, and documents the arguments."""

    @property
    def metadata(self) -> PolicyMetadata: ...

    def validate_prompt(self, prompt: str) -> None:
        """Raises UserError if `act` would reject `prompt`."""

    def act(
        self,
        images: Mapping[str, Any],
        state: Any,
        instruction: Instruction | str,
        *,
        robot_mask: Any = None,
        noise: Any = None,
    ) -> np.ndarray:
        """Returns the next actions for one observation, (horizon, action_dim) in robot units."""

    def act_batch(
        self,
        images: Sequence[Mapping[str, Any]] | Mapping[str, Any],
        states: Any,
        instructions: Sequence[Instruction | str] | Instruction | str,
        *,
        robot_mask: Any = None,
        noise: Any = None,
    ) -> np.ndarray:
        """Returns the next actions for B observations, (B, horizon, action_dim) in robot units."""
