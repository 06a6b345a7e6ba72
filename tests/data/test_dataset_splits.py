"""The datasets of a training run: their flags, their compatibility and their held-out episodes."""

import numpy as np
import pytest
from support.datasets import (
    create_dataset,
    create_native_dataset,
    get_episode_indices,
    open_dataset,
)
from support.lerobot_factory import (
    INFO_PATH,
    V3_DATA_PATH,
    V3_TASKS_PATH,
    update_feature,
    update_json,
    update_parquet,
    write_dataset,
)

from dvla.data import schema
from dvla.data.column_mapping import ColumnMapping
from dvla.errors import UserError
from dvla.training.config import TrainConfig
from dvla.training.datasets import DatasetSplits


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dataset"


def open_splits(*roots, **overrides):
    output_directory = roots[0].parent / "run"
    config = TrainConfig(roots, output_directory, preset="small", strategy="li", columns=ColumnMapping(**overrides))
    return DatasetSplits(config)


def test_flags_are_applied_to_native_datasets(root):
    create_native_dataset(root, cameras=("base", "wrist", "wrist2"))
    assert open_dataset(root, cameras=("base",)).embodiment.cameras == ("base",)
    assert open_dataset(root, cameras=("base", "wrist2")).cameras["wrist2"] == "observation.images.wrist2"
    embodiment = open_dataset(root, state=("state", "action"), embodiment="custom").embodiment
    assert (embodiment.name, embodiment.state_dim, embodiment.delta_dims) == ("custom", 14, ())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"state": ("nonsense",)}, "--state nonsense is invalid"),
        ({"action": ("nonsense",)}, "--action nonsense is invalid"),
        ({"cameras": ("nonsense",)}, "--cameras nonsense is invalid"),
        ({"cameras": ("wrist", "base")}, "must start with base"),
        ({"mirrored": True}, "omit --mirrored"),
        ({"embodiment": "libero"}, "libero has 8 and 7"),
        ({"skip_episodes": ("7",)}, "--skip-episodes 7 is neither"),
        ({"skip_episodes": ("0",)}, "no usable episode"),
        ({"skip_episodes": ("elsewhere:0",)}, "not in --data"),
    ],
)
def test_inapplicable_flags_are_rejected_for_native_datasets(overrides, message, root):
    with pytest.raises(UserError, match=message):
        open_splits(create_native_dataset(root), **overrides)


def test_flags_in_a_mix_describe_the_external_dataset(root, tmp_path):
    columns = {"joints": np.ones((8, 7)), "action": np.ones((8, 7))}
    external = write_dataset(tmp_path / "external", "v2.1", [4, 4], columns, ["left", "right"], "image")
    roots = create_native_dataset(root), external
    overrides = {"cameras": ("right", "left"), "state": ("joints",), "embodiment": "ur5e", "mirrored": True}
    splits = open_splits(*roots, **overrides, skip_episodes=(f"{external}:0",))
    assert [dataset.cameras["base"] for dataset in splits.datasets] == ["observation.images.base", "right"]
    assert [dataset.episodes[0].is_mirrored for dataset in splits.datasets] == [False, True]
    assert list(map(get_episode_indices, splits.datasets)) == [[0], [1]]
    with pytest.raises(UserError, match="--skip-episodes 0 is ambiguous"):
        open_splits(*roots, **overrides, skip_episodes=("0",))


@pytest.mark.parametrize(
    ("robot_type", "names", "message"),
    [
        ("piper", ["x", "y"], r"robot_type \(widowx against piper\)"),
        ("widowx", ["joint_0", "joint_1"], "action names"),
        (None, {"motors": ["y", "x"]}, "action names"),
        ("WidowX", {"motors": ["x", "y"]}, None),
        (None, None, None),
    ],
)
def test_mixed_datasets_must_agree_in_robot_type_and_names(robot_type, names, message, tmp_path):
    roots = []
    descriptions = [(None, None), ("widowx", ["x", "y"]), (robot_type, names)]
    for index, (stored_type, stored_names) in enumerate(descriptions):
        root = create_dataset(tmp_path / str(index), lengths=[2], image_dtype="image", robot_type=stored_type)
        update_feature(root, "action", names=stored_names)
        roots.append(root)
    if message:
        with pytest.raises(UserError, match=message):
            open_splits(*roots)
    else:
        assert len(open_splits(*roots).training) == 3


def test_embodiment_has_the_camera_shapes_and_servo_settings_of_one_workcell(tmp_path, caplog):
    unknown = create_native_dataset(tmp_path / "unknown", shape=(48, 64))
    first = create_native_dataset(tmp_path / "first", shape=(36, 64), servo=[0.1, 300])
    second = create_native_dataset(tmp_path / "second", shape=(64, 64), servo=[0.2, 500])
    embodiment = open_splits(unknown).embodiment
    assert (embodiment.camera_shapes, embodiment.servo_settings) == ((("base", 48, 64), ("wrist", 48, 64)), None)
    assert "workcell" not in caplog.text
    embodiment = open_splits(unknown, first, second).embodiment
    assert (embodiment.camera_shapes[0], embodiment.servo_settings) == (("base", 36, 64), (0.1, 300))
    assert f"a workcell that matches {first}" in caplog.text


def test_unfinished_demonstrations_are_rejected_with_the_resume_command(root):
    flags = {"suites": ["goal"], "episodes": 3, "every": 1, "horizon": 10, "seed": 2, "any_target": True}
    create_native_dataset(root, episode_count=2, source="scripted expert", **flags)
    command = f"train.py demos --out {root} --suite goal --episodes 3 --every 1 --horizon 10 --seed 2 --any-target$"
    with pytest.raises(UserError, match=f"2 of 3 episodes.*{command}"):
        open_splits(root)
    update_json(root / schema.PROVENANCE_PATH, episodes=2)
    assert len(open_splits(root).training) == 2
    (root / INFO_PATH).unlink()
    with pytest.raises(UserError, match="0 of 2 episodes"):
        open_splits(root)


def test_unfinished_hdf5_conversion_without_an_episode_count_is_rejected(root):
    create_native_dataset(root, source="replayed demonstrations", files=["a_demo.hdf5, 10 bytes"], drop_noops=True)
    with pytest.raises(UserError, match=r"--hdf5 a_demo\.hdf5 --drop-noops$"):
        open_splits(root)
    (root / "preview.mp4").touch()
    assert len(open_splits(root).training) == 1


def test_examples_exclude_the_prompts_of_held_out_episodes(root):
    create_dataset(root, lengths=[1, 1], image_dtype="image")
    update_parquet(root / V3_TASKS_PATH, task_index=[0, 1], __index_level_0__=["first", "second"])
    update_parquet(root / V3_DATA_PATH, task_index=[0, 1])
    splits = DatasetSplits(TrainConfig((root,), root.parent / "run", preset="small", strategy="li", held_out=0.5))
    (indexed_episode,) = splits.training
    expected_prompt = ["first", "second"][indexed_episode.episode.files.episode_index]
    assert splits.list_trained_prompts(["li"], reword=True) == [("li", expected_prompt, ())]
    assert len(splits.prompt_specs) == 2
