"""How a training run starts: flag limits, what it takes from --init, and what it requires in order to resume."""

import itertools
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from support.common import DATA_DIRECTORY, make_tiny_checkpoint, read_scalars
from support.lerobot_factory import write_dataset, write_video
from support.training import run_training

from dvla import Instruction, Policy, UserError
from dvla.checkpoints import storage
from dvla.data.mask_noise import MaskNoise
from dvla.instruction import MODES
from dvla.training import initialization, planning
from dvla.training.config import FLAG_RANGES, TrainConfig
from dvla.training.distributed import DistributedContext
from dvla.utils.file_io import read_json, write_json, write_jsonl

RELEASE = DATA_DIRECTORY / "release-0.1.0"
LIBERO_POLICY = RELEASE / "checkpoints/libero"
UR5E_POLICY = RELEASE / "checkpoints/ur5e"
DEMONSTRATIONS = RELEASE / "datasets/demonstrations"
RECORDING = RELEASE / "datasets/recording"
CAMERA = "observation.images.top"
CHINESE_CHARACTERS = "".join(map(chr, range(0x4E00, 0x4E00 + 4400)))


@pytest.fixture
def config(tmp_path):
    """A LIBERO policy that has learned masks, on a UR5e's dataset."""
    options = {"steps": 2, "batch_size": 2, "precision": "float32", "device": "cpu"}
    return TrainConfig((RECORDING,), tmp_path / "run", init=str(LIBERO_POLICY), strategy="li", **options)


def train_and_load(config, **changes):
    """Runs `config` with `changes` to its flags, and returns the saved checkpoint."""
    config = replace(config, **changes)
    run_training(config)
    return storage.load_checkpoint(config.out)


def write_custom_dataset(directory, seed=0, cameras=(CAMERA,), dimension_count=3):
    values = np.random.default_rng(seed).normal(size=(2, 4, dimension_count)).astype(np.float32)
    columns = {"observation.state": values[0], "action": values[1]}
    return write_dataset(directory, "v2.1", [4], columns, list(cameras))


def write_dataset_with_prompts(directory, prompts, frames_per_episode=None):
    """Writes one frame for each prompt."""
    frames_per_episode = frames_per_episode or len(prompts)
    columns = dict.fromkeys(("observation.state", "action"), np.zeros((len(prompts), 1), np.float32))
    write_dataset(directory, "v2.1", [frames_per_episode] * (len(prompts) // frames_per_episode), columns, [CAMERA])
    for episode_index, path in enumerate(sorted(directory.glob("data/*/*.parquet"))):
        task_indices = np.arange(frames_per_episode) + episode_index * frames_per_episode
        pq.write_table(pq.read_table(path).drop("task_index").append_column("task_index", [task_indices]), path)
    tasks = [{"task_index": index, "task": prompt} for index, prompt in enumerate(prompts)]
    write_jsonl(directory / "meta/tasks.jsonl", tasks)
    return directory


def test_new_robot_inherits_no_mask_mode_role_suite_or_example(config):
    saved = train_and_load(config, init="small")
    assert (saved.modes, saved.roles, saved.suites) == (("li",), (), ())
    assert [prompt for _, prompt, _ in saved.examples] == ["put the red square on the blue one", "wave"]
    images = dict.fromkeys(("base", "wrist"), np.zeros((96, 128, 3), np.uint8))
    instruction = Instruction(target=np.ones((96, 128), bool))
    with pytest.raises(UserError, match="never trained on masks"):
        Policy(saved, "cpu").act(images, saved.embodiment.state_stats.mean, instruction)


@pytest.mark.parametrize(
    ("changes", "expected_modes"),
    [
        ({"strategy": "2s", "mix": (0, 1, 0)}, ("li", "vli")),
        ({"strategy": "1s", "mix": (0, 0, 1)}, ("vi",)),
        ({"strategy": "2s-noli"}, MODES),
        ({"strategy": "2s-noli", "skip_first_stage": True}, ("vli", "vi")),
    ],
)
def test_new_robot_gets_exactly_the_trained_modes(config, changes, expected_modes):
    saved = train_and_load(config, **changes)
    assert saved.modes == expected_modes
    assert {mode for mode, _, _ in saved.examples} == set(expected_modes)


@pytest.mark.parametrize(
    ("changes", "expected_modes"),
    [
        ({}, MODES),
        ({"camera_shapes": (("base", 480, 640), ("wrist", 480, 640)), "servo_settings": (0.1, 300)}, MODES),
        ({"camera_shapes": (("base", 720, 1280), ("wrist", 480, 640))}, ("li",)),
        ({"servo_settings": (0.2, 300)}, ("li",)),
        ({"control_hz": 20}, ("li",)),
        ({"cameras": ("base",)}, ("li",)),
    ],
)
def test_same_arm_inherits_mask_modes_only_in_an_equivalent_workcell(config, tmp_path, changes, expected_modes):
    initial = storage.load_checkpoint(UR5E_POLICY)
    storage.save_checkpoint(tmp_path / "initial", replace(initial, embodiment=replace(initial.embodiment, **changes)))
    saved = train_and_load(config, init=str(tmp_path / "initial"))
    assert saved.modes == expected_modes
    assert saved.roles == (initial.roles if expected_modes == MODES else ())
    assert saved.embodiment.camera_shapes == (("base", 96, 128), ("wrist", 96, 128))
    assert saved.embodiment.servo_settings == tuple(read_json(RECORDING / "meta/deictic.json")["servo"])


def test_other_action_convention_resets_modes_but_keeps_seen_suites(config):
    columns = replace(config.columns, delta_dims=(0, 1, 2))
    saved = train_and_load(config, init="small", data=(DEMONSTRATIONS,), columns=columns)
    assert (saved.modes, saved.roles) == (("li",), ())
    assert "spatial-zs" in saved.suites


@pytest.mark.parametrize(("seed", "expected_modes"), [(0, MODES), (1, ("li",))])
def test_custom_robot_inherits_mask_modes_only_on_the_same_data(config, tmp_path, seed, expected_modes):
    initial = train_and_load(config, data=(write_custom_dataset(tmp_path / "first"),), out=tmp_path / "initial")
    storage.save_checkpoint(tmp_path / "initial", replace(initial, modes=MODES, roles=("target",)))
    saved = train_and_load(
        config, data=(write_custom_dataset(tmp_path / "second", seed),), init=str(tmp_path / "initial")
    )
    assert saved.modes == expected_modes


@pytest.mark.parametrize("dataset", [DEMONSTRATIONS, RECORDING], ids=["same robot", "new robot"])
def test_first_stage_of_a_mask_policy_starts_the_same_second_stage(config, tmp_path, dataset):
    config = replace(config, data=(dataset,), strategy="2s", steps=4)
    expected = train_and_load(config)
    second = replace(config, init=str(config.out / "first-stage"), skip_first_stage=True, out=tmp_path / "second")
    actual = train_and_load(second)
    assert list(read_scalars(second, "loss")) == [3, 4]
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    assert (actual.modes, actual.roles, actual.examples) == (expected.modes, expected.roles, expected.examples)


def test_four_camera_checkpoint_starts_a_run(config, tmp_path):
    directory = shutil.copytree(DATA_DIRECTORY / "lerobot", tmp_path / "initial")
    cameras = [f"observation.images.cam_{name}" for name in ("high", "left_wrist", "right_wrist", "low")]
    metadata = read_json(directory / "config.json")
    metadata["input_features"] = {camera: {"type": "VISUAL", "shape": [3, 480, 640]} for camera in cameras}
    metadata["input_features"]["observation.state"] = {"type": "STATE", "shape": [7]}
    write_json(directory / "config.json", metadata)
    features = (*cameras, "observation.state", "action")
    names = [f"{feature}.{moment}" for feature, moment in itertools.product(features, ("mean", "std"))]
    for path in directory.glob("policy_*.safetensors"):
        save_file({name: np.ones(7, np.float32) for name in names}, path)
    dataset = write_custom_dataset(tmp_path / "dataset", cameras=cameras[:3], dimension_count=7)
    saved = train_and_load(
        config, data=(dataset,), init=str(directory), tokenizer=DATA_DIRECTORY / "tokenizer.model", horizon=2, steps=1
    )
    assert saved.embodiment.cameras == ("base", "wrist", "wrist2")
    assert read_json(config.out / "run.json")["init"] == storage.compute_fingerprint(directory)


def test_settings_hold_fingerprint_of_the_checkpoint_that_was_read(config, tmp_path, monkeypatch):
    directory = shutil.copytree(LIBERO_POLICY, tmp_path / "initial")
    read_checkpoint = initialization.read_checkpoint

    def read_then_replace(*arguments):
        initial = read_checkpoint(*arguments)
        storage.save_checkpoint(directory, make_tiny_checkpoint("mp-late"))
        return initial

    monkeypatch.setattr(initialization, "read_checkpoint", read_then_replace)
    train_and_load(config, init=str(directory))
    assert read_json(config.out / "run.json")["init"] == storage.compute_fingerprint(LIBERO_POLICY)


def test_ranks_that_read_different_checkpoints_are_rejected(config, monkeypatch):
    monkeypatch.setattr(
        DistributedContext, "gather_objects", lambda _, settings: [settings, settings | {"init": "0123456789abcdef"}]
    )
    with pytest.raises(UserError, match="changed while the ranks were reading it"):
        train_and_load(config)
    assert not config.out.exists()


@pytest.mark.parametrize("name", ["small", "lerobot/pi0_base"])
def test_existing_path_takes_precedence_over_bundled_name_and_hub_id(config, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(LIBERO_POLICY, name)
    train_and_load(config, init=name)
    assert read_json(config.out / "run.json")["init"] == storage.compute_fingerprint(LIBERO_POLICY)


def test_hub_id_is_downloaded_although_its_owner_is_a_directory(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lerobot/my_dataset").mkdir(parents=True)
    monkeypatch.setattr("dvla.checkpoints.hub.download_checkpoint", lambda _: LIBERO_POLICY)
    train_and_load(config, init="lerobot/pi0_base")
    assert read_json(config.out / "run.json")["init"] == storage.compute_fingerprint(LIBERO_POLICY)


@pytest.mark.parametrize("output_directory", ["small", "small/run"])
def test_output_directory_cannot_shadow_init(config, tmp_path, monkeypatch, output_directory):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="would then replace --init small"):
        train_and_load(config, init="small", out=Path(output_directory))


def test_output_directory_inside_external_checkpoint_is_rejected(config, tmp_path):
    output_directory = shutil.copytree(DATA_DIRECTORY / "lerobot", tmp_path / "external") / "run"
    with pytest.raises(FileExistsError, match="inside another tool's checkpoint"):
        train_and_load(config, out=output_directory)
    assert not output_directory.exists()


@pytest.mark.parametrize("is_from_release", [False, True])
def test_resuming_rejects_replaced_video_and_accepts_moved_dataset(config, tmp_path, is_from_release):
    if is_from_release:  # It has no image fingerprint until it is first resumed.
        config = replace(config, strategy="2s", steps=6, batch_size=8)
        shutil.copytree(RELEASE / "training", config.out)
    expected = train_and_load(config)
    dataset = shutil.copytree(RECORDING, tmp_path / "moved", copy_function=shutil.copy)
    assert train_and_load(config, data=(dataset,)).fingerprint == expected.fingerprint
    frames = [np.zeros((96, 128, 3), np.uint8)] * read_json(dataset / "meta/info.json")["total_frames"]
    write_video(dataset / "videos/observation.images.wrist/chunk-000/file-001.mp4", frames)
    with pytest.raises(UserError, match=f"images of {dataset} have changed"):
        train_and_load(config, data=(dataset,))


def test_resuming_rejects_another_tokenizer(config):
    saved = train_and_load(config)
    storage.save_checkpoint(config.out, replace(saved, tokenizer=make_tiny_checkpoint(None).tokenizer))
    with pytest.raises(UserError, match=r"tokenizer in .* differs"):
        train_and_load(config)


@pytest.mark.parametrize("name", FLAG_RANGES)
def test_flag_outside_its_range_is_rejected_before_data_is_read(config, tmp_path, name):
    minimum, maximum = FLAG_RANGES[name]
    for value in (minimum - 1, maximum * 2, 10**40, math.inf, math.nan):
        with pytest.raises(UserError, match=f"^--{name.replace('_', '-')} must be from"):
            train_and_load(config, data=(tmp_path / "absent",), **{name: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": 200_000}, "--horizon must be from 1 to 1024, not 200000"),
        ({"batch_size": 10**9}, "--batch-size must be from 1 to 16384"),
        ({"steps": 99999999999999999999}, "--steps must be from 1 to 100000000"),
        ({"strategy": "1s", "mix": (1e308, 1e308, 1e308)}, "--mix weights must be"),
        ({"strategy": "1s", "mix": (5e-324, 0, 0)}, "--mix weights must be"),
        ({"strategy": "2s-noli", "mix": (1, 0, 0)}, "without a mode"),
        ({"method": "mp-inter", "inter_layers": 10**20}, "mp-inter takes 1 to 1 layers"),
        ({"first_stage": math.nan}, "between 0 and 1"),
        ({"ema": 1.0}, "--ema must be at least 0 and less than 1"),
        ({"strategy": "2s", "mask_noise": MaskNoise(drop=1)}, "--mask-noise.drop 1 removes every mask"),
    ],
)
def test_invalid_flag_is_named_in_the_error(config, changes, message):
    with pytest.raises(UserError, match=message):
        train_and_load(config, **changes)
    assert not config.out.exists()


def test_flags_at_their_maximum_train(config):
    names = ("horizon", "lora", "seed", "cache_gb", "micro_batch", "save_every", "action_floor", "locate_weight")
    maximums = {name: FLAG_RANGES[name][1] for name in names}
    assert train_and_load(config, steps=1, **maximums).config.horizon == 1024


def test_large_preset_is_not_allocated_before_the_memory_check(config, monkeypatch, caplog):
    def require_meta_device(module, name, parameter):
        assert parameter.is_meta, f"{name} was allocated"

    monkeypatch.setattr(planning, "get_device_memory", lambda _: 16e9)
    caplog.set_level("INFO", logger="dvla")
    config = replace(config, init=None, preset="pi0")
    with torch.nn.modules.module.register_module_parameter_registration_hook(require_meta_device):
        run_training(replace(config, dry_run=True))
        assert "memory estimate" in caplog.text
        with pytest.raises(UserError, match=r"exceeds device memory \(16.0 GB\)"):
            run_training(config)
    assert not config.out.exists()


@pytest.mark.parametrize("origin", [{"init": None, "preset": "small"}, {"init": str(LIBERO_POLICY)}])
def test_prompts_with_4400_distinct_characters_train(config, tmp_path, origin):
    prompts = [CHINESE_CHARACTERS[index : index + 40] for index in range(0, len(CHINESE_CHARACTERS), 40)]
    dataset = write_dataset_with_prompts(tmp_path / "dataset", prompts)
    saved = train_and_load(config, data=(dataset,), steps=1, **origin)
    assert set(CHINESE_CHARACTERS) <= set(saved.tokenizer.pieces)
    assert len(load_file(config.out / "model.safetensors")["pi0.embedding"]) >= len(saved.tokenizer)


def test_extended_tokenizer_learns_further_characters(config, tmp_path):
    initial = initialization.extend_vocabulary(storage.load_checkpoint(LIBERO_POLICY), set(CHINESE_CHARACTERS), seed=0)
    storage.save_checkpoint(tmp_path / "initial", initial)
    prompt = "".join(map(chr, range(0x7000, 0x7000 + 30)))  # 90 tokens as bytes
    saved = train_and_load(
        config, data=(write_dataset_with_prompts(tmp_path / "dataset", [prompt]),), init=str(tmp_path / "initial")
    )
    assert set(prompt) <= set(saved.tokenizer.pieces)


def test_overlong_prompt_names_the_episode_to_skip(config, tmp_path):
    dataset = write_dataset_with_prompts(tmp_path / "dataset", ["wave", "wave " * 99], frames_per_episode=1)
    with pytest.raises(UserError, match=f"prompt is too long.*--skip-episodes {dataset}:1$"):
        train_and_load(config, data=(dataset,))
    saved = train_and_load(config, data=(dataset,), columns=replace(config.columns, skip_episodes=(f"{dataset}:1",)))
    assert saved.examples == (("li", "wave", ()),)


def test_missing_compiler_disables_only_the_default_compilation(config, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "absent-compiler")
    monkeypatch.setattr(planning, "MIN_COMPILED_STEPS", 2)
    with pytest.raises(UserError, match="needs the C\\+\\+ compiler absent-compiler"):
        train_and_load(config, compile=True)
    train_and_load(config)
    assert "without torch.compile" in caplog.text
    assert list(read_scalars(config, "loss")) == [1, 2]
