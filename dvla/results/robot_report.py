"""`run_robot.py report`: the paper's Table V, from a directory of real-robot trials.

The table has a row for each policy and mode, and a column for each task and condition.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dvla.errors import UserError
from dvla.instruction import MODES
from dvla.results import rendering, trial_schema
from dvla.results.statistics import IntervalEstimate, estimate_difference, estimate_success_rate

CSV_HEADER = (
    *("policy", "task", "condition"),
    *("sr", "sr_low", "sr_high", "n"),
    *("difference", "difference_low", "difference_high", "pairs"),
)


class TrialMetrics(NamedTuple):
    """A success rate, and its difference from the table's first row on the arrangements that both have."""

    success_rate: IntervalEstimate
    difference: IntervalEstimate | None


type TrialTable = dict[tuple[str, str], dict[str, TrialMetrics]]  # By (task, condition), and then by row label.


def _label_policy_modes(settings: dict[str, Any]) -> dict[str, tuple[int, str]]:
    """Returns the (policy index, mode) of each row of the table, by the row's label."""
    policy_modes: dict[str, tuple[int, str]] = {}
    for policy_index, (name, _, modes) in enumerate(settings["policies"]):
        for mode in MODES:
            if mode in modes:
                policy_modes[f"{name}, {mode.upper()}"] = (policy_index, mode)
    return policy_modes


def _compute_column(rows: list[dict[str, Any]], policy_modes: dict[str, tuple[int, str]]) -> dict[str, TrialMetrics]:
    """Returns the metrics of each label of `policy_modes` that has any of the scored `rows`."""
    column = {}
    baseline = None
    for label, policy_mode in policy_modes.items():
        selected_rows = [row for row in rows if (row["policy"], row["mode"]) == policy_mode]
        # The trials of a bundle start from the same arrangement. All bundles are weighted as one suite.
        outcomes = {("", row["bundle"]): row["outcome"] == "success" for row in selected_rows}
        difference = None
        if baseline is None:
            baseline = outcomes
        elif paired_scenes := [scene for scene in outcomes if scene in baseline]:
            paired_outcomes = {scene: outcomes[scene] for scene in paired_scenes}
            paired_baseline = {scene: baseline[scene] for scene in paired_scenes}
            difference = estimate_difference(paired_outcomes, paired_baseline)
        if outcomes:
            column[label] = TrialMetrics(estimate_success_rate(outcomes), difference)
    return column


def _format_metrics(metrics: TrialMetrics | None) -> str:
    if metrics is None:
        return "-"
    rate = metrics.success_rate
    success_count = round(rate.value * rate.scene_count / 100)
    return f"{rate.format_value()} ({success_count}/{rate.scene_count}) {rate.format_interval()}"


def _format_trial_table(table: TrialTable, labels: Iterable[str]) -> str:
    rows = [["", *map(" ".join, table)]]
    for label in labels:
        rows.append([label, *(_format_metrics(column.get(label)) for column in table.values())])
    return rendering.format_table(rows)


def _build_trial_csv_rows(table: TrialTable) -> Iterator[Sequence[object]]:
    yield CSV_HEADER
    for (task, condition), column in table.items():
        for label, metrics in column.items():
            rate_cells = rendering.format_csv_estimate(metrics.success_rate)
            difference_cells = rendering.format_csv_estimate(metrics.difference)
            yield [label, task, condition, *rate_cells, *difference_cells]


def _build_trial_chart_points(table: TrialTable, label: str) -> dict[str, rendering.ChartPoint]:
    return {
        " ".join(group): rendering.ChartPoint(column[label].success_rate)
        for group, column in table.items()
        if label in column
    }


def _list_videos(directory: Path, settings: dict[str, Any], rows: list[dict[str, Any]]) -> Iterator[tuple[str, Path]]:
    for row in rows:
        if row["video"]:
            policy_name, _, _ = settings["policies"][row["policy"]]
            yield f"{policy_name} · {row['mode'].upper()} · {row['scene']} · {row['outcome']}", directory / row["video"]


def build_report(directory: Path, unblind: bool = False) -> str:
    """Writes report.html and report.csv into `directory`, and returns the report's text.

    Raises UserError if planned trials remain, unless `unblind` is set and at least one trial is scored.
    """
    settings = trial_schema.read_settings(directory)
    rows = trial_schema.read_rows(directory, settings)
    scored_rows = [row for row in rows if row["outcome"] in ("success", "failure")]
    voided_rows = [row for row in rows if row["outcome"] == "void"]
    progress = f"{len(scored_rows)} of {settings['planned']} trials"
    if len(scored_rows) < settings["planned"] and not (unblind and scored_rows):
        raise UserError(f"{progress} are done; --unblind shows the results so far")

    policy_modes = _label_policy_modes(settings)
    table: TrialTable = {}
    for group in trial_schema.list_groups(settings):
        group_rows = [row for row in scored_rows if (row["task"], row["condition"]) == group]
        if column := _compute_column(group_rows, policy_modes):
            table[group] = column

    page_path = directory / "report.html"
    rendering.write_report(
        page_path,
        list(_build_trial_csv_rows(table)),
        "trials.html",
        chart=rendering.render_chart({label: _build_trial_chart_points(table, label) for label in policy_modes}),
        videos=rendering.embed_videos(_list_videos(directory, settings, scored_rows)),
        labels=list(policy_modes),
        table=table,
        voided_rows=voided_rows,
        progress=progress,
    )
    return (
        f"{_format_trial_table(table, policy_modes)}\n\n"
        f"Success in %, with 95% intervals; {progress}, {len(voided_rows)} voided.\n"
        f"Page: {page_path}\n"
        f"CSV:  {page_path.with_suffix('.csv')}"
    )
