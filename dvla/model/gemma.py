"""Gemma, used for both the vision-language model (VLM) and the action expert.

π0's sequence has three segments: prefix, state and actions. Each attends to itself and to the earlier ones. A segment
therefore runs alone against a cache of the earlier keys and values, and needs an attention mask only for padding.

Axes: B samples, G noise samples (they share the cache, but do not attend to each other), T new tokens,
S attended tokens, W width, H query heads, D head size.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dvla.model.config import TransformerConfig
from dvla.model.layers import GatedLinear, RMSNorm, compute_attention

ROPE_BASE = 10_000


class PositionInfo(NamedTuple):
    """The RoPE tables and the attention mask of a segment."""

    cos: Tensor  # (B, 1, T, 1, D)
    sin: Tensor  # (B, 1, T, 1, D), with the first half of D negated
    attention_mask: Tensor | None  # (B, 1, 1, S); None without padding

    @classmethod
    def from_positions(cls, positions: Tensor, head_dim: int, token_mask: Tensor | None) -> "PositionInfo":
        """Builds the tables of a whole sequence from `positions` (B, T). `token_mask` (B, T) is false for padding."""
        exponents = torch.arange(0, head_dim, 2, device=positions.device, dtype=torch.float32)
        angles = positions[:, None, :, None, None] * ROPE_BASE ** (-exponents / head_dim)
        cos = angles.cos()
        sin = angles.sin()
        attention_mask = None if token_mask is None else token_mask[:, None, None]
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), attention_mask)

    def get_segment(self, start: int, end: int) -> "PositionInfo":
        """Returns the tables of tokens `start` to `end`, which attend to tokens 0 to `end`."""
        attention_mask = None if self.attention_mask is None else self.attention_mask[..., :end]
        return PositionInfo(self.cos[:, :, start:end], self.sin[:, :, start:end], attention_mask)

    def apply_rope(self, x: Tensor) -> Tensor:
        """Rotates `x` (B, G, T, heads, D) in float32. Dimension j pairs with j + D/2."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin).to(x.dtype)


class KVCache(NamedTuple):
    """One layer's keys (after RoPE) and values."""

    keys: Tensor  # (B, 1 or G, S, D)
    values: Tensor  # (B, 1 or G, S, D)
    is_preallocated: bool = False  # whether the last positions are reserved for `update` to overwrite

    def preallocate(self, token_count: int) -> "KVCache":
        """Returns a copy that reserves `token_count` positions, so that repeated updates copy no earlier token."""
        padding = (0, 0, 0, token_count)
        return KVCache(F.pad(self.keys, padding), F.pad(self.values, padding), is_preallocated=True)

    def update(self, keys: Tensor, values: Tensor) -> "KVCache":
        """Returns the cache followed by `keys` and `values` (B, G, T, D). Only a preallocated cache is modified."""
        _, group_count, token_count, _ = keys.shape
        if self.is_preallocated:
            self.keys[:, :, -token_count:] = keys
            self.values[:, :, -token_count:] = values
            return self
        keys = torch.cat([self.keys.expand(-1, group_count, -1, -1), keys], 2)
        values = torch.cat([self.values.expand(-1, group_count, -1, -1), values], 2)
        return KVCache(keys, values)


class GemmaBlock(nn.Module):
    """A transformer layer with one key-value head. With `kv_only`, it has only the key and value projections."""

    def __init__(self, config: TransformerConfig, kv_only: bool) -> None:
        super().__init__()
        self.head_count = 0 if kv_only else config.heads
        self.head_dim = config.head_dim
        self.attention_norm = RMSNorm(config.width)
        self.qkv = nn.Linear(config.width, (self.head_count + 2) * config.head_dim, bias=False)
        if not kv_only:
            self.out = nn.Linear(config.heads * config.head_dim, config.width, bias=False)
            self.mlp_norm = RMSNorm(config.width)
            self.gate_up = GatedLinear(config.width, 2 * config.mlp, bias=False)
            self.down = nn.Linear(config.mlp, config.width, bias=False)

    def forward(
        self, x: Tensor, positions: PositionInfo, kv_cache: KVCache | None, kv_only: bool
    ) -> tuple[Tensor, KVCache]:
        leading_shape = x.shape[:3]
        qkv = self.qkv(self.attention_norm(x)).view(*leading_shape, -1, self.head_dim)
        rotated = positions.apply_rope(qkv[..., :-1, :])
        keys = rotated[..., -1, :]
        values = qkv[..., -1, :]
        kv_cache = KVCache(keys, values) if kv_cache is None else kv_cache.update(keys, values)
        if kv_only:
            return x, kv_cache
        queries = rotated[..., :-1, :].flatten(2, 3)  # With one key head, the H query heads are just more rows.
        attended = compute_attention(queries, kv_cache.keys, kv_cache.values, positions.attention_mask)
        x = x + self.out(attended.reshape(*leading_shape, -1))
        x = x + self.down(self.gate_up(self.mlp_norm(x)))
        return x, kv_cache


class Gemma(nn.Module):
    """A stack of blocks. With `kv_only`, the last has only the weights that its keys and values need."""

    def __init__(self, config: TransformerConfig, kv_only: bool = False) -> None:
        super().__init__()
        last_index = config.depth - 1
        self.blocks = nn.ModuleList(GemmaBlock(config, kv_only and i == last_index) for i in range(config.depth))

    def forward(
        self, x: Tensor, positions: PositionInfo, kv_caches: list[KVCache] | None = None, kv_only: bool = False
    ) -> tuple[Tensor, list[KVCache]]:
        """Runs one segment.

        Args:
            x: The segment's tokens, (B, G, T, W).
            positions: The segment's RoPE tables and attention mask.
            kv_caches: Each layer's cache of the earlier segments, or None for the first segment.
            kv_only: Skips the last layer's attention and MLP, for a caller that needs only the caches.

        Returns:
            The output tokens (B, G, T, W), and each layer's cache including this segment.
        """
        updated_caches = []
        for index, block in enumerate(self.blocks):
            is_last = index == len(self.blocks) - 1
            x, kv_cache = block(x, positions, kv_caches[index] if kv_caches else None, kv_only and is_last)
            updated_caches.append(kv_cache)
        return x, updated_caches
