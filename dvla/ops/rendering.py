"""Visual prompting: draws masks on images, as boxes or by fading everything else (Eq. 7).

Axes: B samples, K masks, H height, W width. The kernels have no backward pass, so gradients use the references.
"""

import torch
from torch import Tensor

from dvla.errors import UserError
from dvla.ops import native

IMAGE_DTYPES = (torch.float32,)
FADE_SCALE = 0.2
FADE_OFFSET = 0.8 * (128 / 127.5 - 1)  # gray 128 at an opacity of 0.8


def _validate_images(images: Tensor, masks: Tensor) -> None:
    native.validate_masks(masks, images, IMAGE_DTYPES)
    if images.shape[1:] != (3, *masks.shape[2:]):
        raise UserError(f"images must be (B, 3, H, W) to match masks of {masks.shape}, not {images.shape}")


def draw_boxes(images: Tensor, masks: Tensor, line_width: int) -> Tensor:
    """Draws the tight bounding box of each mask in red.

    Args:
        images: (B, 3, H, W) in [-1, 1].
        masks: Bool (B, K, H, W). An empty mask draws nothing.
        line_width: In pixels, inward from the box's edge.

    Returns:
        New images, (B, 3, H, W).
    """
    if not native.can_run_natively(images, IMAGE_DTYPES) or native.needs_gradient(images):
        return draw_boxes_reference(images, masks, line_width)
    return native.call_native(draw_boxes_op, _run_draw_boxes_kernel, images, masks, line_width)


def draw_boxes_reference(images: Tensor, masks: Tensor, line_width: int) -> Tensor:
    """`draw_boxes` in plain PyTorch."""
    row_depths = _compute_depths(masks.any(3))[..., None]
    column_depths = _compute_depths(masks.any(2))[:, :, None]
    is_in_box = (row_depths > 0) & (column_depths > 0)
    is_in_interior = (row_depths > line_width) & (column_depths > line_width)
    is_on_outline = (is_in_box & ~is_in_interior).any(1, keepdim=True)
    # (1, -1, -1), computed on the device because a CUDA graph cannot capture a copy from the host.
    red = 1 - 2 * torch.arange(3, device=images.device).clamp(max=1).to(images.dtype)
    return torch.where(is_on_outline, red.view(3, 1, 1), images)


def _compute_depths(is_set: Tensor) -> Tensor:
    """Returns each index's depth between the first and last set index of the last axis: 1 at those, 0 outside."""
    from_first = (is_set.cumsum(-1) > 0).cumsum(-1)
    from_last = (is_set.flip(-1).cumsum(-1) > 0).cumsum(-1).flip(-1)
    return torch.minimum(from_first, from_last)


def _run_draw_boxes_kernel(images: Tensor, masks: Tensor, line_width: int) -> Tensor:
    _validate_images(images, masks)
    output = native.allocate_like(images)
    boxes = images.new_empty(*masks.shape[:2], 4, dtype=torch.int32)  # the kernel's workspace
    native.launch_kernel("draw_boxes", masks, images, line_width, boxes, output)
    return output


def fade(images: Tensor, masks: Tensor, keep_mask: Tensor) -> Tensor:
    """Fades to gray every pixel outside `masks` and `keep_mask`.

    Args:
        images: (B, 3, H, W) in [-1, 1].
        masks: Bool (B, K, H, W), padded with empty masks.
        keep_mask: Bool (B, H, W), such as the robot's mask.

    Returns:
        New images, (B, 3, H, W).
    """
    if not native.can_run_natively(images, IMAGE_DTYPES) or native.needs_gradient(images):
        return fade_reference(images, masks, keep_mask)
    return native.call_native(fade_op, _run_fade_kernel, images, masks, keep_mask)


def fade_reference(images: Tensor, masks: Tensor, keep_mask: Tensor) -> Tensor:
    """`fade` in plain PyTorch."""
    is_kept = masks.any(1) | keep_mask
    return torch.where(is_kept[:, None], images, FADE_SCALE * images + FADE_OFFSET)


def _run_fade_kernel(images: Tensor, masks: Tensor, keep_mask: Tensor) -> Tensor:
    _validate_images(images, masks)
    expected_shape = (images.shape[0], *masks.shape[2:])
    if keep_mask.dtype != torch.bool or keep_mask.shape != expected_shape or keep_mask.device != images.device:
        raise UserError(
            f"keep_mask must be bool {expected_shape} on {images.device}, not {keep_mask.dtype} {keep_mask.shape}"
        )
    output = native.allocate_like(images)
    native.launch_kernel("fade", masks, images, keep_mask, output)
    return output


draw_boxes_op = native.register_op("draw_boxes", _run_draw_boxes_kernel, native.allocate_like)
fade_op = native.register_op("fade", _run_fade_kernel, native.allocate_like)
