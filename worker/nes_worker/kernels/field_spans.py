"""Locates and trims fields, for the kernels that parse one column.

The parsing kernels read column `column_index` through the `field_offsets` and `record_offsets` of
`csv_index.index_fields`. They write the state of each empty, NULL or unparsable field to `states`, which must
be zeroed, and return the number of such fields.
"""

from __future__ import annotations

from nes_worker.kernels.intrinsics import load_word, to_int64, to_unsigned_index
from nes_worker.kernels.jit import ByteArray, UInt32Array, inline

VALID, EMPTY, NULL_LITERAL, MALFORMED, NEEDS_SLOW_PATH = range(5)
"""The states of a field. NEEDS_SLOW_PATH marks a possible float that only Arrow can parse."""

QUOTE, _SPACE, _TAB, _RETURN, _NEWLINE = b'" \t\r\n'
_NULL = int.from_bytes(b"NULL", "little")


@inline
def get_field_span(
    data: ByteArray, field_offsets: UInt32Array, record_offset: int, column_index: int, is_last_column: bool
) -> tuple[int, int]:
    """Returns the start and stop offsets in `data` of field `column_index` of the record at `record_offset`.

    If `is_last_column` is true, the span excludes a trailing carriage return.
    """
    index = to_int64(record_offset) + column_index
    start = to_int64(field_offsets[to_unsigned_index(index)]) + 1
    stop = to_int64(field_offsets[to_unsigned_index(index + 1)])
    if is_last_column:
        stop = max(start, stop - to_int64(data[to_unsigned_index(stop - 1)] == _RETURN))
    return start, stop


@inline
def _is_space(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN) | (byte == _NEWLINE)


@inline
def trim_whitespace(data: ByteArray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and _is_space(data[start]):
        start += 1
    while start < stop and _is_space(data[stop - 1]):
        stop -= 1
    return start, stop


@inline
def is_null_literal(data: ByteArray, start: int, stop: int) -> bool:
    return stop - start == 4 and load_word(data, start) & 0xFFFFFFFF == _NULL


@inline
def strip_field(data: ByteArray, start: int, stop: int, allow_quotes: bool) -> tuple[int, int, int]:
    """Strips whitespace, and enclosing quotes if `allow_quotes` is true, from `data[start:stop]`.

    Returns the new `start` and `stop`, and the state to record if parsing fails: `EMPTY`, `NULL_LITERAL` or
    `MALFORMED`.
    """
    start, stop = trim_whitespace(data, start, stop)
    if allow_quotes and stop - start >= 2 and data[start] == QUOTE and data[stop - 1] == QUOTE:
        start, stop = trim_whitespace(data, start + 1, stop - 1)
    return (
        start,
        stop,
        EMPTY if start == stop else NULL_LITERAL if is_null_literal(data, start, stop) else MALFORMED,
    )
