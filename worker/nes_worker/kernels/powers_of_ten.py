"""Tables of powers of ten, and the arithmetic on them that float parsing and formatting share."""

from __future__ import annotations

import numpy as np

from nes_worker.kernels.intrinsics import (
    leading_zeros,
    logical_shift_right,
    multiply_high,
    to_int64,
    unsigned_less_than,
    wrapping_add,
    wrapping_multiply,
)
from nes_worker.kernels.jit import inline

POWERS_OF_TEN = 10 ** np.arange(19, dtype=np.int64)
_MIN_POWER, _MAX_POWER = -292, 324
_MAX_FINITE_POWER = 288
"""The maximum power of ten whose product with any uint64 is a finite float."""


def _compute_leading_bits(power: int) -> tuple[int, int]:
    """Returns the leading 128 bits of `10 ** power`, rounded up, as a high and a low word."""
    numerator: int = 10 ** max(power, 0) << 1100
    denominator: int = 10 ** max(-power, 0)
    denominator <<= (numerator // denominator).bit_length() - 128
    return divmod(-(-numerator // denominator), 1 << 64)


_POWER_SIGNIFICANDS = np.array(
    [*map(_compute_leading_bits, range(_MIN_POWER, _MAX_POWER + 1))], np.uint64
).view(np.int64)


@inline
def compute_binary_exponent(power: int) -> int:
    """Returns the base-2 logarithm of `10 ** power`, rounded down."""
    return power * 1741647 >> 19


@inline
def multiply_by_power_of_ten(value: int, power: int) -> tuple[int, int]:
    """Returns the top two words of `value` times the leading 128 bits of `10 ** power`.

    The error is less than one unit in the last place.
    """
    high, low = _POWER_SIGNIFICANDS[power - _MIN_POWER, 0], _POWER_SIGNIFICANDS[power - _MIN_POWER, 1]
    carry = multiply_high(low, value)
    middle = wrapping_add(wrapping_multiply(high, value), carry)
    return wrapping_add(multiply_high(high, value), unsigned_less_than(middle, carry)), middle


@inline
def round_to_nearest_float(digits: int, power: int) -> tuple[int, bool]:
    """Returns the bits of the float nearest to `digits * 10 ** power`, and whether the rounding is certain.

    This is the Eisel-Lemire algorithm: one 128-bit multiplication decides the rounding, except for a tie.
    """
    if digits == 0 or not _MIN_POWER <= power <= _MAX_FINITE_POWER:
        return 0, digits == 0
    shift = leading_zeros(digits)
    high, low = multiply_by_power_of_ten(digits << shift, power)
    discarded_bit_count = 10 + logical_shift_right(high, 63)
    half = 1 << discarded_bit_count - 1
    remainder = high & 2 * half - 1
    # The mantissa's leading bit, and any carry from rounding, add to the exponent.
    exponent = compute_binary_exponent(power) - shift + discarded_bit_count + 1075
    return (exponent << 52) + logical_shift_right(high, discarded_bit_count) + to_int64(remainder >= half), (
        remainder != half
    ) | (low != 0)
