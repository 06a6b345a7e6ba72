"""Missing, unknown and mismatched tensors are rejected by name."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.common import DATA_DIRECTORY, load_external_policy
from support.external_checkpoints import EMBEDDING_NAME, HEAD_NAME, TENSOR_PREFIX, edit_tensors, rename_tensors

from dvla import UserError


def test_every_missing_or_mismatched_tensor_is_named(lerobot_directory):
    weights_path = lerobot_directory / "model.safetensors"
    tensors = load_file(DATA_DIRECTORY / "lerobot/model.safetensors")
    skipped_substrings = ("lm_head", "layers.1", "position", EMBEDDING_NAME)
    for name in tensors:
        if any(substring in name for substring in skipped_substrings):
            continue
        save_file({key: tensor for key, tensor in tensors.items() if key != name}, weights_path)
        canonical_suffix = ".".join(name.split(".")[-2:]).replace("linear", "")
        with pytest.raises(UserError, match=rf"lacks the tensor \S*{canonical_suffix}"):
            load_external_policy(lerobot_directory)

        save_file(tensors | {name: tensors[name][:-1]}, weights_path)
        with pytest.raises(UserError, match=f"shape mismatch in {name}"):
            load_external_policy(lerobot_directory)


def add_partial_layer(tensors):
    tensors[TENSOR_PREFIX + "gemma_expert.model.layers.3.mlp.up_proj.weight"] = torch.ones(56, 32)


def remove_embedding(tensors):
    del tensors[HEAD_NAME]
    del tensors[EMBEDDING_NAME]


def remove_expert(tensors):
    for name in list(tensors):
        if ".paligemma." not in name:
            del tensors[name]


@pytest.mark.parametrize(
    ("modify_tensors", "message"),
    [
        (lambda tensors: tensors.update({"model.extra.weight": torch.ones(1)}), "unknown tensor model.extra.weight"),
        (add_partial_layer, "unknown.*layers.3"),
        (lambda tensors: tensors.update({"state_proj.bias": torch.ones(32)}), "both"),
        (remove_embedding, "lacks the tensor vlm.embed_tokens"),
        (lambda tensors: rename_tensors(tensors, "action_time_mlp", "time_mlp"), "is π0.5"),
        (remove_expert, "is π0-FAST"),
    ],
)
def test_invalid_tensors_are_rejected(lerobot_directory, modify_tensors, message):
    with edit_tensors(lerobot_directory / "model.safetensors") as tensors:
        modify_tensors(tensors)
    with pytest.raises(UserError, match=message):
        load_external_policy(lerobot_directory)
