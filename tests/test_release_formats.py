"""Files that release 0.1.0 wrote still open, resume and report, with the values that it computed from them.

Never regenerate these fixtures to make a test pass: users have the same files.
"""

import csv
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.common import DATA_DIRECTORY, read_scalars, run_script
from support.fake_tracker import make_color_tracker
from support.training import run_training
from support.web_client import WebSocketClient, serve_session

from dvla import Instruction, Policy
from dvla.data.dataset import Dataset
from dvla.data.schema import ANNOTATION_PATH, decode_masks
from dvla.data.writer import DatasetWriter, EpisodeData
from dvla.instruction import MODES
from dvla.results import robot_report
from dvla.results.simulation_report import SimulationReportConfig, build_report
from dvla.robot import toml_config
from dvla.robot.trial_schedule import TrialProtocol
from dvla.robot.ur5e.robot import UR5e
from dvla.training.config import TrainConfig
from dvla.ui.annotation import AnnotationSession, open_annotation_directory
from dvla.ui.config import RobotConfig
from dvla.ui.recording import open_dataset_directory
from dvla.ui.trials import TrialSession, open_results_directory
from dvla.utils.file_io import read_json, read_jsonl

RELEASE_DIRECTORY = DATA_DIRECTORY / "release-0.1.0"
EXPECTED_DIRECTORY = RELEASE_DIRECTORY / "expected"


@pytest.fixture(autouse=True)
def enter_copy_of_fixtures(tmp_path, monkeypatch):
    shutil.copytree(DATA_DIRECTORY / "datasets/lerobot_v3", tmp_path / "datasets/lerobot_v3")  # the annotated dataset
    monkeypatch.chdir(shutil.copytree(RELEASE_DIRECTORY, tmp_path / RELEASE_DIRECTORY.name))


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def select_columns(row, columns):
    return {column: row[column] for column in columns}


def read_jsonl_columns(path, columns):
    return [select_columns(row, columns) for row in read_jsonl(path)]


def assert_actions_match(policy, name):
    expected = np.load(EXPECTED_DIRECTORY / f"{name}.npz")
    images = {camera: expected[camera] for camera in ("base", "wrist")}
    masks = {role: expected[role] for role in ("target", "goal")}
    instructions = {"li": "put this there", "vli": Instruction("put this there", **masks), "vi": Instruction(**masks)}
    for mode, instruction in instructions.items():
        actions = policy.act(images, expected["state"], instruction, noise=expected["noise"])
        normalized_errors = (actions - expected[mode]) / policy.embodiment.action_stats.std
        assert np.abs(normalized_errors).max() < 1e-3, mode


def assert_dataset_matches(dataset, name):
    """Checks the first and the last frame of each episode that the release wrote."""
    expected = np.load(EXPECTED_DIRECTORY / f"{name}.npz")
    actual = {}
    for prefix, expected_prompts in read_json(EXPECTED_DIRECTORY / f"{name}.json").items():
        episode_index, frame_index = map(int, prefix.split("/"))
        episode = dataset.episodes[episode_index]
        actual[f"{episode_index}/states"] = episode.states.read()
        for camera in dataset.cameras:
            actual[f"{prefix}/{camera}"] = episode.read_image(camera, frame_index)[::4, ::4]
        annotations = [episode.get_annotation(frame_index, 4), *episode.get_alternatives(frame_index, 4)]
        assert json.loads(json.dumps([annotation.prompts_by_mode for annotation in annotations])) == expected_prompts
        for annotation_index, annotation in enumerate(annotations):
            actual[f"{prefix}/{annotation_index}/actions"] = annotation.actions
            for role, encoded_masks in annotation.masks.items():
                if encoded_masks:
                    masks = decode_masks(encoded_masks, dataset.image_shape)
                    actual[f"{prefix}/{annotation_index}/{role}"] = np.array(masks)
    assert actual.keys() == expected.keys()
    for key, values in actual.items():
        tolerance = 3 if values.dtype == np.uint8 else 0  # YUV to RGB conversion depends on the instruction set
        np.testing.assert_allclose(values.astype(float), expected[key], rtol=0, atol=tolerance, err_msg=key)


def assert_csv_matches(path, expected_name):
    """A report may have more columns than the release's."""
    expected_rows = read_csv(EXPECTED_DIRECTORY / expected_name)
    assert [select_columns(row, expected_rows[0]) for row in read_csv(path)] == expected_rows


@pytest.mark.parametrize("name", ["libero", "ur5e"])
def test_checkpoint_keeps_actions_and_fingerprint(name):
    policy = Policy.load(f"checkpoints/{name}", device="cpu")
    assert policy.fingerprint == np.load(EXPECTED_DIRECTORY / f"{name}.npz")["fingerprint"]
    assert (policy.embodiment.name, policy.modes, policy.roles) == (name, MODES, ("target", "goal"))
    assert_actions_match(policy, name)
    policy.save(f"checkpoints/{name}")
    assert_actions_match(Policy.load(f"checkpoints/{name}", device="cpu"), name)


@pytest.mark.parametrize("directory", ["datasets/demonstrations", "datasets/recording", "annotations"])
def test_dataset_decodes_to_same_values(directory, tmp_path):
    assert_dataset_matches(Dataset(Path(directory), tmp_path), Path(directory).name)


def test_recording_accepts_another_episode(emulator, tmp_path):
    directory = Path("datasets/recording")
    columns = pq.read_table(directory / "data/chunk-000/file-000.parquet").to_pydict()
    for name in ("timestamp", "frame_index", "episode_index", "index", "task_index"):
        del columns[name]
    for name in ("observation.state", "action"):
        columns[name] = np.float32(columns[name])
    videos = {
        camera: (directory / f"videos/observation.images.{camera}/chunk-000/file-000.mp4").read_bytes()
        for camera in ("base", "wrist")
    }
    with open_dataset_directory(RobotConfig(config=emulator.config_path).load_workcell(), directory):
        DatasetWriter(directory, "ur5e", 30).append(
            EpisodeData.from_lists("repeat", columns, videos, dict.fromkeys(videos, (96, 128, 3)))
        )
    dataset = Dataset(directory, tmp_path)
    assert_dataset_matches(dataset, "recording")
    first, _, appended = dataset.episodes
    np.testing.assert_array_equal(appended.states.read(), first.states.read())
    np.testing.assert_array_equal(appended.read_image("base", 3), first.read_image("base", 3))


def test_annotation_continues_from_draft(tmp_path):
    directory = Path("annotations")
    draft = read_json(directory / ANNOTATION_PATH.format(1))
    dataset = Dataset(Path("../datasets/lerobot_v3"), tmp_path)
    with (
        open_annotation_directory(dataset, directory),
        serve_session(AnnotationSession(dataset, directory, make_color_tracker())) as url,
        closing(WebSocketClient(url)) as client,
    ):
        client.wait_for_message("1 of 3 episodes are done")
        client.press_button("save")
        client.wait_for_message("2 of 3 episodes are done")
    episodes = Dataset(directory, tmp_path).episodes
    assert [episode.modes for episode in episodes] == [set(MODES), set(MODES), {"li"}]
    annotations = [episodes[1].get_annotation(frame_index, 1) for frame_index in range(len(episodes[1]))]
    assert [annotation.masks["target"] for annotation in annotations] == draft["masks"]["target"]
    assert annotations[0].prompts_by_mode["vli"] == [("pick this up", ("target",))]


def test_training_resumes_with_same_losses_and_policy():
    options = {"steps": 6, "batch_size": 8, "precision": "float32", "device": "cpu"}
    config = TrainConfig((Path("datasets/recording"),), Path("training"), init="checkpoints/libero", **options)
    interrupted = Policy.load(config.out, device="cpu")
    assert (interrupted.modes, interrupted.roles) == (("li",), ())  # Its files also list the modes of --init.
    shutil.rmtree(config.out / "tensorboard")  # so that a run that restarted from step 1 would be detected
    run_training(config)
    for mode, losses in read_json(EXPECTED_DIRECTORY / "training.json").items():
        expected = {int(step): loss for step, loss in losses.items() if int(step) > 2}
        assert read_scalars(config, f"loss/{mode}") == pytest.approx(expected, rel=1e-4)
    assert_actions_match(Policy.load(config.out, device="cpu"), "resumed")


def test_evaluations_report_same_metrics():
    build_report(
        SimulationReportConfig((Path("evaluations/complete"), Path("evaluations/interrupted")), out=Path("report.html"))
    )
    assert_csv_matches(Path("report.csv"), "evaluations.csv")


def test_evaluation_resumes_with_remaining_rollout():
    directory = Path("evaluations/interrupted")
    (stored_row,) = read_jsonl(directory / "episodes.jsonl")
    flags = ["--suite", "spatial", "--tasks", 0, "--mode", "vi", "--trials", 2, "--videos", 0, "--workers", 1]
    result = run_script("eval_sim.py", "--policy", "checkpoints/libero", *flags, "--draft", "--out", directory)
    assert result.returncode == 0, result.stderr
    assert read_jsonl_columns(directory / "episodes.jsonl", stored_row)[0] == stored_row
    columns = stored_row.keys() - {"end_state"}  # a hash of floating-point values, which depend on the CPU
    expected_rows = read_jsonl_columns(EXPECTED_DIRECTORY / "resumed-episodes.jsonl", columns)
    assert read_jsonl_columns(directory / "episodes.jsonl", columns) == expected_rows


def test_trials_report_same_metrics_and_resume(emulator):
    directory = Path("trials")
    robot_report.build_report(directory, unblind=True)
    assert_csv_matches(directory / "report.csv", "trials-unblinded.csv")

    protocol = toml_config.load_toml(Path("trials.toml"), TrialProtocol)
    policies = {name: Policy.load(entry.path, device="cpu") for name, entry in protocol.policies.items()}
    fingerprints = {name: policy.fingerprint for name, policy in policies.items()}
    with (
        closing(UR5e(RobotConfig(config=emulator.config_path).load_workcell())) as robot,
        open_results_directory(protocol, fingerprints, directory),
        serve_session(TrialSession(robot, make_color_tracker(), protocol, policies, directory)) as url,
        closing(WebSocketClient(url)) as client,
    ):
        client.wait_for_message("Trial 4 of 4")
        client.start()
        client.stop()
        client.press_button("failure")
        client.wait_for_message("all trials are done")
    columns = ("trial", "bundle", "scene", "policy", "mode", "outcome")
    expected_rows = read_jsonl_columns(EXPECTED_DIRECTORY / "resumed-trials.jsonl", columns)
    assert read_jsonl_columns(directory / "trials.jsonl", columns) == expected_rows
    robot_report.build_report(directory)
    assert_csv_matches(directory / "report.csv", "trials-resumed.csv")
