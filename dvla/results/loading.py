"""Reads evaluation directories, and pools those that measure the same policy under the same condition."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dvla.errors import UserError
from dvla.results.evaluation_schema import (
    POOLING_SETTINGS,
    ROWS_FILENAME,
    SETTINGS_FILENAME,
    RolloutKey,
    Row,
    read_rows,
    read_settings,
)


@dataclass
class MergedResults:
    """The rollouts of one policy under one condition, which form one row of the paper's Table II.

    Attributes:
        name: The row's label.
        directory: The first of the pooled directories.
        settings: The stored settings of `directory`.
        finished_rows: The row of each finished rollout. Its "video" is a Path that includes the run's directory.
        errors: The error message of each rollout that finished in none of the directories.
        warnings: A message for each incomplete directory.
    """

    name: str
    directory: Path
    settings: dict[str, Any]
    finished_rows: dict[RolloutKey, Row] = field(default_factory=dict)
    errors: dict[RolloutKey, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def validate_settings(self, directory: Path, settings: dict[str, Any], keys: Sequence[str], hint: str) -> None:
        """Raises a UserError that ends with `hint` if the `settings` of `directory` differ in any of `keys`."""
        for key in keys:
            expected = self.settings.get(key)
            actual = settings.get(key)
            if actual != expected:
                name = "weights" if key == "policy" else key
                raise UserError(
                    f"{self.directory} and {directory} differ in their {name} ({expected} against {actual}); {hint}"
                )

    def add_directory(self, directory: Path, settings: dict[str, Any]) -> None:
        """Pools the rows of `directory`. Raises UserError if they or its `settings` conflict with earlier ones."""
        hint = "report them separately, or as separate rows with --names"
        self.validate_settings(directory, settings, POOLING_SETTINGS, hint)
        rows = read_rows(directory / ROWS_FILENAME)
        rollout_count = len({RolloutKey.from_row(row) for row in rows})
        if rollout_count < settings["planned"]:
            self.warnings.append(f"{directory} is unfinished, with {rollout_count} of {settings['planned']} rollouts")
        for row in rows:
            key = RolloutKey.from_row(row)
            if row["error"] is not None:
                self.errors[key] = row["error"]
                continue
            if row["video"]:
                row["video"] = directory / row["video"]
            first_row = self.finished_rows.setdefault(key, row)
            if first_row["success"] != row["success"]:
                raise UserError(f"{directory} repeats {key} with another outcome; omit one of the runs")
        self.errors = {key: error for key, error in self.errors.items() if key not in self.finished_rows}


def _format_condition(settings: dict[str, Any]) -> str:
    """Returns a suffix such as " (mask shift 4, draft)", or "" for the standard condition."""
    conditions = [f"mask {name} {amount}" for name, amount in settings["mask_noise"].items() if amount]
    if settings["grounding"]:
        conditions.append("SAM 2 masks")
    if settings["draft"]:
        conditions.append("draft")
    return f" ({', '.join(conditions)})" if conditions else ""


def _find_row_directories(run_directory: Path) -> dict[Path, dict[str, Any]]:
    """Returns the settings of each directory that holds rows: `run_directory` itself, or its shards."""
    settings_path = run_directory / SETTINGS_FILENAME
    if not settings_path.is_file():
        raise FileNotFoundError(f"{run_directory} has no {SETTINGS_FILENAME}; pass directories that eval_sim.py wrote")
    paths = [settings_path, *sorted(run_directory.glob(f"*/{SETTINGS_FILENAME}"))]
    settings_by_directory = {path.parent: read_settings(path) for path in paths}
    return {directory: settings for directory, settings in settings_by_directory.items() if "planned" in settings}


def merge_results(run_directories: Sequence[Path], names: Sequence[str] = ()) -> list[MergedResults]:
    """Reads evaluations, and pools those with the same name.

    Args:
        run_directories: Output directories of `eval_sim.py`.
        names: One name for each directory. By default, the name is that of the policy and its condition.

    Returns:
        The results of each distinct name, in order of first appearance.
    """
    if names and len(names) != len(run_directories):
        raise UserError(f"there are {len(run_directories)} runs and {len(names)} --names; give one name for each run")
    results_by_name: dict[str, MergedResults] = {}
    policy_names: dict[str, str] = {}  # By the fingerprint of the weights.
    for run_index, run_directory in enumerate(run_directories):
        row_directories = _find_row_directories(run_directory)
        for directory, settings in row_directories.items():
            policy_name = policy_names.setdefault(settings["policy"], settings["name"])
            name = names[run_index] if names else policy_name + _format_condition(settings)
            results = results_by_name.setdefault(name, MergedResults(name, directory, settings))
            first_results = next(iter(results_by_name.values()))
            first_results.validate_settings(directory, settings, ["simulator"], "their results are not comparable")
            results.add_directory(directory, settings)
        shard_count = len(row_directories)
        if row_directories and run_directory not in row_directories and shard_count < settings["shards"]:
            results.warnings.append(f"{run_directory} is unfinished, with {shard_count} of {settings['shards']} shards")
    return list(results_by_name.values())
