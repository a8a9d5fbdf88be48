"""Maps Nestream's data types to Arrow and NumPy, and converts between their arrays, mostly without a copy."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_core.errors import Code, NesError
from nes_core.limits import MAX_COLUMN_STRING_BYTES
from nes_core.types import DataType, Schema

NumpyArray: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[np.bool_]

_BOOLEAN = pa.bool_()
_BINARY = pa.binary()

NUMPY_TYPES = {data_type: np.dtype(data_type.name.lower()) for data_type in DataType if data_type.is_numeric}
ARROW_TYPES = {
    **{data_type: pa.from_numpy_dtype(dtype) for data_type, dtype in NUMPY_TYPES.items()},
    DataType.BOOLEAN: _BOOLEAN,
    # A string is an arbitrary byte sequence, and need not be UTF-8. A CHAR is a string of length one.
    DataType.CHAR: _BINARY,
    DataType.VARSIZED: _BINARY,
}
_DTYPE_BY_ARROW_ID = {ARROW_TYPES[data_type].id: dtype for data_type, dtype in NUMPY_TYPES.items()}
_ARROW_TYPE_BY_DTYPE = {dtype: ARROW_TYPES[data_type] for data_type, dtype in NUMPY_TYPES.items()}


def to_arrow_schema(schema: Schema) -> pa.Schema:
    return pa.schema([pa.field(field.name, ARROW_TYPES[field.type], field.nullable) for field in schema])


def is_numeric(array: pa.Array) -> bool:
    return array.type.id in _DTYPE_BY_ARROW_ID


def get_values(array: pa.Array) -> NumpyArray:
    """Returns a numeric or boolean `array` as a NumPy array, with undefined values at NULL positions."""
    type_id = array.type.id
    if (dtype := _DTYPE_BY_ARROW_ID.get(type_id)) is not None:
        return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)
    if type_id == _BOOLEAN.id:
        return _unpack_bitmap(array.buffers()[1] or b"", array.offset, len(array))
    raise TypeError(f"expected an Arrow array of integers, floats or booleans, received {array.type}")


def get_validity(array: pa.Array) -> Mask | None:
    """Returns a mask that is true where `array` is not NULL, or None if `array` has no NULL."""
    return _unpack_bitmap(array.buffers()[0], array.offset, len(array)) if array.null_count else None


def get_string_buffers(array: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Returns the offsets and data of a binary `array`: value i is `data[offsets[i] : offsets[i + 1]]`."""
    if not len(array):
        return np.zeros(1, np.int32), np.empty(0, np.uint8)
    _, offsets_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32, len(array) + 1, array.offset * 4)
    return offsets, np.frombuffer(data_buffer or b"", np.uint8)


def get_string_bytes(offsets: NDArray[np.int32]) -> int:
    """Returns the total length in bytes of the strings that `offsets` delimits."""
    return int(offsets[-1] - offsets[0])


def check_string_bytes(byte_count: int) -> None:
    """Raises an error if `byte_count` exceeds `MAX_COLUMN_STRING_BYTES`, the capacity of a binary array."""
    if byte_count > MAX_COLUMN_STRING_BYTES:
        raise NesError(
            Code.CannotAllocateBuffer,
            f"one batch would hold over 2 GiB of text ({byte_count:,} bytes in one column); "
            "lower worker.default_query_execution.operator_buffer_size",
        )


def to_arrow(values: NumpyArray, valid: Mask | None = None) -> pa.Array:
    """Wraps contiguous numeric or boolean `values` as an Arrow array.

    The result is NULL where `valid` is false, and has no NULL if `valid` is None.
    """
    if (arrow_type := _ARROW_TYPE_BY_DTYPE.get(values.dtype)) is not None:
        return pa.Array.from_buffers(arrow_type, len(values), [_pack_bitmap(valid), pa.py_buffer(values)])
    if values.dtype.kind == "b":
        return pa.Array.from_buffers(_BOOLEAN, len(values), [_pack_bitmap(valid), _pack_bitmap(values)])
    raise TypeError(f"expected a NumPy array of integers, floats or booleans, received {values.dtype}")


def make_string_array(
    offsets: NDArray[np.int32], data: NDArray[np.uint8], valid: Mask | None = None
) -> pa.Array:
    """Wraps `offsets` and `data` as an Arrow binary array.

    The result is NULL where `valid` is false, and has no NULL if `valid` is None.
    """
    buffers = [_pack_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(_BINARY, len(offsets) - 1, buffers)


def _pack_bitmap(mask: Mask | None) -> pa.Buffer | None:
    return None if mask is None else pa.py_buffer(np.packbits(mask, bitorder="little"))


def _unpack_bitmap(bitmap: pa.Buffer, offset: int, length: int) -> Mask:
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=offset + length, bitorder="little")
    return bits[offset:].view(np.bool_)
