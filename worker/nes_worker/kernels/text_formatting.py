"""Formats rows as text. CSV and JSON differ only in the tables that the caller passes.

Each `_write_*` function writes to `output` at `offset`, and returns the offset after its output. They copy
whole words and vectors, so `output` and `data` need `PADDING_BYTES` of padding.

The shortest representation of a float is computed with Raffaello Giulietti's Schubfach algorithm.
"""

from __future__ import annotations

from nes_worker.kernels.byte_copy import copy_bytes
from nes_worker.kernels.intrinsics import (
    equal_mask_64,
    leading_zeros,
    less_than_mask_64,
    load_word,
    logical_shift_right,
    multiply_high,
    store_word,
    trailing_zeros,
    unsigned_divide,
    unsigned_less_than,
    wrapping_multiply,
    wrapping_subtract,
)
from nes_worker.kernels.jit import (
    ByteArray,
    Int64Array,
    Int64Matrix,
    MutByteArray,
    MutInt64Array,
    inline,
    kernel,
)
from nes_worker.kernels.powers_of_ten import POWERS_OF_TEN, compute_binary_exponent, multiply_by_power_of_ten

PADDING_BYTES = 64

# The output styles of a column. In `values`, a float is given by its bits, and a string by its offsets.
SIGNED, UNSIGNED, FLOAT32, FLOAT64, BOOLEAN, RAW, QUOTED, QUOTED_IF_NEEDED = range(8)
# The states of a value. An AMBIGUOUS string must be quoted, or it would be read back as NULL.
PRESENT, IS_NULL, AMBIGUOUS = range(3)
# The indices of the literals. The literal before column i has the index PREFIXES + i.
NULL, FALSE, TRUE, NAN, INFINITY, MINUS_INFINITY, ROW_END, PREFIXES = range(8)

_ZERO, _POINT, _MINUS, _PLUS, _EXPONENT, _QUOTE = b'0.-+e"'
_ZEROS = int.from_bytes(b"00000000", "little")
_ZERO_POINT_ZEROS = int.from_bytes(b"0.000000", "little")
_BYTE_ORDER_MARK = int.from_bytes(b"\xef\xbb\xbf", "little")


@inline
def _write_byte(output: MutByteArray, offset: int, byte: int) -> int:
    store_word(output, offset, byte)
    return offset + 1


@inline
def _encode_eight_digits(value: int) -> int:
    """Returns the eight decimal digits of `value`, one per byte, with the first in the lowest byte.

    Each step halves all digit groups at once (SWAR).
    """
    high = unsigned_divide(value, 10_000)
    four_digit_groups = high | (value - high * 10_000) << 32
    high = (four_digit_groups * 10486 >> 20) & 0x7F_0000_007F
    two_digit_groups = high | (four_digit_groups - high * 100) << 16
    high = (two_digit_groups * 103 >> 10) & 0xF_000F_000F_000F
    return high | (two_digit_groups - high * 10) << 8


@inline
def _write_unsigned_integer(output: MutByteArray, offset: int, value: int) -> int:
    head, middle, tail, group_count = value, 0, 0, 0
    while not unsigned_less_than(head, 100_000_000):
        quotient = unsigned_divide(head, 100_000_000)
        middle, tail = wrapping_subtract(head, wrapping_multiply(quotient, 100_000_000)), middle
        head, group_count = quotient, group_count + 1
    digits = _encode_eight_digits(head)
    leading_zero_count = trailing_zeros(digits | 1 << 56) >> 3
    store_word(output, offset, digits >> 8 * leading_zero_count | _ZEROS)
    offset += 8 - leading_zero_count
    while group_count:
        store_word(output, offset, _encode_eight_digits(middle) | _ZEROS)
        offset, middle, group_count = offset + 8, tail, group_count - 1
    return offset


@inline
def _scale_round_to_odd(value: int, power: int) -> int:
    """Returns the high word of `value` times the significand of `10 ** power`, rounded to odd."""
    high, low = multiply_by_power_of_ten(value, power)
    return high | unsigned_less_than(1, low)


@inline
def _find_shortest_decimal(mantissa: int, exponent: int, is_asymmetric: bool) -> tuple[int, int]:
    """Returns the digits and power of ten of the shortest decimal that rounds to `mantissa * 2 ** exponent`.

    `is_asymmetric` is true if the next lower float is nearer than the next higher one.
    """
    power = (exponent * 1262611 - is_asymmetric * 524031) >> 22
    shift = exponent + compute_binary_exponent(-power) + 1
    is_odd = mantissa & 1
    lower = _scale_round_to_odd((4 * mantissa - 2 + is_asymmetric) << shift, -power) + is_odd
    exact = _scale_round_to_odd(4 * mantissa << shift, -power)
    upper = _scale_round_to_odd((4 * mantissa + 2) << shift, -power) - is_odd
    digits = exact >> 2
    can_round_down, can_round_up = lower <= 4 * digits, 4 * digits + 4 <= upper
    nearest = digits + (can_round_up & (not can_round_down or exact + (digits & 1) > 4 * digits + 2))
    # At most one multiple of ten lies within the bounds. If one does, it is shorter.
    rounded = unsigned_divide(upper, 40) * 10
    return rounded if (lower <= 4 * rounded) & (digits >= 10) else nearest, power


@inline
def _write_decimal(output: MutByteArray, offset: int, digits: int, power: int) -> int:
    """Writes `digits * 10 ** power` like Python's float `repr`, and returns the end offset in `output`."""
    digit_count = (64 - leading_zeros(digits)) * 1233 >> 12
    digit_count += digits >= POWERS_OF_TEN[digit_count]
    integer_digit_count = digit_count + power
    # Padded with zeros to 17, the digits are one byte and two words.
    digits *= POWERS_OF_TEN[17 - digit_count]
    first, first_nine = unsigned_divide(digits, 10**16), unsigned_divide(digits, 10**8)
    middle = _encode_eight_digits(first_nine - first * 10**8)
    last = _encode_eight_digits(digits - first_nine * 10**8)
    digit_count = 17 - (leading_zeros(last) + (last == 0) * leading_zeros(middle) >> 3)
    middle, last = middle | _ZEROS, last | _ZEROS
    point_position = integer_digit_count if -4 < integer_digit_count <= 16 else 1
    if point_position <= 0:
        store_word(output, offset, _ZERO_POINT_ZEROS)
        offset += 2 - point_position
    output[offset] = _ZERO + first
    store_word(output, offset + 1, middle)
    store_word(output, offset + 9, last)
    if point_position <= 0:
        return offset + digit_count
    # Rewrite the fractional digits one byte further right, to make space for the point.
    if point_position <= 8:
        store_word(output, offset + point_position + 1, middle >> 8 * (point_position - 1))
        store_word(output, offset + 10, last)
    else:
        store_word(output, offset + point_position + 1, last >> 8 * (point_position - 9))
    output[offset + point_position] = _POINT
    if point_position != integer_digit_count:
        return _write_exponent(output, offset + digit_count + (digit_count > 1), integer_digit_count - 1)
    return offset + 1 + max(digit_count, point_position + 1)


@inline
def _write_exponent(output: MutByteArray, offset: int, exponent: int) -> int:
    offset = _write_byte(output, _write_byte(output, offset, _EXPONENT), _MINUS if exponent < 0 else _PLUS)
    width = 2 if abs(exponent) < 100 else 3
    store_word(output, offset, _encode_eight_digits(abs(exponent)) >> 8 * (8 - width) | _ZEROS)
    return offset + width


@inline
def _write_integer_part(output: MutByteArray, offset: int, mantissa: int, exponent: int) -> int:
    """Writes `mantissa * 2 ** exponent` in decimal, and returns the end offset in `output`.

    The digits of `mantissa` are doubled in place `exponent` times.
    """
    stop = _write_unsigned_integer(output, offset, mantissa)
    for _ in range(exponent):
        gains_digit = output[offset] >= _ZERO + 5
        carry = 0
        for index in range(stop - 1, offset - 1, -1):
            doubled = 2 * (output[index] - _ZERO) + carry
            carry = doubled >= 10
            output[index + gains_digit] = _ZERO + doubled - 10 * carry
        if gains_digit:
            output[offset] = _ZERO + 1
            stop += 1
    return stop


@inline
def _round_fraction(fraction: int, bits: int, decimal_places: int) -> int:
    """Returns `fraction / 2 ** bits * 10 ** decimal_places`, rounded half to even."""
    if bits > 120:
        return 0
    high = multiply_high(fraction, POWERS_OF_TEN[decimal_places])
    low = wrapping_multiply(fraction, POWERS_OF_TEN[decimal_places])
    halves = high >> bits - 65 if bits > 64 else logical_shift_right(low, bits - 1) | high << 64 - bits << 1
    is_inexact = trailing_zeros(fraction) + decimal_places < bits - 1
    return (halves >> 1) + (halves & (is_inexact | halves >> 1) & 1)


@inline
def _write_fixed_point(
    output: MutByteArray, offset: int, mantissa: int, exponent: int, decimal_places: int
) -> int:
    """Writes `mantissa * 2 ** exponent` rounded to `decimal_places`, and returns the end offset in `output`.

    The format is C's `%.*f`, without trailing zeros after the first decimal place.
    """
    fraction = 0
    if exponent < 0:
        bits = min(-exponent, 62)
        fraction = _round_fraction(mantissa & (1 << bits) - 1, -exponent, decimal_places)
        mantissa, exponent = (mantissa >> bits) + (fraction == POWERS_OF_TEN[decimal_places]), 0
    point = _write_integer_part(output, offset, mantissa, exponent)
    # An extra leading digit preserves the fraction's leading zeros. The point then overwrites it.
    stop = _write_unsigned_integer(output, point, POWERS_OF_TEN[decimal_places] + fraction)
    output[point] = _POINT
    while stop > point + 2 and output[stop - 1] == _ZERO:
        stop -= 1
    return stop


@inline
def _write_float(
    output: MutByteArray, offset: int, bits: int, is_float32: bool, decimal_places: int
) -> tuple[int, int]:
    """Writes the float with the bit pattern `bits`, and returns the end offset in `output` and -1.

    For NaN or infinity, writes nothing and returns `offset` and the index of the literal to write. A
    `decimal_places` of 0 selects the shortest representation that round-trips.
    """
    mantissa_bits, max_biased_exponent = (23, 0xFF) if is_float32 else (52, 0x7FF)
    fraction, biased_exponent = bits & (1 << mantissa_bits) - 1, bits >> mantissa_bits & max_biased_exponent
    if biased_exponent == max_biased_exponent:
        return offset, NAN if fraction else INFINITY + (bits < 0)
    offset = _write_byte(output, offset, _MINUS) - (bits >= 0)
    mantissa = fraction | (biased_exponent > 0) << mantissa_bits
    exponent = max(biased_exponent, 1) - (max_biased_exponent >> 1) - mantissa_bits
    if decimal_places or not mantissa:
        return _write_fixed_point(output, offset, mantissa, exponent, max(decimal_places, 1)), -1
    digits, power = _find_shortest_decimal(mantissa, exponent, fraction == 0 and biased_exponent > 1)
    return _write_decimal(output, offset, digits, power), -1


@inline
def _find_first_special_byte(data: ByteArray, start: int, stop: int, special_bytes: ByteArray) -> int:
    """Returns the offset of the first control character or `special_bytes` element in `data[start:stop]`.

    `special_bytes` has three elements. The result is at least `stop` if there is no match.
    """
    while start < stop:
        match_mask = less_than_mask_64(data, start, 32) | equal_mask_64(data, start, special_bytes[0])
        match_mask |= equal_mask_64(data, start, special_bytes[1])
        match_mask |= equal_mask_64(data, start, special_bytes[2])
        if match_mask:
            return start + trailing_zeros(match_mask)
        start += 64
    return stop


@inline
def _write_string(
    output: MutByteArray,
    offset: int,
    data: ByteArray,
    start: int,
    stop: int,
    escapes: Int64Array,
    special_bytes: ByteArray,
    needs_quotes: bool,
) -> int:
    first_escape = 0
    index = _find_first_special_byte(data, start, stop, special_bytes)
    while index < stop and not first_escape:
        first_escape, index = escapes[data[index]], index + 1
    has_byte_order_mark = stop - start >= 3 and load_word(data, start) & 0xFF_FFFF == _BYTE_ORDER_MARK
    needs_quotes = needs_quotes or first_escape != 0 or has_byte_order_mark or start == stop
    offset = _write_byte(output, offset, _QUOTE) - (not needs_quotes)
    if first_escape:
        for index in range(start, stop):
            escape = escapes[data[index]] or data[index] | 1 << 56
            store_word(output, offset, escape)
            offset += escape >> 56
    else:
        offset = copy_bytes(output, offset, data, start, stop)
    return _write_byte(output, offset, _QUOTE) - (not needs_quotes)


@kernel
def format_rows(
    styles: ByteArray,
    values: Int64Matrix,
    states: ByteArray,
    data: ByteArray,
    literal_offsets: Int64Array,
    escapes: Int64Array,
    special_bytes: ByteArray,
    decimal_places: int,
    output: MutByteArray,
    row_ends: MutInt64Array,
) -> None:
    """Writes `len(row_ends)` rows to `output`, and the end offset of each to `row_ends`.

    `values` and `states` are column-major. Literal i is `data[literal_offsets[i] : literal_offsets[i + 1]]`.
    A byte with a nonzero entry in `escapes` forces quotes; the entry holds its escape sequence, and the
    length in the top byte. Each such byte must be a control character or one of the three `special_bytes`. If
    `decimal_places` is 0, floats get the shortest representation that round-trips.
    """
    row_count, offset = len(row_ends), 0
    for row in range(row_count):
        for column in range(len(styles)):
            offset = copy_bytes(
                output,
                offset,
                data,
                literal_offsets[PREFIXES + column],
                literal_offsets[PREFIXES + column + 1],
            )
            style = styles[column]
            value = values[column, row]
            state = states[column * row_count + row]
            literal_index = -1
            if state == IS_NULL:
                literal_index = NULL
            elif style <= UNSIGNED:
                if style == SIGNED and value < 0:
                    offset, value = _write_byte(output, offset, _MINUS), wrapping_subtract(0, value)
                offset = _write_unsigned_integer(output, offset, value)
            elif style <= FLOAT64:
                offset, literal_index = _write_float(output, offset, value, style == FLOAT32, decimal_places)
            elif style == BOOLEAN:
                literal_index = FALSE + value
            elif style == RAW:
                offset = copy_bytes(output, offset, data, value, values[column, row + 1])
            else:
                needs_quotes = style == QUOTED or state == AMBIGUOUS
                offset = _write_string(
                    output, offset, data, value, values[column, row + 1], escapes, special_bytes, needs_quotes
                )
            if literal_index >= 0:
                offset = copy_bytes(
                    output, offset, data, literal_offsets[literal_index], literal_offsets[literal_index + 1]
                )
        offset = row_ends[row] = copy_bytes(
            output, offset, data, literal_offsets[ROW_END], literal_offsets[ROW_END + 1]
        )
