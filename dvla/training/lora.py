"""Low-rank adapters (LoRA) for the transformer layers' matrices. They are merged before a policy is saved."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dvla.model.deictic_vla import DeicticVLA
from dvla.model.layers import GatedLinear, GeluLinear


class LoraLinear(nn.Linear):
    """A linear layer whose effective weight is `weight + lora_b @ lora_a`."""

    lora_a: nn.Parameter  # (rank, in_features)
    lora_b: nn.Parameter  # (out_features, rank)

    def forward(self, input: Tensor) -> Tensor:
        """Maps (..., in_features) to (..., out_features)."""
        return super().forward(input) + F.linear(F.linear(input, self.lora_a), self.lora_b)


class LoraGeluLinear(GeluLinear, LoraLinear):
    """`GeluLinear` with the adapter applied before the activation."""


class LoraGatedLinear(GatedLinear, LoraLinear):
    """`GatedLinear` with the adapter applied before the gate."""


LORA_CLASSES: dict[type, type] = {nn.Linear: LoraLinear, GeluLinear: LoraGeluLinear, GatedLinear: LoraGatedLinear}


def add_adapters(model: DeicticVLA, rank: int, frozen_dtype: torch.dtype, seed: int) -> None:
    """Freezes the transformer layers' matrices in place, and adds adapters whose output is initially zero.

    Args:
        model: The network to modify.
        rank: The rank of each adapter.
        frozen_dtype: The dtype in which the frozen matrices are kept.
        seed: The seed of the `lora_a` matrices.
    """
    generator = torch.Generator().manual_seed(seed)
    for linear in model.get_block_linears().values():
        linear.__class__ = LORA_CLASSES[type(linear)]
        linear.weight = nn.Parameter(linear.weight.to(frozen_dtype), requires_grad=False)
        std = linear.in_features**-0.5
        linear.lora_a = nn.Parameter(torch.randn(rank, linear.in_features, generator=generator) * std)
        linear.lora_b = nn.Parameter(torch.zeros(linear.out_features, rank))


def merge_adapters(weights: dict[str, Tensor]) -> None:
    """Removes each adapter from the state dictionary `weights`, and replaces its layer's matrix with their sum."""
    module_names = [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]
    for module_name in module_names:
        update = weights.pop(f"{module_name}.lora_b") @ weights.pop(f"{module_name}.lora_a")
        weights[f"{module_name}.weight"] = update.add_(weights[f"{module_name}.weight"])
