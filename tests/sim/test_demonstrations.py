"""`train.py demos` with the scripted expert."""

import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.common import ROOT, get_error_line, run_script, wait_until

from dvla import Instruction, Policy, UserError
from dvla.data.dataset import Dataset
from dvla.data.sampler import ExampleSampler, FrameLoader, index_episodes
from dvla.data.schema import decode_masks
from dvla.sim.demonstrations.config import DemonstrationConfig
from dvla.sim.demonstrations.generate import generate_dataset


def test_dense_dataset_has_action_for_every_step(dense_dataset, tmp_path):
    dataset = Dataset(dense_dataset, tmp_path)
    (episode,) = dataset.episodes
    actions = np.array(pq.read_table(dense_dataset / "data")["action"].to_pylist(), np.float32)
    assert dataset.metadata.info["codebase_version"] == "v3.0"
    assert dataset.provenance["source"] == "scripted expert"
    assert len(actions) == dataset.metadata.info["total_frames"] == len(episode.image_sources["wrist"][0]) > 50
    np.testing.assert_equal(episode.get_annotation(3, 50).actions, actions[3:53])
    first_annotation = episode.get_annotation(0, 1)
    assert dataset.metadata.tasks == {0: first_annotation.prompts_by_mode["li"][0].prompt}
    stats = json.loads((dense_dataset / "meta/stats.json").read_text())
    np.testing.assert_allclose(stats["action"]["std"], actions.std(0), 1e-4)
    (basket_mask,) = decode_masks(first_annotation.masks["goal"], dataset.image_shape)
    image = episode.read_image("base", 0)
    assert image[basket_mask].std() > 2 * image[-20:].std()  # The basket has more texture than the floor.
    assert basket_mask.nonzero()[1].mean() > 160  # In the unmirrored view, the basket is on the right.


def test_actions_follow_their_observation(dense_dataset, tmp_path):
    (episode,) = Dataset(dense_dataset, tmp_path).episodes
    states = episode.states.read()
    actions = episode.get_action_chunks(1)[:, 0]
    close_index = np.argmax(actions[:, 6] > 0)
    assert states[close_index + 2, 6] < states[close_index, 6] - 0.002
    displacements = np.diff(states[:, :3], axis=0)
    assert np.corrcoef(actions[:-1, :3].ravel(), displacements.ravel())[0, 1] > 0.8


def test_sparse_dataset_has_chunks_and_no_action_column(sparse_dataset, tmp_path):
    dataset = Dataset(sparse_dataset, tmp_path)
    table = pq.read_table(sparse_dataset / "data/chunk-000/file-000.parquet")
    assert "action" not in {*dataset.metadata.features, *table.column_names}
    assert set(np.diff(table["deictic.step"])) == {10}
    stored_chunks = np.array(table["deictic.actions"].to_pylist())
    np.testing.assert_equal(dataset.episodes[0].get_action_chunks(4).reshape(-1, 28), stored_chunks[:, :28])


def test_each_relabeled_chunk_moves_toward_its_own_mask(sparse_dataset, tmp_path):
    episode = Dataset(sparse_dataset, tmp_path).episodes[0]
    annotations = [episode.get_annotation(0, 10), *episode.get_alternatives(0, 10)]
    assert len({annotation.prompts_by_mode["li"][0].prompt for annotation in annotations}) == 6
    target_columns = []
    rightward_motions = []
    for annotation in annotations:
        (mask,) = decode_masks(annotation.masks["target"], (256, 256))
        target_columns.append(mask.nonzero()[1].mean())
        rightward_motions.append(annotation.actions[:, 1].sum())
    assert np.corrcoef(target_columns, rightward_motions)[0, 1] > 0.9
    assert episode.get_alternatives(len(episode) - 1, 10) == []


def test_training_and_inference_get_same_inputs(dense_dataset, tmp_path):
    preprocessor = Policy.load("small", device="cpu").inputs
    episodes = index_episodes([Dataset(dense_dataset, tmp_path)])
    sampler = ExampleSampler(episodes, FrameLoader(preprocessor, tmp_path, 0), {"vli": 1})
    training_sample = sampler[0].observation
    indexed_episode, frame_index = sampler.locate_frame("vli", 0)
    episode = indexed_episode.episode
    images = {camera: episode.read_image(camera, frame_index) for camera in ("base", "wrist")}
    target = decode_masks(episode.get_annotation(frame_index, 1).masks["target"], (256, 256))
    instruction = Instruction("pick up this and place it in the basket", target=target)
    inference_sample = preprocessor.preprocess_observation(images, training_sample.state, instruction)
    np.testing.assert_equal(tuple(training_sample), tuple(inference_sample))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_killed_recording_resumes_to_identical_files(sparse_dataset, sparse_dataset_flags, tmp_path):
    flags = ["demos", *sparse_dataset_flags, "--workers", "1", "--out", str(tmp_path)]
    info_path = tmp_path / "meta/info.json"
    with subprocess.Popen([sys.executable, ROOT / "train.py", *flags]) as process:
        wait_until(lambda: info_path.exists() or process.poll() is not None, 600)
        process.kill()
    assert json.loads(info_path.read_text())["total_episodes"] < 3
    assert "seed was 0, is now 1" in get_error_line(run_script("train.py", *flags, "--seed", 1))
    assert run_script("train.py", *flags).returncode == 0
    actual_files = read_files(tmp_path)
    expected_files = read_files(sparse_dataset)
    assert actual_files.keys() == expected_files.keys()
    assert [name for name in actual_files if actual_files[name] != expected_files[name]] == []


def test_recording_rejects_directory_with_other_files(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "already holds other files" in get_error_line(run_script("train.py", "demos", "--out", tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("name", ["episodes", "every", "horizon", "seed", "workers"])
@pytest.mark.parametrize("value", [-1, 10**20])
def test_demos_flag_outside_its_range_is_rejected(tmp_path, name, value):
    with pytest.raises(UserError, match=f"--{name} must be at least .*; got {value}"):
        generate_dataset(DemonstrationConfig(tmp_path / "dataset", **{name: value}))
    assert not (tmp_path / "dataset").exists()


def test_episode_count_above_maximum_is_rejected(tmp_path):
    with pytest.raises(UserError, match="at most 100000"):
        generate_dataset(DemonstrationConfig(tmp_path, episodes=10**9))
