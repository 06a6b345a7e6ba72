"""The action convention and the camera order are inferred where the files determine them, and never guessed."""

from dataclasses import replace

import numpy as np
import pytest
from support.common import load_external_policy
from support.external_checkpoints import (
    PREPROCESSOR_FILENAME,
    RENAME_STEP_INDEX,
    STATISTICS_FILENAME,
    edit_json,
    edit_tensors,
    load_case_images,
    predict_actions,
    replace_openpi_statistics,
)

from dvla import Embodiment, UserError
from dvla.embodiment import EMBODIMENTS

UR5_STATE = [-0.2, -1.3, 1.7, -2.0, -1.55, -1.8, 0.4]
UR5_OFFSETS = [0.0] * 6 + [0.4]
UR5_JOINT_DIMS = (0, 1, 2, 3, 4, 5)
ALOHA = Embodiment("aloha", ("base", "wrist"), 14, 14)


def assert_mean_action(policy, state, expected):
    np.testing.assert_allclose(predict_actions(policy, state=state).mean(0), expected, atol=0.5)


@pytest.mark.parametrize("asset_id", ["lab/towels", "your_hf_username/libero"])
def test_statistics_of_an_unknown_robot_need_an_embodiment(openpi_directory, asset_id):
    replace_openpi_statistics(openpi_directory, asset_id, UR5_STATE, UR5_OFFSETS)
    with pytest.raises(UserError, match="pass embodiment="):
        load_external_policy(openpi_directory)
    assert load_external_policy(openpi_directory, embodiment="ur5e").embodiment.delta_dims == UR5_JOINT_DIMS
    with pytest.raises(UserError, match="no statistics"):
        predict_actions(load_external_policy(openpi_directory, embodiment="libero"))


@pytest.mark.parametrize("embodiment", [None, replace(EMBODIMENTS["ur5e"], control_hz=20)])
@pytest.mark.parametrize("action_mean", [UR5_STATE, UR5_OFFSETS])
def test_statistics_distinguish_absolute_from_relative_targets(openpi_directory, embodiment, action_mean):
    replace_openpi_statistics(openpi_directory, "lab/ur5e_stacking", UR5_STATE, action_mean)
    policy = load_external_policy(openpi_directory, embodiment=embodiment)
    assert_mean_action(policy, UR5_STATE, expected=UR5_STATE)


@pytest.mark.parametrize(
    ("embodiment", "state_mean", "action_mean"),
    [
        ("ur5e", UR5_OFFSETS, UR5_OFFSETS),  # fits both conventions
        ("ur5e", UR5_STATE, [5.0] * 7),  # fits neither
        (replace(EMBODIMENTS["ur5e"], delta_dims=()), UR5_STATE, UR5_OFFSETS),  # contradicts the argument
        (replace(ALOHA, delta_dims=UR5_JOINT_DIMS), UR5_STATE * 2, UR5_STATE * 2),
        (ALOHA, UR5_STATE * 2, UR5_OFFSETS * 2),  # offsets, or velocities
        (ALOHA, UR5_OFFSETS * 2, UR5_OFFSETS * 2),  # only the grippers are clearly absolute
    ],
)
def test_undetermined_convention_needs_delta_dims(openpi_directory, tmp_path, embodiment, state_mean, action_mean):
    replace_openpi_statistics(openpi_directory, "lab/towels", state_mean, action_mean)
    policy = load_external_policy(openpi_directory, embodiment=embodiment)
    policy.save(tmp_path / "converted")
    for undetermined_policy in (policy, load_external_policy(tmp_path / "converted")):
        with pytest.raises(UserError, match="delta_dims="):
            predict_actions(undetermined_policy, state=state_mean)

    policy = load_external_policy(openpi_directory, embodiment=embodiment, delta_dims=range(6))
    expected = np.array(action_mean)
    expected[:6] += state_mean[:6]
    assert_mean_action(policy, state_mean, expected)


def test_absolute_targets_of_an_unknown_robot_are_recognized(openpi_directory):
    state = UR5_STATE * 2
    replace_openpi_statistics(openpi_directory, "lab/towels", state, state)
    assert_mean_action(load_external_policy(openpi_directory, embodiment=ALOHA), state, expected=state)

    (openpi_directory / "assets/lab/towels").rename(openpi_directory / "assets/trossen")
    with pytest.raises(UserError, match="adapt_to_pi"):
        predict_actions(load_external_policy(openpi_directory, embodiment=ALOHA), state=state)


def test_absolute_targets_that_were_saved_as_relative_cannot_act(openpi_directory, tmp_path):
    replace_openpi_statistics(openpi_directory, "ur5e", UR5_STATE, UR5_STATE)
    load_external_policy(openpi_directory, delta_dims=UR5_JOINT_DIMS).save(tmp_path / "converted")
    with pytest.raises(UserError, match=r"statistics of absolute targets.*delta_dims="):
        predict_actions(load_external_policy(tmp_path / "converted"), state=UR5_STATE)
    assert_mean_action(load_external_policy(tmp_path / "converted", delta_dims=()), UR5_STATE, expected=UR5_STATE)


def set_camera_names(lerobot_directory, *names):
    with edit_json(lerobot_directory / "config.json") as config:
        features = {"observation.state": config["input_features"]["observation.state"]}
        for name in names:
            features[f"observation.images.{name}"] = {"type": "VISUAL", "shape": [3, 8, 8]}
        config["input_features"] = features


def predict_with_swapped_cameras(policy):
    images = load_case_images()
    return predict_actions(policy, images={"wrist": images["base"], "base": images["wrist"]})


def test_camera_order_is_preserved(lerobot_directory):
    expected = predict_actions(load_external_policy(lerobot_directory))
    set_camera_names(lerobot_directory, "gripper_cam", "overhead")
    policy = load_external_policy(lerobot_directory, embodiment="libero")
    assert policy.embodiment.cameras == ("wrist", "base")
    np.testing.assert_allclose(predict_with_swapped_cameras(policy), expected, atol=1e-5)

    set_camera_names(lerobot_directory, "right_wrist", "left_wrist", "high")
    policy = load_external_policy(lerobot_directory, embodiment="libero")
    assert policy.embodiment.cameras == ("wrist2", "wrist", "base")

    with edit_json(lerobot_directory / PREPROCESSOR_FILENAME) as processor:
        processor["steps"][RENAME_STEP_INDEX]["config"]["rename_map"] = {
            "observation.images.top": "observation.images.high",
            "observation.images.hand": "observation.images.left_wrist",
        }
    assert load_external_policy(lerobot_directory, embodiment="libero").embodiment.cameras == ("wrist", "base")


@pytest.mark.parametrize("names", [("top", "side"), ("left_wrist", "right_wrist"), ("camera1", "camera2")])
def test_ambiguous_camera_names_need_an_embodiment(lerobot_directory, names):
    expected = predict_actions(load_external_policy(lerobot_directory))
    set_camera_names(lerobot_directory, *names)
    with pytest.raises(UserError, match=f"{names[0]}.*embodiment="):
        predict_actions(load_external_policy(lerobot_directory, embodiment="libero"))
    embodiment = replace(EMBODIMENTS["libero"], cameras=("wrist", "base"))
    policy = load_external_policy(lerobot_directory, embodiment=embodiment)
    np.testing.assert_allclose(predict_with_swapped_cameras(policy), expected, atol=1e-5)


def test_four_cameras_load_but_cannot_act(lerobot_directory):
    set_camera_names(lerobot_directory, "high", "low", "left_wrist", "right_wrist")
    policy = load_external_policy(lerobot_directory, embodiment="libero")
    with pytest.raises(UserError, match=r"4 cameras.*--init"):
        predict_actions(policy)


@pytest.mark.parametrize("names", [("front", "wrist"), ("image", "wrist_image")])
def test_unknown_robot_is_not_mirrored(lerobot_directory, names):
    set_camera_names(lerobot_directory, *names)
    with edit_tensors(lerobot_directory / STATISTICS_FILENAME) as statistics:
        statistics["observation.state.mean"].zero_()
    embodiment = load_external_policy(lerobot_directory).embodiment
    assert embodiment.name == "custom"
    assert not embodiment.mirror
    assert embodiment.control_hz is None
