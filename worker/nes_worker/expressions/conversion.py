"""Conversions between numeric types."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from nes_core.errors import Code, NesError
from nes_core.types import DataType
from nes_worker.arrow import NUMPY_TYPES, Mask, NumpyArray, get_validity, get_values, to_arrow
from nes_worker.expressions.operands import find_first_row, format_row_value


def convert_numbers(array: pa.Array, source: DataType, target: DataType) -> pa.Array:
    """Converts `array` from type `source` to type `target`, without range checks.

    For an integer `target`, fractions are truncated, out-of-range values wrap, and NaN and infinity become 0.
    """
    if source is target:
        return array
    if source.is_float:
        with np.errstate(all="ignore"):
            values = _convert_floats(get_values(array), target)
    else:
        values = get_values(array).astype(NUMPY_TYPES[target])
    return to_arrow(values, get_validity(array))


def convert_numbers_checked(array: pa.Array, source: DataType, target: DataType) -> pa.Array:
    """Converts `array` from type `source` to type `target`. Raises `NesError` for an out-of-range value."""
    converted = convert_numbers(array, source, target)
    if not contains_range(target, source):
        row = find_first_row(
            _get_out_of_range_mask(get_values(array), get_values(converted), target), get_validity(array)
        )
        if row is not None:
            raise NesError(
                Code.ArithmeticalError,
                f"cannot cast {format_row_value(array, row)} to {target}: out of range",
            )
    return converted


def contains_range(target: DataType, source: DataType) -> bool:
    """Returns whether the range of `target` contains every value of `source`."""
    if source.is_float or target.is_float:
        return target.is_float and (source.is_integer or source.bit_width <= target.bit_width)
    return target.value_range[0] <= source.value_range[0] and source.value_range[1] <= target.value_range[1]


def _convert_floats(values: NumpyArray, target: DataType) -> NumpyArray:
    if target.is_float:
        return values.astype(NUMPY_TYPES[target])
    # NumPy's result for an out-of-range float depends on the processor.
    if not (np.abs(values) < 2.0**63).all():
        values = np.fmod(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0), 2.0**64)
        magnitudes = np.abs(values).astype(np.uint64)
        return np.where(values < 0, -magnitudes, magnitudes).astype(NUMPY_TYPES[target])
    return values.astype(np.int64).astype(NUMPY_TYPES[target], copy=False)


def _get_out_of_range_mask(values: NumpyArray, converted: NumpyArray, target: DataType) -> Mask:
    if target.is_float:
        return np.logical_and(np.isinf(converted), np.isfinite(values))
    minimum, maximum = target.value_range
    if values.dtype.kind != "f":
        return (values < minimum) | (values > maximum)
    with np.errstate(invalid="ignore"):
        truncated = np.trunc(values)
        # As a float, `maximum` may round up. `maximum + 1` is a power of two, and therefore exact.
        return np.logical_not((truncated >= float(minimum)) & (truncated < float(maximum + 1)))
