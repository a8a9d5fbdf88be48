"""Splits the lines of results and expectations into fields, and parses a field by its data type."""

from __future__ import annotations

import math
import re

from nes_core.config.settings import Comparison
from nes_core.types import DataType, Schema
from nes_systest.driver.float_intervals import FloatField

_FIELD = re.compile(r',((?:"[^"]*"|[^,])*+)')
_SPACES = re.compile(" {2,}")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(
    r"(?P<number>[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf))(?:f|(?<=inf)inity)?",
    re.I | re.A,
)


def split_fields(line: str) -> list[str]:
    """Splits `line` at the commas outside double quotes. The fields retain their quotes and spaces."""
    return _FIELD.findall(f",{line}")


def split_expected_fields(line: str, schema: Schema) -> list[str]:
    """Splits the expected row `line` at unquoted commas, and strips spaces from non-string fields.

    If `schema` has no string column, a `line` without commas is split at white space instead.
    """
    fields = split_fields(line)
    if len(fields) == 1 and not any(column.type.is_string for column in schema):
        return line.split() or fields
    if len(fields) != len(schema):
        return fields
    return [
        field if column.type.is_string else field.strip()
        for field, column in zip(fields, schema, strict=True)
    ]


def normalize_separators(line: str) -> str:
    """Returns `line` with commas and runs of spaces replaced by one space, and empty fields by NULL."""
    return _SPACES.sub(" ", " ".join(field or "NULL" for field in line.split(",")))


def parse_field(
    field: str, data_type: DataType, comparison: Comparison
) -> FloatField | str | bool | float | None:
    """Parses `field` as `data_type`. Returns None for NULL, and a `FloatField` for a finite float.

    Any other result is compared exactly. A LENIENT `comparison` ignores text after a float.
    """
    if _is_null(field):
        return None
    if data_type is DataType.BOOLEAN and field.lower() in ("true", "false"):
        return field.lower() == "true"
    if data_type is DataType.BOOLEAN and _INTEGER.fullmatch(field):
        return bool(field.strip("+-0"))
    # NebulaStream ignores any text after a float, like C's strtod.
    match_float = _FLOAT.match if comparison is Comparison.LENIENT else _FLOAT.fullmatch
    if data_type.is_float and (match := match_float(field)):
        value = float(match["number"])
        return FloatField(value, match["number"], data_type) if math.isfinite(value) else value
    return field


def quote_null_strings(line: str, schema: Schema, null_text: str) -> str:
    """Returns the sink output `line` with quotes around strings that would parse as NULL, such as `null`.

    `schema` identifies the string columns. A field equal to `null_text` is a real NULL, and is not quoted.
    """
    fields = split_fields(line)
    # With a single column, the sink has already quoted such strings.
    if len(schema) == 1 or len(fields) != len(schema):
        return line
    return ",".join(
        f'"{field}"' if column.type.is_string and _is_null(field) and field != null_text else field
        for field, column in zip(fields, schema, strict=True)
    )


def _is_null(field: str) -> bool:
    return field.lower() in ("", "null")
