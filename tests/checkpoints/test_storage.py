"""Concurrent loads, saves and kills on one checkpoint directory, and where a save may go."""

import hashlib
import itertools
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support.checkpoint_writer import save_repeatedly, save_until_killed, save_version, start_process
from support.common import DATA_DIRECTORY, make_tiny_checkpoint, wait_until

from dvla import UserError
from dvla.checkpoints import storage
from dvla.checkpoints.loading import build_model

FILENAMES = ["config.json", "model.safetensors", "tokenizer.model"]


@pytest.fixture(scope="module")
def template():
    return replace(make_tiny_checkpoint(None), weights={})


@pytest.fixture(scope="module")
def read_version(template, tmp_path_factory):
    """A function that loads a directory, asserts that it is one complete checkpoint, and returns its version."""
    fingerprints = []
    for version in range(4):
        directory = tmp_path_factory.mktemp("reference")
        save_version(directory, template, version)
        config_digest = hashlib.sha256((directory / "config.json").read_bytes()).hexdigest()
        fingerprints.append(hashlib.sha256(config_digest.encode()).hexdigest()[:16])  # As release 0.1.0 defines it.
        assert storage.compute_fingerprint(directory) == fingerprints[-1]

    def read_version(directory, **options):
        assert storage.is_native_checkpoint(directory)
        loaded = storage.load_checkpoint(directory, **options)
        version = int(loaded.suites[0])
        assert torch.cat(list(loaded.weights.values())).tolist() == [version] * 32
        assert loaded.fingerprint == fingerprints[version]
        return version

    return read_version


def get_tree_state(directory):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in [directory, *directory.rglob("*")]}


def test_loads_during_concurrent_saves_are_each_one_complete_checkpoint(tmp_path, template, read_version):
    save_version(tmp_path, template, 0)
    writers = [start_process(save_repeatedly, tmp_path, template, versions) for versions in ((0, 1), (2, 3))]
    try:
        wait_until(lambda: read_version(tmp_path) == 1)
        wait_until(lambda: read_version(tmp_path) == 3)
        assert len({read_version(tmp_path) for _ in range(1000)}) > 1
        assert all(writer.is_alive() for writer in writers)
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    assert read_version(tmp_path) in range(4)


def test_save_during_a_load_does_not_change_what_it_returns(tmp_path, template, read_version):
    def save_after_the_checksums(_):
        save_version(tmp_path, template, 1)
        return torch.float32

    save_version(tmp_path, template, 0)
    assert read_version(tmp_path, select_dtype=save_after_the_checksums) == 0
    assert read_version(tmp_path) == 1


def test_save_while_a_load_opens_its_files_restarts_the_load(tmp_path, template, read_version, monkeypatch):
    def save_then_open(path):
        monkeypatch.undo()
        save_version(tmp_path, template, 1)
        return storage.open_tensors(path)

    save_version(tmp_path, template, 0)
    monkeypatch.setattr(storage, "open_tensors", save_then_open)
    assert read_version(tmp_path) == 1


def test_sigkill_before_any_file_operation_leaves_one_complete_checkpoint(tmp_path, template, read_version):
    versions = []
    for kill_event_index in itertools.count():
        save_version(tmp_path, template, 0)
        assert read_version(tmp_path) == 0
        assert sorted(path.name for path in tmp_path.iterdir()) == FILENAMES
        writer = start_process(save_until_killed, tmp_path, template, 1, kill_event_index)
        writer.join()
        versions.append(read_version(tmp_path))
        if writer.exitcode == 0:
            break
        assert writer.exitcode == -signal.SIGKILL
    assert versions == sorted(versions)
    assert versions.count(0) > 5
    assert versions.count(1) > 5


@pytest.mark.parametrize("is_moved", list(itertools.product([False, True], repeat=len(FILENAMES))), ids=str)
def test_interrupted_commit_loads_without_any_write(tmp_path, template, read_version, is_moved):
    """The layout that a killed save leaves, in release 0.1.0 too."""
    directory = tmp_path / "run"
    save_version(directory, template, 0)
    save_version(tmp_path / "next", template, 1)
    (tmp_path / "next").rename(directory / ".committed")
    for name in itertools.compress(FILENAMES, is_moved):
        (directory / ".committed" / name).replace(directory / name)
    initial_state = get_tree_state(directory)
    assert read_version(directory) == 1
    assert get_tree_state(directory) == initial_state


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_core_imports_without_fcntl_and_a_load_peaks_near_the_size_of_its_weights(tmp_path, template):
    weights = {f"tensor{index}": torch.ones(2**20) for index in range(32)}
    weights_kib = sum(tensor.nbytes for tensor in weights.values()) / 1024
    storage.save_checkpoint(tmp_path, replace(template, weights=weights))
    code = """import pathlib, re, sys
sys.modules["fcntl"] = None
import dvla
dvla.Policy

def get_memory_kib(field):
    return int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

baseline_kib = get_memory_kib("VmRSS")
dvla.checkpoints.storage.load_checkpoint(pathlib.Path(sys.argv[1]))
print(get_memory_kib("VmHWM") - baseline_kib)"""
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 1 <= int(result.stdout) / weights_kib < 1.3


def test_bfloat16_load_reads_each_tensor_in_its_inference_dtype(tmp_path):
    storage.save_checkpoint(tmp_path, make_tiny_checkpoint("mp-late"))
    checkpoint = storage.load_checkpoint(tmp_path, lambda _: torch.bfloat16)
    dtypes = {name: tensor.dtype for name, tensor in checkpoint.weights.items()}
    assert dtypes == build_model(checkpoint).get_parameter_dtypes(torch.bfloat16)
    assert set(dtypes.values()) == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensor_that_the_model_lacks_is_named_in_either_dtype(tmp_path, dtype):
    checkpoint = make_tiny_checkpoint(None)
    checkpoint.weights["extra"] = torch.ones(2)
    storage.save_checkpoint(tmp_path, checkpoint)
    with pytest.raises(UserError, match=r"corrupt: its tensor extra is \(2,\) and should be absent"):
        build_model(storage.load_checkpoint(tmp_path, lambda _: dtype))


@pytest.mark.parametrize(
    ("source", "source_subdirectory", "destination"),
    [
        ("openpi_jax", ".", "."),
        ("openpi_jax", ".", "params"),
        ("openpi_jax", ".", "params/new/run"),
        ("openpi_jax", ".", "assets"),
        ("openpi_jax", ".", "assets/new"),
        ("lerobot", "pretrained_model", "."),
        ("lerobot", "pretrained_model", "pretrained_model"),
        ("lerobot", "pretrained_model", "pretrained_model/new"),
        ("transformers", ".", "new"),
    ],
)
def test_save_into_another_tools_checkpoint_is_rejected(tmp_path, template, source, source_subdirectory, destination):
    shutil.copytree(DATA_DIRECTORY / source, tmp_path / source_subdirectory, dirs_exist_ok=True)
    initial_state = get_tree_state(tmp_path)
    with pytest.raises(FileExistsError, match="another tool's"):
        save_version(tmp_path / destination, template, 0)
    assert get_tree_state(tmp_path) == initial_state


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "adapter_model.safetensors", "pytorch_model.bin"])
def test_save_beside_other_weight_formats_is_rejected(tmp_path, template, name):
    (tmp_path / name).touch()
    with pytest.raises(FileExistsError, match="another tool's"):
        save_version(tmp_path, template, 0)


def test_save_under_a_project_directory_or_a_native_checkpoint_is_accepted(tmp_path, template, read_version):
    shutil.copytree(DATA_DIRECTORY / "lerobot", tmp_path / "pretrained_model")
    (tmp_path / "config.json").write_text("[]")
    for directory in (tmp_path / "run", tmp_path / "run/first-stage"):
        save_version(directory, template, 2)
        assert read_version(directory) == 2
