"""DeicticVLA: a robot policy that takes instructions as text, as text with masks, or as masks alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dvla.embodiment import Embodiment
from dvla.errors import UserError
from dvla.instruction import Instruction
from dvla.policy_protocol import PolicyMetadata, PolicyProtocol

if TYPE_CHECKING:
    from dvla.policy import Policy

__all__ = ["Embodiment", "Instruction", "Policy", "PolicyMetadata", "PolicyProtocol", "UserError"]


def __getattr__(name: str) -> Any:
    """Imports `Policy` and `ops` on first use, so that `import dvla` does not import torch."""
    if name == "Policy":
        return import_module("dvla.policy").Policy
    if name == "ops":
        return import_module("dvla.ops")
    raise AttributeError(f"module 'dvla' has no attribute {name!r}")
