"""The files that `run_robot.py trials` writes, and their validating readers. docs/robot.md describes them."""

from pathlib import Path
from typing import Any

from dvla.errors import UserError
from dvla.utils.file_io import read_json, read_jsonl, validate_field_types

VERSION = 1
SETTINGS_FILENAME = "trials.json"
ROWS_FILENAME = "trials.jsonl"
REQUIRED_FIELDS = ("trial", "bundle", "task", "condition", "scene", "policy", "mode", "outcome", "note", "video")
OUTCOMES = ("started", "success", "failure", "void")

_SETTING_TYPES = {"planned": int, "policies": list, "group": list}
_ROW_TYPES = {"trial": int, "bundle": int, "policy": int, "video": str | None}


def read_settings(directory: Path) -> dict[str, Any]:
    """Reads and validates the settings in `directory`. Each of its "policies" is [name, fingerprint, modes]."""
    path = directory / SETTINGS_FILENAME
    if not path.is_file():
        raise FileNotFoundError(
            f"{directory} has no {SETTINGS_FILENAME}; pass a directory that run_robot.py trials wrote"
        )
    settings = read_json(path, VERSION)
    validate_field_types(settings, _SETTING_TYPES, path)
    return settings


def list_groups(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns the (task, condition) of each group of trials."""
    return [(group["task"], group["condition"]) for group in settings["group"]]


def list_policy_modes(settings: dict[str, Any]) -> list[tuple[int, str]]:
    """Returns each (policy index, mode) that the trials compare."""
    policy_modes: list[tuple[int, str]] = []
    for policy_index, (_, _, modes) in enumerate(settings["policies"]):
        policy_modes.extend((policy_index, mode) for mode in modes)
    return policy_modes


def _validate_choice(name: str, value: object, choices: list[Any], source: str) -> None:
    if value not in choices:
        raise UserError(f"{source} has the {name} {value!r}; expected one of {choices}")


def read_rows(directory: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads the rows in `directory`. Raises UserError for one that `settings` does not define, such as a typo."""
    path = directory / ROWS_FILENAME
    groups = list_groups(settings)
    policy_modes = list_policy_modes(settings)
    rows = read_jsonl(path, REQUIRED_FIELDS)
    for row_number, row in enumerate(rows, 1):
        source = f"row {row_number} of {path}"
        validate_field_types(row, _ROW_TYPES, source)
        _validate_choice("outcome", row["outcome"], list(OUTCOMES), source)
        _validate_choice("task and condition", (row["task"], row["condition"]), groups, source)
        _validate_choice("policy and mode", (row["policy"], row["mode"]), policy_modes, source)
    return rows
