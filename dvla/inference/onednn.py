"""bf16 linear layers for CPU inference, with weights prepacked for oneDNN and the activation fused into the product."""

from typing import Any

import torch
from torch import Tensor, nn

from dvla.model.layers import GatedLinear, GeluLinear

PACKABLE_TYPES = (nn.Linear, GeluLinear, GatedLinear)  # exact types: any other subclass computes something else

# oneDNN's post-ops, as (name, scalars, algorithm).
NO_ACTIVATION = ("none", (), "")
GELU_ACTIVATION = ("gelu", (), "tanh")

MALLOC_THRESHOLD_BYTES = 2**25 - 2**16  # just under the 32 MiB limit of glibc's dynamic mmap threshold


class PackedLinear(nn.Module):
    """Computes the same as `linear`, a bf16 layer of one of `PACKABLE_TYPES`, and has the same state dict."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.is_gated = isinstance(linear, GatedLinear)
        self.activation = GELU_ACTIVATION if isinstance(linear, GeluLinear | GatedLinear) else NO_ACTIVATION
        self.bias = linear.bias
        weights = linear.weight.chunk(2 if self.is_gated else 1)
        self.packed_weights = [torch.ops.mkldnn._reorder_linear_weight(weight, None) for weight in weights]

    def forward(self, x: Tensor) -> Tensor:
        x = x.bfloat16()
        output = torch.ops.mkldnn._linear_pointwise.default(x, self.packed_weights[0], self.bias, *self.activation)
        if self.is_gated:
            return torch.ops.mkldnn._linear_pointwise.binary(x, output, self.packed_weights[1], None, "mul")
        return output

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = torch.cat([weight.to_dense() for weight in self.packed_weights])
        super()._save_to_state_dict(destination, prefix, keep_vars)


def pack_linears(model: nn.Module) -> None:
    """Replaces each bf16 linear layer of `model` with a `PackedLinear`."""
    # glibc retains free memory up to twice the largest block that it has seen freed. With a lower threshold, it
    # returns the MLP's activations to the system after each layer and faults them back in, which costs 5% of a chunk.
    torch.empty(MALLOC_THRESHOLD_BYTES, dtype=torch.uint8)
    # The list holds names and not modules, so each original weight is freed as soon as it is packed.
    names = [name for name, module in model.named_modules() if type(module) in PACKABLE_TYPES]
    for name in names:
        linear = model.get_submodule(name)
        if isinstance(linear, nn.Linear) and linear.weight.dtype == torch.bfloat16:
            model.set_submodule(name, PackedLinear(linear))
