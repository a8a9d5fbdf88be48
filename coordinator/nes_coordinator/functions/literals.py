"""Creates and coerces literals.

An untyped literal has a default type, but can be coerced to the type of another operand.
"""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import TypeGuard

from nes_core.errors import Code, NesError
from nes_core.expressions import Expr, Literal, Value
from nes_core.types import DataType

SIGNED_TYPES = (DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64)
UNSIGNED_TYPES = (DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64)

_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_BOOLEANS_BY_TEXT = {"TRUE": True, "1": True, "FALSE": False, "0": False}


def make_number_literal(text: str) -> Literal:
    """Parses `text` as an untyped literal of the narrowest integer type that fits, or else of FLOAT64.

    Unsigned types are preferred.
    """
    if not _NUMBER.fullmatch(text):
        raise NesError(Code.InvalidQuerySyntax, f"{text} is not a number")
    if not math.isfinite(float(text)):
        raise _make_range_error(text, DataType.FLOAT64)
    if _INTEGER.fullmatch(text):
        value = int(Decimal(text))
        if data_type := find_integer_type(UNSIGNED_TYPES + SIGNED_TYPES, [value]):
            return Literal(value, data_type, text, is_untyped=True)
    return Literal(float(text), DataType.FLOAT64, text, is_untyped=True)


def make_string_literal(value: str) -> Literal:
    quoted = "'" + value.replace("'", "''") + "'"
    return Literal(value.encode(errors="surrogateescape"), DataType.VARSIZED, quoted, is_untyped=True)


def make_boolean_literal(value: bool) -> Literal:
    return Literal(value, DataType.BOOLEAN, "TRUE" if value else "FALSE", is_untyped=True)


def make_null_literal() -> Literal:
    return Literal(None, DataType.INT32, "NULL", is_untyped=True)


def make_typed_literal(data_type: DataType, literal: Literal) -> Literal:
    """Converts `literal` to `data_type`, as in `INT32(5)`.

    A value outside the range of `data_type` raises, regardless of `sql.integer_overflow`.
    """
    if literal.value is None:
        return Literal(None, data_type, literal.sql_text)
    literal_bytes = literal.value if isinstance(literal.value, bytes) else literal.sql_text.encode()
    value = _parse_value(literal_bytes, data_type)
    if value is None:
        raise _make_range_error(literal.sql_text, data_type)
    return Literal(value, data_type, literal.sql_text)


def negate_literal(literal: Literal) -> Literal:
    """Returns the untyped numeric `literal` with the opposite sign."""
    digits = literal.sql_text.lstrip("+-")
    return make_number_literal(digits if literal.sql_text.startswith("-") else f"-{digits}")


def is_untyped_literal(expr: Expr) -> TypeGuard[Literal]:
    return isinstance(expr, Literal) and expr.is_untyped


def is_untyped_null(expr: Expr) -> bool:
    return is_untyped_literal(expr) and expr.value is None


def coerce_literal(expr: Expr, data_type: DataType) -> Expr:
    """Converts `expr` to `data_type` if it is a losslessly convertible untyped literal.

    Otherwise returns `expr` unchanged.
    """
    if not is_untyped_literal(expr):
        return expr
    match expr.value:
        case None:
            return replace(expr, type=data_type)
        case bytes(text) if data_type is DataType.CHAR and len(text) == 1:
            return replace(expr, type=data_type)
        case int(number) if (
            expr.type.is_integer and data_type.is_integer and find_integer_type([data_type], [number])
        ):
            return replace(expr, type=data_type)
        case int(real) | float(real) if (
            expr.type.is_numeric and data_type.is_float and _round_to_type(real, data_type) == real
        ):
            return replace(expr, value=float(real), type=data_type)
    return expr


def find_integer_type(data_types: Iterable[DataType], values: list[int]) -> DataType | None:
    """Returns the first of the integer `data_types` whose range includes all `values`, or None."""
    minimum, maximum = min(values), max(values)
    return next(
        (
            data_type
            for data_type in data_types
            if data_type.value_range[0] <= minimum and maximum <= data_type.value_range[1]
        ),
        None,
    )


def _parse_value(literal_bytes: bytes, data_type: DataType) -> Value:
    """Parses `literal_bytes` as a value of `data_type`. Returns None if it is invalid or out of range."""
    if data_type.is_string:
        return literal_bytes if data_type is DataType.VARSIZED or len(literal_bytes) == 1 else None
    text = literal_bytes.decode(errors="replace").strip()
    if data_type is DataType.BOOLEAN:
        return _BOOLEANS_BY_TEXT.get(text.upper())
    if not _NUMBER.fullmatch(text):
        return None
    if data_type.is_float:
        real = _round_to_type(float(text), data_type)
        return real if math.isfinite(real) else None
    try:
        number = Decimal(text)
    except InvalidOperation:  # an exponent of 19 digits or more
        return None
    minimum, maximum = data_type.value_range
    return int(number) if minimum <= number <= maximum and number == int(number) else None


def _round_to_type(value: float, data_type: DataType) -> float:
    return ctypes.c_float(value).value if data_type is DataType.FLOAT32 else float(value)


def _make_range_error(text: str, data_type: DataType) -> NesError:
    return NesError(Code.QueryCompilerError, f"the literal {text} does not fit {data_type}")
