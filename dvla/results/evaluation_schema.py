"""The files that `eval_sim.py` writes, and their validating readers. docs/evaluation.md describes each field."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from dvla.errors import UserError
from dvla.instruction import MODES
from dvla.results.suites import TASK_NAMES_BY_SUITE
from dvla.utils.file_io import read_json, read_jsonl, validate_field_types

type Row = dict[str, Any]  # One line of ROWS_FILENAME, which describes one rollout.

VERSION = 1
SETTINGS_FILENAME = "evaluation.json"
ROWS_FILENAME = "episodes.jsonl"
ERRORS_FILENAME = "errors.jsonl"
VIDEO_DIRECTORY = "videos"

POLICY_FAILURE = "policy error"
FAILURE_TYPES = ("wrong object", "no grasp", "dropped", "wrong place", "still holding", POLICY_FAILURE)
# The outcome fields of a rollout that an error outside the policy left unfinished.
UNFINISHED_OUTCOME: Row = dict.fromkeys(
    ["success", "steps", "grasped", "target", "slot", "failure", "end_state", "mask_iou", "video"]
)
# Runs are pooled only if these settings are equal.
POOLING_SETTINGS = ("policy", "tokenizer", "simulator", "arithmetic", "seed", "mask_noise", "grounding", "draft")

_SETTING_TYPES = dict.fromkeys(POOLING_SETTINGS, object) | {
    "policy": str,
    "mask_noise": dict,
    "draft": bool,
    "shards": int,
}
_METADATA_TYPES = {"planned": int, "name": str, "trained_on": list}  # Absent in the parent directory of shards.
_KEY_TYPES = {"suite": str, "task": int, "trial": int, "mode": str, "masks": bool, "wrong_mask": bool}
_OUTCOME_TYPES = {"success": bool, "failure": str | None, "video": str | None, "mask_iou": float | int | None}


class RolloutKey(NamedTuple):
    """The fields of a row that identify its rollout.

    Attributes:
        suite: A key of TASK_NAMES_BY_SUITE.
        task: LIBERO's task id.
        trial: The index of the initial state.
        mode: "li", "vli" or "vi".
        masks: Whether the policy receives masks. False in LI mode and in the masks-off control.
        wrong_mask: Whether the target mask is on another object.
    """

    suite: str
    task: int
    trial: int
    mode: str
    masks: bool
    wrong_mask: bool = False

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Returns the key of `row`."""
        return cls._make(row[name] for name in cls._fields)

    @property
    def scene(self) -> tuple[str, int, int]:
        """(suite, task, trial). Rollouts of the same scene start from the same state, and are compared in pairs."""
        return self.suite, self.task, self.trial

    @property
    def is_masks_off(self) -> bool:
        """Whether this is the masks-off control of a mode that has masks."""
        return not self.masks and self.mode != "li"

    @property
    def label(self) -> str:
        """The mode and the control, such as "VI, masks off"."""
        if self.wrong_mask:
            return f"{self.mode.upper()}, wrong mask"
        if self.is_masks_off:
            return f"{self.mode.upper()}, masks off"
        return self.mode.upper()


REQUIRED_FIELDS = (*RolloutKey._fields, *UNFINISHED_OUTCOME, "error")


def read_settings(path: Path) -> dict[str, Any]:
    """Reads and validates the SETTINGS_FILENAME at `path`. Only a directory that holds rows has the key "planned"."""
    settings = read_json(path, VERSION)
    validate_field_types(settings, _SETTING_TYPES, path)
    if "planned" in settings or settings["shards"] == 1:
        validate_field_types(settings, _METADATA_TYPES, path)
    return settings


def _is_legacy_policy_error(message: str) -> bool:
    """Classifies the "error" field of a row from release 0.1.0, which stored all exceptions as "Type: message"."""
    type_name, _, description = message.partition(": ")
    if type_name == "RuntimeError":
        return not description.startswith(("no layout of", "LIBERO found no room", "CUDA"))
    return type_name in ("FloatingPointError", "ValueError", "TypeError", "IndexError", "KeyError", "AssertionError")


def read_rows(path: Path) -> list[Row]:
    """Reads and validates the ROWS_FILENAME at `path`.

    A row that release 0.1.0 left unfinished because the policy raised is returned as a failure.
    """
    rows = read_jsonl(path, REQUIRED_FIELDS)
    for row_number, row in enumerate(rows, 1):
        source = f"row {row_number} of {path}"
        validate_field_types(row, _KEY_TYPES | {"error": str | None}, source)
        key = RolloutKey.from_row(row)
        if key.task not in TASK_NAMES_BY_SUITE.get(key.suite, {}) or key.mode not in MODES:
            raise UserError(f"{source} has an unknown suite, task or mode: {key}; restore it from a copy")
        if row["error"] is None:
            validate_field_types(row, _OUTCOME_TYPES, source)
        elif "policy_error" not in row and _is_legacy_policy_error(row["error"]):
            row.update(success=False, failure=POLICY_FAILURE, policy_error=row["error"], error=None)
    return rows
