"""Compares the extension with the references at run time, on a device that the test suite may never have seen."""

import torch
from torch import Tensor

from dvla.ops.mask_embedding import mask_embed, mask_embed_reference
from dvla.ops.rendering import draw_boxes, draw_boxes_reference, fade, fade_reference


@torch.no_grad()
def verify_native_ops(device: torch.device) -> None:
    """Raises RuntimeError unless each op agrees with its reference on `device`."""
    generator = torch.Generator().manual_seed(0)

    def sample_integers(*shape: int) -> Tensor:
        """Products of small integers stay exact under TF32."""
        return torch.randint(-8, 8, shape, generator=generator).float().to(device)

    def compare_outputs(name: str, actual: Tensor, expected: Tensor) -> None:
        if not torch.allclose(actual, expected, atol=1e-5):
            raise RuntimeError(
                f"the native {name} differs from its reference on {device}; report it, and reinstall with DVLA_CUDA=0"
            )

    tokens = sample_integers(2, 9, 70)
    weight = sample_integers(25, 70)
    images = sample_integers(2, 3, 11, 21)
    masks = (torch.rand(2, 2, 11, 21, generator=generator) < 0.05).to(device)
    keep_mask = masks[:, 0].flip(1)
    compare_outputs("mask_embed", mask_embed(tokens, masks, weight), mask_embed_reference(tokens, masks, weight))
    compare_outputs("draw_boxes", draw_boxes(images, masks, 2), draw_boxes_reference(images, masks, 2))
    compare_outputs("fade", fade(images, masks, keep_mask), fade_reference(images, masks, keep_mask))
