"""The fused ops of csrc/. Each has a PyTorch reference, which specifies it and runs wherever the extension cannot.

`NATIVE_DEVICES` lists the device types that the extension was built for.
"""

from dvla.ops.mask_embedding import mask_embed, mask_embed_reference
from dvla.ops.native import NATIVE_DEVICES
from dvla.ops.rendering import draw_boxes, draw_boxes_reference, fade, fade_reference
from dvla.ops.verification import verify_native_ops

__all__ = [
    "NATIVE_DEVICES",
    "draw_boxes",
    "draw_boxes_reference",
    "fade",
    "fade_reference",
    "mask_embed",
    "mask_embed_reference",
    "verify_native_ops",
]
