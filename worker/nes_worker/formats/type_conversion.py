"""Converts an array of any non-nested Arrow type to a declared column type."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nes_core.types import DataType
from nes_worker.arrow import (
    ARROW_TYPES,
    NUMPY_TYPES,
    Mask,
    NumpyArray,
    get_string_buffers,
    get_validity,
    get_values,
    to_arrow,
)
from nes_worker.formats.arrow_encodings import LARGE_TYPES, TEXT_TYPES, decode_array
from nes_worker.formats.csv.fields import ColumnFields
from nes_worker.formats.exact_integers import find_rounded_integers
from nes_worker.kernels.field_spans import MALFORMED

UNITS_PER_MILLISECOND = {"ms": 1, "us": 1000, "ns": 1_000_000}
_DAY_MS = 86_400_000
_MAX_SECONDS = DataType.INT64.value_range[1] // 1000


class ConversionResult(NamedTuple):
    values: pa.Array
    """The converted values, with NULL for each invalid value."""
    invalid_mask: Mask | None = None


def convert_array(array: pa.Array, data_type: DataType, *, exact_integers: bool = False) -> ConversionResult:
    """Converts `array` to `data_type`, and marks the values that `data_type` cannot represent.

    With `exact_integers`, an integer that a float type would round is invalid.
    """
    array = decode_array(array)
    if isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    if pa.types.is_null(array.type):
        return ConversionResult(pa.nulls(len(array), ARROW_TYPES[data_type]))
    if data_type.is_string:
        return _convert_to_string(array, data_type)
    if array.type == ARROW_TYPES[data_type]:
        return ConversionResult(array)
    if data_type.is_numeric and (numbers := _extract_numbers(array, data_type)) is not None:
        converted = _convert_numbers(numbers, get_validity(array), data_type)
        if exact_integers and data_type.is_float and numbers.dtype.kind in "iu":
            floats = get_values(converted.values)
            rounded = find_rounded_integers(floats, lambda rows: pa.array(numbers[rows]).cast(pa.string()))
            if len(rounded):
                invalid_mask = np.isin(np.arange(len(array)), rounded) & get_values(array.is_valid())
                return ConversionResult(
                    pc.if_else(to_arrow(invalid_mask), None, converted.values), invalid_mask
                )
        return converted
    text = _convert_to_string(array, DataType.VARSIZED).values
    if pa.types.is_decimal(array.type):
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$|^(0)E-\d+$", r"\1\2")
    values, states = ColumnFields.from_array(text).parse_values(data_type, exact_integers=exact_integers)
    return ConversionResult(values, None if states is None else states == MALFORMED)


def _convert_to_string(array: pa.Array, data_type: DataType) -> ConversionResult:
    if array.type not in TEXT_TYPES and not pa.types.is_fixed_size_binary(array.type):
        array = array.cast(pa.string())
    if array.offset and array.type in LARGE_TYPES:
        # Casting a slice takes time linear in its offset, and fails past 2 GiB. A copy has offset 0.
        array = pa.concat_arrays([array])
    text = array.cast(pa.binary())
    if data_type is DataType.VARSIZED:
        return ConversionResult(text)
    invalid_mask = (np.diff(get_string_buffers(text)[0]) != 1) & get_values(text.is_valid())
    return ConversionResult(pc.if_else(to_arrow(invalid_mask), None, text), invalid_mask)


def _extract_numbers(array: pa.Array, target_type: DataType) -> NumpyArray | None:
    """Returns `array` as a NumPy array of numbers, with temporal values in milliseconds.

    Returns None if an exact conversion to `target_type` requires parsing the values as text.
    """
    arrow_type = array.type
    if pa.types.is_float16(arrow_type):
        return get_values(array.cast(pa.float32()))
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
        return get_values(array)
    if pa.types.is_temporal(arrow_type):
        return _convert_to_milliseconds(array)
    if pa.types.is_decimal(arrow_type) and 0 <= arrow_type.scale <= 18:
        return _convert_decimals(array, target_type)
    return None


def _convert_to_milliseconds(array: pa.Array) -> NumpyArray:
    arrow_type = array.type
    integers = array.view(pa.int64() if arrow_type.bit_width == 64 else pa.int32())
    native_values = get_values(integers).astype(np.int64, copy=False)
    if pa.types.is_date(arrow_type):
        return native_values * _DAY_MS if arrow_type.bit_width == 32 else native_values
    if arrow_type.unit == "s":
        # Float arithmetic makes values above `_MAX_SECONDS` invalid, where INT64 would wrap around.
        extremes = pc.min_max(integers).as_py().values()
        return native_values * (
            1000.0 if any(abs(extreme or 0) > _MAX_SECONDS for extreme in extremes) else 1000
        )
    return (
        native_values if arrow_type.unit == "ms" else native_values // UNITS_PER_MILLISECOND[arrow_type.unit]
    )


def _convert_decimals(array: pa.Array, target_type: DataType) -> NumpyArray | None:
    try:
        integer_type = pa.decimal128(38, 0)
        unscaled_values = get_values(
            array.cast(pa.decimal128(38, array.type.scale)).view(integer_type).cast(pa.int64())
        )
    except pa.ArrowInvalid:
        return None
    scale: int = 10**array.type.scale
    if target_type.is_integer and not (unscaled_values % scale).any():
        return unscaled_values // scale
    # Dividing two exact doubles rounds correctly, which Arrow's cast does not guarantee.
    is_exact = np.abs(unscaled_values).max(initial=0) < 1 << 53
    return unscaled_values / scale if is_exact and target_type.is_float else None


def _convert_numbers(numbers: NumpyArray, valid: Mask | None, data_type: DataType) -> ConversionResult:
    with np.errstate(invalid="ignore", over="ignore"):
        values = numbers.astype(NUMPY_TYPES[data_type], copy=False)
        if np.can_cast(numbers.dtype, values.dtype):
            return ConversionResult(to_arrow(values, valid))
        if data_type.is_float:
            is_representable = np.isinf(values) == np.isinf(numbers)
        else:
            minimum, maximum = data_type.value_range
            is_representable = (numbers >= minimum) & (numbers < maximum + 1)
            if numbers.dtype.kind == "f":
                is_representable &= numbers == np.trunc(numbers)
    if is_representable.all():
        return ConversionResult(to_arrow(values, valid))
    if valid is None:
        return ConversionResult(to_arrow(values, is_representable), ~is_representable)
    return ConversionResult(to_arrow(values, valid & is_representable), valid & ~is_representable)
