"""openpi's image augmentation.

Each sample has its own `PARAMETER_COUNT` parameters, uniform in [-1, 1], so the result does not depend on batching.
Axes: B samples, C cameras, S image size.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dvla.embodiment import CAMERAS

AFFINE_PARAMETER_COUNT = 3  # rotation, x shift, y shift
COLOR_PARAMETER_COUNT = 4  # for each camera: whether to jitter, brightness, contrast, hue
PARAMETER_COUNT = AFFINE_PARAMETER_COUNT + COLOR_PARAMETER_COUNT * len(CAMERAS)

CROP_FRACTION = 0.95
MAX_SHIFT_FRACTION = 0.05  # of half the image size
MAX_ROTATION_RAD = math.radians(5)
MAX_BRIGHTNESS_CHANGE = 0.3
MAX_CONTRAST_CHANGE = 0.4
MAX_HUE_SHIFT_TURNS = 0.1


def apply_affine(images: Tensor, parameters: Tensor) -> Tensor:
    """Crops and rotates images or masks. Pixels from outside the input are zero.

    Args:
        images: (B, channels, S, S).
        parameters: (B, PARAMETER_COUNT).

    Returns:
        float32, in the shape of `images`.
    """
    rotation, x_shift, y_shift = parameters[:, :AFFINE_PARAMETER_COUNT].T
    angle = rotation * MAX_ROTATION_RAD
    cos = CROP_FRACTION * angle.cos()
    sin = CROP_FRACTION * angle.sin()
    entries = [cos, -sin, MAX_SHIFT_FRACTION * x_shift, sin, cos, MAX_SHIFT_FRACTION * y_shift]
    matrices = torch.stack(entries, 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, align_corners=False)


def apply_color_jitter(images: Tensor, parameters: Tensor) -> Tensor:
    """Changes the brightness, contrast and hue of each image in place, with a probability of 0.5.

    openpi also configures a saturation change, which its library computes and then discards.

    Args:
        images: (B, C, 3, S, S) in [0, 1].
        parameters: (B, PARAMETER_COUNT).

    Returns:
        `images`.
    """
    color_parameters = parameters[:, AFFINE_PARAMETER_COUNT:].view(-1, len(CAMERAS), COLOR_PARAMETER_COUNT, 1, 1, 1)
    selector, brightness, contrast, hue_shift = color_parameters[:, : images.shape[1]].unbind(2)
    is_selected = selector.flatten(1) > 0
    selected_images = images[is_selected]
    value = selected_images.amax(1, keepdim=True)  # the V of HSV
    tint = _shift_hue(selected_images, value, MAX_HUE_SHIFT_TURNS * hue_shift[is_selected])
    value = _adjust_brightness(value, MAX_BRIGHTNESS_CHANGE * brightness[is_selected])
    value = _adjust_contrast(value, MAX_CONTRAST_CHANGE * contrast[is_selected])
    images[is_selected] = tint * value
    return images


def _shift_hue(images: Tensor, value: Tensor, shift_turns: Tensor) -> Tensor:
    """Returns RGB `images` (N, 3, S, S) with their hue shifted, and their HSV `value` (N, 1, S, S) replaced by 1."""
    red, green, blue = images.split(1, 1)
    chroma = (value - images.amin(1, keepdim=True)).clamp(min=1e-9)
    scaled_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    scaled_hue = torch.where(value == red, green - blue, scaled_hue)
    hue = scaled_hue / chroma + 6 * shift_turns  # in sixths of a turn
    sector = (hue + 5 - 2 * torch.arange(3, device=images.device).view(3, 1, 1)) % 6
    saturation = chroma / value.clamp(min=1e-6)
    return 1 - saturation * torch.minimum(sector, 4 - sector).clamp(0, 1)


def _adjust_brightness(value: Tensor, change: Tensor) -> Tensor:
    """Blends `value` with 1 for a positive `change`, and with 0 for a negative one."""
    return value * (1 - change.abs()) + change.clamp(min=0)


def _adjust_contrast(value: Tensor, change: Tensor) -> Tensor:
    """Maps `value` through three line segments that keep 0, 0.5 and 1 fixed. `change` sets the middle slope."""
    slope = ((change + 1) * math.pi / 4).tan()
    middle_offset = (value - 0.5).clamp(-0.5 / (1 + slope), 0.5 / (1 + slope))
    outer_offset = value - 0.5 - middle_offset
    return 0.5 + slope * middle_offset + outer_offset / slope
