"""Atomic writes, file locks, checksums, and JSON and JSON Lines files with bounded size and depth."""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from dvla.errors import UserError

MIB = 2**20
MAX_JSON_BYTES = 64 * MIB  # for one document; parsed JSON can take 25 times its size in memory
MAX_JSON_LINES_BYTES = 128 * MIB
MAX_JSON_DEPTH = 100
TEMPORARY_NAME_PATTERN = re.compile(r"\..+\.[0-9a-f]+\.tmp")  # the files that `atomic_write` creates
log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Returns `$XDG_CACHE_HOME/dvla`, by default `~/.cache/dvla`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dvla"


def compute_sha256(path: Path) -> str:
    """Returns the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync_file(path: Path) -> None:
    """Flushes the file at `path` to the disk."""
    with path.open("r+b") as file:  # Windows cannot fsync a read-only descriptor.
        os.fsync(file.fileno())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary_path
        fsync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def hold_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    """Holds an exclusive lock on the file `path`, which is removed afterwards. The lock ends with its process.

    Raises filelock.Timeout if `blocking` is false and the lock is held.
    """
    with FileLock(path, blocking=blocking):
        try:
            yield
        finally:
            # Unlinking before the release is safe, because filelock retries after locking an unlinked file.
            with suppress(OSError):
                path.unlink()


def _read_bounded(path: Path, max_bytes: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise UserError(f"{path} exceeds the size limit of {max_bytes // MIB} MiB")
    return content


def _exceeds_max_depth(value: object) -> bool:
    """Traverses `value` breadth first, so that a deep one cannot overflow the stack."""
    containers: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        nested_containers = []
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            nested_containers += [child for child in children if isinstance(child, (dict, list))]
        if not nested_containers:
            return False
        containers = nested_containers
    return True


def parse_json(content: bytes | str, source: object) -> Any:
    """Parses `content` within MAX_JSON_BYTES and MAX_JSON_DEPTH. Raises a UserError that names `source`."""
    if len(content) > MAX_JSON_BYTES:
        raise UserError(f"{source} exceeds the size limit of {MAX_JSON_BYTES // MIB} MiB")
    depth_message = f"{source} exceeds the nesting limit of {MAX_JSON_DEPTH} levels"
    try:
        value = json.loads(content)
    except RecursionError:
        raise UserError(depth_message) from None
    except ValueError as error:
        raise UserError(f"{source} is corrupt ({error}); restore it from a copy") from None
    if _exceeds_max_depth(value):
        raise UserError(depth_message)
    return value


def validate_field_types(record: Mapping[str, Any], types: Mapping[str, Any], source: object) -> None:
    """Raises a UserError that names `source` unless `record` has each key of `types`, with a value of that type."""
    for key, expected_type in types.items():
        if key not in record:
            raise UserError(f"{source} is corrupt (it has no {key}); restore it from a copy")
        if not isinstance(record[key], expected_type):
            type_name = getattr(expected_type, "__name__", expected_type)
            raise UserError(f"{source} is corrupt (its {key} is {record[key]!r:.80}; expected {type_name})")


def parse_json_object(content: bytes, source: object, version: int | None = None) -> dict[str, Any]:
    """Parses a JSON object.

    Args:
        content: The JSON text.
        source: Names the file or the line in error messages.
        version: If given, the object's "version" field must be from 1 to this value.
    """
    value = parse_json(content, source)
    if not isinstance(value, dict):
        raise UserError(f"{source} is corrupt (it is not a JSON object); restore it from a copy")
    if version is not None and value.get("version") not in range(1, version + 1):
        validate_field_types(value, {"version": int}, source)
        raise UserError(f"{source} has format version {value['version']}, and this dvla reads {version}; upgrade dvla")
    return value


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """Reads a JSON object. With `version`, its "version" field must be from 1 to that value."""
    return parse_json_object(_read_bounded(path, MAX_JSON_BYTES), path, version)


def write_json(path: Path, value: object) -> None:
    """Replaces `path` atomically with `value` as indented JSON."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _is_truncated(last_line: bytes) -> bool:
    """Whether the bytes after a file's last newline are the start of a row, left by an interrupted append."""
    stripped = last_line.strip(b" \t\r\0")
    return stripped[:1] in (b"", b"{") and not stripped.endswith(b"}")


def _parse_row(line: bytes, fields: Sequence[str], source: str) -> dict[str, Any]:
    row = parse_json_object(line, source)
    for field in fields:
        if field not in row:
            raise UserError(f"{source} is corrupt (it has no {field}); restore the file or delete that line")
    return row


def _parse_or_recover_row(line: bytes, fields: Sequence[str], source: str) -> dict[str, Any]:
    """Also recovers a row that release 0.1.0 appended to a truncated one, after the disk had been full."""
    try:
        return _parse_row(line, fields, source)
    except UserError:
        if not fields:
            raise
        row_start = line.rfind(f'{{"{fields[0]}": '.encode())
        if row_start <= 0 or not _is_truncated(line[:row_start]):
            raise
    row = _parse_row(line[row_start:], fields, source)
    log.warning(f"{source} starts with {row_start} bytes of an interrupted write, which are ignored")
    return row


def read_jsonl(path: Path, fields: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Reads a JSON object with `fields` from each line. Ignores a missing file and a truncated last line."""
    if not path.exists():
        return []
    lines = _read_bounded(path, MAX_JSON_LINES_BYTES).split(b"\n")
    if _is_truncated(lines[-1]):
        lines.pop()
    rows = []
    for line_number, line in enumerate(lines, start=1):
        if line.strip():
            rows.append(_parse_or_recover_row(line, fields, f"line {line_number} of {path}"))
    return rows


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    """Replaces `path` atomically with one line of JSON for each of `rows`."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def _terminate_last_line(path: Path) -> None:
    """Removes a truncated last line, or adds the newline that a complete one lacks."""
    with path.open("a+b") as file:
        size_bytes = file.tell()
        file.seek(max(size_bytes - 1, 0))
        if file.read(1) in (b"", b"\n"):
            return
        file.seek(0)
        last_line = file.read().rpartition(b"\n")[2]
        if _is_truncated(last_line):
            file.truncate(size_bytes - len(last_line))
        else:
            file.write(b"\n")


def append_jsonl(path: Path, row: object) -> None:
    """Appends `row` as one line. After an OSError the file has its previous rows only, so the call can be repeated."""
    _terminate_last_line(path)
    size_bytes = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
        fsync_file(path)
    except OSError as error:
        os.truncate(path, size_bytes)
        raise OSError(error.errno, f"cannot append to {path}: {error.strerror}") from None
