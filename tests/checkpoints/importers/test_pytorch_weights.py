"""Which files supply a PyTorch checkpoint's weights: a single file, shards or a PEFT adapter."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.common import compute_max_error, load_external_policy
from support.external_checkpoints import (
    ACTION_TOLERANCE,
    HEAD_NAME,
    TENSOR_PREFIX,
    edit_tensors,
    read_orbax_arrays,
    write_orbax_arrays,
)

from dvla import UserError


def test_single_file_takes_precedence(lerobot_directory, openpi_directory):
    stale_tensors = {name: tensor / 2 for name, tensor in load_file(lerobot_directory / "model.safetensors").items()}
    save_file(stale_tensors, lerobot_directory / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(stale_tensors, "model-00001-of-00001.safetensors")}
    (lerobot_directory / "model.safetensors.index.json").write_text(json.dumps(index))
    (lerobot_directory / "adapter_config.json").write_text("{}")  # config.json has use_peft=false.
    assert compute_max_error(load_external_policy(lerobot_directory), "lerobot", [2]) < ACTION_TOLERANCE

    write_orbax_arrays(openpi_directory, {path: array / 2 for path, array in read_orbax_arrays().items()})
    shutil.copy(lerobot_directory / "model.safetensors", openpi_directory)
    assert compute_max_error(load_external_policy(openpi_directory), "openpi_jax", [2]) < ACTION_TOLERANCE


def test_checkpoint_with_only_dcp_shards_names_the_converter(lerobot_directory):
    (lerobot_directory / "model.safetensors").unlink()
    (lerobot_directory / "pytorch_model_fsdp_0").mkdir()
    with pytest.raises(UserError, match=r"DCP.*lerobot-convert-dcp"):
        load_external_policy(lerobot_directory)


def test_shards_with_an_untied_head_load(lerobot_directory):
    tensors = load_file(lerobot_directory / "model.safetensors") | {HEAD_NAME: torch.zeros(448, 64)}
    weight_map = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for filename in set(weight_map.values()):
        shard = {name: tensor for name, tensor in tensors.items() if weight_map[name] == filename}
        save_file(shard, lerobot_directory / filename)
    (lerobot_directory / "model.safetensors").unlink()
    (lerobot_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert compute_max_error(load_external_policy(lerobot_directory), "lerobot") < ACTION_TOLERANCE

    (lerobot_directory / "model-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model-1\.safetensors"):
        load_external_policy(lerobot_directory)


def test_peft_adapter_is_merged(lerobot_directory, tmp_path):
    """Removes from the base model what the adapter adds back: a LoRA update, and a bias that was trained in full."""
    adapter_directory = tmp_path / "adapter"
    shutil.copytree(lerobot_directory, adapter_directory, ignore=shutil.ignore_patterns("model.safetensors"))
    module_name = TENSOR_PREFIX + "gemma_expert.model.layers.1.self_attn.v_proj"
    bias_name = "model.state_proj.bias"
    rank = 4
    alpha = 8
    lora_a = torch.randn(rank, 32) / 4
    lora_b = torch.randn(16, rank) / 4
    with edit_tensors(lerobot_directory / "model.safetensors") as tensors:
        original_bias = tensors[bias_name].clone()
        tensors[bias_name].zero_()
        tensors[f"{module_name}.weight"] -= alpha / rank * lora_b @ lora_a
    adapter_tensors = {
        f"base_model.model.{module_name}.lora_A.weight": lora_a,
        f"base_model.model.{module_name}.lora_B.weight": lora_b,
        f"base_model.model.{bias_name}": original_bias,
    }
    save_file(adapter_tensors, adapter_directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "base_model_name_or_path": str(lerobot_directory)}
    (adapter_directory / "adapter_config.json").write_text(json.dumps(config))
    assert compute_max_error(load_external_policy(adapter_directory), "lerobot") < ACTION_TOLERANCE
