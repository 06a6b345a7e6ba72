"""Locates each episode's rows in a dataset's Parquet files, and reads one episode at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dvla.data.metadata import DatasetMetadata, EpisodeFiles
from dvla.errors import UserError

BATCH_ROW_COUNT = 256
READ_BUFFER_BYTES = 1 << 20
OPTIONAL_COLUMNS = ("frame_index", "timestamp")


class RowRange(NamedTuple):
    """The rows of one episode in one Parquet file."""

    path: Path
    start: int
    row_count: int
    is_contiguous: bool
    first_global_index: int | None  # the `index` column in the first row


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file, and converts read errors inside the block to a UserError that names `path`."""
    try:
        with pq.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (pa.ArrowException, OSError) as error:
        one_line_reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"{path} is corrupt ({one_line_reason})") from None


def read_matrix(table: pa.Table, key: str, size: int, dtype: type[np.floating] = np.float32) -> np.ndarray:
    """Returns the numeric column `key` as (row count, size), with nested lists flattened and null as NaN."""
    column = table[key].combine_chunks()
    row_indices = np.arange(len(table))  # the row that each element of `column` belongs to
    while hasattr(column.type, "value_type") and not pa.types.is_dictionary(column.type):
        list_lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        row_indices = row_indices.repeat(list_lengths)
        column = column.flatten()
    row_sizes = np.bincount(row_indices, minlength=len(table))
    mismatched_rows = np.flatnonzero(row_sizes != size)
    if len(mismatched_rows):
        row = mismatched_rows[0]
        raise UserError(f"{key} has {row_sizes[row]} values in frame {row}; expected {size}")
    try:
        with np.errstate(over="ignore"):
            values = column.to_numpy(zero_copy_only=False).astype(dtype)
        return np.asarray(values.reshape(len(table), size))
    except (TypeError, ValueError):
        raise UserError(f"{key} has type {column.type}; expected numbers") from None


def read_scalars(table: pa.Table, key: str) -> np.ndarray:
    """Returns the scalar column `key` as float64, (row count,)."""
    return read_matrix(table, key, 1, np.float64)[:, 0]


def _index_file(path: Path) -> dict[int, RowRange]:
    """Returns the rows of each episode in the file at `path`."""
    with open_parquet(path) as file:
        keys = [key for key in ("episode_index", "index") if key in file.schema_arrow.names]
        table = file.read(keys, use_threads=False)
    if "episode_index" not in table.column_names:
        raise UserError(f"{path} has no column episode_index")
    episode_indices = read_scalars(table, "episode_index")
    global_indices = read_scalars(table, "index") if "index" in table.column_names else None
    distinct_indices, starts, row_counts = np.unique(episode_indices, return_index=True, return_counts=True)
    ranges = {}
    for index, start, row_count in zip(distinct_indices, starts, row_counts, strict=True):
        is_contiguous = bool((episode_indices[start : start + row_count] == index).all())
        first_global_index = None if global_indices is None else global_indices[start]
        ranges[index.item()] = RowRange(path, int(start), int(row_count), is_contiguous, first_global_index)
    return ranges


def _iterate_batches(path: Path, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    with open_parquet(path) as file:
        stored_keys = file.schema_arrow.names
        for key in columns:
            if key not in stored_keys:
                raise UserError(f"{path} has no column {key}")
        optional_keys = [key for key in OPTIONAL_COLUMNS if key in stored_keys]
        distinct_keys = list(dict.fromkeys([*columns, *optional_keys]))
        yield from file.iter_batches(BATCH_ROW_COUNT, columns=distinct_keys, use_threads=False)


def _validate_row_order(table: pa.Table) -> None:
    """Raises UserError unless the rows are in temporal order. Gaps are allowed, because deleting rows leaves them."""
    if "frame_index" in table.column_names:
        if not (np.diff(read_scalars(table, "frame_index")) > 0).all():
            raise UserError("its rows are out of order: frame_index does not increase")
    elif "timestamp" in table.column_names and (np.diff(read_scalars(table, "timestamp")) < 0).any():
        raise UserError("its rows are out of order: timestamp decreases")


class TableReader:
    """Reads `columns`, and those of OPTIONAL_COLUMNS that exist. Episodes in stored order need one pass per file."""

    def __init__(self, metadata: DatasetMetadata, columns: Sequence[str]) -> None:
        self._metadata = metadata
        self._columns = columns
        self._indexed_path: Path | None = None
        self._indexed_ranges: dict[int, RowRange] = {}  # of `_indexed_path`, by episode index
        self._open_path: Path | None = None  # the file that `_batches` reads
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._buffer: list[pa.RecordBatch] = []
        self._buffer_start = 0  # the index in the file of the first row of `_buffer`

    @cached_property
    def _ranges_in_all_files(self) -> dict[int, list[RowRange]]:
        ranges = defaultdict(list)
        for path in sorted(self._metadata.root.glob("data/*/[!.]*.parquet")):
            with suppress(UserError):  # A corrupt file that no episode needs is harmless.
                for index, rows in _index_file(path).items():
                    ranges[index].append(rows)
        return ranges

    @cached_property
    def _listed_paths(self) -> set[Path]:
        paths = set()
        for index in self._metadata.episode_rows:
            with suppress(UserError):  # Reported when that episode is read.
                paths.add(self._metadata.get_files(index).table_path)
        return paths

    def _find_listed_rows(self, files: EpisodeFiles) -> RowRange | None:
        if self._metadata.is_v3 and not files.table_path.exists():
            return None
        if self._indexed_path != files.table_path:
            self._indexed_ranges = _index_file(files.table_path)
            self._indexed_path = files.table_path
        return self._indexed_ranges.get(files.episode_index)

    def _search_rows(self, files: EpisodeFiles) -> RowRange | None:
        """Searches every data file. Stale files can hold other rows under the same `episode_index`."""
        candidates = self._ranges_in_all_files[files.episode_index]
        candidates = [rows for rows in candidates if rows.row_count == files.frame_count]
        expected_index = self._metadata.episode_rows[files.episode_index].get("dataset_from_index")
        if expected_index is not None:
            candidates = [rows for rows in candidates if rows.first_global_index in (None, expected_index)]
        candidates = [rows for rows in candidates if rows.path in self._listed_paths] or candidates
        if len(candidates) > 1:
            raise UserError(
                f"it is not in {files.table_path}, and both {candidates[0].path} and {candidates[1].path} contain it; "
                "delete the stale file"
            )
        return candidates[0] if candidates else None

    def find_rows(self, files: EpisodeFiles) -> RowRange:
        """Returns the rows of the episode `files`. Raises UserError if they are missing or not contiguous.

        If the listed file lacks them, all files are searched: LeRobot 0.4's converter wrote an incorrect file index.
        """
        rows = self._find_listed_rows(files)
        if self._metadata.is_v3 and (rows is None or rows.row_count != files.frame_count):
            rows = self._search_rows(files) or rows
        if rows is None and not files.table_path.exists():
            raise UserError(f"{files.table_path} is missing")
        if rows is None or rows.row_count != files.frame_count:
            row_count = rows.row_count if rows else 0
            raise UserError(f"{files.table_path} has {row_count} rows of it; expected {files.frame_count}")
        if not rows.is_contiguous:
            raise UserError(f"its rows in {rows.path} are interleaved with those of another episode")
        return rows

    def read_rows(self, rows: RowRange) -> pa.Table:
        """Returns the contents of `rows`. Raises UserError if they are out of order."""
        if rows.path != self._open_path or rows.start < self._buffer_start:
            self._batches = _iterate_batches(rows.path, self._columns)
            self._buffer = []
            self._buffer_start = 0
        self._open_path = None  # An exception ends the iterator, so the next call must reopen the file.
        buffer_end = self._buffer_start + sum(map(len, self._buffer))
        while buffer_end < rows.start + rows.row_count:
            self._buffer.append(next(self._batches))
            buffer_end += len(self._buffer[-1])
            while self._buffer and self._buffer_start + len(self._buffer[0]) <= rows.start:
                self._buffer_start += len(self._buffer.pop(0))
        self._open_path = rows.path
        table = pa.Table.from_batches(self._buffer).slice(rows.start - self._buffer_start, rows.row_count)
        _validate_row_order(table)
        return table
