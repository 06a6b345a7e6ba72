"""openpi's metadata: its PyTorch layout, and the robots that its assets name."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support.common import DATA_DIRECTORY, compute_max_error, load_external_policy
from support.external_checkpoints import (
    ACTION_TOLERANCE,
    EMBEDDING_NAME,
    OPENPI_STATISTICS_PATH,
    add_openpi_statistics,
    edit_json,
    load_case_state,
    predict_actions,
)

from dvla import Embodiment, Policy, UserError
from dvla.embodiment import EMBODIMENTS


def test_pytorch_layout_gives_openpis_actions(openpi_directory):
    shutil.rmtree(openpi_directory / "params")
    tensors = load_file(DATA_DIRECTORY / "lerobot/model.safetensors")
    del tensors[EMBEDDING_NAME]
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(tensors, openpi_directory / "model.safetensors")
    (openpi_directory / "metadata.pt").write_bytes(b"a pickle, which must not be opened")
    assert compute_max_error(load_external_policy(openpi_directory), "openpi_jax") < ACTION_TOLERANCE
    assert load_external_policy(openpi_directory, horizon=16).noise_shape == (16, 32)
    (openpi_directory / "config.json").write_text('{"action_dim": 32, "action_horizon": 10, "precision": "float32"}')
    assert load_external_policy(openpi_directory).noise_shape == (10, 32)


def test_pytorch_layout_without_assets_names_the_remedy(tmp_path):
    shutil.copy(DATA_DIRECTORY / "lerobot/model.safetensors", tmp_path)
    with pytest.raises(UserError, match=r"openpi.*copy assets/"):
        predict_actions(load_external_policy(tmp_path, embodiment="libero"))


def test_relative_libero_actions_are_recognized_and_saved(openpi_directory, tmp_path):
    original_actions = predict_actions(load_external_policy(openpi_directory))
    mean_shift = np.array([0, 0, -0.8, -2.97, 0, 0, 0])
    with edit_json(openpi_directory / OPENPI_STATISTICS_PATH) as content:
        action_stats = content["norm_stats"]["actions"]
        action_stats["mean"] = (action_stats["mean"] + mean_shift).tolist()
    load_external_policy(openpi_directory).save(tmp_path / "converted")
    actions = predict_actions(Policy.load(tmp_path / "converted", device="cpu"))
    pose_offset = [*load_case_state()[:6], 0]
    np.testing.assert_allclose(actions, original_actions + mean_shift + pose_offset, atol=1e-5)


def test_base_model_gives_each_robot_its_statistics(openpi_directory, tmp_path):
    shutil.rmtree(openpi_directory / "assets")
    for index, asset_id in enumerate(["ur5e_dual", "ur5e", "droid"]):
        add_openpi_statistics(openpi_directory, asset_id, [index] * 7, [index / 100] * 7)
    converted_directory = tmp_path / "converted"
    load_external_policy(openpi_directory).save(converted_directory)
    with pytest.raises(UserError, match=r"no statistics.*droid, ur5e, ur5e_dual"):
        predict_actions(Policy.load(converted_directory, device="cpu"))
    assert Policy.load(converted_directory, device="cpu", embodiment="libero").embodiment == EMBODIMENTS["libero"]
    assert load_external_policy(openpi_directory, embodiment="libero").embodiment == EMBODIMENTS["libero"]
    assert load_external_policy(openpi_directory, embodiment=Embodiment("droid", ("base",), 7, 7)).config.horizon == 10

    relative_policy = load_external_policy(openpi_directory, embodiment="ur5e")
    absolute_policy = load_external_policy(openpi_directory, embodiment="ur5e", delta_dims=())
    assert relative_policy.embodiment.action_stats.mean == (0.01,) * 7
    assert not relative_policy.embodiment.mirror
    state = np.arange(7) / 10
    difference = predict_actions(relative_policy, state=state) - predict_actions(absolute_policy, state=state)
    np.testing.assert_allclose(difference, [[*state[:6], 0]] * 50, atol=1e-5)


def test_ragged_statistics_are_a_user_error(openpi_directory):
    with edit_json(openpi_directory / OPENPI_STATISTICS_PATH) as content:
        content["norm_stats"]["state"]["mean"][0] = [1, 2]
    with pytest.raises(UserError, match="missing or invalid field"):
        load_external_policy(openpi_directory)
