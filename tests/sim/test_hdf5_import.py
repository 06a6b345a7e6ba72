"""`train.py demos --hdf5`, on six steps from each of two demonstrations that LIBERO's own script wrote."""

import shutil

import h5py
import numpy as np
import pytest
from PIL import Image
from support.common import DATA_DIRECTORY, run_script
from support.simulation import list_outlined_roles, reset_scene

from dvla import UserError
from dvla.data.dataset import Dataset
from dvla.data.schema import decode_masks
from dvla.sim.libero.environment import IDLE_ACTION
from dvla.sim.libero.hdf5_import import find_demonstrations, replay_demonstration
from dvla.sim.libero.task_catalog import SPATIAL_TASKS

(HDF5_PATH,) = (DATA_DIRECTORY / "datasets").glob("*.hdf5")


def test_each_action_gets_preceding_observation(tmp_path):
    result = run_script("train.py", "demos", "--hdf5", HDF5_PATH.parent, "--workers", 1, "--out", tmp_path)
    assert "2 replayed episodes (12 frames)" in result.stdout
    dataset = Dataset(tmp_path, tmp_path)
    assert dataset.provenance["suites"] == ["object"]
    assert dataset.provenance["episodes"] == 2
    with h5py.File(HDF5_PATH) as file:
        for episode, group in zip(dataset.episodes, file["data"].values(), strict=True):
            np.testing.assert_allclose(episode.get_action_chunks(1)[:, 0], group["actions"], 1e-6)
            states_after_action = np.hstack([group["obs/ee_states"], group["obs/gripper_states"]])
            np.testing.assert_allclose(episode.states.read()[1:], states_after_action[:-1], atol=2e-3)
            images_after_action = group["obs/agentview_rgb"][()][:, ::-1]
            for frame_index in range(1, 6):
                image = np.asarray(Image.fromarray(episode.read_image("base", frame_index)).reduce(2), float)
                errors = np.abs(images_after_action - image).mean((1, 2, 3))
                assert errors.argmin() == frame_index - 1
                assert errors.min() < 4
    assert list_outlined_roles(tmp_path / "preview.mp4") == ["target", "goal"]


def test_replay_uses_stored_model_or_reconstructs_scene(tmp_path):
    environment = reset_scene("spatial", 7, trial=0)
    actions = np.array([IDLE_ACTION, IDLE_ACTION + 0.3, IDLE_ACTION * 0.7, -IDLE_ACTION])
    states = []
    expected_masks = []
    for action in actions:
        environment.restore(environment.get_snapshot())
        states.append(environment.get_snapshot())
        expected_masks.append(environment.render_masks())
        environment.step(action)
    with h5py.File(tmp_path / f"{SPATIAL_TASKS[7].name}_demo.hdf5", "w") as file:
        for name in ("demo_10", "demo_2"):
            file[f"data/{name}/states"] = states
            file[f"data/{name}/actions"] = actions
        file["data/demo_2"].attrs["model_file"] = environment.libero.sim.model.get_xml()

    with_model, without_model = find_demonstrations([tmp_path])
    assert (with_model.name, without_model.name) == ("demo_2", "demo_10")
    names_by_role = {"target": "akita_black_bowl_1", "goal": "plate_1", "reference": "flat_stove_1", "robot": "robot"}
    for demonstration, min_iou in ((with_model, 0.995), (without_model, 0.8)):
        columns = replay_demonstration(demonstration, drop_noops=True).columns
        np.testing.assert_allclose(columns["action"], actions[[1, 3]], 1e-6)
        for role, name in names_by_role.items():
            (mask,) = decode_masks(columns[f"deictic.{role}"][1], (256, 256))
            expected_mask = expected_masks[3][name]
            assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > min_iou, role


def test_file_of_another_task_is_rejected(tmp_path):
    shutil.copy(HDF5_PATH, tmp_path / "turn_on_the_stove_demo.hdf5")
    with pytest.raises(UserError, match="no demonstration of the paper's tasks"):
        find_demonstrations([tmp_path])


def test_demonstration_with_nan_is_named(tmp_path):
    path = tmp_path / HDF5_PATH.name
    path.write_bytes(HDF5_PATH.read_bytes())
    with h5py.File(path, "r+") as file:
        file["data/demo_1/actions"][2, 0] = np.nan
    with pytest.raises(UserError, match=f"demo_1 of .*{path.name}.*NaN"):
        replay_demonstration(find_demonstrations([tmp_path])[1], drop_noops=False)


def test_truncated_file_is_named(tmp_path):
    (tmp_path / HDF5_PATH.name).write_bytes(HDF5_PATH.read_bytes()[:9999])
    with pytest.raises(UserError, match=f"{HDF5_PATH.name}.*truncated"):
        find_demonstrations([tmp_path])
