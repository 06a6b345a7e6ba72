"""Applies torch.compile to the network, for inference and for training."""

from contextlib import AbstractContextManager

import torch

from dvla.model.deictic_vla import DeicticVLA
from dvla.model.siglip import SiglipBlock


def compile_blocks(model: DeicticVLA) -> None:
    """Compiles each transformer layer of `model` in place, for static shapes.

    Identical layers share their kernels, so this takes a dozen small compilations and not one of the unrolled network.
    """
    for block in model.get_blocks().values():
        method_names = ("apply_attention", "apply_mlp") if isinstance(block, SiglipBlock) else ("forward",)
        for name in method_names:
            setattr(block, name, torch.compile(getattr(block, name), dynamic=False, fullgraph=True))


def override_recompile_limit(limit: int) -> AbstractContextManager[None]:
    """Returns a context in which a function may compile for `limit` input signatures, instead of torch's default."""
    return torch._dynamo.config.patch(recompile_limit=limit)
