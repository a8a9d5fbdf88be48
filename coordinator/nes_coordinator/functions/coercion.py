"""Explicit casts, and the implicit conversion of several expressions to one type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nes_coordinator.functions.literals import (
    SIGNED_TYPES,
    UNSIGNED_TYPES,
    coerce_literal,
    find_integer_type,
    is_untyped_literal,
    is_untyped_null,
)
from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Expr, Literal
from nes_core.types import DataType

_INTEGERS_BY_WIDTH = sorted(SIGNED_TYPES + UNSIGNED_TYPES, key=lambda data_type: data_type.bit_width)


def cast_expression(expr: Expr, data_type: DataType) -> Expr:
    """Casts `expr` to `data_type`. Any two types are allowed; an invalid value fails at run time."""
    expr = coerce_literal(expr, data_type)
    if expr.type is not data_type:
        return Call("CAST", (expr,), data_type, expr.nullable)
    return replace(expr, is_untyped=False) if isinstance(expr, Literal) else expr


def unify_types(exprs: Sequence[Expr]) -> list[Expr]:
    """Casts `exprs` to their common supertype. A literal that fits that type is converted without CAST."""
    data_type = _find_common_type([expr for expr in exprs if not is_untyped_null(expr)] or exprs)
    return [cast_expression(_widen_literal(expr, data_type), data_type) for expr in exprs]


def _widen_literal(expr: Expr, data_type: DataType) -> Expr:
    if not isinstance(expr, Literal):
        return expr
    if data_type is DataType.FLOAT64 and isinstance(expr.value, int):
        return Literal(float(expr.value), data_type, expr.sql_text)
    if data_type is DataType.VARSIZED:
        return replace(expr, type=data_type)
    return coerce_literal(replace(expr, is_untyped=True), data_type)


def _find_common_type(exprs: Sequence[Expr]) -> DataType:
    typed_exprs = [expr for expr in exprs if not is_untyped_literal(expr)]
    if typed_exprs and all(
        coerce_literal(expr, typed_exprs[0].type).type is typed_exprs[0].type for expr in exprs
    ):
        return typed_exprs[0].type
    data_types = list(dict.fromkeys(expr.type for expr in exprs))
    if all(data_type.is_integer for data_type in data_types):
        # Without a typed operand, small literals would be UINT8, which is too narrow to sum or subtract.
        candidates = _INTEGERS_BY_WIDTH if typed_exprs else (DataType.INT32, DataType.UINT64, DataType.INT64)
        return (
            find_integer_type(candidates, [bound for expr in exprs for bound in _get_value_bounds(expr)])
            or DataType.INT64
        )
    if all(data_type.is_numeric for data_type in data_types):
        return DataType.FLOAT64
    if all(data_type.is_string for data_type in data_types):
        return DataType.VARSIZED
    if len(data_types) > 1:
        names = " and ".join(map(str, data_types))
        raise NesError(Code.CannotInferStamp, f"{names} have no common type; convert one with CAST")
    return data_types[0]


def _get_value_bounds(expr: Expr) -> tuple[int, ...]:
    return (
        (expr.value,) if is_untyped_literal(expr) and isinstance(expr.value, int) else expr.type.value_range
    )
