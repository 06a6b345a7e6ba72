"""Fixtures that several test packages share, and the assignment of tests to xdist workers."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import settings
from support.common import run_script

settings.register_profile("dvla", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("dvla")

# With tests/sim, these files keep a simulator in the test process.
SIMULATOR_TEST_FILES = ("test_tracker.py", "test_web_ui.py")


def get_xdist_group(path, dataset_test_paths):
    """Returns the group of the test file at `path`. All tests of a group run in one process."""
    if path in dataset_test_paths:
        return "datasets"  # Each dataset is recorded only once.
    if path.parent.name == "sim" or path.name in SIMULATOR_TEST_FILES:
        return "simulator"  # Only one process holds a simulator in memory.
    return path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    dataset_test_paths = {item.path for item in items if "record_dataset" in item.fixturenames}
    for item in items:
        # The long packaging tests have no group, so they fill whichever processes are idle at the end.
        if item.path.name != "test_packaging.py":
            item.add_marker(pytest.mark.xdist_group(get_xdist_group(item.path, dataset_test_paths)))
        if "emulator" in item.fixturenames:
            item.add_marker(pytest.mark.emulator)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def emulator(tmp_path):
    from support.emulated_cell import Emulator

    with closing(Emulator(tmp_path)) as emulator:
        yield emulator


@pytest.fixture
def workcell(emulator):
    from support.workcell import Workcell

    with closing(Workcell(emulator)) as workcell:
        yield workcell


@pytest.fixture(scope="session")
def record_dataset(tmp_path_factory):
    """A function that runs `train.py demos` with the given flags, and returns the dataset's directory."""

    def run_demos(*flags):
        directory = tmp_path_factory.mktemp("data") / "set"
        result = run_script("train.py", "demos", *flags, "--out", directory)
        assert result.returncode == 0, result.stderr
        return directory

    return run_demos


@pytest.fixture(scope="session")
def dense_dataset(record_dataset):
    """A dataset of one simulated episode, with a frame for every step."""
    return record_dataset("--suite", "object", "--episodes", 1, "--draft")


@pytest.fixture(scope="session")
def sparse_dataset_flags():
    return ["--suite=object-full-shuffle", "--episodes=3", "--every=10", "--relabel", "--any-target", "--draft"]


@pytest.fixture(scope="session")
def sparse_dataset(record_dataset, sparse_dataset_flags):
    """A dataset of three relabeled episodes, with a frame for every tenth step."""
    return record_dataset(*sparse_dataset_flags, "--workers", 2)
