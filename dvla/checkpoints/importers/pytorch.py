"""Opens the weights of a PyTorch checkpoint: one safetensors file, shards, or a PEFT adapter on a base model."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dvla.checkpoints import layout
from dvla.checkpoints.checkpoint import LazyTensor
from dvla.checkpoints.importers.weight_mapping import normalize_key
from dvla.checkpoints.sources import find_checkpoint
from dvla.checkpoints.storage import open_tensors
from dvla.errors import UserError
from dvla.utils.file_io import read_json

ADAPTER_PREFIX = "base_model.model."  # of each tensor name in a PEFT adapter
UNSUPPORTED_ADAPTER_OPTIONS = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out")


def open_weights(directory: Path, source_config: dict[str, Any]) -> dict[str, LazyTensor]:
    """Returns the unread tensors by canonical name, with any adapter merged.

    If the config.json content `source_config` has LeRobot's use_peft=false, an adapter beside full weights is ignored.
    """
    has_adapter = (directory / layout.ADAPTER_CONFIG_FILENAME).is_file()
    is_adapter_stale = source_config.get("use_peft") is False and (directory / layout.WEIGHTS_FILENAME).is_file()
    if has_adapter and not is_adapter_stale:
        return _open_adapted_weights(directory)
    return _open_full_weights(directory)


def _open_files(paths: list[Path], name_prefix: str = "") -> dict[str, LazyTensor]:
    """Returns the tensors of all `paths` by canonical name, after removing `name_prefix`."""
    tensors: dict[str, LazyTensor] = {}
    for path in paths:
        for tensor in open_tensors(path).values():
            name = normalize_key(tensor.name.removeprefix(name_prefix))
            if name in tensors:
                raise UserError(
                    f"the checkpoint has both {tensors[name].name} and {tensor.name}; pass one with each tensor once"
                )
            tensors[name] = tensor
    return tensors


def _open_full_weights(directory: Path) -> dict[str, LazyTensor]:
    """The single file takes precedence over shards, as in LeRobot, openpi and transformers."""
    weights_path = directory / layout.WEIGHTS_FILENAME
    index_path = directory / layout.SHARD_INDEX_FILENAME
    if not weights_path.is_file():
        if index_path.is_file():
            shard_names = sorted(set(read_json(index_path)["weight_map"].values()))
            return _open_files([directory / name for name in shard_names])
        if (directory / layout.DCP_DIRECTORY).is_dir():
            raise UserError(layout.describe_dcp_error(directory))
    return _open_files([weights_path])


def _open_adapted_weights(directory: Path) -> dict[str, LazyTensor]:
    """Merges a PEFT adapter, as LeRobot saves it, into the base model that it names."""
    adapter_config = read_json(directory / layout.ADAPTER_CONFIG_FILENAME)
    peft_type = adapter_config["peft_type"]
    unsupported_options = [key for key in UNSUPPORTED_ADAPTER_OPTIONS if adapter_config.get(key)]
    if peft_type != "LORA" or unsupported_options:
        raise UserError(
            f"{directory} is not a plain LoRA ({unsupported_options or peft_type}); merge it with PEFT first"
        )
    base_directory = find_checkpoint(adapter_config["base_model_name_or_path"] or "(the adapter names no base model)")
    tensors = _open_full_weights(base_directory)
    adapter_tensors = _open_files([directory / layout.ADAPTER_WEIGHTS_FILENAME], ADAPTER_PREFIX)
    rank_exponent = 0.5 if adapter_config.get("use_rslora") else 1
    scale = adapter_config["lora_alpha"] / adapter_config["r"] ** rank_exponent

    for name, weight in tensors.items():
        lora_a_name = name.removesuffix("weight") + "lora_A.weight"
        lora_b_name = name.removesuffix("weight") + "lora_B.weight"
        if lora_a_name not in adapter_tensors or lora_b_name not in adapter_tensors:
            continue
        lora_a = adapter_tensors[lora_a_name]
        lora_b = adapter_tensors[lora_b_name]
        if (lora_b.shape[0], *lora_a.shape[1:]) == weight.shape:
            tensors[name] = weight._replace(read=partial(_read_merged_weight, weight, lora_a, lora_b, scale))
            del adapter_tensors[lora_a_name]
            del adapter_tensors[lora_b_name]
    # The rest are modules that were trained in full. `convert_weights` rejects anything else as unknown.
    return tensors | adapter_tensors


def _read_merged_weight(
    weight: LazyTensor, lora_a: LazyTensor, lora_b: LazyTensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """Returns weight + scale * lora_b @ lora_a, computed in float32."""
    merged = weight.read(torch.float32)
    merged.addmm_(lora_b.read(torch.float32), lora_a.read(torch.float32), alpha=scale)
    return merged.to(dtype)
