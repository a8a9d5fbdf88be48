"""The comparison operators, and the predicates built from them: BETWEEN, IN and IS DISTINCT FROM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nes_core.expressions import Call, Expr, Literal
from nes_core.types import get_common_type
from nes_worker.arrow import ARROW_TYPES, get_string_buffers, get_validity, get_values, to_arrow
from nes_worker.batch import Batch
from nes_worker.expressions.compiler import (
    Evaluator,
    ExpressionCompiler,
    bind_arguments,
    make_predicate,
    to_arrow_scalar,
    wrap_arrow_function,
)
from nes_worker.expressions.conversion import contains_range
from nes_worker.expressions.operands import combine_validity
from nes_worker.kernels.strings import compare_to_constant

# Arrow and NumPy use the same names.
_KERNEL_NAMES = {
    "=": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_SWAPPED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MIN_HASH_SET_SIZE = 8


def build_comparison(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    left, right = call.args
    if isinstance(left, Literal) and not isinstance(right, Literal):
        return build_comparison(
            make_predicate(_SWAPPED_OPERATORS.get(call.function, call.function), right, left), compiler
        )
    name = _KERNEL_NAMES[call.function]
    if constant := _coerce_literal(left, right, compiler):
        if isinstance(constant.value, bytes) and call.function in ("=", "!="):
            return _build_string_equality(
                compiler.compile_array(left), constant.value, is_negated=call.function == "!="
            )
        return wrap_arrow_function(name)(replace(call, args=(left, constant)), compiler)
    if not left.type.is_numeric:
        return wrap_arrow_function(name)(call, compiler)
    data_type = get_common_type(left.type, right.type)
    if compiler.wraps_on_overflow or (
        contains_range(data_type, left.type) and contains_range(data_type, right.type)
    ):
        return wrap_arrow_function(name, data_type)(call, compiler)
    return _build_mixed_sign_comparison(
        getattr(np, name), compiler.compile_array(left), compiler.compile_array(right)
    )


def rewrite_between(operand: Expr, low: Expr, high: Expr) -> Expr:
    return make_predicate("AND", make_predicate(">=", operand, low), make_predicate("<=", operand, high))


def rewrite_is_distinct_from(left: Expr, right: Expr) -> Expr:
    only_one_is_null = make_predicate("!=", make_predicate("ISNULL", left), make_predicate("ISNULL", right))
    return make_predicate("COALESCE", make_predicate("!=", left, right), only_one_is_null)


def build_in_list(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    return bind_arguments(call, compiler, lambda args: _build_membership_test(args[0], args[1:], compiler))


def _build_membership_test(operand: Expr, items: Sequence[Expr], compiler: ExpressionCompiler) -> Evaluator:
    constants = [_coerce_literal(operand, item, compiler) for item in items]
    # Unlike `=`, Arrow's hash set distinguishes -0.0 from 0.0, and matches NaN.
    if len(items) < _MIN_HASH_SET_SIZE or operand.type.is_float or not any(constants):
        return compiler.compile_array(
            make_predicate("OR", *(make_predicate("=", operand, item) for item in items))
        )
    members = pa.array([constant.value for constant in constants if constant], ARROW_TYPES[operand.type])
    options, values = pc.SetLookupOptions(members), compiler.compile_array(operand)
    remaining_items = [item for item, constant in zip(items, constants, strict=True) if not constant]
    test_remaining_items = (
        _build_membership_test(operand, remaining_items, compiler) if remaining_items else None
    )

    def evaluate_batch(batch: Batch) -> pa.Array:
        array = values(batch)
        is_member = pc.call_function("is_in", [array], options)
        if array.null_count:
            is_member = to_arrow(get_values(is_member), get_validity(array))
        return pc.or_kleene(is_member, test_remaining_items(batch)) if test_remaining_items else is_member

    return evaluate_batch


def _coerce_literal(operand: Expr, other: Expr, compiler: ExpressionCompiler) -> Literal | None:
    """Returns the literal `other` converted to the type of `operand`.

    Returns None if `other` is NULL or not a literal, or if the conversion could change a comparison result.
    """
    if not isinstance(other, Literal) or other.value is None:
        return None
    data_type = operand.type
    if not data_type.is_numeric:
        return other
    common = get_common_type(data_type, other.type)
    if data_type.is_integer and (
        common.is_float or (compiler.wraps_on_overflow and not contains_range(common, data_type))
    ):
        return None
    value = to_arrow_scalar(other, data_type).as_py()
    return Literal(value, data_type) if value == other.value else None


def _build_string_equality(evaluate_strings: Evaluator, constant: bytes, is_negated: bool) -> Evaluator:
    padded_constant = np.frombuffer(constant + bytes(8), np.uint8)

    def evaluate_batch(batch: Batch) -> pa.Array:
        array = evaluate_strings(batch)
        is_equal = np.empty(len(array), np.bool_)
        compare_to_constant(*get_string_buffers(array), padded_constant, len(constant), is_equal)
        return to_arrow(~is_equal if is_negated else is_equal, get_validity(array))

    return evaluate_batch


def _build_mixed_sign_comparison(compare: np.ufunc, left: Evaluator, right: Evaluator) -> Evaluator:
    """Returns an evaluator that applies the NumPy ufunc `compare` to the results of `left` and `right`.

    NumPy compares signed with unsigned integers exactly, even at 64 bits.
    """

    def evaluate_batch(batch: Batch) -> pa.Array:
        first, second = left(batch), right(batch)
        return to_arrow(
            compare(get_values(first), get_values(second)), combine_validity(len(first), first, second)
        )

    return evaluate_batch
