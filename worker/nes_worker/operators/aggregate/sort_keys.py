"""Maps numbers of any type to int64 sort keys with the same order, in which NaN is the greatest value."""

from __future__ import annotations

from typing import Any

import numpy as np

from nes_core.types import DataType
from nes_worker.arrow import NUMPY_TYPES, NumpyArray
from nes_worker.kernels.accumulators import MAGNITUDE_MASK, encode_sort_keys
from nes_worker.kernels.jit import Int64Array

SIGN_BIT = ~MAGNITUDE_MASK


def to_int64_bits(values: NumpyArray) -> NumpyArray:
    """Returns `values` in a dtype that casts losslessly to int64. Floats become float64 bit patterns."""
    values = values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values
    return values.view(np.int64) if values.itemsize == 8 else values


def convert_to_sort_keys(bits: Int64Array, dtype: np.dtype[Any], xor_mask: int = 0) -> None:
    """Converts `bits` in place to sort keys, each XORed with `xor_mask`.

    `bits` is the result of `to_int64_bits` for values of `dtype`.
    """
    encode_sort_keys(bits, dtype.kind == "f", xor_mask ^ (SIGN_BIT if dtype.kind == "u" else 0))


def take_sort_keys(values: NumpyArray, indices: Int64Array) -> Int64Array:
    """Returns the sort keys of the `values` at `indices`."""
    sort_keys = to_int64_bits(values).take(indices).astype(np.int64, copy=False)
    convert_to_sort_keys(sort_keys, values.dtype)
    return sort_keys


def decode_sort_keys(sort_keys: Int64Array, data_type: DataType) -> NumpyArray:
    """Returns the values of `data_type` that `sort_keys` encode."""
    values: NumpyArray = sort_keys
    if data_type.is_float:
        values = (sort_keys ^ (sort_keys >> 63 & MAGNITUDE_MASK)).view(np.float64)
    elif data_type.is_unsigned:
        values = sort_keys ^ SIGN_BIT
    return values.astype(NUMPY_TYPES[data_type], copy=False)
