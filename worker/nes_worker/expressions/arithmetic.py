"""Implements the arithmetic operators `+ - * / %` and negation.

The fast path runs a kernel for the result type. If that kernel does not support the operands or reports an
overflow, `checked_integers` recomputes the batch, and returns the exact result or reports the failing row.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Literal
from nes_core.types import DataType
from nes_worker.arrow import NUMPY_TYPES, get_validity, get_values, to_arrow
from nes_worker.batch import Batch
from nes_worker.expressions import checked_integers
from nes_worker.expressions.checked_integers import SignMagnitude
from nes_worker.expressions.compiler import Evaluator, ExpressionCompiler
from nes_worker.expressions.conversion import contains_range, convert_numbers
from nes_worker.expressions.operands import (
    broadcast_operand,
    combine_validity,
    find_first_row,
    format_row_value,
)


class _OperatorKernels(NamedTuple):
    checked: str
    wrapping: str
    exact: Callable[[SignMagnitude, SignMagnitude], SignMagnitude]


_OPERATORS = {
    "+": _OperatorKernels("add_checked", "add", checked_integers.add_integers),
    "-": _OperatorKernels("subtract_checked", "subtract", checked_integers.subtract_integers),
    "*": _OperatorKernels("multiply_checked", "multiply", checked_integers.multiply_integers),
    "/": _OperatorKernels("divide_checked", "divide_checked", checked_integers.divide_integers),
    "%": _OperatorKernels("remainder_checked", "remainder_checked", checked_integers.compute_remainder),
}
_DIVISIONS = ("/", "%")


def build_arithmetic(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    if call.type.is_integer and not compiler.wraps_on_overflow and _can_change_sign(call):
        return _build_mixed_sign_arithmetic(call, compiler)
    left, right = compiler.compile_operands(call.args, call.type)
    apply_operator = _make_same_type_kernel(call, compiler.wraps_on_overflow)
    return lambda batch: apply_operator(left(batch), right(batch))


def build_negation(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    return build_arithmetic(
        replace(call, function="*", args=(*call.args, Literal(-1, DataType.INT64))), compiler
    )


def _can_change_sign(call: Call) -> bool:
    """Returns whether converting an operand to `call.type` could make a negative value positive."""
    return not all(
        contains_range(call.type, arg.type) or (isinstance(arg, Literal) and int(arg.value or 0) >= 0)
        for arg in call.args
    )


def _build_mixed_sign_arithmetic(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    operands = [compiler.compile_array(arg) for arg in call.args]
    data_types = [arg.type for arg in call.args]
    signed_index = 0 if data_types[0].is_signed else 1
    apply_operator = _make_same_type_kernel(call, wraps_on_overflow=False)

    def evaluate_batch(batch: Batch) -> pa.Array:
        arrays = [operand(batch) for operand in operands]
        if get_values(arrays[signed_index]).min(initial=0) < 0:
            return _compute_slow_path(call, *arrays, wraps_on_overflow=False)
        return apply_operator(
            convert_numbers(arrays[0], data_types[0], call.type),
            convert_numbers(arrays[1], data_types[1], call.type),
        )

    return evaluate_batch


def _make_same_type_kernel(
    call: Call, wraps_on_overflow: bool
) -> Callable[[pa.Array | pa.Scalar, pa.Array | pa.Scalar], pa.Array]:
    """Returns a function that applies the operator of `call` to two operands of the type `call.type`."""
    operator = _OPERATORS[call.function]
    function = pc.get_function(
        operator.wrapping if wraps_on_overflow or call.type.is_float else operator.checked
    )
    divisor = _get_constant_divisor(call)

    def apply_operator(left: pa.Array | pa.Scalar, right: pa.Array | pa.Scalar) -> pa.Array:
        if divisor and (call.type.is_unsigned or get_values(left).min(initial=0) >= 0):
            return _divide_by_constant(call, left, divisor)
        try:
            return function.call([left, right])
        except pa.ArrowInvalid:
            row_count = len(left if isinstance(left, pa.Array) else right)
            return _compute_slow_path(
                call,
                broadcast_operand(left, row_count),
                broadcast_operand(right, row_count),
                wraps_on_overflow=wraps_on_overflow,
            )

    return apply_operator


def _get_constant_divisor(call: Call) -> int | None:
    match call.args[1]:
        case Literal(int(divisor)) if call.function in _DIVISIONS and call.type.is_integer and divisor > 0:
            return divisor
    return None


def _divide_by_constant(call: Call, array: pa.Array, divisor: int) -> pa.Array:
    """Returns `array // divisor`, or `array % divisor` if `call.function` is `%`.

    `array` must be non-negative. NumPy multiplies by the reciprocal, which is twice as fast as Arrow's
    division.
    """
    values = get_values(array)
    dividends = values.view(f"u{values.itemsize}")
    result = dividends // divisor
    if call.function == "%":
        result *= divisor
        np.subtract(dividends, result, out=result)
    return to_arrow(result.view(NUMPY_TYPES[call.type]), get_validity(array))


def _compute_slow_path(call: Call, left: pa.Array, right: pa.Array, *, wraps_on_overflow: bool) -> pa.Array:
    def describe_row(row: int) -> str:
        return f"{format_row_value(left, row)} {call.function} {format_row_value(right, row)}"

    valid = combine_validity(len(left), left, right)
    if call.function in _DIVISIONS and (row := find_first_row(get_values(right) == 0, valid)) is not None:
        hint = "NULLIF(divisor, 0) gives NULL instead"
        raise NesError(Code.ArithmeticalError, f"division by zero in {describe_row(row)}; {hint}")
    result = _OPERATORS[call.function].exact(SignMagnitude.from_arrow(left), SignMagnitude.from_arrow(right))
    if not wraps_on_overflow:
        result.check_range(call.type, valid, describe_row)
    return result.to_arrow_wrapping(call.type, valid)
