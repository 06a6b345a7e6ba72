"""`Policy`: its arguments and their errors, batching, loading and saving."""

import itertools
import json
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support.common import (
    DATA_DIRECTORY,
    LIBERO_STATE,
    get_tiny_policy,
    make_observation,
    make_random_mask,
    make_tiny_checkpoint,
)

from dvla import Instruction, Policy, UserError
from dvla.checkpoints import storage
from dvla.checkpoints.loading import read_checkpoint
from dvla.embodiment import EMBODIMENTS, NormalizationStats
from dvla.model.config import METHODS

IMAGE = np.zeros((64, 80, 3), np.uint8)
NOISE = np.ones((4, 8))


@pytest.fixture(scope="module")
def bundled_policy():
    return Policy.load("small", device="cpu")


def capture_error_message(function, *arguments, error_type=UserError, **options):
    """Calls `function`, and returns the message of its error: one line with the cause, and then the remedy."""
    with pytest.raises(error_type) as error_info:
        function(*arguments, **options)
    message = str(error_info.value)
    assert "\n" not in message
    assert "; " in message
    return message


def predict_with_masks(policy):
    """Returns the actions for a fixed observation, mask and noise."""
    rng = np.random.default_rng(0)
    mask = make_random_mask(rng)
    noise = np.ones(policy.noise_shape)
    return policy.act(*make_observation(rng), Instruction(target=mask), robot_mask=mask[::-1], noise=noise)


def predict_from_state(policy, state):
    """Returns the actions for `state`, with fixed images, text and noise."""
    images, _ = make_observation(np.random.default_rng(0))
    return policy.act(images, state, "put this there", noise=np.ones(policy.noise_shape))


def compute_rotation_matrix(axis_angle):
    return torch.linalg.matrix_exp(torch.tensor(np.cross(np.eye(3), axis_angle)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"instruction": Instruction(target=np.ones((80, 64)))}, "80x64, but the base image is 64x80"),
        ({"images": {"base": np.zeros((64, 80, 3)), "wrist": IMAGE}}, "base image is float64"),
        ({"images": {"base": IMAGE, "wrist": torch.tensor(IMAGE).permute(2, 0, 1)}}, "wrist image is channel-first"),
        ({"images": {"base": np.zeros((64, 80, 4), np.uint8), "wrist": IMAGE}}, "(64, 80, 4)"),
        ({"images": {"base": np.zeros((9000, 1, 3), np.uint8), "wrist": IMAGE}}, "at most 8192"),
        ({"images": {"base": IMAGE}}, "'wrist' camera is missing"),
        ({"images": {"base": IMAGE, "wrist": IMAGE, "top": IMAGE}}, "no 'top' camera"),
        ({"images": IMAGE}, "pass a dict"),
        ({"state": [0, 0, np.nan, 0, 0, 0, 0, 0]}, "state is NaN or infinite at index [2]"),
        ({"state": np.zeros(7)}, "shape (7,); pass numbers of shape (8,)"),
        ({"state": [np.zeros(3), np.zeros(3), np.zeros(2)]}, "not a rectangular array"),
        ({"instruction": "put this there " * 20}, "too long"),
        ({"instruction": "x" * 10**7}, "10000000 characters"),
        ({"instruction": "put \udcff"}, "not valid Unicode"),
        ({"noise": np.zeros((4, 7))}, "shape (4, 8)"),
        ({"instruction": Instruction(target=np.ones((64, 80)))}, "robot_mask="),
    ],
)
def test_invalid_observation_is_rejected(overrides, message):
    arguments = {"images": {"base": IMAGE, "wrist": IMAGE}, "state": LIBERO_STATE, "instruction": "put this there"}
    assert message in capture_error_message(get_tiny_policy("vp-fade").act, **(arguments | overrides))


@pytest.mark.parametrize(
    ("dims", "factor", "message"),
    [
        (slice(0, 3), 1000, "dimension 0 is -150,"),  # millimeters
        (slice(0, 3), 100, "dimension 0 is -15,"),  # centimeters
        (slice(3, 6), 180 / np.pi, "dimension 3 is 179.909,"),  # degrees
        (slice(6, 8), 1000, "dimension 6 is 40,"),
        (slice(6, 8), 25, "dimension 6 is 1,"),  # a fraction of the opening
    ],
)
def test_state_in_other_units_is_rejected(bundled_policy, dims, factor, message):
    state = np.array(LIBERO_STATE)
    state[dims] *= factor
    error_message = capture_error_message(predict_from_state, bundled_policy, state)
    assert message in error_message
    assert f"training range of {bundled_policy.embodiment.state_stats.mean[dims.start]:.3g} ±" in error_message


@pytest.mark.parametrize("name", ["ur5e", "custom"])
def test_joints_in_degrees_are_rejected_and_a_constant_joint_is_not(name):
    mean = np.array([-0.2, -1.3, 1.7, -2.0, -1.55, -1.8, 0.4])
    stats = NormalizationStats(tuple(mean), (0.3, 0.2, 0.3, 0.2, 0.0, 0.01, 0.4))
    embodiment = replace(EMBODIMENTS["ur5e"], name=name, delta_dims=(), state_stats=stats, action_stats=stats)
    policy = Policy(replace(make_tiny_checkpoint(None), embodiment=embodiment), "cpu")
    assert "dimension 0 is -11.4" in capture_error_message(predict_from_state, policy, np.degrees(mean))
    assert "dimension 6 is 255" in capture_error_message(predict_from_state, policy, [*mean[:6], 255])
    assert np.isfinite(predict_from_state(policy, mean + np.eye(7)[5])).all()
    assert np.array_equal(predict_from_state(policy, mean + np.eye(7)[4] / 100), predict_from_state(policy, mean))


def test_every_reachable_libero_state_is_accepted(bundled_policy, rng):
    """Any rotation, anywhere in the arm's reach, for a policy whose demonstrations never left the start pose."""
    stationary_embodiment = EMBODIMENTS["libero"].with_statistics([(np.array([LIBERO_STATE]), np.zeros((1, 1, 7)))])
    for _ in range(200):
        axis = rng.normal(size=3)
        rotation = axis / np.linalg.norm(axis) * rng.uniform(0, 2 * np.pi)
        position = rng.uniform([-1.8, -1.1, -0.1], [0.5, 1.1, 2.3])
        state = np.array([*position, *rotation, *rng.uniform(-0.05, 0.05, 2)])
        for embodiment in (bundled_policy.embodiment, stationary_embodiment):
            validated_state = embodiment.validate_state(state)
            torch.testing.assert_close(compute_rotation_matrix(validated_state[3:6]), compute_rotation_matrix(rotation))


def test_wrapped_axis_angle_gives_the_same_actions(bundled_policy):
    state = np.array([*LIBERO_STATE[:3], 3.2, 0.3, -0.09, *LIBERO_STATE[6:]], np.float32)
    wrapped = state.copy()
    wrapped[3:6] *= 1 - 2 * np.pi / np.linalg.norm(state[3:6])
    assert wrapped[3] < -3
    assert np.array_equal(bundled_policy.embodiment.validate_state(state), state)
    expected = predict_from_state(bundled_policy, state)
    np.testing.assert_allclose(predict_from_state(bundled_policy, wrapped), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["mp-late", "vp-fade"])
def test_callers_autocast_does_not_change_the_actions(method, dtype):
    expected = predict_with_masks(get_tiny_policy(method))
    with torch.autocast("cpu", dtype):
        assert np.array_equal(predict_with_masks(get_tiny_policy(method)), expected)


def test_camera_shapes_and_servo_settings_are_saved(tmp_path):
    checkpoint = make_tiny_checkpoint(None)
    embodiment = replace(checkpoint.embodiment, camera_shapes=(("base", 480, 640),), servo_settings=(0.1, 300.0))
    Policy(replace(checkpoint, embodiment=embodiment), "cpu").save(tmp_path)
    policy = Policy.load(tmp_path, device="cpu")
    assert policy.embodiment == embodiment
    assert policy.fingerprint == storage.compute_fingerprint(tmp_path)


def test_untrained_mask_roles_are_rejected(rng):
    arguments = (*make_observation(rng), Instruction(reference=make_random_mask(rng)))
    assert "never trained on masks" in capture_error_message(get_tiny_policy(None).act, *arguments)
    policy = Policy(replace(make_tiny_checkpoint("mp-late"), roles=("target", "goal")), "cpu")
    assert "never trained on reference masks" in capture_error_message(policy.act, *arguments)


def test_untrained_li_mode_is_rejected_but_the_masks_off_control_runs(rng):
    policy = Policy(replace(make_tiny_checkpoint("mp-late"), modes=("vi",)), "cpu")
    assert "never trained in li mode" in capture_error_message(policy.metadata.validate_mode, "li", [])
    assert policy.act(*make_observation(rng), "follow visual instruction").shape == (4, 7)


def test_modes_inherited_from_another_robot_are_removed():
    policy = Policy.load(DATA_DIRECTORY / "release-0.1.0/training", device="cpu")
    assert policy.modes == ("li",)
    assert policy.roles == ()
    assert policy.suites == ()


def test_oversized_tokenizer_file_is_rejected(tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        file.truncate(2**26 + 1)
    assert "exceeds 64 MiB" in capture_error_message(Policy.load, "small", tokenizer=tmp_path / "tokenizer.model")


def test_torch_and_numpy_inputs_and_every_mask_type_agree(rng):
    policy = get_tiny_policy("mp-early")
    images, state = make_observation(rng)
    mask = make_random_mask(rng)
    expected = policy.act(images, state, Instruction(target=mask), noise=NOISE)
    assert expected.shape == (4, 7)
    assert expected.dtype == np.float32
    tensors = {camera: torch.tensor(image) for camera, image in images.items()}
    for value in (mask.astype(np.uint8), torch.tensor(mask) * 255):
        assert np.array_equal(policy.act(tensors, state.tolist(), Instruction(target=value), noise=NOISE), expected)


@pytest.mark.parametrize("method", METHODS)
def test_batch_matches_single_calls(method, rng):
    policy = get_tiny_policy(method)
    images, states = zip(*(make_observation(rng) for _ in range(3)), strict=True)
    masks = [make_random_mask(rng) for _ in range(3)]
    noise = rng.normal(size=(3, 4, 8))
    instructions = ["a longer prompt", Instruction("put", goal=masks[0]), Instruction(target=masks)]
    expected = [
        policy.act(images[index], states[index], instructions[index], robot_mask=masks[index], noise=noise[index])
        for index in range(3)
    ]
    images_by_camera = {}
    for camera in ("base", "wrist"):
        images_by_camera[camera] = np.stack([sample_images[camera] for sample_images in images])
    for batch_images in (images, images_by_camera):
        actual = policy.act_batch(batch_images, np.stack(states), instructions, robot_mask=masks, noise=noise)
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
    assert "3 states and 2 instructions" in capture_error_message(policy.act_batch, images, states, instructions[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constructor_does_not_modify_its_checkpoint(dtype):
    checkpoint = make_tiny_checkpoint("mp-late")
    parameters = {name: torch.nn.Parameter(weight.clone()) for name, weight in checkpoint.weights.items()}
    Policy(replace(checkpoint, weights=parameters), "cpu", dtype)
    torch.testing.assert_close(parameters, dict(checkpoint.weights), atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in parameters.values())


def test_load_frees_each_weight_as_soon_as_it_is_replaced(monkeypatch):
    """Otherwise packing, or a move to a GPU, would hold a large model's weights twice."""
    storage_references = {}
    freed_names = []

    def read_and_track_checkpoint(*arguments, **options):
        checkpoint = read_checkpoint(*arguments, **options)
        for name, weight in checkpoint.weights.items():
            storage_references[name] = weakref.ref(weight.untyped_storage())
        return checkpoint

    def replace_weights(model, *_):
        for name, parameter in model.named_parameters():
            assert storage_references[name]() is not None
            parameter.data = parameter.data.clone()
            if storage_references[name]() is None:
                freed_names.append(name)

    monkeypatch.setattr("dvla.policy.read_checkpoint", read_and_track_checkpoint)
    monkeypatch.setattr("dvla.policy.prepare_for_inference", replace_weights)
    Policy.load("small", device="cpu")
    assert freed_names
    assert set(freed_names) == set(storage_references)


@pytest.mark.parametrize("method", METHODS)
def test_save_and_load_keep_the_actions(method, tmp_path):
    expected = predict_with_masks(get_tiny_policy(method))
    get_tiny_policy(method).save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors", "tokenizer.model"]
    assert np.array_equal(predict_with_masks(Policy.load(tmp_path, device="cpu")), expected)

    bfloat16_policy = Policy.load(tmp_path, device="cpu", dtype=torch.bfloat16)
    bfloat16_actions = predict_with_masks(bfloat16_policy)
    assert 0 < np.abs(bfloat16_actions - expected).max() < 0.05
    bfloat16_policy.save(tmp_path)
    reloaded_policy = Policy.load(tmp_path, device="cpu", dtype=torch.bfloat16)
    assert np.array_equal(predict_with_masks(reloaded_policy), bfloat16_actions)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "tokenizer.model"])
@pytest.mark.parametrize("corruption", ["delete", "empty", "truncate", "overwrite"])
def test_error_names_the_corrupt_file(filename, corruption, tmp_path):
    get_tiny_policy("mp-late").save(tmp_path)
    path = tmp_path / filename
    content = path.read_bytes()
    corrupt_contents = {"empty": b"", "truncate": content[:-9], "overwrite": content[:-2] + b"xx"}
    path.unlink()
    if corruption != "delete":
        path.write_bytes(corrupt_contents[corruption])
    assert filename in capture_error_message(Policy.load, tmp_path, error_type=(UserError, FileNotFoundError))


@pytest.mark.parametrize(
    ("modify_config", "message"),
    [
        (lambda config: config.update(version=2), "upgrade dvla"),
        (lambda config: config["model"].pop("flow_steps"), "flow_steps"),
        (lambda config: config["embodiment"].pop("mirror"), "mirror"),
        (lambda config: config["model"].update(method="vp-bbox"), "mask_embedding"),
        (lambda config: config["model"]["vision"].update(mlp=25), "vision.blocks.0.up.weight"),
        (lambda config: config["model"]["vision"].update(depth=10**7), "depth is 10000000"),
        (lambda config: config["model"]["vision"].update(heads=3), "3 heads"),
        (lambda config: config["model"].update(flow_steps=10**9), "flow_steps is 1000000000"),
        (lambda config: config["model"].update(patch=0), "patch is 0"),
        (lambda config: config["model"].update(image_size=57), "image_size is 57"),
        (lambda config: config["model"].update(horizon=200_000), "horizon is 200000"),
        (lambda config: config["model"].update(horizon=4.5), "horizon is 4.5"),
        (lambda config: config["model"].update(max_tokens=10**12), "max_tokens is"),
        (lambda config: config["embodiment"].update(state_dim=10**9, action_dim=10**9), "state_dim is 1000000000"),
        (lambda config: config["embodiment"].update(control_hz=0), "control_hz is 0"),
        (lambda config: config["embodiment"].update(control_hz=float("nan")), "control_hz is nan"),
        (lambda config: config["embodiment"].update(name=None), "name is None"),
        (lambda config: config["embodiment"].update(camera_shapes=[["base", 0, 640]]), "camera_shapes is"),
        (lambda config: config["embodiment"].update(servo_settings=[0.1]), "servo_settings is"),
        (lambda config: config["embodiment"].update(mirror="false"), "mirror is 'false'"),
    ],
)
def test_invalid_config_is_rejected(modify_config, message, tmp_path):
    get_tiny_policy("mp-late").save(tmp_path)
    config_path = tmp_path / "config.json"
    config = json.loads(config_path.read_text())
    modify_config(config)
    config_path.write_text(json.dumps(config))
    assert message in capture_error_message(Policy.load, tmp_path)


def test_unknown_source_lists_the_bundled_policies():
    assert "bundled policy (small)" in capture_error_message(Policy.load, "smal", error_type=FileNotFoundError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 50}, "horizon of 10"),
        ({"embodiment": "ur5e"}, "libero embodiment"),
        ({"tokenizer": DATA_DIRECTORY / "tokenizer.model"}, "tokenizer of its own"),
        ({"delta_dims": [0]}, "records delta_dims=()"),
        ({"device": "gpu"}, "'gpu' is not available"),
    ],
)
def test_invalid_load_option_is_rejected(options, message):
    assert message in capture_error_message(Policy.load, "small", **options)


@pytest.mark.parametrize("completed_rename_count", range(5))
def test_save_interrupted_at_any_rename_leaves_a_complete_checkpoint(completed_rename_count, tmp_path, monkeypatch):
    old_policy = get_tiny_policy("mp-late")
    new_policy = get_tiny_policy("vp-bbox")
    rename_counter = itertools.count()

    def make_interruptible(rename):
        def rename_or_raise(source, destination):
            if next(rename_counter) >= completed_rename_count:
                raise RuntimeError("interrupted")
            return rename(source, destination)

        return rename_or_raise

    old_policy.save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", make_interruptible(Path.rename))
        patch.setattr(Path, "replace", make_interruptible(Path.replace))
        with pytest.raises(RuntimeError, match="interrupted"):
            new_policy.save(tmp_path)
    expected_policy = new_policy if completed_rename_count > 1 else old_policy
    assert np.array_equal(predict_with_masks(Policy.load(tmp_path, device="cpu")), predict_with_masks(expected_policy))
    old_policy.save(tmp_path)
    assert np.array_equal(predict_with_masks(Policy.load(tmp_path, device="cpu")), predict_with_masks(old_policy))


def test_save_never_overwrites_another_tools_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "pi0"}')
    assert "another tool" in capture_error_message(get_tiny_policy(None).save, tmp_path, error_type=FileExistsError)


def test_core_prints_nothing_and_imports_no_optional_package():
    code = """
import sys, dvla
assert "torch" not in sys.modules
dvla.Policy.load("small")
print(*{name.split(".")[0] for name in sys.modules})
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert result.stdout.count("\n") == 1
    assert not {"mujoco", "libero", "transformers", "pyarrow", "av", "scipy", "tyro"} & set(result.stdout.split())
