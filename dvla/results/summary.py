"""Aggregates rollouts into the metrics of the paper's Table II, and into those of each suite, task and slot.

SR is the success rate in percent. ΔSR is SR with masks minus SR without them (Eq. 11).
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from dvla.instruction import MODES
from dvla.results.evaluation_schema import FAILURE_TYPES, RolloutKey, Row
from dvla.results.loading import MergedResults
from dvla.results.statistics import IntervalEstimate, Outcomes, estimate_difference, estimate_success_rate
from dvla.results.suites import SHUFFLED_SUITES, SLOT_NAMES, STOCK_SUITES, TASK_NAMES_BY_SUITE

SUITE_GROUPS = {"in distribution": STOCK_SUITES, "Object shuffles": SHUFFLED_SUITES, "Spatial-ZS": ("spatial-zs",)}
DRAWER_TASK_ID = 4  # In Spatial-ZS, only this task has an open drawer, which identifies its target without a mask.


class TableColumn(NamedTuple):
    """A column of Table II: a key of SUITE_GROUPS, "SR" or "ΔSR", and a mode or "mean"."""

    group: str
    metric: str
    mode: str

    @property
    def sign(self) -> str:
        """The sign option of a format specification for this column's values."""
        return "+" if self.metric == "ΔSR" else ""


TABLE_COLUMNS = (
    TableColumn("in distribution", "SR", "li"),
    TableColumn("in distribution", "SR", "vli"),
    TableColumn("in distribution", "SR", "vi"),
    TableColumn("in distribution", "SR", "mean"),
    TableColumn("in distribution", "ΔSR", "vli"),
    TableColumn("in distribution", "ΔSR", "vi"),
    TableColumn("Object shuffles", "ΔSR", "vli"),
    TableColumn("Object shuffles", "ΔSR", "vi"),
    TableColumn("Spatial-ZS", "ΔSR", "vli"),
    TableColumn("Spatial-ZS", "ΔSR", "vi"),
)
PAPER_RESULTS = {  # Table II, in the order of TABLE_COLUMNS.
    "2S MP-Early": (93.0, 96.3, 96.9, 95.4, 23.1, 31.7, 9.1, 10.0, 3.1, 4.4),
    "2S MP-Late": (91.5, 95.5, 95.3, 94.1, 22.3, 33.4, 29.2, 25.2, 0.9, 1.7),
    "2S VP-Fade": (93.1, 96.2, 95.6, 95.0, 25.6, 35.2, 26.2, 24.8, 1.3, 5.8),
    "2S VP-BBox": (94.0, 96.8, 96.1, 95.6, 25.6, 34.0, 29.2, 27.8, 16.0, 11.1),
    "1S MP-Early": (90.5, 92.3, 91.4, 91.4, 19.1, 24.1, 3.5, 3.4, 0.2, 0.9),
    "1S MP-Late": (91.8, 95.2, 94.1, 93.7, 21.5, 31.2, 7.2, 8.0, 1.3, -0.5),
    "1S VP-Fade": (93.6, 96.9, 96.0, 95.5, 24.6, 33.2, 0.7, 0.2, 0.4, 0.0),
    "1S VP-BBox": (92.4, 91.9, 94.0, 92.8, 22.1, 28.0, 0.9, 1.0, 1.2, 2.2),
    "2S-NoLI MP-Early": (64.6, 96.9, 96.2, 85.9, 21.5, 27.8, 16.5, 17.9, 0.0, -0.1),
    "2S-NoLI MP-Late": (63.6, 96.4, 95.7, 85.2, 20.9, 30.6, 9.3, 10.3, 0.4, 0.5),
    "2S-NoLI VP-Fade": (69.2, 97.0, 97.0, 87.7, 25.4, 32.9, 26.5, 25.7, -0.5, 4.0),
    "2S-NoLI VP-BBox": (72.1, 96.0, 95.4, 87.8, 22.5, 29.7, 18.8, 19.6, 3.5, 3.6),
}


def _is_control(row: Row) -> bool:
    key = RolloutKey.from_row(row)
    return key.is_masks_off or key.wrong_mask


def _collect_successes(rows: Iterable[Row]) -> Outcomes:
    return {RolloutKey.from_row(row).scene: row["success"] for row in rows}


def _collect_target_grasps(rows: Iterable[Row]) -> Outcomes:
    return {
        RolloutKey.from_row(row).scene: row["grasped"] is not None and row["grasped"] == row["target"] for row in rows
    }


def _estimate_optional_rate(outcomes: Outcomes) -> IntervalEstimate | None:
    return estimate_success_rate(outcomes) if outcomes else None


@dataclass(frozen=True)
class SuccessMetrics:
    """The metrics of one mode on a set of scenes. A metric without rollouts is None.

    Attributes:
        success_rate: SR, without the controls.
        masks_off_rate: SR of the masks-off control.
        difference: ΔSR. If any scenes have both rollouts, it uses only those.
        is_paired: Whether any scenes have both rollouts.
        wrong_mask_grasp_rate: How often the policy grasped the masked object in the wrong-mask control.
        failure_counts: The number of rollouts of `success_rate` with each of FAILURE_TYPES.
    """

    success_rate: IntervalEstimate | None
    masks_off_rate: IntervalEstimate | None = None
    difference: IntervalEstimate | None = None
    is_paired: bool = False
    wrong_mask_grasp_rate: IntervalEstimate | None = None
    failure_counts: tuple[int, ...] = (0,) * len(FAILURE_TYPES)

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Self:
        """Computes the metrics of finished `rows` of one mode."""
        standard_rows = [row for row in rows if not _is_control(row)]
        masks_on = _collect_successes(standard_rows)
        masks_off = _collect_successes(row for row in rows if RolloutKey.from_row(row).is_masks_off)
        wrong_mask_grasps = _collect_target_grasps(row for row in rows if row["wrong_mask"])
        paired_scenes = [scene for scene in masks_on if scene in masks_off]
        difference = None
        if paired_scenes:
            paired_on = {scene: masks_on[scene] for scene in paired_scenes}
            paired_off = {scene: masks_off[scene] for scene in paired_scenes}
            difference = estimate_difference(paired_on, paired_off)
        elif masks_on and masks_off:
            difference = estimate_difference(masks_on, masks_off)
        failure_counts = Counter(row["failure"] for row in standard_rows)
        return cls(
            success_rate=_estimate_optional_rate(masks_on),
            masks_off_rate=_estimate_optional_rate(masks_off),
            difference=difference,
            is_paired=bool(paired_scenes),
            wrong_mask_grasp_rate=_estimate_optional_rate(wrong_mask_grasps),
            failure_counts=tuple(failure_counts[failure] for failure in FAILURE_TYPES),
        )


class SummaryRow(NamedTuple):
    """The metrics of one mode on a suite or a group of suites. `subset` names a part of it, or is empty."""

    suite: str
    subset: str
    mode: str
    metrics: SuccessMetrics


class TableCell(NamedTuple):
    """A policy's entry in a column of Table II. `is_complete` is whether it covers all of the paper's tasks."""

    column: TableColumn
    estimate: IntervalEstimate | None
    metrics: SuccessMetrics
    is_complete: bool


def _summarize_modes(suite: str, subset: str, rows: Sequence[Row]) -> Iterator[SummaryRow]:
    for mode in MODES:
        mode_rows = [row for row in rows if row["mode"] == mode]
        if mode_rows:
            yield SummaryRow(suite, subset, mode, SuccessMetrics.from_rows(mode_rows))


class EvaluationSummary:
    """The metrics of one MergedResults, at each level of aggregation."""

    def __init__(self, results: MergedResults) -> None:
        self.results = results
        self.name = results.name
        self.rows = list(results.finished_rows.values())
        evaluated_suites = {row["suite"] for row in self.rows}
        self.suites = [suite for suite in TASK_NAMES_BY_SUITE if suite in evaluated_suites]

    def _select_rows(self, *suites: str) -> list[Row]:
        return [row for row in self.rows if row["suite"] in suites]

    def summarize_groups(self) -> Iterator[SummaryRow]:
        """Yields each mode of each of SUITE_GROUPS, and then the in-distribution mean of the three modes."""
        for group, suites in SUITE_GROUPS.items():
            yield from _summarize_modes(group, "", self._select_rows(*suites))
        successes_by_scene: dict[tuple[str, int, int], list[bool]] = {}
        stock_rows = [row for row in self._select_rows(*STOCK_SUITES) if not _is_control(row)]
        for mode in MODES:
            for scene, success in _collect_successes(row for row in stock_rows if row["mode"] == mode).items():
                successes_by_scene.setdefault(scene, []).append(bool(success))
        means = {
            scene: sum(successes) / len(MODES)
            for scene, successes in successes_by_scene.items()
            if len(successes) == len(MODES)
        }
        if means:
            yield SummaryRow("in distribution", "", "mean", SuccessMetrics(estimate_success_rate(means)))

    def summarize_suites(self) -> Iterator[SummaryRow]:
        """Yields each mode of each suite. Spatial-ZS is repeated without DRAWER_TASK_ID."""
        for suite in self.suites:
            rows = self._select_rows(suite)
            yield from _summarize_modes(suite, "", rows)
            other_rows = [row for row in rows if row["task"] != DRAWER_TASK_ID]
            if suite == "spatial-zs" and len(other_rows) < len(rows):
                yield from _summarize_modes(suite, f"without task {DRAWER_TASK_ID}", other_rows)

    def summarize_tasks(self) -> Iterator[SummaryRow]:
        """Yields each mode of each task."""
        for suite in self.suites:
            rows = self._select_rows(suite)
            for task_id, task_name in TASK_NAMES_BY_SUITE[suite].items():
                task_rows = [row for row in rows if row["task"] == task_id]
                yield from _summarize_modes(suite, f"{task_id}: {task_name.replace('_', ' ')}", task_rows)

    def summarize_slots(self) -> Iterator[SummaryRow]:
        """Yields each mode for each initial slot of the target, over the shuffled Object suites."""
        rows = self._select_rows(*SHUFFLED_SUITES)
        for slot in SLOT_NAMES:
            slot_rows = [row for row in rows if row["slot"] == slot]
            yield from _summarize_modes("Object shuffles", f"slot {slot}", slot_rows)

    def _is_complete(self, column: TableColumn) -> bool:
        """Whether each task of the column's suites has a finished rollout in each mode and control that it needs."""
        modes = MODES if column.mode == "mean" else (column.mode,)
        conditions = [(mode, mode != "li") for mode in modes]
        if column.metric == "ΔSR":
            conditions += [(mode, False) for mode in modes]
        finished = {
            (key.suite, key.task, key.mode, key.masks) for key in self.results.finished_rows if not key.wrong_mask
        }
        for suite in SUITE_GROUPS[column.group]:
            for task_id in TASK_NAMES_BY_SUITE[suite]:
                if any((suite, task_id, mode, masks) not in finished for mode, masks in conditions):
                    return False
        return True

    def build_table_cells(self) -> Iterator[TableCell]:
        """Yields this policy's cell in each of TABLE_COLUMNS."""
        group_metrics = {(row.suite, row.mode): row.metrics for row in self.summarize_groups()}
        for column in TABLE_COLUMNS:
            metrics = group_metrics.get((column.group, column.mode), SuccessMetrics(None))
            estimate = metrics.success_rate if column.metric == "SR" else metrics.difference
            yield TableCell(column, estimate, metrics, self._is_complete(column))

    def list_notes(self) -> list[str]:
        """Returns the qualifications that a reader of the metrics needs, each without a final period."""
        notes = list(self.results.warnings)
        policy_errors = [row["policy_error"] for row in self.rows if row.get("policy_error")]
        if policy_errors:
            notes.append(
                f"{len(policy_errors)} rollouts count as failures because the policy raised ({policy_errors[0]})"
            )
        errors = list(self.results.errors.values())
        if errors:
            notes.append(
                f"{len(errors)} rollouts ended in an error outside the policy and count neither way ({errors[0]})"
            )
        mask_ious = [row["mask_iou"] for row in self.rows if row["mask_iou"] is not None]
        if mask_ious:
            notes.append(f"SAM 2's masks had a mean IoU of {sum(mask_ious) / len(mask_ious):.2f} with the simulator's")
        for group, prefix in (("Object shuffles", "object-"), ("Spatial-ZS", "spatial-")):
            trained_suites = [suite for suite in self.results.settings["trained_on"] if suite.startswith(prefix)]
            if trained_suites and any(suite.startswith(prefix) for suite in self.suites):
                notes.append(
                    f"trained on {', '.join(trained_suites)} layouts, so its figures under {group} are not zero-shot"
                )
        return notes
