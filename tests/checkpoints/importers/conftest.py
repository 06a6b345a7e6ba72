"""Writable copies of the checkpoints that the real tools wrote."""

import shutil

import pytest
from support.common import DATA_DIRECTORY


@pytest.fixture
def lerobot_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "lerobot", tmp_path / "lerobot")


@pytest.fixture
def openpi_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "openpi_jax", tmp_path / "openpi")


@pytest.fixture
def transformers_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "transformers", tmp_path / "transformers")
