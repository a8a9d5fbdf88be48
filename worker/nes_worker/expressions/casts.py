"""CAST between any two data types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nes_core.config.settings import StringCast
from nes_core.errors import Code, NesError
from nes_core.expressions import Call
from nes_core.types import DataType
from nes_worker.arrow import get_string_buffers, get_validity, get_values, make_string_array, to_arrow
from nes_worker.expressions.compiler import Evaluator, ExpressionCompiler, wrap_array_function
from nes_worker.expressions.conversion import convert_numbers, convert_numbers_checked
from nes_worker.expressions.operands import find_first_row, format_row_value
from nes_worker.formats.text_encoder import format_as_text
from nes_worker.formats.text_parsing import parse_text

_Conversion = Callable[[pa.Array], pa.Array]


def build_cast(call: Call, compiler: ExpressionCompiler) -> Evaluator:
    return wrap_array_function(_select_conversion(call.args[0].type, call.type, compiler))(call, compiler)


def _select_conversion(source: DataType, target: DataType, compiler: ExpressionCompiler) -> _Conversion:
    if source is target or (source is DataType.CHAR and target is DataType.VARSIZED):
        return lambda array: array
    if target is DataType.VARSIZED:
        return lambda array: format_as_text(array, source)
    if source is DataType.VARSIZED:
        strip_non_numeric = target.is_numeric and compiler.settings.string_cast is StringCast.STRIP
        return (
            _check_single_bytes
            if target is DataType.CHAR
            else partial(_parse_strings, target=target, strip_non_numeric=strip_non_numeric)
        )
    # The remaining casts go through UINT8: a CHAR is its byte value, and a BOOLEAN is 0 or 1.
    if source is DataType.CHAR:
        return _compose_conversions(
            _convert_chars_to_codes, _select_conversion(DataType.UINT8, target, compiler)
        )
    if source is DataType.BOOLEAN:
        return _compose_conversions(
            _convert_booleans_to_uint8, _select_conversion(DataType.UINT8, target, compiler)
        )
    if not source.is_numeric:
        raise TypeError(f"no cast from {source} to {target} is implemented")
    if target is DataType.CHAR:
        return _compose_conversions(
            _select_conversion(source, DataType.UINT8, compiler), _convert_codes_to_chars
        )
    if target is DataType.BOOLEAN:
        return lambda array: array.cast(pa.bool_())
    return partial(
        convert_numbers if compiler.wraps_on_overflow else convert_numbers_checked,
        source=source,
        target=target,
    )


def _compose_conversions(first: _Conversion, second: _Conversion) -> _Conversion:
    return lambda array: second(first(array))


def _parse_strings(strings: pa.Array, target: DataType, strip_non_numeric: bool) -> pa.Array:
    parsed = parse_text(
        pc.replace_substring_regex(strings, "[^0-9.eE+-]+", "") if strip_non_numeric else strings, target
    )
    if parsed.null_count > strings.null_count:
        _check_strings_well_formed(strings, parsed.is_null(), target)
    return parsed


def _check_single_bytes(strings: pa.Array) -> pa.Array:
    _check_strings_well_formed(
        strings, pc.not_equal(pc.binary_length(strings), pa.scalar(1, pa.int32())), DataType.CHAR
    )
    return strings


def _check_strings_well_formed(strings: pa.Array, is_malformed: pa.Array, target: DataType) -> None:
    row = find_first_row(get_values(is_malformed), get_validity(strings))
    if row is not None:
        raise NesError(Code.FormattingError, f"cannot cast {format_row_value(strings, row)} to {target}")


def _convert_booleans_to_uint8(booleans: pa.Array) -> pa.Array:
    return booleans.cast(pa.uint8())


def _convert_chars_to_codes(characters: pa.Array) -> pa.Array:
    offsets, data = get_string_buffers(characters)
    # A trailing NULL may have the offset `len(data)`, so one byte of padding is appended.
    return to_arrow(np.append(data, np.uint8(0))[offsets[:-1]], get_validity(characters))


def _convert_codes_to_chars(codes: pa.Array) -> pa.Array:
    return make_string_array(
        np.arange(len(codes) + 1, dtype=np.int32), get_values(codes), get_validity(codes)
    )
