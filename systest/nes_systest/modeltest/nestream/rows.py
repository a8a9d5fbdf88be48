"""Evaluates, converts, formats and compares rows of Nestream's data types as Python values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from nes_coordinator.functions.literals import make_typed_literal
from nes_core.errors import NesError
from nes_core.expressions import Column, Literal, Value
from nes_core.plan import Plan, Project, Union, Values
from nes_core.types import DataType, Field
from nes_systest.modeltest.tolerance import remove_rows_within_tolerance
from nes_systest.reporting.diff import Row, RowDiff

RowValues: TypeAlias = dict[str, Value]


def evaluate_literal_plan(plan: Plan) -> list[RowValues] | None:
    """Returns the rows of `plan` if `plan` contains only literals, as most mocks do.

    Returns None if evaluating `plan` requires the engine.
    """
    match plan:
        case Values():
            return [
                dict(zip(plan.schema.names, (literal.value for literal in row), strict=True))
                for row in plan.rows
            ]
        case Union():
            branches = [
                rows for branch in plan.branches if (rows := evaluate_literal_plan(branch)) is not None
            ]
            return [row for rows in branches for row in rows] if len(branches) == len(plan.branches) else None
        case Project():
            literals = {item.name: item.expr.value for item in plan.items if isinstance(item.expr, Literal)}
            renamed = {item.name: item.expr.name for item in plan.items if isinstance(item.expr, Column)}
            if len(literals) + len(renamed) == len(plan.items) and (
                rows := evaluate_literal_plan(plan.input)
            ):
                return [
                    literals | {new_name: row[old_name] for new_name, old_name in renamed.items()}
                    for row in rows
                ]
    return None


def convert_value_losslessly(value: Value, data_type: DataType) -> Value:
    """Returns `value` converted to `data_type`, or None if `value` is None or the conversion is lossy.

    For example, 10.0 and '10' convert to UINT8, and 10.9 does not.
    """
    if value is None:
        return None
    if isinstance(value, bytes):
        with suppress(NesError):
            parsed = make_typed_literal(
                DataType.FLOAT64 if data_type.is_float else data_type, Literal(value, data_type)
            ).value
            return convert_value_losslessly(parsed, data_type) if data_type.is_float else parsed
        return _parse_non_finite_float(value) if data_type.is_float else None
    if data_type.is_string:
        return format_value(value, DataType.FLOAT64).encode() if data_type is DataType.VARSIZED else None
    if data_type.is_float:
        return _convert_to_float(value, data_type)
    minimum, maximum = (0, 1) if data_type is DataType.BOOLEAN else data_type.value_range
    if not minimum <= value <= maximum or value != int(value):
        return None
    return bool(value) if data_type is DataType.BOOLEAN else int(value)


def _parse_non_finite_float(text: bytes) -> float | None:
    """Parses `text` as NaN or an infinity, for which SQL has no literal. Returns None for other text."""
    return float(text) if text.lower() in (b"nan", b"inf", b"-inf") else None


def _convert_to_float(value: float, data_type: DataType) -> float | None:
    if math.isnan(value):
        return value
    with np.errstate(over="ignore"):
        nearest = float(np.float32(value)) if data_type is DataType.FLOAT32 else float(value)
    # FLOAT32 cannot represent 0.1, but 0.1 is the shortest spelling of the nearest value, so it is accepted.
    return nearest if nearest == value or float(format_value(nearest, data_type)) == value else None


def format_value(value: Value, data_type: DataType) -> str:
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).lower()
        case bytes():
            return "'NULL'" if value == b"NULL" else value.decode(errors="surrogateescape")
        case float() if data_type is DataType.FLOAT32:
            # Adding zero drops the sign of -0.0, which equals 0.0.
            return repr(float(str(np.float32(value))) + 0.0)
        case float():
            return repr(value + 0.0)
    return str(value)


def compute_row_diff(
    columns: Sequence[tuple[Field, Field]],
    expected: Iterable[RowValues],
    actual: Iterable[RowValues],
    tolerance: float,
) -> RowDiff:
    """Returns the multiset difference of `expected` and `actual`, with the relative `tolerance` for floats.

    `columns` pairs each expected column with its actual column. Values are compared in the actual column's
    type.
    """
    expected_counts = Counter(
        tuple(
            _format_expected_value(row[expected_column.name], expected_column.type, actual_column.type)
            for expected_column, actual_column in columns
        )
        for row in expected
    )
    actual_counts = Counter(
        format_row(row, [actual_column for _, actual_column in columns]) for row in actual
    )
    names = [column.name for _, column in columns]
    diff = RowDiff(
        names,
        list((expected_counts - actual_counts).elements()),
        list((actual_counts - expected_counts).elements()),
    )
    float_indices = [index for index, (_, column) in enumerate(columns) if column.type.is_float]
    return remove_rows_within_tolerance(diff, float_indices, tolerance) if tolerance else diff


def format_row(row: RowValues, columns: Iterable[Field]) -> Row:
    return tuple(format_value(row[column.name], column.type) for column in columns)


def _format_expected_value(value: Value, original_type: DataType, data_type: DataType) -> str:
    """Formats `value` as `data_type`, so that equal values have equal strings.

    If the conversion is lossy, formats `value` as `original_type`, so that no actual value matches.
    """
    if (converted_value := convert_value_losslessly(value, data_type)) is not None:
        return format_value(converted_value, data_type)
    text = format_value(value, original_type)
    return f"{text} (a number)" if data_type is DataType.CHAR and isinstance(value, int | float) else text
