"""The typing rules of operators and conditionals, whose operand types depend on one another."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from nes_coordinator.functions.coercion import unify_types
from nes_coordinator.functions.literals import (
    SIGNED_TYPES,
    coerce_literal,
    find_integer_type,
    is_untyped_literal,
    is_untyped_null,
    negate_literal,
)
from nes_coordinator.functions.signatures import (
    BOOLEAN,
    NUMBER,
    STRING,
    check_argument_count,
    make_null_propagating_call,
    make_signature,
)
from nes_core.config.settings import IntegerOverflow, Settings
from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Expr, Literal
from nes_core.types import DataType, get_common_type

_ORDERING_OPERATORS = ("<", "<=", ">", ">=", "BETWEEN")


def bind_arithmetic(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    check_argument_count(name, args, 2, 2)
    left, right = (NUMBER.check_argument(name, arg) for arg in _coerce_nulls(args))
    if settings.integer_overflow is IntegerOverflow.FAIL:
        is_negative_difference = name == "-" and _is_smaller_literal(left, right)
        if left.type.is_signed or right.type.is_signed or is_negative_difference:
            left, right = _coerce_literal_to_signed(left), _coerce_literal_to_signed(right)
    return make_null_propagating_call(name, (left, right), get_common_type(left.type, right.type))


def bind_negation(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    check_argument_count(name, args, 1, 1)
    operand = NUMBER.check_argument("-", args[0])
    if is_untyped_literal(operand):
        return operand if operand.value is None else negate_literal(operand)
    return make_null_propagating_call(name, (operand,), get_common_type(operand.type, DataType.INT64))


def bind_comparison(name: str, args: Sequence[Expr], settings: Settings) -> Call:
    """Returns the BOOLEAN call of the operator `name`, which compares `args[0]` with each of `args[1:]`."""
    min_count, max_count = {"BETWEEN": (3, 3), "IN": (2, math.inf)}.get(name, (2, 2))
    check_argument_count(name, args, min_count, max_count)
    subject, *others = _coerce_nulls(args)
    for other in others:
        _check_comparable_types(name, subject, other)
    return make_null_propagating_call(name, (subject, *others), DataType.BOOLEAN)


def bind_is_distinct_from(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    return Call(name, bind_comparison(name, args, settings).args, DataType.BOOLEAN, nullable=False)


def bind_is_null(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    check_argument_count(name, args, 1, 1)
    return Call(name, tuple(args), DataType.BOOLEAN, nullable=False)


def bind_like(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    call = make_signature(STRING, STRING, STRING, returns=DataType.BOOLEAN, optional=1)(name, args, settings)
    for escape in args[2:]:
        if not (isinstance(escape, Literal) and isinstance(escape.value, bytes) and len(escape.value) <= 1):
            raise NesError(Code.InvalidQuerySyntax, "ESCAPE needs one ASCII character in quotes")
    return call


def bind_case(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    """Returns the typed CASE call. `args` alternate conditions and values, and end in the ELSE value."""
    if len(args) < 3 or len(args) % 2 == 0:
        raise NesError(Code.InvalidQuerySyntax, "CASE needs WHEN ... THEN ...")
    conditions = [BOOLEAN.check_argument("WHEN", condition) for condition in args[:-1:2]]
    *values, default = unify_types([*args[1::2], args[-1]])
    pairs = [arg for pair in zip(conditions, values, strict=True) for arg in pair]
    nullable = any(value.nullable for value in (*values, default))
    return Call(name, (*pairs, default), default.type, nullable)


def bind_coalesce(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    check_argument_count(name, args, 1, math.inf)
    values = unify_types(args)
    return Call(name, tuple(values), values[0].type, all(value.nullable for value in values))


def bind_null_if(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    operands = bind_comparison(name, args, settings).args
    return Call(name, operands, operands[0].type, nullable=True)


def _coerce_nulls(args: Sequence[Expr]) -> list[Expr]:
    data_type = next((arg.type for arg in args if not is_untyped_null(arg)), args[0].type)
    return [coerce_literal(arg, data_type) if is_untyped_null(arg) else arg for arg in args]


def _get_untyped_integer(expr: Expr) -> int | None:
    return expr.value if is_untyped_literal(expr) and isinstance(expr.value, int) else None


def _is_smaller_literal(left: Expr, right: Expr) -> bool:
    """Returns whether `left` and `right` are untyped integer literals, and `left` is smaller."""
    first, second = _get_untyped_integer(left), _get_untyped_integer(right)
    return first is not None and second is not None and first < second


def _coerce_literal_to_signed(expr: Expr) -> Expr:
    value = _get_untyped_integer(expr)
    return (
        expr if value is None else coerce_literal(expr, find_integer_type(SIGNED_TYPES, [value]) or expr.type)
    )


def _check_comparable_types(name: str, left: Expr, right: Expr) -> None:
    if left.type.is_numeric and right.type.is_numeric:
        return
    has_string_literal = (
        left.type.is_string
        and right.type.is_string
        and (is_untyped_literal(left) or is_untyped_literal(right))
    )
    if left.type is not right.type and not has_string_literal:
        hint = _make_date_hint(left, right) or _make_date_hint(right, left) or "convert one with CAST"
        raise NesError(Code.CannotInferStamp, f"cannot compare {left.type} with {right.type}; {hint}")
    if left.type is DataType.BOOLEAN and name in _ORDERING_OPERATORS:
        raise NesError(Code.CannotInferStamp, f"{name} needs numbers or text, not BOOLEAN")


def _make_date_hint(time: Expr, text: Expr) -> str:
    if (
        time.type.is_integer
        and is_untyped_literal(text)
        and (date := re.match(r"'(\d{4}-\d\d-\d\d)", text.sql_text))
    ):
        return f"times are milliseconds, so write it like CASTTOUNIXTS('{date[1]}T00:00:00Z')"
    return ""
