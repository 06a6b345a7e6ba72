"""Datasets that other tools wrote, and compatibility with LeRobot's own reader."""

import json
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.common import DATA_DIRECTORY
from support.datasets import read_frame_indices
from support.lerobot_factory import (
    INFO_PATH,
    V3_DATA_PATH,
    V3_EPISODES_PATH,
    encode_png,
    make_indexed_image,
    read_image_index,
    update_json,
    update_parquet,
    write_dataset,
    write_video,
)

from dvla.data.column_mapping import ColumnMapping
from dvla.data.dataset import Dataset
from dvla.errors import UserError

EXPECTED = np.load(DATA_DIRECTORY / "datasets/expected.npz")
EPISODE_1_DATA_PATH = "data/chunk-000/episode_000001.parquet"
EPISODE_1_VIDEO_PATH = "videos/chunk-000/observation.images.wrist_image/episode_000001.mp4"
requires_lerobot = pytest.mark.skipif(
    "LEROBOT_PYTHON" not in os.environ, reason="needs LeRobot's own environment: make peers"
)


def make_random_columns(frame_count):
    rng = np.random.default_rng(0)
    return {"observation.state": rng.normal(size=(frame_count, 3)), "action": rng.normal(size=(frame_count, 2))}


@pytest.mark.parametrize("name", ["lerobot_v21", "lerobot_v3"])
def test_datasets_that_lerobot_wrote_decode_to_expected_values(name, tmp_path):
    dataset = Dataset(DATA_DIRECTORY / "datasets" / name, tmp_path)
    assert list(map(len, dataset.episodes)) == EXPECTED["episode_lengths"].tolist()
    assert list(dataset.cameras.values()) == EXPECTED["camera_keys"].tolist()
    assert (dataset.embodiment.name, dataset.embodiment.control_hz, dataset.embodiment.delta_dims) == ("custom", 20, ())
    states = np.concatenate([episode.states.read() for episode in dataset.episodes])
    np.testing.assert_equal(states, EXPECTED["state"])
    action_chunks = np.concatenate([episode.get_action_chunks(50) for episode in dataset.episodes])
    np.testing.assert_equal(action_chunks, EXPECTED["action_chunk"])
    expected_images = {"base": EXPECTED["frames_0"], "wrist": EXPECTED["frames_1"]}
    for row in np.random.default_rng(0).permutation(98):
        episode = dataset.episodes[EXPECTED["episode_index"][row]]
        frame_index = EXPECTED["frame_index"][row]
        annotation = episode.get_annotation(frame_index, 50)
        expected_task = EXPECTED["tasks"][EXPECTED["task_index"][row]]
        assert annotation.prompts_by_mode == {"li": [(expected_task, ())]}
        np.testing.assert_equal(annotation.actions, EXPECTED["action_chunk"][row])
        for camera, images in expected_images.items():
            image = episode.read_image(camera, frame_index)
            assert read_image_index(image, bit_count=8) == row
            assert np.abs(image.astype(int) - images[row]).mean() < 4


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("image_dtype", ["video", "image"])
def test_every_version_and_image_dtype_gives_the_same_episodes(version, image_dtype, tmp_path):
    columns = make_random_columns(45)
    root = write_dataset(tmp_path / "dataset", version, [30, 1, 14], columns, ["top"], image_dtype)
    dataset = Dataset(root, tmp_path)
    assert read_frame_indices(dataset) == list(range(45))
    np.testing.assert_allclose(dataset.episodes[2].get_action_chunks(2)[-1], columns["action"][[44, 44]], rtol=1e-6)


@pytest.mark.parametrize(
    "video_options",
    [
        pytest.param({}, id="h264-b-frames"),
        pytest.param({"codec": "libx265", "options": {"x265-params": "keyint=9:log-level=none"}}, id="hevc-open-gop"),
    ],
)
def test_frames_late_in_a_shared_video_are_exact(video_options, tmp_path):
    root = write_dataset(tmp_path / "dataset", "v3.0", [37] * 50, make_random_columns(1850), ["top"], **video_options)
    for episode_index, episode in enumerate(Dataset(root, tmp_path).episodes):
        for frame_index in (36, 0, episode_index % 37):
            assert read_image_index(episode.read_image("base", frame_index)) == 37 * episode_index + frame_index


def edit_cell(path, key, row, transform):
    table = pq.read_table(path)
    cells = table[key].to_pylist()
    cells[row] = transform(cells[row])
    pq.write_table(table.set_column(table.column_names.index(key), key, pa.array(cells)), path)


def insert_nan_action(path):
    edit_cell(path, "action", 5, lambda action: [*action[:6], np.nan])


def shorten_state(path):
    edit_cell(path, "observation.state", 5, lambda state: state[:6])


def truncate_table(path):
    pq.write_table(pq.read_table(path)[:60], path)


def truncate_file(path, fraction=0.5):
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])


def write_truncated_faststart_video(path):
    """The index is at the start of the file, so the truncated file still opens."""
    frames = [np.random.default_rng(seed).integers(0, 255, (64, 64, 3), np.uint8) for seed in range(61)]
    write_video(path, frames, fps=20, movflags="faststart")
    truncate_file(path, 0.7)


def write_video_at_double_rate(path):
    write_video(path, map(make_indexed_image, range(70)), fps=40)


def delete_every_second_line(path):
    path.write_text("\n".join(path.read_text().splitlines()[::2]))


@pytest.mark.parametrize(
    ("relative_path", "corrupt_file", "message"),
    [
        (EPISODE_1_VIDEO_PATH, truncate_file, "corrupt"),
        (EPISODE_1_VIDEO_PATH, write_truncated_faststart_video, "truncated"),
        (EPISODE_1_VIDEO_PATH, os.remove, "missing"),
        (EPISODE_1_VIDEO_PATH, write_video_at_double_rate, "timestamps.* do not match"),
        (EPISODE_1_DATA_PATH, os.remove, "missing"),
        (EPISODE_1_DATA_PATH, truncate_file, "[Pp]arquet"),
        (EPISODE_1_DATA_PATH, truncate_table, "60 rows"),
        (EPISODE_1_DATA_PATH, insert_nan_action, r"action\[6\] is nan in frame 5"),
        (EPISODE_1_DATA_PATH, shorten_state, "6 values in frame 5"),
        ("meta/episodes.jsonl", delete_every_second_line, "missing"),
    ],
)
def test_corruption_is_reported_with_its_file_and_episode(relative_path, corrupt_file, message, tmp_path):
    root = shutil.copytree(DATA_DIRECTORY / "datasets/lerobot_v21", tmp_path / "dataset")
    corrupt_file(root / relative_path)
    with pytest.raises(UserError, match=message) as error:
        Dataset(root, tmp_path)
    assert relative_path in str(error.value)
    assert "episode 1" in str(error.value)


def test_error_for_ambiguous_columns_names_the_flag(tmp_path):
    columns = {"arm_state": np.ones((8, 6)), "hand_state": np.ones((8, 1)), "command": np.ones((8, 7))}
    root = write_dataset(tmp_path / "dataset", "v2.1", [8], columns, ["cam.front", "cam.side", "cam.hand"], "image")
    required_flags = {"cameras": ("side", "cam.hand"), "state": ("arm_state", "hand_state"), "action": ("command",)}
    overrides = ColumnMapping()
    for flag, value in required_flags.items():
        with pytest.raises(UserError, match=f"pass --{flag} with names from"):
            Dataset(root, tmp_path, overrides)
        overrides = replace(overrides, **{flag: value})
    dataset = Dataset(root, tmp_path, overrides)
    assert dataset.cameras == {"base": "cam.side", "wrist": "cam.hand"}
    assert dataset.embodiment.state_dim == 7
    with pytest.raises(UserError, match="7 state and 7 action dimensions, and libero has 8"):
        Dataset(root, tmp_path, replace(overrides, embodiment="libero"))


def open_robot_dataset(root, states, actions, robot_type):
    columns = {"state": states, "actions": actions}
    write_dataset(root, "v2.0", [len(states)], columns, ["wrist_image", "image"], "image", robot_type)
    return Dataset(root, root.parent)


def test_libero_is_detected_from_its_states_and_actions(tmp_path):
    states = np.tile([0, 0, 1, 3.1, 0, 0, 0.04, -0.04], (8, 1))
    actions = np.tile([[0.1] * 6 + [-1], [0.2] * 6 + [1]], (4, 1))
    dataset = open_robot_dataset(tmp_path / "libero", states, actions, "panda")
    assert (dataset.embodiment.name, dataset.embodiment.control_hz, dataset.cameras["base"]) == ("libero", 20, "image")
    # LIBERO's LeRobot datasets store mirrored images.
    np.testing.assert_array_equal(dataset.episodes[0].read_image("base", 3), make_indexed_image(3)[:, ::-1])
    with pytest.raises(UserError, match="gripper actions from 0 to 1"):
        open_robot_dataset(tmp_path / "unit-gripper", states, actions.clip(0), "panda")


def test_ur5e_is_detected_from_its_robot_type_and_units(tmp_path, rng):
    positions = np.c_[rng.normal(size=(8, 6)), rng.random(8)]
    dataset = open_robot_dataset(tmp_path / "radians", positions, positions, "UR5e")
    assert dataset.embodiment.delta_dims == (0, 1, 2, 3, 4, 5)
    with pytest.raises(UserError, match="pass --embodiment"):
        open_robot_dataset(tmp_path / "degrees", np.degrees(positions), np.degrees(positions), "ur5")


@requires_lerobot
def test_lerobot_opens_a_native_dataset(dense_dataset, tmp_path):
    code = """import json, sys
from lerobot.datasets.lerobot_dataset import LeRobotDataset
dataset = LeRobotDataset("local/set", sys.argv[1], delta_timestamps={"action": [0, 0.05]})
row = dataset[9]
print(json.dumps([len(dataset), row["task"], row["action"].tolist(), row["observation.images.base"].tolist()]))"""
    command = [os.environ["LEROBOT_PYTHON"], "-c", code, dense_dataset]
    output = subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    frame_count, task, actions, image = json.loads(output)
    (episode,) = Dataset(dense_dataset, tmp_path).episodes
    annotation = episode.get_annotation(9, 2)
    assert frame_count == len(episode)
    assert task == annotation.prompts_by_mode["li"][0].prompt
    np.testing.assert_equal(actions, annotation.actions)
    assert np.abs(255 * np.transpose(image, (1, 2, 0)) - episode.read_image("base", 9)).mean() < 1


def delete_rows(root):
    """Deletes leading and middle rows, and keeps `timestamp` and the videos."""
    table = pq.read_table(root / V3_DATA_PATH)
    table = table.filter(~np.isin(table["frame_index"], [0, 1, 2, 7]))
    pq.write_table(
        table.set_column(table.column_names.index("index"), "index", [range(len(table))]), root / V3_DATA_PATH
    )
    lengths = np.bincount(table["episode_index"])
    ends = lengths.cumsum()
    update_parquet(root / V3_EPISODES_PATH, length=lengths, dataset_from_index=ends - lengths, dataset_to_index=ends)
    update_json(root / INFO_PATH, total_frames=len(table))


def split_data_file(root):
    """Leaves `data/file_index` at 0 for all episodes."""
    table = pq.read_table(root / V3_DATA_PATH)
    is_first = np.equal(table["episode_index"], 0)
    pq.write_table(table.filter(is_first), root / V3_DATA_PATH)
    pq.write_table(table.filter(~is_first), root / V3_DATA_PATH.replace("file-000", "file-001"))


def remove_frame_index(root):
    features = json.loads((root / INFO_PATH).read_text())["features"]
    del features["frame_index"]
    update_json(root / INFO_PATH, features=features)
    pq.write_table(pq.read_table(root / V3_DATA_PATH).drop_columns("frame_index"), root / V3_DATA_PATH)


def store_integers_as_floats(root):
    update_json(root / INFO_PATH, fps=20.0, chunks_size=1000.0)
    update_parquet(root / V3_EPISODES_PATH, length=np.float64(EXPECTED["episode_lengths"]))


def embed_rgba_and_grayscale_images(root):
    features = json.loads((root / INFO_PATH).read_text())["features"]
    table = pq.read_table(root / V3_DATA_PATH)
    for key, channel_count in zip(EXPECTED["camera_keys"].tolist(), (4, 1), strict=True):
        images = np.random.default_rng(0).integers(0, 256, (len(table), 8, 8, channel_count), np.uint8)
        table = table.append_column(key, [[encode_png(image.squeeze()) for image in images]])
        features[key] = {"dtype": "image", "shape": [8, 8, channel_count], "names": ["height", "width", "channels"]}
    pq.write_table(table, root / V3_DATA_PATH)
    update_json(root / INFO_PATH, features=features)


@requires_lerobot
def test_irregular_datasets_agree_with_lerobot(tmp_path):
    code = """import sys, numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
for root in sys.argv[1:]:
    dataset = LeRobotDataset("local/set", root)
    rows = [dataset[index] for index in range(len(dataset))]
    keys = ["task", "action", *dataset.meta.camera_keys]
    np.savez(root + ".npz", **{key: np.stack([row[key] for row in rows]) for key in keys})"""
    roots = []
    edits = delete_rows, split_data_file, remove_frame_index, store_integers_as_floats, embed_rgba_and_grayscale_images
    for edit in edits:
        roots.append(shutil.copytree(DATA_DIRECTORY / "datasets/lerobot_v3", tmp_path / edit.__name__))
        edit(roots[-1])
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    subprocess.run([os.environ["LEROBOT_PYTHON"], "-c", code, *roots], env=environment, check=True)
    for root in roots:
        dataset = Dataset(root, tmp_path)
        expected = np.load(root.with_suffix(".npz"))
        rows = []
        for episode in dataset.episodes:
            rows += [(episode, frame_index) for frame_index in range(len(episode))]
        annotations = [episode.get_annotation(frame_index, 1) for episode, frame_index in rows]
        assert [annotation.prompts_by_mode["li"][0].prompt for annotation in annotations] == expected["task"].tolist()
        np.testing.assert_equal([annotation.actions[0] for annotation in annotations], expected["action"])
        assert len(dataset.cameras) == 2
        for camera, key in dataset.cameras.items():
            images = np.stack([episode.read_image(camera, frame_index) for episode, frame_index in rows])
            errors = np.abs(images - 255 * expected[key].transpose(0, 2, 3, 1)[..., :3]).mean((1, 2, 3))
            assert errors.max() < 1, (root.name, camera)
