"""Integer arithmetic on a sign and a 64-bit magnitude, which represent the values of all integer types.

This is the slow path. It accepts mixed signed and unsigned operands, and identifies the row that overflows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nes_core.errors import Code, NesError
from nes_core.types import DataType
from nes_worker.arrow import NUMPY_TYPES, Mask, NumpyArray, get_values, to_arrow
from nes_worker.expressions.operands import find_first_row


class SignMagnitude(NamedTuple):
    negative: Mask
    magnitude: NumpyArray
    overflow: Mask | bool = False
    """True for each row whose exact magnitude needs more than 64 bits."""

    @staticmethod
    def from_arrow(array: pa.Array) -> SignMagnitude:
        values = get_values(array)
        negative, bits = values < 0, values.astype(np.uint64)
        return SignMagnitude(negative, np.where(negative, -bits, bits))

    def to_arrow_wrapping(self, data_type: DataType, valid: Mask | None) -> pa.Array:
        bits = np.where(self.negative, -self.magnitude, self.magnitude)
        return to_arrow(bits.astype(NUMPY_TYPES[data_type]), valid)

    def check_range(
        self, data_type: DataType, valid: Mask | None, describe_row: Callable[[int], str]
    ) -> None:
        """Raises `NesError` if a non-NULL value is outside the range of `data_type`.

        `valid` is the validity mask, or None if there are no NULLs. `describe_row` maps the index of the
        failing row to the subject of the error message.
        """
        minimum, maximum = data_type.value_range
        out_of_range = (
            np.where(self.negative, self.magnitude > -minimum, self.magnitude > maximum) | self.overflow
        )
        row = find_first_row(out_of_range, valid)
        if row is not None:
            wider_type = DataType.FLOAT64 if data_type is DataType.INT64 else DataType.INT64
            if data_type is DataType.UINT64 and not self.negative[row]:
                wider_type = DataType.FLOAT64
            message = f"{describe_row(row)} does not fit {data_type}; CAST the operands to {wider_type} first"
            raise NesError(Code.ArithmeticalError, message)


def add_integers(left: SignMagnitude, right: SignMagnitude) -> SignMagnitude:
    same_sign = left.negative == right.negative
    larger = np.maximum(left.magnitude, right.magnitude)
    smaller = np.minimum(left.magnitude, right.magnitude)
    magnitude = np.where(same_sign, larger + smaller, larger - smaller)
    negative = np.where(left.magnitude == larger, left.negative, right.negative)
    return SignMagnitude(negative, magnitude, same_sign & (magnitude < larger))


def subtract_integers(left: SignMagnitude, right: SignMagnitude) -> SignMagnitude:
    return add_integers(left, SignMagnitude(~right.negative, right.magnitude))


def multiply_integers(left: SignMagnitude, right: SignMagnitude) -> SignMagnitude:
    product = left.magnitude * right.magnitude
    overflow = (left.magnitude != 0) & (product // _get_nonzero_magnitude(left) != right.magnitude)
    return SignMagnitude(left.negative != right.negative, product, overflow)


def divide_integers(left: SignMagnitude, right: SignMagnitude) -> SignMagnitude:
    return SignMagnitude(left.negative != right.negative, left.magnitude // _get_nonzero_magnitude(right))


def compute_remainder(left: SignMagnitude, right: SignMagnitude) -> SignMagnitude:
    return SignMagnitude(left.negative, left.magnitude % _get_nonzero_magnitude(right))


def _get_nonzero_magnitude(divisor: SignMagnitude) -> NumpyArray:
    return np.maximum(divisor.magnitude, 1)
