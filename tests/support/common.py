"""Tiny policies, random observations and script runners that tests of several packages share."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from dvla import Policy
from dvla.checkpoints.checkpoint import Checkpoint
from dvla.embodiment import EMBODIMENTS
from dvla.instruction import MODES, ROLES, VI_PROMPT
from dvla.model.config import ModelConfig, TransformerConfig
from dvla.model.deictic_vla import DeicticVLA
from dvla.preprocessing.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = ROOT / "tests/data"
TINY_CONFIG = ModelConfig(
    vision=TransformerConfig(width=16, depth=3, mlp=24, heads=2, head_dim=8),
    vlm=TransformerConfig(width=24, depth=2, mlp=32, heads=2, head_dim=8),
    expert=TransformerConfig(width=16, depth=2, mlp=24, heads=2, head_dim=8),
    image_size=56,
    patch=14,
    vocab=400,
    max_tokens=48,
    pad_dim=8,
    horizon=4,
    flow_steps=2,
    profile="small",
)
LIBERO_STATE = (-0.15, 0.0, 0.26, 3.14, 0.0, -0.09, 0.04, -0.04)  # at the start of an episode

seeds = st.integers(0, 2**32 - 1)
mask_kinds = st.sampled_from(["box", "edge", "pixel", "noise", "full", "empty"])


def mark_slow(*values):
    """Returns a case for `parametrize` that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def decode_video(path):
    """Yields each frame as uint8 RGB (H, W, 3)."""
    import av  # The core's tests run without the extras.

    with av.open(path) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24")


def make_tiny_checkpoint(method):
    """Returns the same random network for every `method`, plus a non-zero mask embedding if the method has one."""
    torch.manual_seed(0)
    config = replace(TINY_CONFIG, method=method, inter_layers=2)
    weights = DeicticVLA(TINY_CONFIG).state_dict()
    if config.fusion_points:
        weights["mask_embedding"] = torch.randn(config.patch**2, config.vision.width)
    rng = np.random.default_rng(0)
    states = rng.normal(LIBERO_STATE, size=(9, 8))
    chunks = rng.normal(size=(9, 4, 7))
    embodiment = EMBODIMENTS["libero"].with_statistics([(states, chunks)])
    tokenizer = Tokenizer.train(["put this there", VI_PROMPT], config.vocab)
    checkpoint = Checkpoint(config, weights, tokenizer, embodiment)
    return replace(checkpoint, modes=MODES, roles=ROLES) if method else checkpoint


@cache
def get_tiny_policy(method):
    """Returns a policy that all tests share, and so must not modify."""
    return Policy(make_tiny_checkpoint(method), "cpu")


def make_observation(rng, height=64, width=80):
    """Returns random images by camera, and a LIBERO state."""
    images = {camera: rng.integers(0, 256, (height, width, 3), np.uint8) for camera in ("base", "wrist")}
    state = rng.normal(LIBERO_STATE, [0.3] * 6 + [0.01] * 2)
    return images, state


def make_random_mask(rng, height=64, width=80, kind="box"):
    """Returns a bool (height, width) mask. `kind` is one of `mask_kinds`."""
    mask = np.zeros((height, width), bool)
    top, bottom = np.sort(rng.integers(0, height, 2))
    left, right = np.sort(rng.integers(0, width, 2))
    if kind == "box":
        mask[top : bottom + 1, left : right + 1] = True
    elif kind == "edge":
        mask[: bottom + 1, left:] = True
    elif kind == "pixel":
        mask[bottom, right] = True
    elif kind == "noise":
        mask = rng.random(mask.shape) < rng.random()
    elif kind == "full":
        mask[:] = True
    return mask


def load_external_policy(source, **options):
    """Loads another tool's checkpoint, by default on the CPU and with the test tokenizer."""
    defaults = {"device": "cpu", "tokenizer": DATA_DIRECTORY / "tokenizer.model"}
    return Policy.load(source, **(defaults | options))


def load_raw_case(source, index):
    """Returns the images, the state and the prompt of a case that the tool `source` recorded."""
    cases = np.load(DATA_DIRECTORY / source / "cases.npz")
    # The stored images are as the model sees them, so the upright view is their mirror image.
    images = {camera: cases[f"{camera}_{index}"][:, ::-1] for camera in ("base", "wrist")}
    return images, cases[f"state_{index}"], str(cases[f"prompt_{index}"])


def compute_max_error(policy, source, case_indices=range(3)):
    """Returns the largest difference from the actions that the tool `source` recorded, in standard deviations."""
    cases = np.load(DATA_DIRECTORY / source / "cases.npz")
    errors = []
    for index in case_indices:
        actions = policy.act(*load_raw_case(source, index), noise=cases[f"noise_{index}"])
        errors.append(actions - cases[f"actions_{index}"])
    return np.abs(np.array(errors) / policy.embodiment.action_stats.std).max()


def _build_script_command(filename, arguments):
    return [sys.executable, ROOT / filename, *map(str, arguments)]


def run_script(filename, *arguments, cwd=None, **environment):
    """Runs one of the top-level scripts to completion, and captures its output as text."""
    command = _build_script_command(filename, arguments)
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)


def start_script(filename, *arguments, **environment):
    """Starts one of the top-level scripts, with text pipes for its output."""
    command = _build_script_command(filename, arguments)
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | environment, text=True, stdout=pipe, stderr=pipe)


def read_scalars(train_config, tag):
    """Returns the TensorBoard values of `tag` by step, from the output directory of `train_config`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(train_config.out / "tensorboard")).Reload()
    if tag not in events.Tags()["scalars"]:
        return {}
    return {event.step: event.value for event in events.Scalars(tag)}


def wait_until(condition, timeout_s=120):
    """Polls `condition`, and returns its first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def get_error_line(result):
    """Returns the single line that a script printed when it rejected its arguments."""
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line
