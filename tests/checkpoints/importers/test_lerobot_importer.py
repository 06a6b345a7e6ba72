"""LeRobot's metadata: the layouts of its releases, its processor steps, and its normalization modes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.common import DATA_DIRECTORY, compute_max_error, load_external_policy, load_raw_case
from support.external_checkpoints import (
    ACTION_TOLERANCE,
    EMBEDDING_NAME,
    NORMALIZER_STEP_INDEX,
    POSTPROCESSOR_FILENAME,
    PREPROCESSOR_FILENAME,
    RELATIVE_STEP_INDEX,
    STATISTICS_FILENAME,
    edit_json,
    edit_tensors,
    load_case_state,
    predict_actions,
    rename_tensors,
)

from dvla import UserError

LEGACY_BUFFER_FEATURES = {
    "normalize_inputs.buffer_observation_state": "observation.state",
    "normalize_targets.buffer_action": "action",
    "unnormalize_outputs.buffer_action": "action",
}
SQUARE_IMAGE_CASES = [0, 2]


def make_legacy_buffers():
    """Returns the checkpoint's statistics under the names that LeRobot 0.3 gave them among the weights."""
    statistics = load_file(DATA_DIRECTORY / "lerobot" / STATISTICS_FILENAME)
    buffers = {}
    for buffer_name, feature in LEGACY_BUFFER_FEATURES.items():
        for kind in ("mean", "std"):
            buffers[f"{buffer_name}.{kind}"] = statistics[f"{feature}.{kind}"].clone()
    return buffers


@pytest.mark.parametrize("has_legacy_transformers_names", [False, True])
def test_legacy_layout_gives_lerobots_actions(lerobot_directory, has_legacy_transformers_names):
    buffers = make_legacy_buffers()
    with edit_tensors(lerobot_directory / "model.safetensors") as tensors:
        del tensors[EMBEDDING_NAME]
        tensors.update(buffers)
        if has_legacy_transformers_names:  # before transformers 4.52
            rename_tensors(tensors, "model.language_model", "language_model.model")
            rename_tensors(tensors, "paligemma.model.", "paligemma.")
            rename_tensors(tensors, "paligemma.lm_head", "paligemma.language_model.lm_head")
    with edit_json(lerobot_directory / "config.json") as config:
        config["proj_width"] = 32
        config["num_steps"] = config.pop("num_inference_steps")
    for path in lerobot_directory.glob("policy_*"):
        path.unlink()
    policy = load_external_policy(lerobot_directory)
    assert compute_max_error(policy, "lerobot", SQUARE_IMAGE_CASES) < ACTION_TOLERANCE
    first_column = policy.inputs.resize_image(np.full((480, 640, 3), 255, np.uint8))[:, 0, 0]
    np.testing.assert_allclose(first_column, [0] * 56 + [255] * 168, atol=1e-3)

    with edit_tensors(lerobot_directory / "model.safetensors") as tensors:
        for name in buffers:
            tensors[name].fill_(torch.inf)
    assert load_external_policy(lerobot_directory, embodiment="libero").embodiment.action_stats is None


def test_undetermined_release_needs_resize_for_images_that_are_not_square(lerobot_directory, tmp_path):
    with pytest.raises(UserError, match="omit resize="):
        load_external_policy(lerobot_directory, resize="lerobot-0.4")
    with edit_json(lerobot_directory / "config.json") as config:
        del config["use_relative_actions"]
    load_external_policy(lerobot_directory).save(tmp_path / "converted")
    for source in (lerobot_directory, tmp_path / "converted"):
        policy = load_external_policy(source)
        assert compute_max_error(policy, "lerobot", SQUARE_IMAGE_CASES) < ACTION_TOLERANCE
        with pytest.raises(UserError, match=r"resize='lerobot-0\.4'"):
            policy.act(*load_raw_case("lerobot", 1))
        policy = load_external_policy(source, resize="lerobot-0.4")
        padding_value = policy.inputs.resize_image(np.zeros((480, 640, 3), np.uint8))[0, 0, 0] / 127.5 - 1
        assert padding_value == -3
        assert compute_max_error(load_external_policy(source, resize="lerobot"), "lerobot", [1]) < ACTION_TOLERANCE


def test_legacy_buffers_are_ignored_with_a_later_config(lerobot_directory):
    with edit_tensors(lerobot_directory / "model.safetensors") as tensors:
        tensors.update({name: torch.ones_like(buffer) for name, buffer in make_legacy_buffers().items()})
    assert compute_max_error(load_external_policy(lerobot_directory), "lerobot", [2]) < ACTION_TOLERANCE
    for filename in (PREPROCESSOR_FILENAME, POSTPROCESSOR_FILENAME):
        with edit_json(lerobot_directory / filename) as processor:
            for step in processor["steps"]:
                step.pop("state_file", None)
    with pytest.raises(UserError, match="no statistics"):
        predict_actions(load_external_policy(lerobot_directory, embodiment="libero"))


@pytest.mark.parametrize(
    ("filename", "step", "message"),
    [
        (PREPROCESSOR_FILENAME, {"registry_name": "joint_affine_processor"}, "joint_affine_processor"),
        (POSTPROCESSOR_FILENAME, {"registry_name": "joint_reorder_processor"}, "joint_reorder_processor"),
        (PREPROCESSOR_FILENAME, {"registry_name": "image_crop_resize_processor"}, "image_crop_resize_processor"),
        (POSTPROCESSOR_FILENAME, {"class": "lab.steps.InvertGripper"}, "lab.steps.InvertGripper"),
        (PREPROCESSOR_FILENAME, {"registry_name": "pi0_new_line_processor"}, "a second pi0_new_line_processor"),
        (
            PREPROCESSOR_FILENAME,
            {"registry_name": "relative_actions_processor"},
            "normalizer_processor before relative_actions",
        ),
        (POSTPROCESSOR_FILENAME, {"registry_name": "absolute_actions_processor"}, "without relative_actions_processor"),
    ],
)
def test_unsupported_processor_step_is_rejected_by_name(lerobot_directory, tmp_path, filename, step, message):
    with edit_json(lerobot_directory / filename) as processor:
        processor["steps"].append(step | {"config": {"enabled": True}})
    load_external_policy(lerobot_directory, embodiment="libero").save(tmp_path / "converted")
    for source in (lerobot_directory, tmp_path / "converted"):
        with pytest.raises(UserError, match=message):
            predict_actions(load_external_policy(source))


def test_state_that_lerobot_does_not_normalize_is_passed_unchanged(lerobot_directory):
    with edit_json(lerobot_directory / PREPROCESSOR_FILENAME) as processor:
        processor["steps"][NORMALIZER_STEP_INDEX]["config"]["normalize_observation_keys"] = []
    state = load_case_state()
    np.testing.assert_array_equal(load_external_policy(lerobot_directory).embodiment.encode_state(state), state)


@pytest.mark.parametrize(
    ("action_names", "is_relative"), [([*"abcdef", "Gripper.pos"], [1] * 6 + [0]), (None, [1] * 7)]
)
def test_relative_actions_step_sets_delta_dims(lerobot_directory, action_names, is_relative):
    absolute_actions = predict_actions(load_external_policy(lerobot_directory))
    with edit_json(lerobot_directory / PREPROCESSOR_FILENAME) as processor:
        processor["steps"][RELATIVE_STEP_INDEX]["config"].update(enabled=True, action_names=action_names)
    expected = absolute_actions + load_case_state()[:7] * is_relative
    np.testing.assert_allclose(predict_actions(load_external_policy(lerobot_directory)), expected, atol=1e-5)


def test_quantile_normalization_maps_the_quantiles_to_the_unit_range(lerobot_directory):
    with edit_json(lerobot_directory / PREPROCESSOR_FILENAME) as processor:
        processor["steps"][NORMALIZER_STEP_INDEX]["config"]["norm_map"].update(STATE="QUANTILES", ACTION="QUANTILES")
    embodiment = load_external_policy(lerobot_directory).embodiment
    statistics = load_file(lerobot_directory / STATISTICS_FILENAME)
    np.testing.assert_allclose(embodiment.state_stats.normalize(statistics["observation.state.q99"].numpy()), 1)
    np.testing.assert_allclose(embodiment.action_stats.denormalize(-np.ones(7)), statistics["action.q01"])


@pytest.mark.parametrize(
    ("modify_config", "message"),
    [
        (lambda config: config.update(chunk_size=10**9), "horizon is 1000000000"),
        (lambda config: config.update(chunk_size="50"), "horizon is '50'"),
        (lambda config: config.update(num_inference_steps=10**9), "flow_steps is 1000000000"),
        (lambda config: config.update(tokenizer_max_length=10**9), "max_tokens is 1000000000"),
        (lambda config: config["output_features"]["action"].update(shape=[10**9]), "is 1000000000"),
        (lambda config: config["output_features"]["action"].update(shape=[]), "missing or invalid field"),
    ],
)
def test_invalid_size_in_the_config_is_rejected(lerobot_directory, modify_config, message):
    with edit_json(lerobot_directory / "config.json") as config:
        modify_config(config)
    with pytest.raises(UserError, match=message):
        load_external_policy(lerobot_directory)
