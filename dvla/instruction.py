"""Converts text and masks to the canonical form of an instruction: a prompt and masks by role (Eq. 3-6)."""

from typing import Any, Literal

import numpy as np

from dvla.errors import UserError

Mode = Literal["li", "vli", "vi"]
MODES: tuple[Mode, ...] = ("li", "vli", "vi")
ROLES = ("target", "goal", "reference")
VI_PROMPT = "follow visual instruction"
MAX_MASKS_PER_ROLE = 64
MAX_CHANNEL_COUNT = 4  # A 3-D array whose last axis is this short is an image with channels, not a stack of masks.


def to_array(value: Any) -> np.ndarray:
    """Converts an array, a nested list or a torch tensor on any device to NumPy, without a copy where possible."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.float()  # NumPy has no bfloat16.
    try:
        return np.asarray(value)
    except ValueError:
        raise UserError(f"a {type(value).__name__} is not a rectangular array; pass rows of equal length") from None


def to_mask(value: Any, name: str) -> np.ndarray:
    """Returns a bool (H, W) copy of a mask given as bool, 0/1 or 0/255. `name` identifies it in a UserError."""
    array = to_array(value)
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "buif":
        raise UserError(f"the {name} mask is {array.dtype} of shape {array.shape}; pass an HxW array or a list of them")
    if array.dtype != bool:
        maximum = array.max()
        if maximum not in (0, 1, 255) or ((array != 0) & (array != maximum)).any():
            raise UserError(
                f"the {name} mask is not bool, 0/1 or 0/255; threshold scores, or compare labels with ==, first"
            )
    return array.astype(bool)


def _parse_masks(value: Any, role: str) -> tuple[np.ndarray, ...]:
    """Converts one mask, a list of masks or a (K, H, W) array to a tuple of bool masks."""
    if isinstance(value, list | tuple):
        is_mask_sequence = not value or to_array(value[0]).ndim >= 2
    else:
        value = to_array(value)
        is_mask_sequence = value.ndim == 3
        if is_mask_sequence and value.shape[-1] <= MAX_CHANNEL_COUNT < value.shape[0]:
            raise UserError(f"the {role} mask has shape {value.shape}, with channels; pass mask[..., 0]")
    masks = value if is_mask_sequence else [value]
    if not 1 <= len(masks) <= MAX_MASKS_PER_ROLE:
        raise UserError(
            f"{role} has {len(masks)} masks; pass 1 to {MAX_MASKS_PER_ROLE} (all zeros for a hidden object), or None"
        )
    return tuple(to_mask(mask, role) for mask in masks)


class Instruction:
    """A task for a policy, in one of three modes.

    A language instruction (LI) is text alone, a vision-language instruction (VLI) is text with masks, and a visual
    instruction (VI) is masks alone.

    Each role takes one (H, W) mask of the base camera's image, or several, as bool, 0/1 or 0/255. An all-zero mask
    represents a hidden object, and does not change the mode.

    Args:
        text: The prompt. Blank text counts as no text.
        target: The object to move.
        goal: Its destination.
        reference: The object that a phrase such as "next to this" refers to.

    Attributes:
        text: The prompt, or None.
        masks: Bool copies of the masks, as a tuple for each role that was given.
    """

    def __init__(self, text: str | None = None, *, target: Any = None, goal: Any = None, reference: Any = None) -> None:
        if text is not None and not isinstance(text, str):
            raise UserError(f"the text must be a string, not {type(text).__name__}; pass masks as target= or goal=")
        self.text = text if text and text.strip() else None
        values_by_role = {"target": target, "goal": goal, "reference": reference}
        self.masks = {role: _parse_masks(value, role) for role, value in values_by_role.items() if value is not None}
        if self.text is None and not self.masks:
            raise UserError("the instruction is empty; give it text, a mask (target=, goal= or reference=), or both")

    @property
    def mode(self) -> Mode:
        """The mode: "li" for text alone, "vli" for text with masks, or "vi" for masks alone."""
        if not self.masks:
            return "li"
        return "vi" if self.text is None else "vli"

    @property
    def prompt(self) -> str:
        """The text that the policy reads: `text`, or `VI_PROMPT` without one (Eq. 4)."""
        return self.text or VI_PROMPT

    def __repr__(self) -> str:
        mask_counts = {role: len(masks) for role, masks in self.masks.items()}
        return f"Instruction(mode={self.mode!r}, prompt={self.prompt!r}, masks={mask_counts})"
