"""Mask prompting: the patch embedding of masks, fused with its addition to the image tokens (Eq. 8-9).

Axes: B samples, K masks, H height, W width, P patch size, N tokens, D token width.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dvla.errors import UserError
from dvla.ops import native

TOKEN_DTYPES = (torch.float32, torch.bfloat16)
MAX_PATCH_SIZE_PX = 128  # The CUDA kernel holds one patch in shared memory.


def mask_embed(tokens: Tensor, masks: Tensor, weight: Tensor) -> Tensor:
    """Embeds each patch of the union of `masks`, and adds it to that patch's token.

    Args:
        tokens: (B, N, D). The first (H // P) * (W // P) tokens are the patches in row-major order.
        masks: Bool (B, K, H, W), padded with empty masks.
        weight: The embedding of each pixel of a patch, (P², D).

    Returns:
        New tokens, with the shape and dtype of `tokens`.
    """
    if not native.can_run_natively(tokens, TOKEN_DTYPES) or weight.dtype != torch.float32:
        return mask_embed_reference(tokens, masks, weight)
    return native.call_native(mask_embed_op, _run_forward_kernel, tokens, masks, weight)


def mask_embed_reference(tokens: Tensor, masks: Tensor, weight: Tensor) -> Tensor:
    """`mask_embed` in plain PyTorch."""
    patch_size = math.isqrt(len(weight))
    row_count = masks.shape[2] // patch_size
    column_count = masks.shape[3] // patch_size
    union = masks.any(1)[:, : row_count * patch_size, : column_count * patch_size]
    grid = union.reshape(-1, row_count, patch_size, column_count, patch_size).transpose(2, 3)
    patches = grid.flatten(3).flatten(1, 2)
    embeddings = patches.to(weight.dtype) @ weight
    if padding := tokens.shape[1] - embeddings.shape[1]:
        embeddings = F.pad(embeddings, (0, 0, 0, padding))
    return (tokens + embeddings).to(tokens.dtype)


def _validate_tokens(tokens: Tensor, masks: Tensor, patch_size: int) -> None:
    native.validate_masks(masks, tokens, TOKEN_DTYPES)
    height, width = masks.shape[2:]
    if not 1 <= patch_size <= min(height, width, MAX_PATCH_SIZE_PX):
        raise UserError(
            f"the patch size must be 1 to {MAX_PATCH_SIZE_PX} px and fit the {height}x{width} masks, not {patch_size}"
        )
    patch_count = (height // patch_size) * (width // patch_size)
    if tokens.ndim != 3 or tokens.shape[1] < patch_count:
        raise UserError(f"tokens must be (B, N, D) with N of at least {patch_count} patches, not {tokens.shape}")


def _run_forward_kernel(tokens: Tensor, masks: Tensor, weight: Tensor) -> Tensor:
    patch_size = math.isqrt(weight.shape[0])
    _validate_tokens(tokens, masks, patch_size)
    _, token_count, width = tokens.shape
    if weight.shape != (patch_size**2, width) or weight.dtype != torch.float32 or weight.device != tokens.device:
        raise UserError(f"weight must be float32 (P², {width}) on {tokens.device}, not {weight.dtype} {weight.shape}")
    output = native.allocate_like(tokens)
    is_bfloat16 = tokens.dtype == torch.bfloat16
    native.launch_kernel("mask_embed", masks, token_count, width, patch_size, is_bfloat16, tokens, weight, output)
    return output


def _allocate_weight_gradient(gradient: Tensor, masks: Tensor, patch_size: int) -> Tensor:
    return gradient.new_empty(patch_size**2, gradient.shape[2], dtype=torch.float32)


def _run_backward_kernel(gradient: Tensor, masks: Tensor, patch_size: int) -> Tensor:
    """Returns the weight's gradient (P², D), from the output's `gradient` (B, N, D)."""
    _validate_tokens(gradient, masks, patch_size)
    _, token_count, width = gradient.shape
    output = _allocate_weight_gradient(gradient, masks, patch_size)
    is_bfloat16 = gradient.dtype == torch.bfloat16
    native.launch_kernel("mask_embed_backward", masks, token_count, width, patch_size, is_bfloat16, gradient, output)
    return output


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    _, masks, weight = inputs
    ctx.save_for_backward(masks)
    ctx.patch_size = math.isqrt(weight.shape[0])


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
    (masks,) = ctx.saved_tensors
    return gradient, None, mask_embed_backward_op(gradient, masks, ctx.patch_size)


mask_embed_op = native.register_op("mask_embed", _run_forward_kernel, native.allocate_like)
mask_embed_backward_op = native.register_op("mask_embed_backward", _run_backward_kernel, _allocate_weight_gradient)
mask_embed_op.register_autograd(_compute_gradients, setup_context=_save_for_backward)
