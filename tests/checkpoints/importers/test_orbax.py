"""openpi's JAX weights: the variants of an Orbax store, LoRA, and stores that must be rejected."""

import numpy as np
import pytest
import tensorstore
import torch
from support.common import DATA_DIRECTORY, compute_max_error, load_external_policy
from support.external_checkpoints import (
    ACTION_TOLERANCE,
    predict_actions,
    read_orbax_arrays,
    rename_tensors,
    write_orbax_arrays,
)

from dvla import UserError


@pytest.mark.parametrize("use_zarr3", [False, True])
def test_chunked_store_loads_in_either_precision(openpi_directory, use_zarr3):
    arrays = read_orbax_arrays()
    write_orbax_arrays(openpi_directory, arrays, use_zarr3)
    assert compute_max_error(load_external_policy(openpi_directory / "params"), "openpi_jax") < ACTION_TOLERANCE

    openpi_actions = predict_actions(load_external_policy(openpi_directory, dtype=torch.bfloat16))
    lerobot_actions = predict_actions(load_external_policy(DATA_DIRECTORY / "lerobot", dtype=torch.bfloat16))
    np.testing.assert_allclose(openpi_actions, lerobot_actions, atol=0.05)

    bfloat16_arrays = {path: array.astype(tensorstore.bfloat16.numpy_dtype) for path, array in arrays.items()}
    write_orbax_arrays(openpi_directory, bfloat16_arrays, use_zarr3)
    assert ACTION_TOLERANCE < compute_max_error(load_external_policy(openpi_directory), "openpi_jax") < 0.3


def test_depths_are_inferred_from_the_arrays(openpi_directory):
    arrays = read_orbax_arrays()
    for path, array in arrays.items():
        if "encoderblock" in path:
            arrays[path] = array[:1]
        elif "layers" in path:
            arrays[path] = array[:2]
    write_orbax_arrays(openpi_directory, arrays)
    policy = load_external_policy(openpi_directory)
    assert policy.config.vision.depth == 1
    assert policy.config.vlm.depth == 2
    assert predict_actions(policy).shape == (50, 7)


def test_lora_is_merged(openpi_directory, rng):
    """Subtracts from each weight what openpi's einsums would add back."""
    arrays = read_orbax_arrays()
    adapted_paths = [path for path in arrays if "/attn/" in path or "/mlp" in path]
    rank = 4
    for path in adapted_paths:
        *leading_shape, row_count, column_count = arrays[path].shape
        lora_a = 0.1 * rng.standard_normal((*leading_shape, row_count, rank), np.float32)
        lora_b = 0.1 * rng.standard_normal((*leading_shape, rank, column_count), np.float32)
        # For the attention's output, openpi applies "BTNH,NHL->BTL" and then "BTL,NLD->BTD".
        update = np.einsum("inhl,imld->inhd", lora_a, lora_b) if "attn_vec" in path else lora_a @ lora_b
        lora_prefix = path.removesuffix("w") if path.endswith("/w") else path + "_"
        arrays[path] = arrays[path] - update
        arrays[lora_prefix + "lora_a"] = lora_a
        arrays[lora_prefix + "lora_b"] = lora_b
    write_orbax_arrays(openpi_directory, arrays)
    assert compute_max_error(load_external_policy(openpi_directory), "openpi_jax") < ACTION_TOLERANCE

    del arrays["PaliGemma/llm/layers/mlp_1/linear_lora_b"]
    write_orbax_arrays(openpi_directory, arrays)
    with pytest.raises(UserError, match=r"unknown tensor .*mlp_1/linear_lora_a"):
        load_external_policy(openpi_directory)


def remove_expert(arrays):
    for path in list(arrays):
        if "PaliGemma" not in path or "llm/layers/mlp_1" in path:
            del arrays[path]


@pytest.mark.parametrize(
    ("modify_arrays", "message"),
    [
        (lambda arrays: rename_tensors(arrays, "action_time_mlp", "time_mlp"), "is π0.5"),
        (remove_expert, "is π0-FAST"),
        (lambda arrays: arrays.pop("PaliGemma/llm/layers/attn/kv_einsum_1/w"), "lacks the tensor .*kv_einsum_1"),
        (lambda arrays: arrays.update({"extra/kernel": np.ones(2, np.float32)}), "unknown tensor extra/kernel"),
        (lambda arrays: arrays.update({"state_proj/bias": np.ones(31, np.float32)}), "mismatch in state_proj/bias"),
        (
            lambda arrays: arrays.update({"PaliGemma/llm/layers/attn/q_einsum/w": np.ones(3, np.float32)}),
            "shape mismatch in .*q_einsum",
        ),
    ],
)
def test_invalid_store_is_rejected(openpi_directory, modify_arrays, message):
    arrays = read_orbax_arrays()
    modify_arrays(arrays)
    write_orbax_arrays(openpi_directory, arrays)
    with pytest.raises(UserError, match=message):
        load_external_policy(openpi_directory)


def test_partly_copied_store_is_rejected(openpi_directory):
    largest_file = max(openpi_directory.glob("params/ocdbt*/d/*"), key=lambda path: path.stat().st_size)
    largest_file.unlink()
    with pytest.raises(UserError, match="corrupt"):
        load_external_policy(openpi_directory)
