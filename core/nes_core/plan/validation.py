"""Validation functions for the `validate` methods of plan nodes and for the plan decoder.

A worker validates every plan that it receives. Kernels perform no bounds checks, so each column must exist
and have the type that its consumer assumes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import assert_never

from nes_core.errors import Code, NesError
from nes_core.expressions import Column, Expr, Literal, iter_columns
from nes_core.limits import MAX_KEYS, MAX_WINDOW_MS, MAX_WINDOWS_PER_ROW
from nes_core.types import DataType, Field, Schema
from nes_core.windows import Window


def make_malformed_plan_error(reason: str) -> NesError:
    return NesError(Code.CannotDeserialize, f"the plan is malformed: {reason}")


def require_well_formed(condition: object, reason: str) -> None:
    """Raises error 2002 with `reason` unless `condition` is true."""
    if not condition:
        raise make_malformed_plan_error(reason)


def validate_literal(literal: Literal) -> None:
    """Raises error 2002 unless `literal.value` is representable in `literal.type`."""
    data_type = literal.type
    match literal.value:
        case None:
            is_valid = True
        case bool():
            is_valid = data_type is DataType.BOOLEAN
        case int(value):
            is_valid = data_type.is_integer and data_type.value_range[0] <= value <= data_type.value_range[1]
        case float():
            is_valid = data_type.is_float
        case bytes():
            is_valid = data_type.is_string
        case _:
            assert_never(literal.value)
    if not is_valid:
        raise make_malformed_plan_error(f"the literal {literal.value!r:.60} does not fit {data_type}")


def validate_columns(columns: Iterable[Field | Column], schema: Schema) -> None:
    """Raises error 2002 unless `schema` contains each of `columns` with the same type."""
    for column in columns:
        if column.name not in schema or schema[column.name].type is not column.type:
            raise make_malformed_plan_error(f'there is no {column.type} column "{column.name}"')


def validate_expressions(expressions: Iterable[Expr], schema: Schema) -> None:
    """Raises error 2002 unless `schema` contains each column in `expressions` with the same type."""
    validate_columns(iter_columns(*expressions), schema)


def validate_predicate_type(predicate: Expr) -> None:
    require_well_formed(predicate.type is DataType.BOOLEAN, f"a predicate is {predicate.type}, not BOOLEAN")


def validate_key_count(key_count: int, operator_name: str) -> None:
    require_well_formed(key_count <= MAX_KEYS, f"{operator_name} has {key_count} keys, more than {MAX_KEYS}")


def validate_window(window: Window, time_column: str, schema: Schema) -> None:
    """Raises error 2002 if `window` exceeds the limits, or `time_column` is no integer column of `schema`."""
    require_well_formed(
        time_column in schema and schema[time_column].type.is_integer,
        f'the time column "{time_column}" is not an integer column',
    )
    require_well_formed(
        0 < window.size <= window.slide * MAX_WINDOWS_PER_ROW
        and max(window.size, window.slide, window.watermark_delay) <= MAX_WINDOW_MS,
        f"a window's size ({window.size}), slide ({window.slide}) "
        f"or watermark delay ({window.watermark_delay}) is out of range",
    )
