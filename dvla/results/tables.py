"""Formats evaluation summaries as text tables and as CSV rows."""

from collections.abc import Iterable, Iterator, Sequence

from dvla.results.evaluation_schema import FAILURE_TYPES
from dvla.results.rendering import format_csv_estimate, format_table
from dvla.results.statistics import IntervalEstimate
from dvla.results.summary import PAPER_RESULTS, TABLE_COLUMNS, EvaluationSummary, SummaryRow, TableCell

SUMMARY_HEADER = (
    "suite",
    "mode",
    "n",
    "SR %",
    "95%",
    "masks off",
    "ΔSR",
    "95%",
    "wrong mask taken",
    "what went wrong",
)
GROUP_HEADER = ("", "in-dist.", "", "", "", "in-dist.", "", "Object", "", "Spatial-ZS", "")  # Above TABLE_COLUMNS.
INCOMPLETE_FOOTNOTE = "* not all of the paper's tasks"
MAIN_PAPER_METHODS = ("2S MP-Early", "2S MP-Late", "2S VP-Fade", "2S VP-BBox")
CSV_METRIC_NAMES = ("sr", "sr_masks_off", "delta_sr", "wrong_mask_taken")


def _format_control(estimate: IntervalEstimate | None, row_scene_count: int) -> str:
    """Formats a control's rate, with its scene count if that differs from `row_scene_count`."""
    if estimate is None:
        return ""
    if estimate.scene_count == row_scene_count:
        return estimate.format_value()
    return f"{estimate.format_value()} (n={estimate.scene_count})"


def _format_summary_row(row: SummaryRow) -> tuple[str, ...]:
    metrics = row.metrics
    success_rate = metrics.success_rate
    difference = metrics.difference
    rates = (success_rate, metrics.masks_off_rate, metrics.wrong_mask_grasp_rate)
    scene_count = next(rate.scene_count for rate in rates if rate)
    pairing_suffix = "" if metrics.is_paired else " unpaired"
    failure_counts = zip(FAILURE_TYPES, metrics.failure_counts, strict=True)
    return (
        f"{row.suite} {row.subset}",
        row.mode.upper(),
        str(scene_count),
        success_rate.format_value() if success_rate else "",
        success_rate.format_interval() if success_rate else "",
        _format_control(metrics.masks_off_rate, scene_count),
        difference.format_value("+") if difference else "",
        difference.format_interval("+") + pairing_suffix if difference else "",
        _format_control(metrics.wrong_mask_grasp_rate, scene_count),
        ", ".join(f"{count} {failure}" for failure, count in failure_counts if count),
    )


def format_summary(summary: EvaluationSummary) -> str:
    """Returns a table with a row for each suite and mode, and for each group that differs from all of the suites."""
    rows = list(summary.summarize_suites())
    suite_metrics = [(row.mode, row.metrics) for row in rows]
    rows += [row for row in summary.summarize_groups() if (row.mode, row.metrics) not in suite_metrics]
    table = format_table([SUMMARY_HEADER, *map(_format_summary_row, rows)]) if rows else "no rollout has finished"
    notes = [f"Note: {note}." for note in summary.list_notes()]
    return "\n".join([summary.name, table, *notes])


def _format_table_cell(cell: TableCell) -> str:
    if cell.estimate is None:
        return "-"
    value = cell.estimate.format_value(cell.column.sign)
    return value if cell.is_complete else f"{value}*"


def format_paper_table(summaries: Iterable[EvaluationSummary]) -> str:
    """Returns Table II for `summaries`, followed by the paper's own results for MAIN_PAPER_METHODS."""
    headings = ["mean" if mode == "mean" else f"{metric} {mode.upper()}" for _, metric, mode in TABLE_COLUMNS]
    rows: list[Sequence[str]] = [GROUP_HEADER, ["", *headings]]
    has_incomplete_cell = False
    for summary in summaries:
        cells = list(summary.build_table_cells())
        rows.append([summary.name, *map(_format_table_cell, cells)])
        has_incomplete_cell |= any(cell.estimate and not cell.is_complete for cell in cells)
    for method in MAIN_PAPER_METHODS:
        values = zip(PAPER_RESULTS[method], TABLE_COLUMNS, strict=True)
        rows.append([f"the paper's {method}", *(f"{value:{column.sign}.1f}" for value, column in values)])
    table = format_table(rows)
    return f"{table}\n{INCOMPLETE_FOOTNOTE}" if has_incomplete_cell else table


def build_csv_rows(summaries: Iterable[EvaluationSummary]) -> Iterator[Sequence[object]]:
    """Yields the header, and then a row for each group, suite, slot and task of each summary, in each mode."""
    header = ["policy", "suite", "part", "mode"]
    for name in CSV_METRIC_NAMES:
        header += [name, f"{name}_low", f"{name}_high", f"{name}_n"]
    yield [*header, "paired", *(failure.replace(" ", "_") for failure in FAILURE_TYPES)]
    for summary in summaries:
        rows = [
            *summary.summarize_groups(),
            *summary.summarize_suites(),
            *summary.summarize_slots(),
            *summary.summarize_tasks(),
        ]
        for suite, subset, mode, metrics in rows:
            yield [
                summary.name,
                suite,
                subset,
                mode,
                *format_csv_estimate(metrics.success_rate),
                *format_csv_estimate(metrics.masks_off_rate),
                *format_csv_estimate(metrics.difference),
                *format_csv_estimate(metrics.wrong_mask_grasp_rate),
                metrics.is_paired if metrics.difference else None,
                *metrics.failure_counts,
            ]
