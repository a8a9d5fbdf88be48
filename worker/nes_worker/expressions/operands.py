"""Helpers for functions that read raw buffers: validity masks, string buffers and error formatting."""

from __future__ import annotations

import functools

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_core.errors import format_value_for_error
from nes_worker.arrow import Mask, check_string_bytes, get_string_buffers, get_validity


def combine_validity(row_count: int, *operands: pa.Array | pa.Scalar) -> Mask | None:
    """Returns a mask of the `row_count` rows in which no operand is NULL, or None if there is no NULL."""
    if any(isinstance(operand, pa.Scalar) and not operand.is_valid for operand in operands):
        return np.zeros(row_count, np.bool_)
    masks = [get_validity(operand) for operand in operands if isinstance(operand, pa.Array)]
    present_masks = [mask for mask in masks if mask is not None]
    return functools.reduce(np.logical_and, present_masks) if present_masks else None


def find_first_row(mask: Mask, valid: Mask | None) -> int | None:
    """Returns the index of the first non-NULL row where `mask` is true, or None if there is no such row.

    `valid` is the validity mask, or None if there are no NULLs.
    """
    if valid is not None:
        mask = mask & valid
    return int(mask.argmax()) if mask.any() else None


def broadcast_operand(operand: pa.Array | pa.Scalar, row_count: int) -> pa.Array:
    return pa.repeat(operand, row_count) if isinstance(operand, pa.Scalar) else operand


def get_operand_buffers(operand: pa.Array | pa.Scalar) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Returns the offsets and data of a string `operand`. A scalar becomes an array of one value."""
    return get_string_buffers(broadcast_operand(operand, 1))


def allocate_string_buffers(row_count: int, byte_count: int) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Allocates the output offsets and data for `row_count` strings of `byte_count` bytes in total."""
    check_string_bytes(byte_count)
    return np.zeros(row_count + 1, np.int32), np.empty(byte_count, np.uint8)


def format_row_value(array: pa.Array, row: int) -> str:
    """Returns `array[row]` formatted for an error message."""
    value = array[row].as_py()
    return format_value_for_error(value) if isinstance(value, bytes) else str(value)
