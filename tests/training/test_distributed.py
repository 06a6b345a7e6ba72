"""Training on several ranks and in micro-batches, and recovery from signals and a full disk."""

import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from support.common import ROOT, make_tiny_checkpoint, read_scalars, start_script
from support.training import run_training, train_until_step

from dvla import Policy
from dvla.checkpoints import storage
from dvla.training import checkpointing
from dvla.training.config import TrainConfig

REFERENCE_FLAGS = {
    "preset": "small",
    "method": "mp-inter",
    "steps": 4,
    "batch_size": 8,
    "optimizer": "adamw",
    "lr": 1e-4,
    "ema": 0.5,
    "augment": True,
    "precision": "float32",
    "device": "cpu",
}
TORCHRUN_COMMAND = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
# Runs the script in its first argument, and sends itself SIGKILL when the third save is partly moved into place.
KILL_DURING_COMMIT_SCRIPT = """
import os, runpy, signal, sys
from dvla.checkpoints import storage

finish_commit = storage._finish_commit
commits = []

def finish_commit_or_kill(directory):
    commits.extend(directory.glob(storage.COMMITTED_DIRECTORY))
    if len(commits) == 3:
        (commits[-1] / "model.safetensors").replace(directory / "model.safetensors")
        os.kill(os.getpid(), signal.SIGKILL)
    finish_commit(directory)

storage._finish_commit = finish_commit_or_kill
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def reference(sparse_dataset, tmp_path_factory):
    """The config of a completed run on one rank."""
    config = TrainConfig((sparse_dataset,), tmp_path_factory.mktemp("reference"), **REFERENCE_FLAGS)
    run_training(config)
    return config


def format_arguments(config, **extra_flags):
    flags = {name: getattr(config, name) for name in (*REFERENCE_FLAGS, "init", "out")} | extra_flags
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return ["--data", *map(str, config.data), *arguments]


def train_on_two_ranks(config, **extra_flags):
    command = [*TORCHRUN_COMMAND, ROOT / "train.py", *format_arguments(config, **extra_flags)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def load_weights(config):
    return load_file(config.out / "model.safetensors")


def read_weight_bytes(config):
    return (config.out / "model.safetensors").read_bytes()


def assert_runs_match(actual, expected, tolerance=1e-4):
    for tag in ("loss", "gradient_norm", "mask_reliance/vi"):
        expected_scalars = pytest.approx(read_scalars(expected, tag), rel=tolerance, abs=tolerance / 10)
        assert read_scalars(actual, tag) == expected_scalars
    actual_weights = load_weights(actual)
    for name, expected_weight in load_weights(expected).items():
        max_difference = 1e-2 * tolerance  # One step changes a weight by about 1e-4.
        if name.endswith("qkv.bias"):  # The key bias has no true gradient, so AdamW amplifies its rounding errors.
            max_difference += 1e-5
        assert (actual_weights[name] - expected_weight).abs().mean() < max_difference, name


def test_micro_batches_recomputation_and_workers_preserve_the_result(reference, tmp_path):
    config = replace(reference, out=tmp_path, micro_batch=3, recompute=True, workers=1)
    run_training(config)
    assert_runs_match(config, reference)


def test_two_ddp_ranks_match_one_rank(reference, tmp_path):
    config = replace(reference, out=tmp_path)
    train_on_two_ranks(config, micro_batch=2)
    assert_runs_match(config, reference)


def test_two_fsdp_ranks_and_one_rank_resume_from_each_other(reference, tmp_path, monkeypatch):
    config = replace(reference, out=tmp_path / "run")
    train_until_step(config, 1)
    train_on_two_ranks(config, parallel="fsdp", micro_batch=2)
    assert_runs_match(config, reference)
    (reference_shard,) = reference.out.glob("training-*")
    shard_sizes = [path.stat().st_size for path in config.out.glob("training-*")]
    assert shard_sizes == pytest.approx([reference_shard.stat().st_size / 2] * 2, rel=0.05)

    restore_spy = Mock(wraps=checkpointing.restore_training_state)
    monkeypatch.setattr(checkpointing, "restore_training_state", restore_spy)
    run_training(config)
    _, state = restore_spy.call_args.args
    (adamw,) = state.optimizers
    reference_tensors = load_file(reference_shard)
    for name, weight in state.weights.items():
        expected_moment = reference_tensors[f"exp_avg/{name}"]
        torch.testing.assert_close(adamw.state[weight]["exp_avg"], expected_moment, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_fsdp_with_bfloat16_and_muon_matches_one_rank(reference, tmp_path):
    storage.save_checkpoint(tmp_path / "initial", make_tiny_checkpoint(None))  # Many CPUs emulate bfloat16 slowly.
    config = replace(reference, preset=None, init=str(tmp_path / "initial"), precision="bfloat16", optimizer="muon")
    one_rank = replace(config, out=tmp_path / "one-rank")
    two_ranks = replace(config, out=tmp_path / "two-ranks")
    run_training(one_rank)
    train_on_two_ranks(two_ranks, parallel="fsdp")
    assert read_scalars(two_ranks, "loss") == pytest.approx(read_scalars(one_rank, "loss"), rel=5e-3)
    assert_runs_match(two_ranks, one_rank, tolerance=0.02)


def test_run_resumes_exactly_after_sigkill_during_a_save_and_after_sigterm(reference, tmp_path):
    uninterrupted = replace(reference, out=tmp_path / "uninterrupted", steps=16)
    run_training(uninterrupted)

    config = replace(uninterrupted, out=tmp_path / "run")
    arguments = format_arguments(config, save_every=1)
    command = [sys.executable, "-c", KILL_DURING_COMMIT_SCRIPT, ROOT / "train.py", *arguments]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert (config.out / storage.COMMITTED_DIRECTORY).exists()
    assert Policy.load(config.out)
    staging_directory = config.out / storage.STAGING_DIRECTORY  # A kill before the commit would leave this.
    staging_directory.mkdir()
    (staging_directory / "training-0.safetensors").write_bytes(b"truncated")

    process = start_script("train.py", *format_arguments(config, workers=1))
    stderr_characters = iter(lambda: process.stderr.read(1), "")
    assert "+" in stderr_characters  # Blocks until the progress bar shows the second stage, "li+vli+vi".
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert "saved step" in process.stderr.read()

    run_training(config)
    assert read_weight_bytes(config) == read_weight_bytes(uninterrupted)
    assert list(read_scalars(config, "loss"))[-8:] == list(range(9, 17))


@pytest.mark.parametrize("max_file_bytes", [2**20, 10 * 2**20], ids=["policy fails", "shard fails"])
def test_full_disk_preserves_the_last_checkpoint(reference, tmp_path, max_file_bytes):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.glob("*.*")}

    config = replace(reference, out=tmp_path, cache_gb=0)
    train_until_step(config, 3)
    expected_files = read_files()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    try:
        with pytest.raises(OSError, match="earlier checkpoint, if any, is intact"):
            run_training(config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert read_files() == expected_files
    run_training(config)
    assert read_weight_bytes(config) == read_weight_bytes(reference)


@pytest.mark.parametrize("method", ["vp-bbox", "mp-inter"])
def test_first_stage_checkpoint_starts_the_second_stage_of_any_method(reference, tmp_path, method):
    both_stages = replace(reference, out=tmp_path / "both-stages", method=method)
    run_training(both_stages)
    initial = shutil.copytree(reference.out / "first-stage", tmp_path / "initial")
    second_stage = replace(both_stages, out=tmp_path / "second", preset=None, init=str(initial), skip_first_stage=True)
    run_training(second_stage)
    assert list(read_scalars(second_stage, "loss")) == [3, 4]
    tolerance = 0 if method == reference.method else 2e-5
    torch.testing.assert_close(load_weights(second_stage), load_weights(both_stages), rtol=0, atol=tolerance)
