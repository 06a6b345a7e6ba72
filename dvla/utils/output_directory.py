"""Locks an output directory, and ties it to the settings of the run that writes it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from dvla.errors import UserError
from dvla.utils.file_io import TEMPORARY_NAME_PATTERN, hold_lock, read_json, write_json

LOCK_FILENAME = ".run.lock"


def _validate_settings(path: Path, settings: dict[str, Any]) -> None:
    stored_settings = read_json(path, settings["version"])
    requested_settings = json.loads(json.dumps(settings))  # Tuples become lists, as in the file.
    changes = [
        f"{key} was {stored_settings.get(key)}, is now {value}"
        for key, value in requested_settings.items()
        if stored_settings.get(key) != value
    ]
    if changes:
        raise UserError(f"{path} has other settings ({'; '.join(changes)}); match them or choose another --out")


def _is_user_file(path: Path) -> bool:
    return path.is_file() and path.name != LOCK_FILENAME and not TEMPORARY_NAME_PATTERN.fullmatch(path.name)


def _remove_temporary_files(directory: Path) -> None:
    """Removes what the atomic writes of a killed run left."""
    for path in list(directory.rglob(".*.tmp")):
        if path.is_file() and TEMPORARY_NAME_PATTERN.fullmatch(path.name):
            path.unlink()


@contextmanager
def lock_output_directory(
    directory: Path,
    settings_filename: str,
    settings: dict[str, Any],
    metadata: dict[str, Any] | None = None,
    wait: bool = False,
) -> Iterator[None]:
    """Locks `directory` for one run. Raises UserError unless it is empty or holds a run with the same `settings`.

    Args:
        directory: Created if it does not exist.
        settings_filename: The JSON file in `directory` that stores `settings`.
        settings: The values that a resumed run must match, with the format's "version".
        metadata: Stored with the settings of a new run, and never compared.
        wait: Blocks until the lock is free, instead of raising UserError. Temporary files are then kept, because they
            may belong to other runs in subdirectories.
    """
    directory.mkdir(parents=True, exist_ok=True)
    settings_path = directory / settings_filename
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(directory / LOCK_FILENAME, blocking=wait))
        except Timeout:
            raise UserError(f"another run is writing to {directory}; wait for it or choose another --out") from None
        if settings_path.exists():
            _validate_settings(settings_path, settings)
        elif any(map(_is_user_file, directory.rglob("*"))):
            raise UserError(f"{directory} already holds other files; choose a new or empty directory for --out")
        else:
            write_json(settings_path, settings | (metadata or {}))
        if not wait:
            _remove_temporary_files(directory)
        yield
