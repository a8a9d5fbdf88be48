"""Parses fields as numbers, eight digits per 64-bit word. `field_spans` describes the shared parameters.

Each tile of fields is processed by two kinds of loop. A load loop reads the next word of every field,
starting at the field's end. An arithmetic loop processes these words without branches, so that LLVM
vectorizes it.

A `point` or marker mask has the lowest bit set in each marked byte. An error flag is nonzero for an error.
"""

from __future__ import annotations

import numpy as np

from nes_worker.kernels.field_spans import MALFORMED, NEEDS_SLOW_PATH, QUOTE, get_field_span, strip_field
from nes_worker.kernels.intrinsics import (
    TILE_SIZE,
    allocate_tile,
    bits_to_float,
    leading_zeros,
    load_word,
    logical_shift_right,
    prefetch,
    to_int64,
    to_unsigned_index,
    trailing_zeros,
    unsigned_less_than,
    wrapping_add,
    wrapping_multiply,
    wrapping_subtract,
)
from nes_worker.kernels.jit import (
    ByteArray,
    Int64Array,
    MutByteArray,
    MutFloat64Array,
    MutInt64Array,
    UInt32Array,
    inline,
    kernel,
)
from nes_worker.kernels.powers_of_ten import round_to_nearest_float

_PLUS, _MINUS, _ZERO = b"+-0"
_EACH_BYTE = 0x0101010101010101
_ZERO_BYTES, _POINT_BYTES = _ZERO * _EACH_BYTE, (ord(".") ^ _ZERO) * _EACH_BYTE
_EXPONENT_BYTES = (ord("E") ^ _ZERO) * _EACH_BYTE
_HEX_PREFIX = int.from_bytes(b"0x", "little")

_PREFETCH_DISTANCE = 2048
_MAX_SAFE_DIGIT_COUNT = 19
"""The maximum number of decimal digits that always fits a uint64."""
_MAX_EXACT_WORD_COUNT = 2
"""The maximum field length, in 8-byte words, that converts to a float with a single rounding.

For a field with a decimal point, only the division rounds.
"""
_MAX_FLOAT_LENGTH = 32


@inline
def _strip_quotes(
    data: ByteArray,
    starts: MutInt64Array,
    stops: MutInt64Array,
    first_bytes: MutInt64Array,
    words: MutInt64Array,
) -> None:
    """Excludes enclosing quotes from the fields at `starts` and `stops`, in place.

    For each quoted field, reloads the first byte into `first_bytes` and the last word into `words`.
    """
    any_quote = 0
    for row in range(len(starts)):
        any_quote |= to_int64(first_bytes[row] == QUOTE)
    for row in range(len(starts) if any_quote else 0):
        if first_bytes[row] == QUOTE and words[row] >> 56 == QUOTE and stops[row] - starts[row] >= 2:
            starts[row], stops[row] = start, stop = starts[row] + 1, stops[row] - 1
            first_bytes[row], words[row] = data[to_unsigned_index(start)], load_word(data, stop - 8)


@inline
def _locate_fields(
    data: ByteArray,
    field_offsets: UInt32Array,
    record_offsets: UInt32Array,
    column_index: int,
    is_last_column: bool,
    allow_quotes: bool,
    max_length: int,
) -> tuple[Int64Array, Int64Array, Int64Array, Int64Array, int]:
    """Locates field `column_index` of each record in `record_offsets`, which is at most one tile.

    Returns four tiles (end offset, last word, length without the minus sign, and sign) and the word count of
    the longest field. A sign is -1 for a negative number, and otherwise 0. A field longer than `max_length`
    bytes gets the length 0.
    """
    stops, words, lengths, signs = allocate_tile(), allocate_tile(), allocate_tile(), allocate_tile()
    for row in range(len(record_offsets)):
        lengths[row], stops[row] = start, stop = get_field_span(
            data, field_offsets, record_offsets[row], column_index, is_last_column
        )
        signs[row], words[row] = data[to_unsigned_index(start)], load_word(data, stop - 8)
        prefetch(data, stop + _PREFETCH_DISTANCE)
    if allow_quotes:
        _strip_quotes(data, lengths[: len(record_offsets)], stops, signs, words)
    length_bitmap = 0
    for row in range(len(record_offsets)):
        signs[row] = -to_int64(signs[row] == _MINUS)
        length = stops[row] - lengths[row] + signs[row]
        lengths[row] = length if unsigned_less_than(length, max_length + 1) else 0
        length_bitmap |= 1 << lengths[row]  # Before AVX-512, SIMD has no fast maximum of int64.
    return stops, words, lengths, signs, (70 - leading_zeros(length_bitmap)) >> 3


@inline
def _load_words(data: ByteArray, stops: Int64Array, word_index: int, words: MutInt64Array) -> None:
    """Loads word number `word_index` of each field into `words`, counting backwards from `stops`."""
    for row in range(len(stops)):
        words[row] = load_word(data, stops[row] - 8 - 8 * word_index)


@inline
def _extract_digits(word: int, count: int) -> int:
    """Returns `word` with its last `count` bytes converted from ASCII digits to 0-9, and other bytes zeroed.

    The conversion is an XOR with "0", so a non-digit becomes a value above 9.
    """
    bits = max(count, 0) << 3
    return (word ^ _ZERO_BYTES) & ~(logical_shift_right(-1, bits) if unsigned_less_than(bits, 64) else 0)


@inline
def _find_non_digits(digits: int) -> int:
    """Returns a mask of the bytes of `digits` that are greater than 9."""
    return logical_shift_right(wrapping_add(digits, 0x76 * _EACH_BYTE) | digits, 7) & _EACH_BYTE


@inline
def _parse_four_digits(digits: int) -> int:
    pairs = logical_shift_right(digits * (10 << 8 | 1), 8) & 0x00FF00FF
    return logical_shift_right(pairs * (100 << 16 | 1), 16) & 0x3FFF


@inline
def _parse_eight_digits(digits: int) -> int:
    """Returns the decimal value of the word `digits`, which has one digit from 0 to 9 per byte.

    Each 32-bit half is parsed separately, because AVX2 and NEON multiply only 32 by 32 bits.
    """
    first_half, second_half = digits & 0xFFFFFFFF, logical_shift_right(digits, 32)
    return _parse_four_digits(first_half) * 10000 + _parse_four_digits(second_half)


@inline
def _parse_integer_slow_path(data: ByteArray, start: int, stop: int) -> tuple[int, bool]:
    """Parses `data[start:stop]` as a decimal or `0x` integer of any length.

    Returns the unsigned magnitude, and whether the input is malformed or overflows 64 bits.
    """
    is_hexadecimal = stop - start > 2 and (load_word(data, start) & 0xFFFF) | 0x2000 == _HEX_PREFIX
    base, max_before_multiply = (16, (1 << 60) - 1) if is_hexadecimal else (10, 1844674407370955161)
    value, is_invalid = 0, start >= stop
    for offset in range(start + 2 * to_int64(is_hexadecimal), stop):
        digit, letter = to_int64(data[offset]) - _ZERO, (to_int64(data[offset]) | 0x20) - ord("a")
        digit = (
            digit if unsigned_less_than(digit, 10) else letter + 10 if unsigned_less_than(letter, 6) else base
        )
        is_invalid |= digit >= base or unsigned_less_than(max_before_multiply, value)
        value = wrapping_add(wrapping_multiply(value, base), digit)
        is_invalid |= unsigned_less_than(value, digit)
    return value, is_invalid


@kernel
def parse_integers(
    data: ByteArray,
    field_offsets: UInt32Array,
    record_offsets: UInt32Array,
    column_index: int,
    is_last_column: bool,
    allow_quotes: bool,
    max_negative_magnitude: int,
    max_positive_magnitude: int,
    values: MutInt64Array,
    states: MutByteArray,
) -> int:
    """Parses column `column_index` into `values`, and returns the number of empty, NULL or malformed fields.

    `max_negative_magnitude` and `max_positive_magnitude` bound the range, and are interpreted as unsigned.
    """
    invalid_count, magnitudes, error_flags = 0, allocate_tile(), allocate_tile()
    for tile_start in range(0, len(record_offsets), TILE_SIZE):
        tile_records = record_offsets[tile_start : tile_start + TILE_SIZE]
        tile_values = values[tile_start : tile_start + TILE_SIZE]
        stops, words, lengths, signs, word_count = _locate_fields(
            data,
            field_offsets,
            tile_records,
            column_index,
            is_last_column,
            allow_quotes,
            _MAX_SAFE_DIGIT_COUNT,
        )
        for row in range(len(tile_records)):
            digits = _extract_digits(words[row], lengths[row])
            magnitudes[row], error_flags[row] = _parse_eight_digits(digits), _find_non_digits(digits)
        for word_index in range(1, word_count):
            _load_words(data, stops[: len(tile_records)], word_index, words)
            scale = 10**8 if word_index == 1 else 10**16
            for row in range(len(tile_records)):
                digits = _extract_digits(words[row], lengths[row] - 8 * word_index)
                magnitudes[row] = wrapping_add(
                    magnitudes[row], wrapping_multiply(_parse_eight_digits(digits) & 0xFFFFFFFF, scale)
                )
                error_flags[row] |= _find_non_digits(digits)
        any_error = 0
        for row in range(len(tile_records)):
            is_out_of_range = unsigned_less_than(
                max_negative_magnitude if signs[row] else max_positive_magnitude, magnitudes[row]
            )
            error_flags[row] |= to_int64(is_out_of_range) | to_int64(lengths[row] == 0)
            tile_values[row] = wrapping_subtract(magnitudes[row] ^ signs[row], signs[row])
            any_error |= error_flags[row]
        for index in range(_collect_error_indices(error_flags, len(tile_records)) if any_error else 0):
            row = tile_start + error_flags[index]
            start, stop = get_field_span(
                data, field_offsets, record_offsets[row], column_index, is_last_column
            )
            start, stop, state = strip_field(data, start, stop, allow_quotes)
            sign = -to_int64(start < stop and data[start] == _MINUS)
            value, is_invalid = _parse_integer_slow_path(data, start - sign, stop)
            if is_invalid or unsigned_less_than(
                max_negative_magnitude if sign else max_positive_magnitude, value
            ):
                states[row], value = state, 0
                invalid_count += 1
            values[row] = wrapping_subtract(value ^ sign, sign)
    return invalid_count


@inline
def _collect_error_indices(error_flags: MutInt64Array, count: int) -> int:
    """Overwrites the start of `error_flags` with the indices of the nonzero `error_flags[:count]`.

    Returns the number of indices written.
    """
    error_count = 0
    for row in range(count):
        has_error = to_int64(error_flags[row] != 0)
        error_flags[to_unsigned_index(error_count)] = row
        error_count += has_error
    return error_count


@inline
def _remove_decimal_point(digits: int, point: int) -> int:
    """Removes the byte that `point` marks from `digits`, by shifting the preceding digits up."""
    preceding_mask = point - 1
    return digits & ~(preceding_mask << 8 | 0xFF) | (digits & preceding_mask) << 8 if point else digits


@inline
def _compute_fraction_scale(point: int) -> float:
    """Returns `10 ** n`, where n is the number of bytes after the byte that the mask `point` marks."""
    power = 1e4 if point & 0x00000000FFFFFFFF else 1.0
    return (
        power * (100.0 if point & 0x0000FFFF0000FFFF else 1.0) * (10.0 if point & 0x00FF00FF00FF00FF else 1.0)
    )


@inline
def _parse_decimal_word(word: int, count: int) -> tuple[int, int, int]:
    """Parses the last `count` bytes of `word` as digits with an optional decimal point.

    Returns the integer value of the digits, the mask of the decimal point, and an error flag.
    """
    digits = _extract_digits(word, count)
    point = _find_non_digits(digits)
    error_flag = point & (point - 1) | (digits ^ _POINT_BYTES) & wrapping_subtract(point << 8, point)
    return to_int64(np.int32(_parse_eight_digits(_remove_decimal_point(digits, point)))), point, error_flag


@inline
def _parse_short_floats(
    data: ByteArray,
    stops: Int64Array,
    words: Int64Array,
    lengths: Int64Array,
    signs: Int64Array,
    word_count: int,
    tile_values: MutFloat64Array,
    error_flags: MutInt64Array,
) -> int:
    """Parses a tile of decimals of at most `_MAX_EXACT_WORD_COUNT` words into `tile_values`.

    The inputs are the results of `_locate_fields`. Writes a flag per field to `error_flags`, and returns
    nonzero if any field has an error.
    """
    points, high_points, high_words = allocate_tile(), allocate_tile(), allocate_tile()
    for row in range(len(tile_values)):
        tile_values[row], points[row], error_flags[row] = _parse_decimal_word(words[row], lengths[row])
        high_points[row] = 0
    if word_count > 1:
        _load_words(data, stops[: len(tile_values)], 1, high_words)
        for row in range(len(tile_values)):
            high, high_points[row], error_flag = _parse_decimal_word(high_words[row], lengths[row] - 8)
            tile_values[row] += high * (1e7 if points[row] else 1e8)
            error_flags[row] |= error_flag | (high_points[row] if points[row] else 0)
    any_error = 0
    for row in range(len(tile_values)):
        point = points[row] | high_points[row]
        divisor = _compute_fraction_scale(point) * (1e8 if high_points[row] else 1.0)
        tile_values[row] /= -divisor if signs[row] else divisor
        error_flags[row] |= to_int64(lengths[row] <= to_int64(point != 0))
        any_error |= error_flags[row]
    return any_error


@inline
def _find_exponent_markers(word: int, count: int) -> int:
    """Returns a mask of each "e" or "E" in the last `count` bytes of `word`."""
    distances = (_extract_digits(word, count) | 0x20 * _EACH_BYTE) ^ _EXPONENT_BYTES
    return ~logical_shift_right(wrapping_add(distances, 0x7F * _EACH_BYTE) | distances, 7) & _EACH_BYTE


@inline
def _has_exponents(words: Int64Array, lengths: Int64Array) -> bool:
    markers = 0
    for row in range(len(words)):
        markers |= _find_exponent_markers(words[row], lengths[row])
    return markers != 0


@inline
def _parse_exponent(word: int, count: int) -> tuple[int, int, int]:
    """Parses an exponent suffix, such as `e-5`, in the last `count` bytes of `word`.

    Returns the exponent, the suffix length in bytes (0 if there is no suffix), and an error flag.
    """
    length = 8 - (trailing_zeros(_find_exponent_markers(word, count)) >> 3)
    sign = word >> min(72 - 8 * length, 56) & 0xFF
    digit_count = length - 1 - to_int64((sign == _MINUS) | (sign == _PLUS))
    digits = _extract_digits(word, digit_count)
    error_flag = _find_non_digits(digits) | to_int64((length > 0) & (digit_count <= 0))
    return -_parse_eight_digits(digits) if sign == _MINUS else _parse_eight_digits(digits), length, error_flag


@inline
def _parse_long_floats(
    data: ByteArray,
    stops: MutInt64Array,
    words: MutInt64Array,
    lengths: MutInt64Array,
    signs: Int64Array,
    tile_values: MutFloat64Array,
    error_flags: MutInt64Array,
) -> int:
    """Parses a tile of decimals with at most 19 significant digits and an optional exponent.

    Writes `tile_values` and `error_flags` like the faster `_parse_short_floats`, and returns nonzero if any
    field has an error. Overwrites `stops`, `words` and `lengths`.
    """
    significands, exponents, points, max_length = allocate_tile(), allocate_tile(), allocate_tile(), 0
    for row in range(len(tile_values)):
        exponents[row], length, error_flags[row] = _parse_exponent(words[row], lengths[row])
        stops[row], lengths[row] = stops[row] - length, lengths[row] - length
        significands[row] = points[row] = 0
        max_length = max(max_length, lengths[row])
    for word_index in range((max_length - 1) >> 3, -1, -1):
        _load_words(data, stops[: len(tile_values)], word_index, words)
        for row in range(len(tile_values)):
            value, point, error_flag = _parse_decimal_word(words[row], lengths[row] - 8 * word_index)
            is_in_range = unsigned_less_than(significands[row], 10**12 if point else 10**11)
            error_flags[row] |= error_flag | (point if points[row] else 0) | to_int64(not is_in_range)
            significands[row] = wrapping_add(
                wrapping_multiply(significands[row], 10**7 if point else 10**8), value
            )
            exponents[row] -= 8 * word_index + 7 - (trailing_zeros(point) >> 3) if point else 0
            points[row] |= point
    any_error = 0
    for row in range(len(tile_values)):
        bits, is_exact = round_to_nearest_float(significands[row], exponents[row])
        tile_values[row] = bits_to_float(bits | signs[row] << 63)
        error_flags[row] |= to_int64(not is_exact) | to_int64(lengths[row] <= to_int64(points[row] != 0))
        any_error |= error_flags[row]
    return any_error


@kernel
def parse_floats(
    data: ByteArray,
    field_offsets: UInt32Array,
    record_offsets: UInt32Array,
    column_index: int,
    is_last_column: bool,
    allow_quotes: bool,
    values: MutFloat64Array,
    states: MutByteArray,
) -> int:
    """Parses column `column_index` into `values`, and returns the number of empty, NULL or unparsed fields.

    An unparsed field, such as a number with more than 19 digits, gets the state `NEEDS_SLOW_PATH`.
    """
    invalid_count, error_flags = 0, allocate_tile()
    for tile_start in range(0, len(record_offsets), TILE_SIZE):
        tile_records = record_offsets[tile_start : tile_start + TILE_SIZE]
        tile_values = values[tile_start : tile_start + TILE_SIZE]
        stops, words, lengths, signs, word_count = _locate_fields(
            data, field_offsets, tile_records, column_index, is_last_column, allow_quotes, _MAX_FLOAT_LENGTH
        )
        is_short = word_count <= _MAX_EXACT_WORD_COUNT
        any_error = (
            _parse_short_floats(data, stops, words, lengths, signs, word_count, tile_values, error_flags)
            if is_short
            else 0
        )
        if not is_short or (any_error and _has_exponents(words[: len(tile_records)], lengths)):
            any_error = _parse_long_floats(data, stops, words, lengths, signs, tile_values, error_flags)
        for index in range(_collect_error_indices(error_flags, len(tile_records)) if any_error else 0):
            row = tile_start + error_flags[index]
            start, stop = get_field_span(
                data, field_offsets, record_offsets[row], column_index, is_last_column
            )
            state = strip_field(data, start, stop, allow_quotes)[2]
            states[row], values[row] = NEEDS_SLOW_PATH if state == MALFORMED else state, 0
            invalid_count += 1
    return invalid_count
