"""Streaming SAM 2: one frame at a time, with a memory bank of fixed size for each object.

Axes: B objects, K candidate masks, M memory frames, P object pointers, N image tokens, S input size.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dvla.model.layers import compute_attention

MEMORY_FRAME_COUNT = 3  # SAM 2 was trained with up to 7.
POINTER_COUNT = 8
TRAINED_POINTER_COUNT = 16
MEMORY_DIM = 64
POINTER_DIM = 256
PIXEL_MEAN = (123.675, 116.28, 103.53)
PIXEL_STD = (58.395, 57.12, 57.375)
MAX_LOGIT = 32
PADDING_LABEL = -1  # The point label that SAM 2 ignores.


class ImageFeatures(NamedTuple):
    """The image encoder's output for one frame."""

    coarse: Tensor  # (1, 256, S/16, S/16)
    fine: list[Tensor]  # (1, 32, S/4, S/4) and (1, 64, S/8, S/8)


class MemoryBank(NamedTuple):
    """One object's memory. Index 0 is the prompted frame; the recent frames follow, newest first."""

    frames: Tensor  # (M, N, MEMORY_DIM)
    pointers: Tensor  # (P, POINTER_DIM)

    @classmethod
    def from_prompted_frame(cls, frame: Tensor, pointer: Tensor) -> "MemoryBank":
        """Creates a memory bank with `frame` (N, MEMORY_DIM) and `pointer` (POINTER_DIM,) repeated in all slots."""
        return cls(frame.expand(MEMORY_FRAME_COUNT, -1, -1), pointer.expand(POINTER_COUNT, -1))

    def with_frame(self, frame: Tensor, pointer: Tensor) -> "MemoryBank":
        """Returns a copy with `frame` and `pointer` as the newest entries, and without the oldest unprompted ones."""
        frames = torch.cat([self.frames[:1], frame[None], self.frames[1:-1]])
        pointers = torch.cat([self.pointers[:1], pointer[None], self.pointers[1:-1]])
        return MemoryBank(frames, pointers)


def convert_mask_to_logits(mask: Tensor) -> Tensor:
    """Maps mask values in [0, 1] to the range that SAM 2 expects, [-10, 10]."""
    return mask * 20 - 10


class StreamingSam2:
    """Runs the modules of a `sam2` model for any input size, with all objects in one batch.

    Call `set_input_size` before any other method.

    Args:
        sam: The model that `load_sam` returns. It is modified in place.
        device: The device to run on.
        dtype: float32 or bfloat16, for the linear and convolutional layers.
    """

    def __init__(self, sam: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.sam = sam.to(device)
        self.device = device
        self.dtype = dtype
        self.size = 0
        self.autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
        for module in sam.modules():
            if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                module.to(dtype).to(memory_format=torch.channels_last)
        sam.image_encoder.trunk._get_pos_embed = cache(sam.image_encoder.trunk._get_pos_embed)

    def set_input_size(self, size: int) -> None:
        """Sets the input size to `size` x `size` pixels, and precomputes the position embeddings for it."""
        from sam2.modeling.sam2_utils import get_1d_sine_pe

        sam = self.sam
        self.size = size
        side = size // 16
        grid = torch.empty(1, 1, side, side, device=self.device)
        sam.sam_prompt_encoder.image_embedding_size = (side, side)
        sam.sam_prompt_encoder.input_image_size = (size, size)
        self.decoder_position_embedding = sam.sam_prompt_encoder.get_dense_pe()
        self.image_position_embedding = sam.image_encoder.neck.position_encoding(grid).flatten(2).mT
        self_attention = sam.memory_attention.layers[0].self_attn
        self.rope_rotations = self_attention.compute_cis(end_x=side, end_y=side).to(self.device)

        # SAM 2's last temporal embedding marks the prompted frame.
        temporal_embedding = sam.maskmem_tpos_enc[[-1, *range(MEMORY_FRAME_COUNT - 1)], 0]
        spatial_embedding = sam.memory_encoder.position_encoding(grid).flatten(2).mT
        self.frame_position_embedding = (spatial_embedding + temporal_embedding).to(self.dtype)

        pointer_ages = torch.tensor([POINTER_COUNT, *range(1, POINTER_COUNT)], device=self.device)
        age_embedding = get_1d_sine_pe(pointer_ages / (TRAINED_POINTER_COUNT - 1), POINTER_DIM)
        age_embedding = sam.obj_ptr_tpos_proj(age_embedding.to(self.dtype))
        self.pointer_position_embedding = age_embedding.repeat_interleave(POINTER_DIM // MEMORY_DIM, 0)

    def encode_image(self, image: np.ndarray) -> ImageFeatures:
        """Runs the image encoder on a (height, width, 3) uint8 RGB `image`."""
        pixels = torch.tensor(np.ascontiguousarray(image), device=self.device)[None].permute(0, 3, 1, 2).float()
        pixels = F.interpolate(pixels, (self.size, self.size), mode="bilinear", antialias=True)
        mean, std = pixels.new_tensor([PIXEL_MEAN, PIXEL_STD])[..., None, None]
        neck = self.sam.image_encoder.neck.convs
        decoder = self.sam.sam_mask_decoder
        with self.autocast():
            stride_4, stride_8, stride_16, stride_32 = self.sam.image_encoder.trunk((pixels - mean) / std)
            coarse = neck[1](stride_16) + F.interpolate(neck[0](stride_32), scale_factor=2.0)
            fine = [decoder.conv_s0(neck[3](stride_4)), decoder.conv_s1(neck[2](stride_8))]
        return ImageFeatures(coarse, fine)

    def segment_object(
        self, features: ImageFeatures, points: np.ndarray, labels: Sequence[int], prior_logits: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Predicts candidate masks for one object from prompts.

        Args:
            features: The encoded frame.
            points: (point_count, 2) normalized coordinates (x, y) in [0, 1].
            labels: SAM 2's label for each point.
            prior_logits: (S/4, S/4) logits of an earlier mask, if any.

        Returns:
            Logits (K, S/4, S/4), predicted IoUs (K,) and object pointers (K, POINTER_DIM).
            K is 3 for a single point without `prior_logits`, which is ambiguous, and otherwise 1.
        """
        point_batch = torch.tensor(np.float32(points * self.size - 0.5), device=self.device)[None]
        label_batch = torch.tensor(labels, device=self.device)[None]
        is_ambiguous = len(labels) == 1 and prior_logits is None
        if prior_logits is not None:
            prior_logits = prior_logits.clamp(-MAX_LOGIT, MAX_LOGIT)[None, None]
        with self.autocast():
            image_tokens = features.coarse + self.sam.no_mem_embed.view(1, -1, 1, 1)
            logits, predicted_ious, output_tokens, _ = self._decode_masks(
                image_tokens, features.fine, point_batch, label_batch, prior_logits, multimask_output=is_ambiguous
            )
            return logits[0].float(), predicted_ious[0].float(), self.sam.obj_ptr_proj(output_tokens[0])

    def track_objects(self, features: ImageFeatures, memory_banks: Sequence[MemoryBank]) -> tuple[Tensor, Tensor]:
        """Finds the object of each memory bank in a frame. Returns logits (B, S/4, S/4) and (B, POINTER_DIM)."""
        object_count = len(memory_banks)
        object_indices = torch.arange(object_count, device=self.device)
        padding_points = torch.zeros(object_count, 1, 2, device=self.device)
        padding_labels = torch.full((object_count, 1), PADDING_LABEL, device=self.device)
        with self.autocast():
            frames = torch.stack([memory_bank.frames for memory_bank in memory_banks])
            pointers = torch.stack([memory_bank.pointers for memory_bank in memory_banks])
            image_tokens = self._attend_to_memory(features.coarse, frames, pointers)
            logits, predicted_ious, output_tokens, visibility_logits = self._decode_masks(
                image_tokens, features.fine, padding_points, padding_labels, None, multimask_output=True
            )
            best_indices = predicted_ious.argmax(1)
            logits = logits[object_indices, best_indices].float()
            logits = logits.where(visibility_logits[..., None] > 0, -MAX_LOGIT)
            return logits, self.sam.obj_ptr_proj(output_tokens[object_indices, best_indices])

    def encode_memory(self, features: ImageFeatures, masks: Tensor) -> Tensor:
        """Encodes `masks` (B, height, width), with values in [0, 1], as memory frames (B, N, MEMORY_DIM)."""
        logits = convert_mask_to_logits(F.interpolate(masks[:, None], (self.size, self.size), mode="bilinear"))
        encoder = self.sam.memory_encoder
        with self.autocast():
            x = encoder.fuser(encoder.pix_feat_proj(features.coarse) + encoder.mask_downsampler(logits))
            return encoder.out_proj(x).flatten(2).mT

    def _apply_rope(self, x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.rope_rotations).flatten(-2).to(x.dtype)

    def _attend_to_memory(self, coarse_features: Tensor, frames: Tensor, pointers: Tensor) -> Tensor:
        """SAM 2's memory attention over `frames` (B, M, N, MEMORY_DIM) and `pointers` (B, P, POINTER_DIM).

        Two changes save time and keep the result: the first self-attention runs once for all objects, and the values
        are projected after the weighted sum. Returns (B, 256, S/16, S/16).
        """
        pointers = pointers.reshape(len(pointers), -1, MEMORY_DIM)
        memory_values = torch.cat([frames.flatten(1, 2), pointers], 1)[:, None]
        frames = frames + self.frame_position_embedding
        pointers = pointers + self.pointer_position_embedding
        x = coarse_features.flatten(2).mT + 0.1 * self.image_position_embedding
        x = x[:, None]  # One attention head.
        for layer in self.sam.memory_attention.layers:
            attention = layer.self_attn
            normalized = layer.norm1(x)
            queries = self._apply_rope(attention.q_proj(normalized))
            keys = self._apply_rope(attention.k_proj(normalized))
            x = x + attention.out_proj(compute_attention(queries, keys, attention.v_proj(normalized)))

            attention = layer.cross_attn_image
            frame_keys = self._apply_rope(attention.k_proj(frames)).flatten(1, 2)
            keys = torch.cat([frame_keys, attention.k_proj(pointers)], 1)[:, None]
            queries = self._apply_rope(attention.q_proj(layer.norm2(x))).expand(len(keys), -1, -1, -1)
            x = x + attention.out_proj(attention.v_proj(compute_attention(queries, keys, memory_values)))

            x = x + layer.linear2(layer.linear1(layer.norm3(x)).relu_())
        return self.sam.memory_attention.norm(x)[:, 0].mT.unflatten(2, coarse_features.shape[2:])

    def _decode_masks(
        self,
        image_tokens: Tensor,
        fine_features: list[Tensor],
        points: Tensor,
        labels: Tensor,
        prior_logits: Tensor | None,
        multimask_output: bool,
    ) -> Any:
        """Returns logits (B, K, S/4, S/4), predicted IoUs (B, K), output tokens (B, K, 256) and visibility logits."""
        sparse_embeddings, dense_embeddings = self.sam.sam_prompt_encoder((points, labels), None, prior_logits)
        return self.sam.sam_mask_decoder(
            image_embeddings=image_tokens,
            image_pe=self.decoder_position_embedding,
            sparse_prompt_embeddings=sparse_embeddings,
            dense_prompt_embeddings=dense_embeddings,
            multimask_output=multimask_output,
            repeat_image=False,
            high_res_features=fine_features,
        )
