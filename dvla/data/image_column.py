"""Random access to images that are embedded in a Parquet file.

Parquet decompresses a whole row group to read one row. Small row groups are read in place. A large one is extracted on
first use to a cache that all ranks and runs share.
"""

import bisect
import hashlib
import io
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from dvla.data.tables import READ_BUFFER_BYTES, open_parquet
from dvla.errors import UserError
from dvla.utils.file_io import atomic_write, get_cache_directory

MAX_UNCACHED_BYTES = 1 << 20  # per row group and column
MIN_FREE_BYTES = 5 << 30  # The cache does not grow into the last 5 GiB of its disk.
BATCH_ROW_COUNT = 16
HASHED_BLOCK_COUNT = 4  # per row group
HASHED_BLOCK_BYTES = 1024
log = logging.getLogger(__name__)


def decode_image(content: bytes) -> np.ndarray:
    """Returns (height, width, 3) uint8. Alpha is dropped, and a single channel is repeated."""
    with Image.open(io.BytesIO(content)) as image:
        if image.mode.startswith("I;16"):  # Pillow's conversion clips 16-bit values at 255.
            high_bytes = (np.asarray(image) >> 8).astype(np.uint8)
            return high_bytes[..., None].repeat(3, axis=2)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _get_file_version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


@lru_cache(64)
def _read_footer(path: Path, file_version: str) -> pq.FileMetaData:
    """`file_version` is only a cache key, so that a replaced file is read again."""
    return pq.read_metadata(path)


@lru_cache(64)
def _open_cache_file(path: Path) -> pa.ipc.RecordBatchFileReader:
    """The reader uses positional reads, so forked workers can share it."""
    return pa.ipc.open_file(pa.OSFile(str(path)), options=pa.ipc.IpcReadOptions(use_threads=False))


@cache
def _warn_cache_unavailable(directory: Path) -> None:
    log.warning(f"{directory} is full or read-only, which slows embedded images; set XDG_CACHE_HOME to another disk")


class ImageColumn:
    """The column `key` of one Parquet file. A cell holds the encoded image, or its path relative to `root`.

    Attributes:
        missing_rows: The rows with neither an image nor the path of an existing file.
        fingerprint: A hash of each row group's size and of samples of its bytes.
    """

    def __init__(self, root: Path, path: Path, key: str) -> None:
        self.root = root
        self.path = path
        self.key = key
        self.missing_rows: list[int] = []
        self._group_starts = [0]
        self._group_bytes: list[int] = []
        with open_parquet(path) as file:
            self._file_version = _get_file_version(path)
            self.fingerprint = self._index_row_groups(file)
        self._cache_directory = get_cache_directory() / "images" / _hash_text(f"{path.resolve()}:{key}")

    def _index_row_groups(self, file: pq.ParquetFile) -> bytes:
        """Records the row groups' sizes and returns the fingerprint, without reading the embedded images."""
        leaf_paths = [file.schema.column(index).path for index in range(file.metadata.num_columns)]
        leaf_path = next((name for name in (f"{self.key}.bytes", self.key) if name in leaf_paths), None)
        if leaf_path is None:
            raise UserError(f"{self.path} has no image column {self.key}")
        leaf_index = leaf_paths.index(leaf_path)
        is_binary = file.schema.column(leaf_index).logical_type.type == "NONE"
        digest = hashlib.sha256()
        with self.path.open("rb") as source:
            for group in range(file.num_row_groups):
                metadata = file.metadata.row_group(group)
                chunk = metadata.column(leaf_index)
                start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
                size = chunk.total_compressed_size
                digest.update(str(size).encode())
                block_bytes = min(HASHED_BLOCK_BYTES, size)
                for offset in np.linspace(0, size - block_bytes, HASHED_BLOCK_COUNT, dtype=int):
                    digest.update(os.pread(source.fileno(), block_bytes, start + offset))
                is_fully_embedded = is_binary and chunk.statistics and chunk.statistics.null_count == 0
                if not is_fully_embedded:
                    digest.update(self._check_external_files(group))
                self._group_starts.append(self._group_starts[-1] + metadata.num_rows)
                self._group_bytes.append(chunk.total_uncompressed_size)
        return digest.digest()

    def _check_external_files(self, group: int) -> bytes:
        """Records the rows of `group` that have no image, and returns the sizes of those in separate files."""
        cells = itertools.chain.from_iterable(batch[0].to_pylist() for batch in self._iterate_batches(group))
        sizes = []
        for row, cell in enumerate(cells, self._group_starts[group]):
            source = self._resolve_cell(cell)
            if isinstance(source, Path) and source.is_file():
                sizes.append(source.stat().st_size)
            elif not isinstance(source, bytes):
                self.missing_rows.append(row)
        return str(sizes).encode()

    def _resolve_cell(self, cell: Any) -> bytes | Path | None:
        """Returns the encoded image, the path of its file, or None if the cell has neither."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str):
            return self.root / cell
        return cell if isinstance(cell, bytes) else None

    def _iterate_batches(self, group: int) -> Iterator[pa.RecordBatch]:
        if _get_file_version(self.path) != self._file_version:
            raise UserError(f"{self.path} has changed since the dataset was opened")
        footer = _read_footer(self.path, self._file_version)
        with pq.ParquetFile(self.path, metadata=footer, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROW_COUNT, [group], [self.key], use_threads=False)

    def _write_cache(self, group: int, cache_path: Path) -> None:
        """Extracts `group` to an Arrow file with one batch per row. Deletes the caches of older file versions."""
        self._cache_directory.mkdir(parents=True, exist_ok=True)
        for path in self._cache_directory.glob("*.arrow"):
            if not path.name.startswith(f"{self._file_version}."):
                path.unlink(missing_ok=True)
        if shutil.disk_usage(self._cache_directory).free < MIN_FREE_BYTES + self._group_bytes[group]:
            raise OSError(f"{self._cache_directory} has less than {MIN_FREE_BYTES} free bytes")
        batches = self._iterate_batches(group)
        first_batch = next(batches)
        with (
            atomic_write(cache_path) as temporary_path,
            pa.ipc.new_file(str(temporary_path), first_batch.schema) as writer,
        ):
            for batch in itertools.chain([first_batch], batches):
                writer.write_table(pa.Table.from_batches([batch]), max_chunksize=1)

    def _read_cell(self, group: int, offset: int, use_cache: bool) -> Any:
        if use_cache and self._group_bytes[group] > MAX_UNCACHED_BYTES:
            cache_path = self._cache_directory / f"{self._file_version}.{group}.arrow"
            try:
                if not cache_path.exists():
                    self._write_cache(group, cache_path)
                return _open_cache_file(cache_path).get_batch(offset)[0][0].as_py()
            except (OSError, pa.ArrowInvalid):
                if not cache_path.exists():
                    _warn_cache_unavailable(self._cache_directory.parent)
                with suppress(OSError):
                    cache_path.unlink()  # It is corrupt. The next read extracts the row group again.
                _open_cache_file.cache_clear()
        batch_index, batch_offset = divmod(offset, BATCH_ROW_COUNT)
        batch = next(itertools.islice(self._iterate_batches(group), batch_index, None))
        return batch[0][batch_offset].as_py()

    def read_image(self, row: int, use_cache: bool = True) -> np.ndarray:
        """Returns the image in `row` as (height, width, 3) uint8. Without `use_cache`, nothing is written to disk."""
        group = bisect.bisect(self._group_starts, row) - 1
        try:
            cell = self._read_cell(group, row - self._group_starts[group], use_cache)
            source = self._resolve_cell(cell)
            content = source.read_bytes() if isinstance(source, Path) else source
            return decode_image(content or b"")
        except UserError:
            raise
        except (OSError, ValueError, SyntaxError, pa.ArrowException, Image.DecompressionBombError):
            raise UserError(f"image {row} of {self.key} in {self.path} is missing or corrupt") from None
