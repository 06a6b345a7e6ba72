"""Keeps per-frame data in temporary files, so that memory use does not grow with the frame count.

All reads are positional, so forked workers can share the files.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

MAX_FREE_SPACE_FRACTION = 0.25  # that one DiskCache may use
VALID_MARKER = b"\1"  # follows each complete entry of a DiskCache


def _find_existing_directory(path: Path) -> Path:
    """Returns `path` or its nearest ancestor that is a directory."""
    path = path.resolve()
    return next(candidate for candidate in (path, *path.parents) if candidate.is_dir())


def _open_temporary_file(directory: Path) -> IO[bytes]:
    """Opens an unnamed file on the file system of `directory`, which need not exist yet."""
    return tempfile.TemporaryFile(dir=_find_existing_directory(directory))


class DiskArray(NamedTuple):
    """A two-dimensional array in a `DiskStore`."""

    file: IO[bytes]
    offset_bytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns rows `start` to `stop` as a read-only array. `stop` is clipped to the row count."""
        row_count, column_count = self.shape
        stop = row_count if stop is None else min(stop, row_count)
        row_bytes = self.dtype.itemsize * column_count
        content = os.pread(self.file.fileno(), (stop - start) * row_bytes, self.offset_bytes + start * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(-1, column_count)


class DiskBlobList(NamedTuple):
    """A list of byte strings in a `DiskStore`."""

    offsets: DiskArray  # (blob count + 1, 1): the start of each blob, and then the end of the last

    def read(self, index: int) -> bytes:
        """Returns the blob at `index`."""
        start, stop = self.offsets.read(index, index + 2)[:, 0].tolist()
        return os.pread(self.offsets.file.fileno(), stop - start, start)


class DiskStore:
    """An append-only temporary file on the file system of `cache_directory`."""

    def __init__(self, cache_directory: Path) -> None:
        self.file = _open_temporary_file(cache_directory)

    def append_array(self, array: np.ndarray) -> DiskArray:
        """Writes a two-dimensional array and returns a handle to it."""
        offset_bytes = self.file.tell()
        self.file.write(array.tobytes())
        self.file.flush()
        return DiskArray(self.file, offset_bytes, array.dtype, array.shape)

    def append_blobs(self, blobs: list[bytes]) -> DiskBlobList:
        """Writes byte strings and returns a handle to them."""
        offsets = np.cumsum([self.file.tell(), *map(len, blobs)])
        self.file.writelines(blobs)
        return DiskBlobList(self.append_array(offsets[:, None]))


class DiskCache:
    """Caches computed arrays by index. An index beyond the capacity is computed on every access.

    Args:
        cache_directory: Selects the file system of the temporary file.
        template: An array with the shape and the dtype of every entry.
        max_bytes: The size limit, which is reduced to MAX_FREE_SPACE_FRACTION of the free space.
    """

    def __init__(self, cache_directory: Path, template: np.ndarray, max_bytes: float) -> None:
        self._file = _open_temporary_file(cache_directory)
        self._template = template
        self._entry_bytes = template.nbytes + len(VALID_MARKER)
        free_bytes = shutil.disk_usage(_find_existing_directory(cache_directory)).free
        self._capacity = int(min(max_bytes, free_bytes * MAX_FREE_SPACE_FRACTION) // self._entry_bytes)

    def get_or_compute(self, index: int, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the entry at `index`, and calls `compute` if it is not cached."""
        if index >= self._capacity:
            return compute()
        descriptor = self._file.fileno()
        array_bytes = self._template.nbytes
        array_offset = index * self._entry_bytes
        marker_offset = array_offset + array_bytes
        if os.pread(descriptor, len(VALID_MARKER), marker_offset) == VALID_MARKER:
            content = os.pread(descriptor, array_bytes, array_offset)
            return np.frombuffer(content, self._template.dtype).reshape(self._template.shape)
        array = compute()
        with suppress(OSError):  # If the disk is full, the entry is computed again on the next access.
            if os.pwrite(descriptor, array.tobytes(), array_offset) == array_bytes:
                os.pwrite(descriptor, VALID_MARKER, marker_offset)
        return array
