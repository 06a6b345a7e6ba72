"""Reads a TOML file into dataclasses with pydantic, and reports the first mistake as one line."""

import tomllib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from dvla.errors import UserError
from dvla.robot.config_schema import SettingError, TomlTable

MAX_FILE_BYTES = 1 << 20
DICT_KEY_MARKER = "[key]"  # ends pydantic's location of an error in a dict's key
REMEDY_BY_ERROR_TYPE = {
    "bool_type": "give true or false, without quotes",
    "int_type": "give a whole number, without quotes",
    "float_type": "give a number, without quotes",
    "string_type": "give text, in quotes",
    "literal_error": "give one of {expected}, in quotes",
    "tuple_type": "give a list, in square brackets",
    "dict_type": "it must be a section, as in [{key}]",
    "dataclass_type": "it must be a section, as in [{key}]",
}


def load_toml[Config: TomlTable](path: Path, config_class: type[Config]) -> Config:
    """Reads and validates a configuration file.

    Args:
        path: A UTF-8 TOML file.
        config_class: The dataclass of its top-level table.

    Raises:
        FileNotFoundError: `path` is not a file.
        UserError: The file is invalid. The message names the file, the key, the value and the remedy.
    """
    table = _read_table(path)
    try:
        return TypeAdapter(config_class).validate_python(table)
    except ValidationError as error:
        raise UserError(f"{path}: {_format_first_error(error.errors())}") from None


def _read_table(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}; run_robot.py init writes examples to start from")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path}: it is larger than {MAX_FILE_BYTES >> 20} MB")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it with that encoding") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None


def _format_key(location: Sequence[int | str]) -> str:
    """Formats pydantic's location ("limits", "x", 0) as "limits.x[1]". List items are counted from 1."""
    if location[-1] == DICT_KEY_MARKER:
        return f"a name in {_format_key(location[:-2])}"
    parts = [f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location]
    return "".join(parts).removeprefix(".")


def _format_first_error(errors: list[ErrorDetails]) -> str:
    error = errors[0]
    context = error.get("ctx", {})
    if error["type"] == "missing":
        return _format_missing_keys(errors)
    if error["type"] == "value_error":
        return _format_validator_error(context["error"], error["loc"])
    key = _format_key(error["loc"])
    template = REMEDY_BY_ERROR_TYPE.get(error["type"])
    remedy = template.format(key=key, **context) if template else error["msg"]
    return f"{key} is {error['input']!r}; {remedy}"


def _format_missing_keys(errors: list[ErrorDetails]) -> str:
    """Lists every missing key, with one clause for each table."""
    keys_by_table = defaultdict(list)
    for error in errors:
        if error["type"] == "missing":
            keys_by_table[error["loc"][:-1]].append(_format_key(error["loc"]))
    clauses = []
    for keys in keys_by_table.values():
        verb = "is" if len(keys) == 1 else "are"
        clauses.append(f"{', '.join(keys)} {verb} missing")
    return f"{'; '.join(clauses)}; there is no default, so give a value"


def _format_validator_error(exception: ValueError, location: tuple[int | str, ...]) -> str:
    if isinstance(exception, SettingError):
        if exception.child_key is not None:
            location = (*location, exception.child_key)
        return f"{_format_key(location)} {exception}"
    if isinstance(exception, UserError):  # from a `__post_init__`, whose messages name their own keys
        return str(exception)
    raise exception  # a bug in a validator
