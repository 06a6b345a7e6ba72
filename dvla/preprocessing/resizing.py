"""How each tool fits an image into the model's square. A policy must see images resized as in its training."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

UNDETERMINED_RESIZE = "lerobot-0.4-or-0.5"  # These releases write the same config, and pad differently.

# From a uint8 image (H, W, 3), a height, a width and whether to mirror, to (height, width, 3) from 0 to 255.
type ResampleFn = Callable[[np.ndarray, int, int, bool], np.ndarray]


class Letterbox(NamedTuple):
    """The region of the model's square that a resized image fills, in pixels."""

    top: int
    left: int
    height: int
    width: int


class ResizeConvention(NamedTuple):
    """One tool's resampling filter and padding."""

    resample: ResampleFn
    leading_padding_fraction: float = 0.5  # the fraction of the padding above and to the left of the image
    padding_value: float = 0  # on the scale of 0 to 255
    multiplies_by_scale: bool = False  # The other tools divide by its inverse, which can differ by one pixel.

    def compute_letterbox(self, height: int, width: int, size: int) -> Letterbox:
        """Returns where an image of `height` x `width` lies in a square of side `size`, all in pixels."""
        longest_side = max(height, width)

        def scale_side(side: int) -> int:
            scaled_side = side * (size / longest_side) if self.multiplies_by_scale else side / (longest_side / size)
            return max(int(scaled_side), 1)

        height = scale_side(height)
        width = scale_side(width)
        top = int((size - height) * self.leading_padding_fraction)
        left = int((size - width) * self.leading_padding_fraction)
        return Letterbox(top, left, height, width)


def _interpolate_image(pixels: np.ndarray, height: int, width: int, mode: str, antialias: bool) -> Tensor:
    image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    return F.interpolate(image, (height, width), mode=mode, antialias=antialias)[0].permute(1, 2, 0)


def _resize_with_pillow(pixels: np.ndarray, height: int, width: int, mirror: bool) -> np.ndarray:
    image = Image.fromarray(pixels)
    if mirror:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def _resize_antialiased(pixels: np.ndarray, height: int, width: int, mirror: bool) -> np.ndarray:
    """Pillow's bilinear filter, several times as fast. A few pixels round the other way."""
    pixels = np.require(pixels, requirements=["C", "W"])
    resized = _interpolate_image(pixels, height, width, "bilinear", antialias=True)
    return (resized.flip(1) if mirror else resized).numpy()


def _resize_bilinear(pixels: np.ndarray, height: int, width: int, mirror: bool) -> np.ndarray:
    pixels = np.array(pixels[:, ::-1] if mirror else pixels, np.float32, order="C")
    return _interpolate_image(pixels, height, width, "bilinear", antialias=False).numpy()


def _resize_bicubic(pixels: np.ndarray, height: int, width: int, mirror: bool) -> np.ndarray:
    pixels = np.array(pixels[:, ::-1] if mirror else pixels, order="C")
    return _interpolate_image(pixels, height, width, "bicubic", antialias=True).float().numpy()


RESIZE_CONVENTIONS = {
    "dvla": ResizeConvention(_resize_antialiased),
    "openpi": ResizeConvention(_resize_with_pillow),
    "lerobot": ResizeConvention(_resize_bilinear),
    # This release padded with -1 before it mapped [0, 1] to [-1, 1].
    "lerobot-0.4": ResizeConvention(_resize_bilinear, padding_value=-255),
    UNDETERMINED_RESIZE: ResizeConvention(_resize_bilinear),
    "lerobot-0.3": ResizeConvention(_resize_bilinear, leading_padding_fraction=1),
    "transformers": ResizeConvention(
        _resize_bicubic, leading_padding_fraction=0, padding_value=127.5, multiplies_by_scale=True
    ),
}


@lru_cache(16)
def build_resize_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns Pillow's bilinear resize along one axis, as a float32 matrix (output_size, input_size)."""
    input_centers = np.arange(input_size) + 0.5
    output_centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size
    filter_radius = max(input_size / output_size, 1)
    weights = np.maximum(1 - abs(input_centers - output_centers) / filter_radius, 0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def binarize_mask[Array: (np.ndarray, Tensor)](coverage: Array) -> Array:
    """Thresholds resampled masks (..., H, W), each at half its own maximum, so that a tiny mask cannot vanish."""
    if isinstance(coverage, Tensor):
        return coverage > coverage.amax((-2, -1), keepdim=True) / 2
    return coverage > coverage.max((-2, -1), keepdims=True) / 2
