"""`eval_sim.py report`: the paper's Table II, from directories of simulated rollouts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tyro

from dvla.errors import UserError
from dvla.results import rendering, tables
from dvla.results.evaluation_schema import FAILURE_TYPES
from dvla.results.loading import merge_results
from dvla.results.summary import PAPER_RESULTS, TABLE_COLUMNS, EvaluationSummary


@dataclass(frozen=True)
class SimulationReportConfig:
    """Compare evaluations with the paper's Table II: on the terminal, as one HTML page, and as a CSV file.

    The columns are the instruction modes: LI (language instruction: text only), VLI (vision-language instruction:
    text and masks) and VI (visual instruction: masks only).
    """

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """Output directories of eval_sim.py."""
    names: tuple[str, ...] = ()
    """A name for each run. Runs with the same name are pooled. Default: the policy's name, with any mask noise."""
    out: Path = Path("runs/report.html")
    """The HTML file to write, or a directory for it. The CSV file is written next to it."""


def _interleave_videos(summaries: list[EvaluationSummary]) -> Iterator[tuple[str, Path]]:
    """Yields (caption, path) round-robin over policies, suites and outcomes, so that the first few cover them all."""
    videos_by_category: dict[object, list[tuple[str, Path]]] = {}
    for summary in summaries:
        for key, row in summary.results.finished_rows.items():
            if row["video"]:
                outcome = row["failure"] or "success"
                caption = f"{summary.name} · {key.suite} {key.task} · {key.label} · {outcome}"
                videos_by_category.setdefault((summary.name, key.suite, outcome), []).append((caption, row["video"]))
    for videos in itertools.zip_longest(*videos_by_category.values()):
        yield from filter(None, videos)


def _build_chart_points(summary: EvaluationSummary) -> dict[str, rendering.ChartPoint]:
    return {
        f"{suite}, {mode.upper()}": rendering.ChartPoint(metrics.success_rate, metrics.masks_off_rate)
        for suite, subset, mode, metrics in summary.summarize_suites()
        if not subset
    }


def build_report(config: SimulationReportConfig) -> str:
    """Writes the HTML page and the CSV file, and returns the report's text."""
    summaries = [EvaluationSummary(results) for results in merge_results(config.runs, config.names)]
    if not any(summary.rows for summary in summaries):
        raise UserError("there is no finished rollout to report; pass directories that eval_sim.py wrote")
    page_path = config.out if config.out.suffix.lower() in (".html", ".htm") else config.out / "report.html"
    rendering.write_report(
        page_path,
        list(tables.build_csv_rows(summaries)),
        "benchmark.html",
        chart=rendering.render_chart({summary.name: _build_chart_points(summary) for summary in summaries}),
        videos=rendering.embed_videos(_interleave_videos(summaries)),
        summaries=summaries,
        columns=TABLE_COLUMNS,
        failure_types=FAILURE_TYPES,
        paper_results=PAPER_RESULTS,
    )
    sections = [tables.format_summary(summary) for summary in summaries]
    sections.append(tables.format_paper_table(summaries))
    sections.append(f"Page: {page_path}\nCSV:  {page_path.with_suffix('.csv')}")
    return "\n\n".join(sections)
