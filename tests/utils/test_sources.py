"""The rule that distinguishes a Hub id from a path."""

import subprocess
import sys
from pathlib import Path

import pytest

from dvla.utils.sources import HubLocation, parse_hub_id


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("lab/pi0", HubLocation("lab/pi0")),
        ("lab/pi0@v1.0", HubLocation("lab/pi0", "v1.0")),
        ("lab/pi0@refs/pr/3/checkpoints/100", HubLocation("lab/pi0", "refs/pr/3", "checkpoints/100")),
        ("hf://lab/pi0/checkpoints/100/", HubLocation("lab/pi0", None, "checkpoints/100")),
        ("runs/a/first-stage", None),
        ("./lab/pi0", None),
        (Path("lab/pi0"), None),
    ],
)
def test_hub_id_is_distinguished_from_a_path(source, expected):
    assert parse_hub_id(source) == expected


def test_file_modules_import_without_torch():
    code = """import sys
import dvla.utils.file_io, dvla.utils.output_directory, dvla.utils.sources
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
