"""Opens the weights of openpi's JAX checkpoints, which are Orbax stores, without JAX.

An array holds all layers of a tower, stacked on axis 0, and its kernels are (in, out). The tables here give each array
its canonical names (see weight_mapping.py), and the transform from one layer of it to PyTorch's layout, (out, in).
"""

import itertools
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvla.checkpoints.checkpoint import LazyTensor
from dvla.checkpoints.layout import ORBAX_METADATA_FILENAME
from dvla.errors import MissingDependencyError, UserError, format_install_hint
from dvla.model.config import validate_size
from dvla.utils.file_io import read_json

type Transform = Callable[[Tensor], Tensor]
type StoredArray = Any  # a tensorstore.TensorStore; the package is optional


def _keep_layout(x: Tensor) -> Tensor:
    return x


def _flatten_siglip_qkv(x: Tensor) -> Tensor:
    """(width, heads, head_dim) to (out, in)."""
    return x.flatten(1).T


def _flatten_gemma_qkv(x: Tensor) -> Tensor:
    """(heads, width, head_dim) to (out, in)."""
    return x.mT.flatten(0, 1)


def _flatten_attention_output(x: Tensor) -> Tensor:
    """(heads, head_dim, width) to (out, in)."""
    return x.flatten(0, 1).T


VISION_PREFIX = "PaliGemma/img/"
VISION_BLOCK_PREFIX = VISION_PREFIX + "Transformer/encoderblock/"
VISION_ATTENTION_PREFIX = VISION_BLOCK_PREFIX + "MultiHeadDotProductAttention_0/"
GEMMA_PREFIX = "PaliGemma/llm/"

# Modules with a scale and a bias, and their canonical names.
LAYER_NORMS = {
    VISION_PREFIX + "Transformer/encoder_norm": "vision.post_layernorm",
    VISION_BLOCK_PREFIX + "LayerNorm_0": "vision.layers.{layer}.layer_norm1",
    VISION_BLOCK_PREFIX + "LayerNorm_1": "vision.layers.{layer}.layer_norm2",
}
# Modules with a kernel and a bias, their canonical names, and the kernel's transform.
LINEARS: dict[str, tuple[str, Transform]] = {
    VISION_PREFIX + "embedding": ("vision.patch_embedding", lambda x: x.permute(3, 2, 0, 1)),
    VISION_PREFIX + "head": ("projector", torch.t),
    VISION_BLOCK_PREFIX + "MlpBlock_0/Dense_0": ("vision.layers.{layer}.mlp.fc1", torch.t),
    VISION_BLOCK_PREFIX + "MlpBlock_0/Dense_1": ("vision.layers.{layer}.mlp.fc2", torch.t),
    VISION_ATTENTION_PREFIX + "query": ("vision.layers.{layer}.self_attn.q_proj", _flatten_siglip_qkv),
    VISION_ATTENTION_PREFIX + "key": ("vision.layers.{layer}.self_attn.k_proj", _flatten_siglip_qkv),
    VISION_ATTENTION_PREFIX + "value": ("vision.layers.{layer}.self_attn.v_proj", _flatten_siglip_qkv),
    VISION_ATTENTION_PREFIX + "out": ("vision.layers.{layer}.self_attn.out_proj", _flatten_attention_output),
    "state_proj": ("state_proj", torch.t),
    "action_in_proj": ("action_in_proj", torch.t),
    "action_time_mlp_in": ("action_time_mlp_in", torch.t),
    "action_time_mlp_out": ("action_time_mlp_out", torch.t),
    "action_out_proj": ("action_out_proj", torch.t),
}
# The arrays of each Gemma tower, and the modules whose weights they hold.
GEMMA_ARRAYS: dict[str, dict[str, Transform]] = {
    "final_norm{suffix}/scale": {"norm": _keep_layout},
    "layers/pre_attention_norm{suffix}/scale": {"layers.{layer}.input_layernorm": _keep_layout},
    "layers/pre_ffw_norm{suffix}/scale": {"layers.{layer}.post_attention_layernorm": _keep_layout},
    "layers/attn/q_einsum{suffix}/w": {"layers.{layer}.self_attn.q_proj": _flatten_gemma_qkv},
    "layers/attn/kv_einsum{suffix}/w": {
        "layers.{layer}.self_attn.k_proj": lambda x: _flatten_gemma_qkv(x[0]),
        "layers.{layer}.self_attn.v_proj": lambda x: _flatten_gemma_qkv(x[1]),
    },
    "layers/attn/attn_vec_einsum{suffix}/w": {"layers.{layer}.self_attn.o_proj": _flatten_attention_output},
    "layers/mlp{suffix}/gating_einsum": {
        "layers.{layer}.mlp.gate_proj": lambda x: x[0].T,
        "layers.{layer}.mlp.up_proj": lambda x: x[1].T,
    },
    "layers/mlp{suffix}/linear": {"layers.{layer}.mlp.down_proj": torch.t},
}
SUFFIX_BY_TOWER = {"vlm": "", "expert": "_1"}


def open_arrays(directory: Path) -> dict[str, StoredArray]:
    """Returns the unread arrays of the Orbax store `directory` by path, such as "PaliGemma/img/head/kernel"."""
    try:
        import tensorstore
    except ModuleNotFoundError:
        raise MissingDependencyError(
            f"openpi's JAX checkpoints need tensorstore; {format_install_hint('convert')}"
        ) from None
    metadata = read_json(directory / ORBAX_METADATA_FILENAME)
    base_store = {"driver": "file", "path": f"{directory.resolve()}/"}
    arrays = {}
    for leaf in metadata["tree_metadata"].values():
        keys = [str(part["key"]) for part in leaf["key_metadata"]]
        path = "/".join(keys).removeprefix("params/").removesuffix("/value")
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": {"driver": "ocdbt", "base": base_store, "path": ".".join(keys)},
            # If the writer stored every chunk, a missing one means corruption, and must not read as zeros.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        try:
            arrays[path] = tensorstore.open(spec, read=True).result()
        except ValueError:
            raise UserError(
                f"{directory} is corrupt ({path} cannot be opened); copy the whole directory again"
            ) from None
    return arrays


def map_arrays(arrays: dict[str, StoredArray]) -> dict[str, LazyTensor]:
    """Returns the unread tensors by canonical name, with any LoRA merged.

    An unknown array keeps its path as its name, for `convert_weights` to reject.
    """
    remaining_arrays = dict(arrays)
    tensors: dict[str, LazyTensor] = {}
    for path, transforms in _build_array_table().items():
        if path not in remaining_arrays:
            raise UserError(f"the checkpoint lacks the tensor {path}; pass a complete, unmodified π0")
        array = remaining_arrays.pop(path)
        lora_prefix = path.removesuffix("w") if path.endswith("/w") else f"{path}_"
        lora_paths = [f"{lora_prefix}lora_a", f"{lora_prefix}lora_b"]
        lora_arrays = []
        if all(lora_path in remaining_arrays for lora_path in lora_paths):
            lora_arrays = [remaining_arrays.pop(lora_path) for lora_path in lora_paths]
        tensors |= _split_array(path, transforms, array, lora_arrays)
    for path, array in remaining_arrays.items():
        tensors[path] = LazyTensor(path, array.shape, partial(_read_array, array, path))
    return tensors


def _build_array_table() -> dict[str, dict[str, Transform]]:
    """Returns, for each array's path, the canonical name and the transform of each tensor that it holds."""
    table: dict[str, dict[str, Transform]] = {
        VISION_PREFIX + "pos_embedding": {"vision.position_embedding.weight": lambda x: x[0]},
        GEMMA_PREFIX + "embedder/input_embedding": {"vlm.embed_tokens.weight": _keep_layout},
    }
    for path, name in LAYER_NORMS.items():
        table[f"{path}/scale"] = {f"{name}.weight": _keep_layout}
        table[f"{path}/bias"] = {f"{name}.bias": torch.flatten}
    for path, (name, transform) in LINEARS.items():
        table[f"{path}/kernel"] = {f"{name}.weight": transform}
        table[f"{path}/bias"] = {f"{name}.bias": torch.flatten}
    for tower, suffix in SUFFIX_BY_TOWER.items():
        for path_template, transforms in GEMMA_ARRAYS.items():
            path = GEMMA_PREFIX + path_template.format(suffix=suffix)
            table[path] = {f"{tower}.{name}.weight": transform for name, transform in transforms.items()}
    return table


def _split_array(
    path: str, transforms: dict[str, Transform], array: StoredArray, lora_arrays: list[StoredArray]
) -> dict[str, LazyTensor]:
    """Returns a tensor for each of `transforms` and each layer of `array`, with its LoRA factors merged, if any.

    The arrays are read once, with the first of the tensors, and freed with the last.
    """
    is_stacked = any("{layer}" in name for name in transforms)

    @cache
    def read_arrays(dtype: torch.dtype) -> list[Tensor]:
        weight = _read_array(array, path, dtype)
        lora_factors = [_read_array(lora_array, path, torch.float32) for lora_array in lora_arrays]
        return [weight, *lora_factors]

    def extract_tensor(values: list[Tensor], transform: Transform, layer_index: int) -> Tensor:
        if is_stacked:
            values = [value[layer_index] for value in values]
        weight = _merge_lora(path, *values) if lora_arrays else values[0]
        return transform(weight)

    def read_tensor(transform: Transform, layer_index: int, dtype: torch.dtype) -> Tensor:
        return extract_tensor(read_arrays(dtype), transform, layer_index).to(dtype, copy=True).contiguous()

    # The same steps on meta tensors give each shape without reading anything.
    meta_values = [torch.empty(stored.shape, device="meta") for stored in (array, *lora_arrays)]
    tensors = {}
    try:
        layer_count = len(meta_values[0]) if is_stacked else 1
        validate_size("depth", layer_count)
        for name, transform in transforms.items():
            for layer_index in range(layer_count):
                shape = tuple(extract_tensor(meta_values, transform, layer_index).shape)
                read = partial(read_tensor, transform, layer_index)
                tensors[name.format(layer=layer_index)] = LazyTensor(path, shape, read)
    except (RuntimeError, IndexError, TypeError):
        shapes = " with LoRA ".join(str(tuple(value.shape)) for value in meta_values)
        raise UserError(f"the checkpoint has a shape mismatch in {path} {shapes}; pass an unmodified π0") from None
    return tensors


def _merge_lora(path: str, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    """openpi's LoRA has scale 1. In the attention's output projection, its einsum sums `lora_b` over the heads."""
    if "attn_vec" in path:
        lora_b = lora_b.sum(-3, keepdim=True)
    return weight + lora_a @ lora_b


def _read_array(array: StoredArray, path: str, dtype: torch.dtype) -> Tensor:
    """Reads one stored chunk at a time, because the largest array takes 4.8 GB in float32."""
    tensor = torch.empty(array.shape, dtype=dtype)
    chunk_shape = array.chunk_layout.read_chunk.shape or ()
    slices_by_axis = []
    for size, chunk_size in zip(array.shape, chunk_shape, strict=True):
        slices_by_axis.append([slice(start, min(start + chunk_size, size)) for start in range(0, size, chunk_size)])
    dtype_name = "bfloat16" if dtype == torch.bfloat16 else "float32"
    for chunk_slices in itertools.product(*slices_by_axis):
        try:
            chunk = array[chunk_slices].astype(dtype_name).read().result()
        except ValueError:
            raise UserError(
                f"the checkpoint is corrupt ({path} cannot be read); copy the whole directory again"
            ) from None
        tensor[chunk_slices] = torch.from_numpy(chunk.view(np.uint8)).view(dtype)  # from_numpy rejects bfloat16.
        del chunk  # Frees it before the next one is read.
    return tensor
