"""Renders any report as text, CSV and HTML. User-supplied text is escaped in CSV, HTML and charts."""

import base64
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from dvla.results.statistics import IntervalEstimate
from dvla.utils.file_io import atomic_write

MAX_EMBEDDED_VIDEO_BYTES = 12 << 20  # The total for one page.
MAX_EMBEDDED_VIDEO_COUNT = 24
SERIES_COLORS = ("#2563eb", "#db2777", "#059669", "#d97706", "#7c3aed", "#0891b2")


class ChartPoint(NamedTuple):
    """A success rate, drawn as a filled marker, and that of its control, drawn as a hollow one."""

    rate: IntervalEstimate | None
    control_rate: IntervalEstimate | None = None


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns `rows`, of which the first is the header. Columns that are empty below the header are omitted."""
    columns = []
    for column in zip(*rows, strict=True):
        if any(column[1:]):
            width = max(map(len, column))
            columns.append([cell.ljust(width) for cell in column])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def format_csv_estimate(estimate: IntervalEstimate | None) -> list[float | None]:
    """Returns four CSV cells: the value, the two bounds and the scene count. They are empty for None."""
    if estimate is None:
        return [None] * len(IntervalEstimate._fields)
    return [round(value, 2) for value in estimate]


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def embed_videos(videos: Iterable[tuple[str, Path]]) -> list[tuple[str, str]]:
    """Converts each (caption, path) to (caption, data URL). Skips missing files, and those beyond a page's limits."""
    embedded_videos: list[tuple[str, str]] = []
    remaining_bytes = MAX_EMBEDDED_VIDEO_BYTES
    for caption, path in videos:
        if len(embedded_videos) == MAX_EMBEDDED_VIDEO_COUNT:
            break
        if path.suffix == ".mp4" and path.is_file() and path.stat().st_size <= remaining_bytes:
            content = path.read_bytes()
            embedded_videos.append((caption, _encode_data_url("video/mp4", content)))
            remaining_bytes -= len(content)
    return embedded_videos


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")


def _plot_estimate(axes: Any, estimate: IntervalEstimate | None, position: float, color: str, fill_color: str) -> None:
    if estimate:
        axes.plot([estimate.low, estimate.high], [position, position], color=color, linewidth=1.2)
        axes.plot(estimate.value, position, "o", color=color, markerfacecolor=fill_color)


def render_chart(series: Mapping[str, Mapping[str, ChartPoint]]) -> str:
    """Plots `series[name][label]` with a color for each name and a row for each label. Returns an SVG data URL."""
    from matplotlib.figure import Figure

    labels: list[str] = []
    for points in series.values():
        labels += [label for label in points if label not in labels]
    height_inches = 1.1 + len(labels) * (0.16 + 0.1 * len(series))
    figure = Figure((9, height_inches), layout="constrained")
    axes = figure.subplots()
    for series_index, (name, points) in enumerate(series.items()):
        color = SERIES_COLORS[series_index % len(SERIES_COLORS)]
        # The leading space keeps a name that starts with an underscore in the legend.
        axes.plot([], [], "o", color=color, label=" " + _escape_mathtext(name))
        series_offset = 0.7 * ((series_index + 0.5) / len(series) - 0.5)
        for label, point in points.items():
            position = labels.index(label) + series_offset
            _plot_estimate(axes, point.rate, position, color, fill_color=color)
            _plot_estimate(axes, point.control_rate, position, color, fill_color="white")
    axes.set_yticks(range(len(labels)), [_escape_mathtext(label) for label in labels])
    axes.set(xlim=(-2, 102), ylim=(len(labels) - 0.5, -0.5), xlabel="success rate, %")
    axes.grid(axis="x", color="#e5e7eb")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=min(len(series), 4), frameon=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return _encode_data_url("image/svg+xml", svg.getvalue())


def _escape_formula(cell: object) -> object:
    """Prefixes text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _read_prefix(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(4096)


def _is_report_page(path: Path, page: str) -> bool:
    """Whether the file at `path` equals `page` up to the end of its title."""
    head, end_tag, _ = page.partition("</title>")
    return _read_prefix(path).startswith(head + end_tag)


def _is_report_csv(path: Path, header: Sequence[object]) -> bool:
    """Whether the file at `path` has the columns of `header`. That of an earlier release may lack the last ones."""
    first_line = _read_prefix(path).partition("\n")[0]
    columns = first_line.split(",")
    return len(columns) > len(header) // 2 and columns == list(header[: len(columns)])


def write_report(page_path: Path, csv_rows: Sequence[Sequence[object]], template_name: str, **context: Any) -> None:
    """Writes an HTML page, and a CSV file with the same stem.

    Args:
        page_path: The path of the page.
        csv_rows: The header and the rows of the CSV file.
        template_name: A file in templates/.
        **context: The template's variables.

    Raises:
        FileExistsError: If either path holds a file that is not a report of the same kind.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dvla.results"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template(template_name).render(**context)
    csv_path = page_path.with_suffix(".csv")
    if page_path.exists() and not _is_report_page(page_path, page):
        raise FileExistsError(f"{page_path} exists and is not such a report; move it, or write the report elsewhere")
    if csv_path.exists() and not _is_report_csv(csv_path, csv_rows[0]):
        raise FileExistsError(f"{csv_path} exists and is not such a report; move it, or write the report elsewhere")
    with atomic_write(csv_path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(_escape_formula, row) for row in csv_rows)
    with atomic_write(page_path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
