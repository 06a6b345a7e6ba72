"""Selects the fastest way to run the network on a device."""

from functools import partial

import torch
from torch import Tensor

from dvla import ops
from dvla.inference.compilation import compile_blocks
from dvla.inference.cuda_graphs import CudaGraphRunner, SampleFn
from dvla.inference.onednn import pack_linears
from dvla.model.deictic_vla import DeicticVLA, ModelInputs
from dvla.utils.device import supports_bfloat16


def prepare_for_inference(
    model: DeicticVLA, device: torch.device, dtype: torch.dtype, compile: bool | None
) -> SampleFn:
    """Moves, casts and optimizes `model` in place. It replaces one weight at a time, and writes to none.

    Args:
        model: The network.
        device: The device to run on.
        dtype: float32 or bfloat16, for the large matrices and their products.
        compile: True compiles the blocks, and False runs plain PyTorch. None uses CUDA graphs on a GPU, and compiles
            there if the model's profile says so.

    Returns:
        A function from inputs and noise on `device` to normalized actions.
    """
    if device.type == "cuda":
        ops.verify_native_ops(device)
    parameter_dtypes = model.get_parameter_dtypes(dtype)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(device, parameter_dtypes[name])

    uses_gpu_defaults = compile is None and device.type == "cuda"
    is_compiled = compile or (uses_gpu_defaults and model.config.defaults.compiles_by_block)
    if is_compiled:
        compile_blocks(model)
    elif device.type == "cpu" and supports_bfloat16(device):
        pack_linears(model)

    sample_fn = partial(_sample_with_autocast, model, dtype)
    if is_compiled or uses_gpu_defaults:
        return CudaGraphRunner(model.config, sample_fn)
    return sample_fn


def _sample_with_autocast(model: DeicticVLA, dtype: torch.dtype, inputs: ModelInputs, noise: Tensor) -> Tensor:
    with torch.autocast(noise.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
        return model(inputs, noise)
