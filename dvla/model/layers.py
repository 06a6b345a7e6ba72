"""Layers shared by the vision and language towers. GELU is always the tanh approximation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention.

    Args:
        queries: (..., T, D).
        keys: (..., S, D).
        values: (..., S, E).
        attention_mask: Bool, broadcastable to (..., T, S); false where a key is ignored.

    Returns:
        (..., T, E).
    """
    if not (queries.is_cpu and queries.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(queries, keys, values, attention_mask)
    # On the CPU in bf16, PyTorch's fused kernel is several times slower than plain products.
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    if attention_mask is not None:
        scores = scores.masked_fill(~attention_mask, -torch.inf)
    return scores.softmax(-1) @ values


class LayerNorm(nn.LayerNorm):
    """Computes in float32, even where FSDP has gathered its weights in bf16."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)


class RMSNorm(nn.Module):
    """Gemma's norm, in float32. `weight` is the gain's offset from 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), 1e-6)


class Float32Linear(nn.Linear):
    """A linear layer that autocast leaves in float32."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class GeluLinear(nn.Linear):
    """A linear layer followed by GELU."""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(super().forward(input), approximate="tanh")


class GatedLinear(nn.Linear):
    """GeGLU: the GELU of the first half of the outputs multiplies the second half."""

    def forward(self, input: Tensor) -> Tensor:
        gate, up = super().forward(input).chunk(2, -1)
        return F.gelu(gate, approximate="tanh") * up
