"""Perturbs ground-truth masks to imitate tracking errors, in training and in evaluation."""

from dataclasses import dataclass

import numpy as np

from dvla.errors import UserError

MAX_NOISE_PIXELS = 100


def _erode_mask(mask: np.ndarray) -> np.ndarray:
    """Clears each pixel with a clear neighbor above, below, left or right. The image border does not erode."""
    padded = np.pad(mask, 1, "edge")
    return mask & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]


@dataclass(frozen=True)
class MaskNoise:
    """Random errors that imitate an object tracker, sampled independently for each mask of each observation."""

    shift: int = 0
    """Move each mask by up to this many camera pixels, horizontally and vertically."""
    erosion: int = 0
    """Shrink each mask from its outline by up to this many camera pixels."""
    drop: float = 0.0
    """The probability, from 0 to 1, of replacing a mask with an empty one."""

    def validate(self) -> None:
        """Raises UserError if a field is out of range."""
        for name, maximum in (("shift", MAX_NOISE_PIXELS), ("erosion", MAX_NOISE_PIXELS), ("drop", 1)):
            value = getattr(self, name)
            if not 0 <= value <= maximum:
                raise UserError(f"--mask-noise.{name} must be from 0 to {maximum}; got {value}")

    def __call__(self, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Perturbs a boolean mask of shape (height, width). If all fields are 0, `rng` does not advance."""
        if self == MaskNoise():
            return mask
        height, width = mask.shape
        top, left = rng.integers(2 * self.shift + 1, size=2)
        for _ in range(rng.integers(self.erosion + 1)):
            mask = _erode_mask(mask)
        mask = np.pad(mask, self.shift)[top : top + height, left : left + width]
        is_kept = rng.random() >= self.drop
        return mask & is_kept
