"""SigLIP's vision tower, with π0's projector.

Axes: B images, S image size, N patches, W width.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dvla.model.config import FusionPoint, ModelConfig, TransformerConfig
from dvla.model.layers import GeluLinear, LayerNorm, compute_attention

type TokenHook = Callable[[Tensor, FusionPoint], Tensor]  # returns the tokens (B, N, W) to continue with


class SiglipBlock(nn.Module):
    """A transformer layer. It calls the hook between its attention and its MLP, which are compiled separately."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.head_count = config.heads
        self.attention_norm = LayerNorm(config.width, 1e-6)
        self.mlp_norm = LayerNorm(config.width, 1e-6)
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)
        self.up = GeluLinear(config.width, config.mlp)
        self.down = nn.Linear(config.mlp, config.width)

    def apply_attention(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.head_count, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = compute_attention(queries, keys, values)
        return x + self.out(attended.transpose(1, 2).flatten(2))

    def apply_mlp(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.mlp_norm(x)))

    def forward(self, x: Tensor, hook: TokenHook, layer_index: int) -> Tensor:
        x = self.apply_attention(x)
        x = hook(x, layer_index)
        return self.apply_mlp(x)


def build_position_embedding(grid_size: int, width: int) -> Tensor:
    """Returns an initial table (grid_size², width): sinusoids of each patch's row, then of its column."""
    angles = torch.arange(grid_size)[:, None] * torch.logspace(0, -2, width // 4)
    sinusoids = torch.cat([angles.sin(), angles.cos()], 1)
    rows = sinusoids.repeat_interleave(grid_size, 0)
    columns = sinusoids.repeat(grid_size, 1)
    return 0.5 * torch.cat([rows, columns], 1)


class SigLIP(nn.Module):
    """Maps images to tokens of the VLM's width."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.vision.width
        self.patch_size = config.patch
        self.embed = nn.Linear(3 * config.patch**2, width)  # the patch convolution
        self.positions = nn.Parameter(torch.empty(config.patch_count, width))
        if not self.positions.is_meta:
            self.positions.data = build_position_embedding(config.image_size // config.patch, width)
        self.blocks = nn.ModuleList(SiglipBlock(config.vision) for _ in range(config.vision.depth))
        self.norm = LayerNorm(width, 1e-6)
        self.projector = nn.Linear(width, config.vlm.width)

    def forward(self, images: Tensor, hook: TokenHook = lambda tokens, _: tokens) -> Tensor:
        """Encodes `images` (B, 3, S, S) in [-1, 1] to (B, N, VLM width). `hook` is called at each fusion point."""
        grid = images.unflatten(2, (-1, self.patch_size)).unflatten(4, (-1, self.patch_size))
        patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        x = hook(self.embed(patches) + self.positions, "early")
        for layer_index, block in enumerate(self.blocks):
            x = block(x, hook, layer_index)
        x = hook(self.norm(x), "late")
        return self.projector(x)
