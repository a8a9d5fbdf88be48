"""Resizes the NumPy arrays in which state is stored."""

from __future__ import annotations

import numpy as np

from nes_worker.arrow import NumpyArray


def grow_array(array: NumpyArray, length: int, axis: int = 0) -> NumpyArray:
    """Returns a copy of `array` that is padded with zeros to `length` along `axis`."""
    result = np.zeros((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result
