"""Exported graphs against `Policy.act`."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support.common import make_observation, make_random_mask, make_tiny_checkpoint, mark_slow

from dvla import Instruction, Policy, UserError
from dvla.model.config import METHODS

METHOD_CASES = [method if method in ("vp-fade", "mp-late") else mark_slow(method) for method in METHODS]
RUN_WITHOUT_DVLA = """
import sys
sys.modules["dvla"] = None
sys.modules["dvla_native"] = None
import numpy, torch
inputs = {name: torch.tensor(value) for name, value in numpy.load("inputs.npz").items()}
numpy.save("actions.npy", torch.export.load("policy.pt2").module()(**inputs).detach())
"""


def build_graph_inputs(policy, images, state, instruction, robot_mask, noise):
    """Converts the arguments of `Policy.act` to the exported graph's inputs, as a user would."""
    token_ids = policy.inputs.tokens(instruction.prompt)
    tokens = np.zeros(48, np.int64)
    tokens[: len(token_ids)] = token_ids
    masks = np.zeros((4, *robot_mask.shape), bool)
    for index, (mask,) in enumerate(instruction.masks.values()):
        masks[index] = mask
    return {
        "images": np.stack([images["base"], images["wrist"]]),
        "state": state.astype(np.float32),
        "tokens": tokens,
        "masks": masks,
        "keep": np.ones_like(robot_mask) if instruction.mode == "li" else robot_mask,
        "noise": noise,
    }


@pytest.mark.parametrize("method", METHOD_CASES)
def test_onnx_gives_the_policys_actions(method, tmp_path, rng):
    checkpoint = make_tiny_checkpoint(method)
    if method == "mp-late":  # One method also covers the conventions that LIBERO does not use.
        embodiment = replace(checkpoint.embodiment, cameras=("wrist", "base"), mirror=False, delta_dims=(1, 2))
        checkpoint = replace(checkpoint, embodiment=embodiment)
    policy = Policy(checkpoint, "cpu")
    policy.export(tmp_path / "policy.onnx", (64, 80))
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    for instruction in (Instruction("put this"), Instruction(target=make_random_mask(rng), goal=make_random_mask(rng))):
        images, state = make_observation(rng)
        robot_mask = make_random_mask(rng)
        noise = rng.standard_normal((4, 8), np.float32)
        inputs = build_graph_inputs(policy, images, state, instruction, robot_mask, noise)
        (actions,) = session.run(["actions"], inputs)
        expected = policy.act(images, state, instruction, robot_mask=robot_mask, noise=noise)
        np.testing.assert_allclose(actions, expected, atol=1e-3)

    inputs["state"][3:6] *= 1 - 2 * np.pi / np.linalg.norm(state[3:6])  # the same rotation
    np.testing.assert_allclose(session.run(["actions"], inputs)[0], actions, atol=1e-4)
    inputs["state"][:3] *= 1000  # millimeters
    assert np.isnan(session.run(["actions"], inputs)[0]).all()


def test_exported_program_runs_without_dvla(tmp_path, rng):
    shape = (112, 112)  # the model's own size, because resizing may round a pixel the other way
    policy = Policy.load("small", device="cpu")
    images, _ = make_observation(rng, *shape)
    state = np.array(policy.embodiment.state_stats.mean)
    instruction = Instruction(target=make_random_mask(rng, *shape))
    noise = rng.standard_normal((10, 8), np.float32)
    policy.export(tmp_path / "policy.pt2", shape)
    inputs = build_graph_inputs(policy, images, state, instruction, np.zeros(shape, bool), noise)
    np.savez(tmp_path / "inputs.npz", **inputs)
    subprocess.run([sys.executable, "-c", RUN_WITHOUT_DVLA], cwd=tmp_path, check=True)
    expected = policy.act(images, state, instruction, noise=noise)
    np.testing.assert_allclose(np.load(tmp_path / "actions.npy"), expected, atol=2e-5)


def test_invalid_export_arguments_are_rejected(tmp_path):
    policy = Policy.load("small", device="cpu")
    with pytest.raises(UserError, match=r"use \.pt2"):
        policy.export(tmp_path / "policy.pt")
    with pytest.raises(UserError, match="image_shape is"):
        policy.export(tmp_path / "policy.pt2", (10**6, 10**6))
