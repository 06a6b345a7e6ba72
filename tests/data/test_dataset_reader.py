"""Irregular datasets, invalid metadata, and the hashes that runs store."""

import json
import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.common import DATA_DIRECTORY
from support.datasets import (
    create_dataset,
    create_native_dataset,
    get_episode_indices,
    open_dataset,
    read_frame_indices,
    read_row_indices,
)
from support.lerobot_factory import (
    FPS,
    INFO_PATH,
    V2_DATA_PATH,
    V3_DATA_PATH,
    V3_EPISODES_PATH,
    V3_TASKS_PATH,
    make_indexed_image,
    update_feature,
    update_json,
    update_parquet,
    write_dataset,
)

from dvla.data import schema
from dvla.data.dataset import Dataset
from dvla.data.writer import DatasetWriter
from dvla.errors import UserError


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dataset"


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_all_listed_episodes_are_read_if_total_episodes_is_lower(version, root):
    update_json(create_dataset(root, version, image_dtype="image") / INFO_PATH, total_episodes=1)
    assert read_row_indices(open_dataset(root)) == list(range(24))


def test_writer_does_not_overwrite_episodes_beyond_total_episodes(root):
    update_json(create_native_dataset(root, episode_count=3) / INFO_PATH, total_episodes=1)
    assert get_episode_indices(open_dataset(root)) == [0, 1, 2]
    with pytest.raises(UserError, match="correct total_episodes"):
        DatasetWriter(root, "ur5e", FPS)


@pytest.mark.parametrize("image_dtype", ["video", "image"])
def test_image_fingerprint_changes_only_with_the_images(image_dtype, root, tmp_path):
    original = open_dataset(create_dataset(root, image_dtype=image_dtype))
    copy = open_dataset(shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile))
    replaced = open_dataset(
        create_dataset(tmp_path / "other", image_dtype=image_dtype, draw=lambda index: make_indexed_image(index ^ 1))
    )
    assert original.image_fingerprint == copy.image_fingerprint != replaced.image_fingerprint
    assert original.content_hash.digest() == replaced.content_hash.digest()


def test_image_fingerprint_covers_the_rate_and_the_alternatives(root):
    fingerprints = {open_dataset(create_dataset(root, lengths=[2], image_dtype="image")).image_fingerprint}
    update_json(root / INFO_PATH, fps=10)
    fingerprints.add(open_dataset(root).image_fingerprint)
    update_feature(root, schema.ALTERNATIVES_COLUMN, dtype="string", shape=[1])
    for action in (0, 1):
        alternatives = json.dumps([{"modes": {"li": [["other", []]]}, "actions": [[action, action]]}])
        update_parquet(root / V3_DATA_PATH, **{schema.ALTERNATIVES_COLUMN: [alternatives] * 2})
        fingerprints.add(open_dataset(root).image_fingerprint)
    assert len(fingerprints) == 4


def test_annotation_of_a_recording_keeps_its_embodiment_and_servo_settings(root, tmp_path):
    create_native_dataset(root, cameras=("base",), servo=[0.1, 300])
    provenance = {"version": 1, "annotates": "../dataset", "cameras": ["observation.images.base"], "mirrored": False}
    (tmp_path / "masks/meta").mkdir(parents=True)
    (tmp_path / "masks" / schema.PROVENANCE_PATH).write_text(
        json.dumps(provenance | {"state": ["state"], "action": ["action"]})
    )
    assert open_dataset(tmp_path / "masks").embodiment == open_dataset(root).embodiment


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("[" * 200_000, id="nested"),
        "null",
        "{",
        '{"li": []}',
        '{"li": [["a"]]}',
        '{"li": [[1, []]]}',
        '{"li": [["a", ["x"]]]}',
    ],
)
def test_malformed_stored_prompts_are_rejected(text, root):
    update_parquet(create_native_dataset(root) / V3_DATA_PATH, **{schema.MODES_COLUMN: [text] * 4})
    with pytest.raises(UserError, match=r"episode 0 .* malformed"):
        open_dataset(root)


def test_hashes_equal_those_that_release_0_1_0_stored(tmp_path):
    dataset = Dataset(DATA_DIRECTORY / "datasets/lerobot_v21", tmp_path)
    assert dataset.content_hash.hexdigest()[:16] == "9c6883f0b303ca38"
    assert dataset.episodes[1].digest == "be5afa3c5e144c4c"


@pytest.mark.parametrize("image_dtype", ["video", "image"])
def test_episode_is_found_if_its_file_index_is_incorrect(image_dtype, root):
    create_dataset(root, lengths=[8] * 4, image_dtype=image_dtype)
    update_parquet(root / V3_DATA_PATH, index=range(32))
    table = pq.read_table(root / V3_DATA_PATH)
    stale = table.set_column(0, "observation.state", [[[-1.0, -1.0]] * 32])
    stale = stale.set_column(stale.column_names.index("index"), "index", [range(100, 132)])
    for file_index, rows in enumerate([table[:8], stale, table[8:24], table[24:]]):
        pq.write_table(rows, root / f"data/chunk-000/file-{file_index:03d}.parquet")
    update_parquet(root / V3_EPISODES_PATH, **{"data/file_index": [0, 0, 9, 2], "dataset_from_index": [0, 8, 16, 24]})
    dataset = open_dataset(root)
    assert read_row_indices(dataset) == read_frame_indices(dataset) == list(range(32))
    update_parquet(root / V3_EPISODES_PATH, dataset_from_index=None)
    with pytest.raises(UserError, match=r"episode 3 .*file-001.* and .*file-003.* delete the stale file"):
        open_dataset(root)


def test_episodes_are_read_in_any_stored_order(root):
    create_dataset(root, lengths=[300, 10, 290])
    table = pq.read_table(root / V3_DATA_PATH)
    pq.write_table(pa.concat_tables([table[310:], table[:310]]), root / V3_DATA_PATH)
    assert read_row_indices(open_dataset(root)) == list(range(600))


def test_frame_index_is_optional_but_must_increase(root):
    create_dataset(root, "v2.0", [8])
    update_parquet(root / V2_DATA_PATH, frame_index=[0, 1, 2, 4, 3, 5, 6, 7])
    with pytest.raises(UserError, match="out of order"):
        open_dataset(root)
    update_parquet(root / V2_DATA_PATH, frame_index=None)
    assert read_frame_indices(open_dataset(root)) == list(range(8))


def test_integers_stored_as_floats_are_accepted(root):
    create_dataset(root)
    for name in (V3_EPISODES_PATH, V3_DATA_PATH, V3_TASKS_PATH):
        table = pq.read_table(root / name)
        integer_keys = [field.name for field in table.schema if pa.types.is_integer(field.type)]
        update_parquet(root / name, **{key: table[key].cast(pa.float64()) for key in integer_keys})
    update_json(root / INFO_PATH, total_episodes=3.0, chunks_size=1000.0, fps=30.0)
    update_feature(root, "action", shape=[2.0])
    dataset = open_dataset(root)
    assert read_row_indices(dataset) == read_frame_indices(dataset) == list(range(24))


def test_multidimensional_features_are_flattened(root):
    values = np.arange(48.0).reshape(8, 2, 3)
    write_dataset(root, "v3.0", [8], {"state": values, "action": values[:, 0, 0]}, ["top"], "image")
    (episode,) = open_dataset(root).episodes
    np.testing.assert_equal(episode.states.read(), values.reshape(8, 6))
    np.testing.assert_equal(episode.actions.read(), values[:, 0, :1])


@pytest.mark.parametrize("text", ["", " ", None])
def test_episodes_without_task_text_are_excluded_and_counted(text, root, caplog):
    create_dataset(root, image_dtype="image")
    update_parquet(root / V3_TASKS_PATH, task_index=[0, 1], __index_level_0__=["count", text])
    update_parquet(root / V3_DATA_PATH, task_index=np.repeat([1, 0, 1], 8))
    assert read_frame_indices(open_dataset(root)) == list(range(8, 16))
    assert "excluded 2 of 3 episodes (0, 2): they have no task text" in caplog.text
    update_parquet(root / V3_DATA_PATH, task_index=[1] * 24)
    with pytest.raises(UserError, match=r"none has task text in .*tasks\.parquet"):
        open_dataset(root)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"storage_format": "lance"}, "storage_format 'lance'.*LeRobotDataset.create"),
        ({"codebase_version": ["v3.0"]}, "codebase_version"),
        *(({"fps": value}, "fps in") for value in (0, -30, None, "fast", float("nan"), 10**400, True)),
        ({"features": []}, "features in"),
        ({"features": {"action": None}}, "'action' .* has no dtype"),
        ({"features": {"action": {"dtype": "float32"}}}, "'action' .* has no shape"),
        ({"total_episodes": 10**12}, "episode 1 is missing"),
        ({"total_episodes": 1.5}, "total_episodes .* expected an integer"),
        ({"chunks_size": 0}, "chunks_size"),
        *(({"data_path": value}, "data_path") for value in (None, "{", "{unknown}", "{episode_index:9999999999d}")),
    ],
)
def test_invalid_metadata_has_a_one_line_error(fields, message, root):
    update_json(create_dataset(root, "v2.1", [2], image_dtype="image") / INFO_PATH, **fields)
    with pytest.raises(UserError, match=message) as error, warnings.catch_warnings(action="error"):
        open_dataset(root)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("tasks", {"task_index": 0, "task": 5}, "task 0 .* expected a string"),
        ("tasks", {"task_index": 0, "task": "a" * 10_001}, "10001 characters; the limit is 10000"),
        ("tasks", {"task_index": 1, "task": "count"}, "task_index 0 is not in"),
        ("tasks", {"task_index": [0], "task": "count"}, "task_index in"),
        ("episodes", {"episode_index": None, "length": 2}, "episode_index in"),
        ("episodes", {"episode_index": 0, "length": -1}, "length in"),
        ("episodes", {"episode_index": 0, "length": 10**12}, "has 2 rows"),
    ],
)
def test_invalid_task_or_episode_entry_is_rejected(name, row, message, root):
    create_dataset(root, "v2.1", [2], image_dtype="image")
    (root / f"meta/{name}.jsonl").write_text(json.dumps(row) + "\n")
    with pytest.raises(UserError, match=message):
        open_dataset(root)


@pytest.mark.parametrize("fields", [{"embodiment": None}, {"embodiment": "ur10"}, {"servo": [0.1]}, {"suites": 1}])
def test_invalid_native_metadata_is_rejected(fields, root):
    with pytest.raises(UserError, match=f"{next(iter(fields))} in .*deictic.json"):
        open_dataset(create_native_dataset(root, **fields))


@pytest.mark.parametrize("relative_path", [V3_DATA_PATH, V3_EPISODES_PATH])
def test_writer_names_the_corrupt_file_of_an_existing_dataset(relative_path, root):
    (create_native_dataset(root) / relative_path).write_bytes(b"corrupt")
    with pytest.raises(UserError, match=f"{relative_path} is corrupt"):
        DatasetWriter(root, "ur5e", FPS)
