"""Finds the integers that a float column would round, which `EXACT_INTEGERS` rejects."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nes_core.types import DataType
from nes_worker.arrow import NumpyArray, get_values

_DECIMAL = pa.decimal256(76, 0)
_MAX_DECIMAL = 1e75
"""The magnitude limit for an exact comparison as `_DECIMAL`. Larger integers are treated as rounded."""


def find_large_floats(floats: NumpyArray) -> NDArray[np.intp]:
    """Returns the indices of the finite `floats` beyond the range in which every integer is representable."""
    limit = 2.0 ** (np.finfo(floats.dtype).nmant + 1)
    if -limit < floats.min(initial=0) and floats.max(initial=0) < limit:
        return np.empty(0, np.intp)
    return np.flatnonzero(np.isfinite(floats) & (np.abs(floats) >= limit))


def find_rounded_integers(
    floats: NumpyArray, get_text: Callable[[NDArray[np.intp]], pa.Array]
) -> NDArray[np.intp]:
    """Returns the indices of the `floats` that were parsed from an integer literal with loss of precision.

    `get_text` maps an array of indices to the trimmed input text of these values.
    """
    if not len(indices := find_large_floats(floats)):
        return indices
    text = get_text(indices)
    is_integer = get_values(pc.match_substring_regex(text, r"^[-+]?\d+$").fill_null(False))
    indices, text = indices[is_integer], text.filter(is_integer)
    values = floats[indices].astype(np.float64)
    is_exact = np.abs(values) < _MAX_DECIMAL
    integers = text.filter(is_exact).cast(_DECIMAL)
    is_exact[is_exact.copy()] = get_values(pc.equal(integers, pa.array(values[is_exact]).cast(_DECIMAL)))
    return indices[~is_exact]


def describe_invalid_value(text: bytes, data_type: DataType) -> str:
    """Returns the clause of an error message that explains why `text` is invalid for `data_type`."""
    digits = text.strip(b' \t\r\n"').lstrip(b"+-")
    if (
        data_type.is_float
        and digits.isdigit()
        and float(digits) <= float(np.finfo(f"f{data_type.bit_width // 8}").max)
    ):
        return (
            f"which {data_type} would round; declare the column as {data_type} to allow that, "
            "or keep the digits in an integer or text column"
        )
    return f"which is not a valid {data_type}"
