"""The base class and the annotations of the dataclasses that `toml_config.load_toml` fills.

pydantic finds them through its `__get_pydantic_core_schema__` hook and is imported only then, so the servo process
can use the dataclasses without loading it.
"""

import dataclasses
import difflib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from dvla.errors import UserError

RANGE_TOLERANCE = 1e-9  # for the rounding error of a unit conversion


class SettingError(UserError):
    """An invalid TOML setting. The message omits the key, which `load_toml` prepends.

    Args:
        message: The rest of the sentence, such as "is 7; it must be from 0 to 1".
        child_key: The invalid key, if the error is raised while its parent table is validated.
    """

    def __init__(self, message: str, child_key: str | None = None) -> None:
        super().__init__(message)
        self.child_key = child_key


@dataclass(frozen=True, eq=False)
class Units:
    """The units of one physical quantity.

    Attributes:
        factors: The size of each unit in SI units. Error messages list these, and state ranges in the first.
        aliases: Maps other accepted spellings to keys of `factors`.
    """

    factors: dict[str, float]
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def display_unit(self) -> str:
        """The unit in which error messages state values."""
        return next(iter(self.factors))

    def parse_quantity(self, value: object) -> float:
        """Converts a string such as "25 cm" to SI units. Letter case and whitespace are ignored."""
        if isinstance(value, str):
            text = "".join(value.split()).lower().replace("−", "-")
            if match := re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+))(.*)", text):
                unit = self.aliases.get(match[2], match[2])
                if unit in self.factors:
                    return float(match[1]) * self.factors[unit]
        unit_names = ", ".join(self.factors)
        raise SettingError(f'is {value!r}; give a number and a unit ({unit_names}), as in "1.5 {self.display_unit}"')


RAD_PER_DEG = math.pi / 180
ANGLE = Units({"deg": RAD_PER_DEG, "rad": 1.0}, {"°": "deg"})
ANGULAR_SPEED = Units({"deg/s": RAD_PER_DEG, "rad/s": 1.0}, {"°/s": "deg/s"})
ANGULAR_ACCELERATION = Units(
    {"deg/s^2": RAD_PER_DEG, "rad/s^2": 1.0},
    dict.fromkeys(["deg/s2", "deg/s²", "deg/s/s", "°/s^2", "°/s2", "°/s²", "°/s/s"], "deg/s^2")
    | dict.fromkeys(["rad/s2", "rad/s²", "rad/s/s"], "rad/s^2"),
)
LENGTH = Units({"cm": 0.01, "m": 1.0, "mm": 0.001})
LINEAR_SPEED = Units({"m/s": 1.0, "cm/s": 0.01, "mm/s": 0.001})
DURATION = Units({"s": 1.0, "ms": 0.001, "min": 60.0})
FREQUENCY = Units({"hz": 1.0})


@dataclass(frozen=True)
class ValueRange:
    """Annotates an int or a float with its inclusive range.

    Attributes:
        minimum: In SI units.
        maximum: In SI units.
        units: If given, the TOML value must be a string with one of these units, and is converted to SI units.
    """

    minimum: float
    maximum: float
    units: Units | None = None

    def __get_pydantic_core_schema__(self, number_type: type, build_schema: Callable[[type], Any]) -> Any:
        from pydantic_core import core_schema

        strict_schema = build_schema(number_type) | {"strict": True}  # rejects "3" and true
        return core_schema.no_info_wrap_validator_function(self._validate_value, strict_schema)

    def _validate_value(self, value: object, validate_number: Callable[[object], float]) -> float:
        number = self.units.parse_quantity(value) if self.units else validate_number(value)
        if not self.minimum - RANGE_TOLERANCE <= number <= self.maximum + RANGE_TOLERANCE:
            raise SettingError(f"is {value!r}; it must be from {self._format_range()}")
        return number

    def _format_range(self) -> str:
        if self.units is None:
            return f"{self.minimum} to {self.maximum}"
        unit = self.units.display_unit
        factor = self.units.factors[unit]
        return f"{self.minimum / factor:.6g} to {self.maximum / factor:.6g} {unit}"


@dataclass(frozen=True)
class BeforeValidator:
    """Annotates a type with a function that maps the TOML value before validation, like pydantic's own class."""

    function: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source_type: Any, build_schema: Callable[[Any], Any]) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.function, build_schema(source_type))


def require_length(length: int) -> BeforeValidator:
    """Returns an annotation for a tuple of exactly `length` items. pydantic's own errors can omit the length."""

    def validate_length(value: object) -> object:
        if not isinstance(value, list) or len(value) != length:
            raise SettingError(f"is {value!r}; give a list of {length} values, in square brackets")
        return value

    return BeforeValidator(validate_length)


def _normalize_choice(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _normalize_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _rename_keys(table: Any, rename_key: Callable[[str], str]) -> Any:
    """Renames each key of a dict. Subtables that get the same name are merged, unless they share a key."""
    if not isinstance(table, dict):
        return table
    renamed_table: dict[str, Any] = {}
    for original_key, value in table.items():
        key = rename_key(original_key)
        previous_value = renamed_table.get(key)
        if previous_value is None:
            renamed_table[key] = value
        elif isinstance(value, dict) and isinstance(previous_value, dict) and value.keys().isdisjoint(previous_value):
            renamed_table[key] = previous_value | value
        else:
            raise SettingError(f"is given twice, the second time as {original_key!r}; remove one", key)
    return renamed_table


CASE_INSENSITIVE = BeforeValidator(_normalize_choice)  # for a Literal
CASE_INSENSITIVE_KEYS = BeforeValidator(lambda table: _rename_keys(table, _normalize_key))  # for a dict
STRIPPED_KEYS = BeforeValidator(lambda table: _rename_keys(table, str.strip))  # for a dict of user-chosen names


class TomlTable:
    """The base class of a dataclass that is read from a TOML table.

    Keys ignore letter case, and may have hyphens or spaces for underscores. A required key that is "" is missing.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    __pydantic_config__: ClassVar[dict[str, Any]] = {"str_strip_whitespace": True}

    @classmethod
    def __get_pydantic_core_schema__(cls, source_type: type, build_schema: Callable[[type], Any]) -> Any:
        return BeforeValidator(cls._prepare_table).__get_pydantic_core_schema__(source_type, build_schema)

    @classmethod
    def _prepare_table(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = _rename_keys(table, _normalize_key)
        cls._reject_unknown_keys(table)
        for field in dataclasses.fields(cls):
            is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
            if is_required and table.get(field.name) == "":
                del table[field.name]
            if is_required and dataclasses.is_dataclass(field.type):
                table.setdefault(field.name, {})  # so that the error lists the absent table's required keys
        return table

    @classmethod
    def _reject_unknown_keys(cls, table: dict[str, Any]) -> None:
        """Replaces pydantic's `extra="forbid"`, whose error does not say which keys are valid."""
        field_names = [field.name for field in dataclasses.fields(cls)]
        for key in table:
            if key in field_names:
                continue
            if similar_names := difflib.get_close_matches(key, field_names, n=1):
                raise SettingError(f"is not a setting; did you mean {similar_names[0]}?", key)
            raise SettingError(f"is not a setting; choose from {', '.join(field_names)}", key)
