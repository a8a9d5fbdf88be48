"""ABS, CEIL, FLOOR and ROUND, whose result has the type of their argument."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from nes_core.expressions import Call, Literal
from nes_core.types import DataType
from nes_worker.arrow import NUMPY_TYPES, NumpyArray, get_validity, get_values, to_arrow
from nes_worker.batch import Batch
from nes_worker.expressions import checked_integers
from nes_worker.expressions.checked_integers import SignMagnitude
from nes_worker.expressions.compiler import (
    Evaluator,
    ExpressionCompiler,
    FunctionBuilder,
    wrap_arrow_function,
)
from nes_worker.expressions.operands import broadcast_operand, combine_validity, format_row_value

# Adding exactly 0.5 would also round up the largest float below 0.5.
_ALMOST_HALF = np.nextafter(0.5, 0)
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(310)])
_MAX_UINT64_EXPONENT = 19
"""The exponent of the largest power of ten that fits a uint64."""


def build_abs(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    if compiler.wraps_on_overflow or not call.type.is_signed:
        return wrap_arrow_function("abs")(call, compiler)
    argument = compiler.compile_array(call.args[0])

    def evaluate_batch(batch: Batch) -> pa.Array:
        array = argument(batch)
        result, valid = np.abs(get_values(array)), get_validity(array)
        if result.min(initial=0) < 0:
            unsigned = SignMagnitude(
                np.zeros(len(array), np.bool_), SignMagnitude.from_arrow(array).magnitude
            )
            unsigned.check_range(call.type, valid, lambda row: f"ABS({format_row_value(array, row)})")
        return to_arrow(result, valid)

    return evaluate_batch


def make_rounding_builder(arrow_name: str) -> FunctionBuilder:
    """Returns a builder that applies the Arrow function `arrow_name` to a float argument.

    An integer argument is returned unchanged, because Arrow would cast it to a float.
    """
    build_for_floats = wrap_arrow_function(arrow_name)
    return lambda call, compiler: (
        build_for_floats(call, compiler) if call.type.is_float else compiler.compile_array(call.args[0])
    )


def build_round(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    """Returns the evaluator of the ROUND `call`, which rounds half away from zero."""
    if call.type.is_integer and len(call.args) == 1:
        return compiler.compile_array(call.args[0])
    evaluate_value = compiler.compile_array(call.args[0])
    evaluate_decimal_places = compiler.compile_operand(
        (*call.args, Literal(0, DataType.INT8))[1], DataType.FLOAT64
    )

    def evaluate_batch(batch: Batch) -> pa.Array:
        array, precision = evaluate_value(batch), evaluate_decimal_places(batch)
        valid = combine_validity(len(array), array, precision)
        decimal_places = np.clip(get_values(broadcast_operand(precision, 1)), -309, 309).astype(np.int64)
        if call.type.is_float:
            with np.errstate(all="ignore"):
                rounded = _round_floats(get_values(array).astype(np.float64, copy=False), decimal_places)
                return to_arrow(rounded.astype(NUMPY_TYPES[call.type], copy=False), valid)
        result = _round_integers(SignMagnitude.from_arrow(array), np.maximum(-decimal_places, 0))
        if not compiler.wraps_on_overflow:
            result.check_range(call.type, valid, lambda row: f"{format_row_value(array, row)}, once rounded,")
        return result.to_arrow_wrapping(call.type, valid)

    return evaluate_batch


def _round_floats(values: NumpyArray, decimal_places: NumpyArray) -> NumpyArray:
    multiplier = _POWERS_OF_TEN[np.maximum(decimal_places, 0)]
    divisor = _POWERS_OF_TEN[np.maximum(-decimal_places, 0)]
    scaled = values * multiplier / divisor
    integral = np.trunc(scaled + np.copysign(_ALMOST_HALF, scaled))
    rounded = np.where(integral == 0, integral, integral / multiplier * divisor)
    # A scaled value of 2^52 or more has no fractional digits to round.
    return np.where(np.abs(scaled) < 2.0**52, rounded, values)


def _round_integers(values: SignMagnitude, zero_count: NumpyArray) -> SignMagnitude:
    unit = np.uint64(10) ** np.minimum(zero_count, _MAX_UINT64_EXPONENT).astype(np.uint64)
    quotient, remainder = np.divmod(values.magnitude, unit)
    quotient = np.where(zero_count > _MAX_UINT64_EXPONENT, 0, quotient + (remainder >= unit - remainder))
    return checked_integers.multiply_integers(
        SignMagnitude(values.negative, quotient), SignMagnitude(np.zeros(1, np.bool_), unit)
    )
