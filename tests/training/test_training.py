"""Complete training runs on one process: strategies, methods, resuming and the saved policy."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.common import (
    DATA_DIRECTORY,
    get_error_line,
    load_raw_case,
    make_observation,
    make_tiny_checkpoint,
    read_scalars,
    run_script,
)
from support.training import run_training, train_until_step

from dvla import Instruction, Policy, UserError
from dvla.checkpoints import storage
from dvla.data import schema
from dvla.data.mask_noise import MaskNoise
from dvla.data.video import encode_video
from dvla.data.writer import DatasetWriter, EpisodeData
from dvla.instruction import MODES, VI_PROMPT
from dvla.model.config import METHODS
from dvla.training.config import TrainConfig
from dvla.training.initialization import extend_vocabulary


@pytest.fixture
def config(sparse_dataset, tmp_path):
    """Trains the small model from random weights."""
    return TrainConfig((sparse_dataset,), tmp_path / "run", preset="small", steps=6, batch_size=8, device="cpu")


@pytest.fixture
def fine_tuning_config(config):
    """Trains the bundled policy for one step."""
    return replace(config, preset=None, init="small", strategy="1s", steps=1)


def write_mask_direction_dataset(directory):
    """Writes two episodes with equal images, states and prompts. Only the target mask determines the action.

    Returns the image, the target mask for each action (-1 or 1), and the robot's mask.
    """
    image = np.full((64, 64, 3), 30, np.uint8)
    image[:, :32, 0] = 220
    image[:, 32:, 2] = 220
    masks_by_action = {action: np.zeros((64, 64), bool) for action in (-1, 1)}
    masks_by_action[-1][8:56, 4:28] = True
    masks_by_action[1][8:24, 40:56] = True
    robot_mask = np.zeros((64, 64), bool)
    robot_mask[:4, 28:36] = True
    frame_count = 4
    writer = DatasetWriter(directory, "test", 10)
    for action, mask in masks_by_action.items():
        row = {
            schema.STATE_COLUMN: np.zeros(1, np.float32),
            schema.ACTION_COLUMN: np.float32([action]),
            schema.MODES_COLUMN: json.dumps({"vi": [(VI_PROMPT, ["target"])]}),
            schema.MASK_COLUMN.format("target"): schema.encode_masks([mask]),
            schema.MASK_COLUMN.format("robot"): schema.encode_masks([robot_mask]),
        }
        columns = {name: [value] * frame_count for name, value in row.items()}
        videos = {"base": encode_video([image] * frame_count, 10)}
        writer.append(EpisodeData.from_lists("move", columns, videos, {"base": image.shape}))
    return image, masks_by_action, robot_mask


@pytest.mark.parametrize(
    ("strategy", "li_steps", "mask_mode_steps"),
    [
        ("2s", [1, 2, 3, 4], [3, 4]),
        ("1s", [1, 2, 3, 4], [1, 2, 3, 4]),
        ("2s-noli", [1, 2], [3, 4]),
        ("li", [1, 2, 3, 4], []),
    ],
)
def test_each_strategy_trains_its_modes(config, strategy, li_steps, mask_mode_steps):
    config = replace(config, strategy=strategy, steps=4, batch_size=24)
    run_training(config)
    assert list(read_scalars(config, "loss/li")) == li_steps
    assert list(read_scalars(config, "loss/vli")) == mask_mode_steps
    assert list(read_scalars(config, "loss/vi")) == mask_mode_steps
    policy = Policy.load(config.out)
    assert policy.modes == (MODES if mask_mode_steps else ("li",))
    assert policy.roles == (("target", "goal") if mask_mode_steps else ())


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_to_follow_the_mask(method, tmp_path):
    image, masks_by_action, robot_mask = write_mask_direction_dataset(tmp_path / "dataset")
    storage.save_checkpoint(tmp_path / "initial", make_tiny_checkpoint(None))
    config = TrainConfig(
        data=(tmp_path / "dataset",),
        out=tmp_path / "run",
        init=str(tmp_path / "initial"),
        method=method,
        strategy="1s",
        mix=(0, 0, 1),
        steps=60,
        batch_size=8,
        lr=0.01,
        ema=0.5,
        horizon=2,
        locate_weight=0,
        augment=method == "vp-fade",
        precision="float32",
        device="cpu",
    )
    run_training(config)
    policy = Policy.load(config.out, device="cpu")
    assert policy.config.method == method
    noise = np.zeros(policy.noise_shape)
    for expected_action, mask in masks_by_action.items():
        actions = policy.act({"base": image}, [0], Instruction(target=mask), robot_mask=robot_mask, noise=noise)
        assert (actions * expected_action).min() > 0.5


@pytest.mark.parametrize(("crash_step", "lora_rank"), [(2, 0), (3, 0), (5, 0), (4, 2)])
def test_resumed_run_equals_uninterrupted_run(config, tmp_path, monkeypatch, crash_step, lora_rank):
    config = replace(config, augment=True, lora=lora_rank, mask_noise=MaskNoise(3, 2, 0.1))
    run_training(replace(config, out=tmp_path / "uninterrupted"))
    train_until_step(config, crash_step)
    monkeypatch.setattr("dvla.embodiment.MIN_STD", 9)  # Recomputed statistics would differ from the saved ones.
    run_training(config)
    assert storage.compute_fingerprint(config.out) == storage.compute_fingerprint(tmp_path / "uninterrupted")
    with pytest.raises(UserError, match="steps was 6, is now 7"):
        run_training(replace(config, steps=7))


def test_mix_selects_the_trained_modes(config):
    config = replace(config, strategy="1s", steps=1, mix=(0, 0, 1))
    run_training(config)
    assert [mode for mode in MODES if read_scalars(config, f"loss/{mode}")] == ["vi"]
    assert Policy.load(config.out).modes == ("vi",)


def test_mask_reliance_is_high_only_for_a_policy_that_uses_masks(fine_tuning_config, tmp_path):
    trained = replace(fine_tuning_config, lr=1e-9, batch_size=32, held_out=0.3)
    run_training(trained)
    assert read_scalars(trained, "mask_reliance/vi")[1] > 0.04
    assert read_scalars(trained, "held_out/vi")[1] > 0
    assert read_scalars(trained, "samples_per_second")[1] > 0

    untrained = replace(
        trained,
        out=tmp_path / "untrained",
        method="mp-early",
        init=str(DATA_DIRECTORY / "lerobot"),
        horizon=4,
        batch_size=2,
        tokenizer=DATA_DIRECTORY / "tokenizer.model",
    )
    run_training(untrained)
    # The new mask embedding is random, so masks change the loss slightly, in either direction.
    assert abs(read_scalars(untrained, "mask_reliance/vi")[1]) < 0.15 * read_scalars(untrained, "held_out/vi")[1]


def test_datasets_without_masks_and_with_a_constant_action_train_li(config, caplog, tmp_path):
    names = ("lerobot_v21", "lerobot_v3")
    directories = tuple(shutil.copytree(DATA_DIRECTORY / "datasets" / name, tmp_path / name) for name in names)
    config = replace(config, data=directories, preset=None, init="small", steps=2)
    with pytest.raises(UserError, match=r"annotate.*--strategy li"):
        run_training(config)
    assert not config.out.exists()

    config = replace(config, strategy="li")
    run_training(config)
    assert "action hardly varies in dimensions [4]" in caplog.text
    policy = Policy.load(config.out)
    images, _, _ = load_raw_case("lerobot", 0)
    state = np.load(DATA_DIRECTORY / "datasets/expected.npz")["state"][0]
    actions = policy.act(images, state + 0.01, "pick up the red square")
    assert abs(actions[:, 4] - policy.embodiment.action_stats.mean[4]).max() < 0.1

    (directories[1] / "meta/stats.json").write_text("{}")
    run_training(config)
    assert Policy.load(config.out).embodiment == policy.embodiment


def test_datasets_of_different_robots_are_rejected(config):
    with pytest.raises(UserError, match="differ in name"):
        run_training(replace(config, data=(*config.data, DATA_DIRECTORY / "datasets/lerobot_v3")))


def test_horizon_longer_than_the_stored_chunks_is_rejected(config):
    with pytest.raises(UserError, match="stores 10 actions per frame, but the horizon is 11"):
        run_training(replace(config, horizon=11))


def test_saved_policy_is_the_moving_average(fine_tuning_config):
    run_training(replace(fine_tuning_config, ema=0.75))
    initial = Policy.load("small", device="cpu")
    saved = Policy.load(fine_tuning_config.out, device="cpu")
    initial_weight = initial.model.mask_embedding
    trained_weight = load_file(fine_tuning_config.out / "training-0.safetensors")["weights/mask_embedding"]
    assert (trained_weight - initial_weight).abs().max() > 1e-4
    expected_average = 0.75 * initial_weight + 0.25 * trained_weight
    torch.testing.assert_close(saved.model.mask_embedding, expected_average, atol=1e-6, rtol=0)
    assert saved.embodiment.action_stats.std[:3] == initial.embodiment.action_stats.std[:3]


def test_out_of_range_dimension_gets_new_statistics(fine_tuning_config, tmp_path):
    initial = Policy.load("small", device="cpu").to_checkpoint()
    initial_stats = initial.embodiment.action_stats
    narrow_stats = replace(initial_stats, std=(0.01, *initial_stats.std[1:]))
    embodiment = replace(initial.embodiment, action_stats=narrow_stats)
    storage.save_checkpoint(tmp_path / "initial", replace(initial, embodiment=embodiment))
    run_training(replace(fine_tuning_config, init=str(tmp_path / "initial")))
    saved_stats = Policy.load(fine_tuning_config.out).embodiment.action_stats
    assert saved_stats.std[0] > 0.1
    assert saved_stats.std[1:3] == initial_stats.std[1:3]


def test_action_floor_raises_only_small_standard_deviations(config):
    run_training(replace(config, strategy="1s", steps=1, action_floor=0.2))
    std = Policy.load(config.out).embodiment.action_stats.std
    assert std[3:5] == (0.2, 0.2)
    assert std[6] > 0.9


def test_extended_vocabulary_adds_words_and_preserves_actions(rng):
    original = Policy.load("small", device="cpu")
    new_prompts = {"stack the purple cube on the saucer", "wipe the tray"}
    extended = Policy(extend_vocabulary(original.to_checkpoint(), new_prompts, seed=0), "cpu")
    assert [len(extended.inputs.tokens(prompt)) for prompt in sorted(new_prompts)] == [9, 5]
    assert len(original.inputs.tokens("wipe the tray")) > 5

    images, state = make_observation(rng)
    noise = rng.normal(size=original.noise_shape)
    for _, prompt, _ in original.examples:
        expected = original.act(images, state, prompt, noise=noise)
        assert np.array_equal(extended.act(images, state, prompt, noise=noise), expected)
    checkpoint = extended.to_checkpoint()
    assert extend_vocabulary(checkpoint, new_prompts, seed=0) is checkpoint


def test_changing_the_method_removes_the_mask_roles(fine_tuning_config):
    run_training(replace(fine_tuning_config, method="vp-bbox", strategy="li"))
    assert Policy.load(fine_tuning_config.out).roles == ()


def test_divergence_stops_the_run_and_keeps_the_last_checkpoint(config):
    with pytest.raises(UserError, match="diverged"):
        run_training(replace(config, lr=1e30, save_every=1))
    assert all(parameter.isfinite().all() for parameter in Policy.load(config.out).model.parameters())


def test_script_reports_a_missing_flag_and_trains(dense_dataset, tmp_path):
    flags = ["--data", dense_dataset, "--out", tmp_path / "run", "--steps", 2, "--batch-size", 2]
    assert "choose one starting point" in get_error_line(run_script("train.py", *flags))
    result = run_script("train.py", *flags, "--init", "small", "--method", "mp-late", "--strategy", "2s")
    assert result.returncode == 0, result.stderr
    assert "2/2" in result.stderr
    assert "memory estimate" in result.stderr
    assert Policy.load(tmp_path / "run").modes == MODES


@pytest.mark.parametrize("source", ["transformers", "openpi_jax", "lerobot"])
def test_external_checkpoint_starts_a_run(config, dense_dataset, source):
    config = replace(config, data=(dense_dataset,), steps=2, batch_size=2, tokenizer=DATA_DIRECTORY / "tokenizer.model")
    run_training(replace(config, preset=None, init=str(DATA_DIRECTORY / source)))
    assert Policy.load(config.out, device="cpu").act(*load_raw_case("lerobot", 0)).shape == (50, 7)
