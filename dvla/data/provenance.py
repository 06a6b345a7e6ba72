"""Reads meta/deictic.json, which describes how dvla recorded or annotated a dataset."""

import shlex
from pathlib import Path
from typing import Any

from dvla.data import schema
from dvla.data.metadata import parse_integer, parse_number
from dvla.embodiment import EMBODIMENTS
from dvla.errors import UserError
from dvla.utils.file_io import read_json

ANNOTATION_FIELDS = {"annotates": str, "cameras": list, "state": list, "action": list, "mirrored": bool}
RECORDING_FIELDS = {"embodiment": str}
OPTIONAL_FIELDS = {"suites": list, "files": list}
DEMONSTRATION_SOURCES = ("scripted expert", "replayed demonstrations")  # the values of `source` from train.py demos


def _is_valid_field(value: Any, expected_type: type, is_required: bool) -> bool:
    """A list must contain only strings, and a required string or list must not be empty."""
    if not isinstance(value, expected_type):
        return False
    if is_required and value in ("", []):
        return False
    return not isinstance(value, list) or all(isinstance(item, str) for item in value)


def read_provenance(root: Path) -> dict[str, Any]:
    """Returns the validated meta/deictic.json of `root`, or an empty dictionary for another tool's dataset."""
    path = root / schema.PROVENANCE_PATH
    if not path.is_file():
        return {}
    provenance = read_json(path, schema.VERSION)
    required_fields = ANNOTATION_FIELDS if "annotates" in provenance else RECORDING_FIELDS
    for key, expected_type in (required_fields | OPTIONAL_FIELDS).items():
        is_required = key in required_fields
        value = provenance.get(key, None if is_required else [])
        if not _is_valid_field(value, expected_type, is_required):
            raise UserError(f"{key} in {path} is invalid ({value!r:.40}); restore the file from a copy")
    if "annotates" not in provenance and provenance["embodiment"] not in (*EMBODIMENTS, "custom"):
        raise UserError(f"embodiment in {path} is {provenance['embodiment']!r:.40}; expected libero, ur5e or custom")
    return provenance


def read_servo_settings(root: Path) -> tuple[float, float] | None:
    """Returns the lookahead in s and the gain that the dataset was recorded with, if it was recorded by dvla."""
    settings = read_provenance(root).get("servo")
    name = f"servo in {root / schema.PROVENANCE_PATH}"
    if settings is None:
        return None
    if not isinstance(settings, list) or len(settings) != 2:
        raise UserError(f"{name} is {settings!r:.40}; expected [lookahead, gain]")
    lookahead_s, gain = settings
    return parse_number(lookahead_s, name), parse_number(gain, name)


def _format_resume_command(root: Path, provenance: dict[str, Any]) -> str:
    arguments = ["python train.py demos --out", shlex.quote(str(root))]
    if "files" in provenance:
        hdf5_paths = [entry.rpartition(", ")[0] for entry in provenance["files"]]  # Each is "PATH, SIZE bytes".
        arguments += ["--hdf5", *map(shlex.quote, hdf5_paths)]
    else:
        arguments += ["--suite", *provenance.get("suites", ())]
        arguments += [f"--{key} {provenance.get(key)}" for key in ("episodes", "every", "horizon", "seed")]
    switches = ("drop_noops", "relabel", "any_target", "draft")
    arguments += [f"--{key.replace('_', '-')}" for key in switches if provenance.get(key)]
    return " ".join(arguments)


def validate_recording_is_complete(root: Path) -> None:
    """Raises UserError if `train.py demos` was interrupted in `root`, or in the dataset that `root` annotates."""
    provenance = read_provenance(root)
    if "annotates" in provenance:
        root = (root / provenance["annotates"]).resolve()
        provenance = read_provenance(root)
    if provenance.get("source") not in DEMONSTRATION_SOURCES:
        return
    if "episodes" in provenance:
        info_path = root / schema.INFO_PATH
        info = read_json(info_path) if info_path.is_file() else {}
        recorded_count = parse_integer(info.get("total_episodes", 0), f"total_episodes in {info_path}")
        planned_count = parse_integer(provenance["episodes"], f"episodes in {root / schema.PROVENANCE_PATH}")
        is_complete = recorded_count >= planned_count
        progress = f"{recorded_count} of {planned_count} episodes"
    else:  # Release 0.1.0 stored no count for HDF5 conversions, and wrote the preview last.
        is_complete = (root / "preview.mp4").exists()
        progress = "no preview.mp4"
    if not is_complete:
        raise UserError(
            f"{root} is an unfinished recording, with {progress}; finish it with: "
            + _format_resume_command(root, provenance)
        )
