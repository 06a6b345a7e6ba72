"""The file paths, column names and encodings that the writer and the reader share. docs/datasets.md describes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dvla.errors import UserError

VERSION = 1
INFO_PATH = "meta/info.json"
PROVENANCE_PATH = "meta/deictic.json"
ANNOTATION_PATH = "annotations/episode-{:06d}.json"  # formatted with the episode index

STATE_COLUMN = "observation.state"
ACTION_COLUMN = "action"
IMAGE_COLUMN = "observation.images.{}"  # formatted with the camera name
NATIVE_PREFIX = "deictic."  # of every column that dvla adds to LeRobot's
MASK_COLUMN = "deictic.{}"  # formatted with a role or "robot"
MODES_COLUMN = "deictic.modes"
STEP_COLUMN = "deictic.step"
CHUNK_COLUMN = "deictic.actions"
ALTERNATIVES_COLUMN = "deictic.alternatives"


class PromptSpec(NamedTuple):
    """A prompt for one task in one mode, and the roles of the masks that accompany it."""

    prompt: str
    roles: Sequence[str] = ()


type PromptsByMode = dict[str, list[PromptSpec]]  # Each list holds the paper's prompt, and then its paraphrases.


def encode_masks(masks: Sequence[np.ndarray]) -> str:
    """Run-length encodes boolean masks of shape (height, width).

    The runs are in row-major order and start with a run of zeros. Spaces separate runs, and semicolons separate masks.
    """
    encoded_masks = []
    for mask in masks:
        run_starts = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
        run_lengths = np.diff(run_starts, prepend=0, append=mask.size)
        encoded_masks.append(" ".join(map(str, run_lengths.tolist())))
    return ";".join(encoded_masks)


def decode_masks(text: str, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Returns the boolean masks of `shape`, (height, width), that `encode_masks` encoded as `text`."""
    return [_decode_mask(encoded_mask, shape) for encoded_mask in text.split(";") if encoded_mask]


def _decode_mask(encoded_mask: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        run_lengths = np.array(encoded_mask.split(), np.int64)
    except (ValueError, OverflowError):
        raise UserError(f"the stored mask {encoded_mask!r:.40} is corrupt; record the dataset again") from None
    if run_lengths.sum() != shape[0] * shape[1] or run_lengths.min() < 0:
        raise UserError(f"a stored mask does not cover the {shape[0]}x{shape[1]} image; record the dataset again")
    run_values = np.arange(len(run_lengths)) % 2 == 1
    return np.repeat(run_values, run_lengths).reshape(shape)
