"""Decodes and measures Arrow's dictionary, run-end and view encodings, in which rows may share a value."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from nes_worker.arrow import NumpyArray, get_values

# Tuples, because an extension type need not be hashable.
VIEW_TYPES = (pa.binary_view(), pa.string_view())
LARGE_TYPES = (pa.large_binary(), pa.large_string())
_OFFSET_TYPES = (pa.binary(), pa.string(), *LARGE_TYPES)
TEXT_TYPES = (*_OFFSET_TYPES, *VIEW_TYPES)
MIN_VALUE_BYTES = 8
"""The minimum decoded size of a value in size estimates. A string's length is added to this size."""

_ALL_ROWS = slice(None)
_INLINE_VIEW_BYTES = 12
"""The maximum length in bytes of a value that Arrow stores inline in a view, instead of in a data buffer."""
_SHORT_TEXT_BYTES = 24
"""The maximum dictionary value length for which `measure_string_bytes` skips scanning the indices.

Up to this length, the size of every row is estimated as that of the longest dictionary value.
"""


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    """Returns the value type of a dictionary or run-end encoded `data_type`, or else `data_type` itself."""
    while pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type):
        data_type = data_type.value_type
    return data_type


def decode_array(array: pa.Array) -> pa.Array:
    """Returns `array` with its dictionary or run-end encoding expanded, or unchanged if it has neither."""
    if pa.types.is_dictionary(array.type):
        values, indices = array.dictionary, array.indices
    elif pa.types.is_run_end_encoded(array.type):
        values, run_lengths = _get_runs(array)
        indices = pa.array(np.repeat(np.arange(len(values)), run_lengths))
    else:
        return array
    values = decode_array(values)
    # Arrow's `take` does not accept views.
    return (values.cast(pa.large_binary()) if values.type in VIEW_TYPES else values).take(indices)


def decode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns `column` with its dictionary or run-end encoding expanded.

    Each chunk is decoded separately, because the union of the dictionaries may overflow the index type.
    """
    if get_value_type(column.type) == column.type:
        return column
    return pa.chunked_array(map(decode_array, column.chunks or [pa.nulls(0, column.type)]))


def get_fixed_size(data_type: pa.DataType) -> int | None:
    """Returns the estimated decoded bytes per `data_type` value, or None for variable-length strings."""
    value_type = get_value_type(data_type)
    value_type = getattr(value_type, "storage_type", value_type)
    if value_type in TEXT_TYPES:
        return None
    is_wide = pa.types.is_fixed_size_binary(value_type) or pa.types.is_decimal(value_type)
    return max(value_type.byte_width, MIN_VALUE_BYTES) if is_wide else MIN_VALUE_BYTES


def measure_string_bytes(strings: pa.Array) -> int:
    """Returns an upper bound on the total size in bytes of the values of `strings`, without decoding them."""
    if pa.types.is_run_end_encoded(strings.type):
        values, run_lengths = _get_runs(strings)
        return int(get_string_lengths(values) @ run_lengths)
    if strings.type in _OFFSET_TYPES:
        offsets = _get_offsets(strings)
        return int(offsets[-1] - offsets[0])
    if strings.type in VIEW_TYPES and not any(strings.buffers()[2:]):
        return _INLINE_VIEW_BYTES * len(strings)
    if pa.types.is_dictionary(strings.type) and len(strings.dictionary) < len(strings):
        max_length = int(get_string_lengths(strings.dictionary).max(initial=0))
        if max_length <= _SHORT_TEXT_BYTES:
            return max_length * len(strings)
    return int(get_string_lengths(strings).sum(dtype=np.int64))


def get_string_lengths(strings: pa.Array, rows: NumpyArray | slice = _ALL_ROWS) -> NumpyArray:
    """Returns the lengths in bytes of `strings` at `rows`. A NULL has an arbitrary non-negative length."""
    if strings.null_count == len(strings):
        return np.zeros(len(strings) if isinstance(rows, slice) else len(rows), np.int64)
    if pa.types.is_dictionary(strings.type):
        return get_string_lengths(strings.dictionary, get_values(strings.indices.fill_null(0))[rows])
    if isinstance(strings.type, pa.BaseExtensionType):
        return get_string_lengths(strings.storage, rows)
    if strings.type in VIEW_TYPES:
        # A view is 16 bytes, of which the first 4 are the length.
        return np.frombuffer(strings.buffers()[1], np.uint32, 4 * len(strings), 16 * strings.offset)[::4][
            rows
        ]
    offsets = _get_offsets(strings)
    lengths: NumpyArray = offsets[1:][rows] - offsets[:-1][rows]
    return lengths


def _get_offsets(strings: pa.Array) -> NumpyArray:
    dtype = np.dtype(np.int64 if strings.type in LARGE_TYPES else np.int32)
    return np.frombuffer(strings.buffers()[1], dtype, len(strings) + 1, strings.offset * dtype.itemsize)


def _get_runs(array: pa.RunEndEncodedArray) -> tuple[pa.Array, NumpyArray]:
    """Returns the value and the length of each run that lies within the slice `array`."""
    first_run, run_count = array.find_physical_offset(), array.find_physical_length()
    run_ends = get_values(array.run_ends.slice(first_run, run_count)).astype(np.int64) - array.offset
    return array.values.slice(first_run, run_count), np.diff(np.minimum(run_ends, len(array)), prepend=0)
