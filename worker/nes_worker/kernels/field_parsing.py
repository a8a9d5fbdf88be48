"""Parses fields as booleans and strings. `field_spans` describes the shared parameters."""

from __future__ import annotations

from nes_worker.kernels.byte_copy import copy_bytes
from nes_worker.kernels.field_spans import (
    EMPTY,
    MALFORMED,
    NULL_LITERAL,
    QUOTE,
    VALID,
    get_field_span,
    is_null_literal,
    strip_field,
    trim_whitespace,
)
from nes_worker.kernels.intrinsics import equal_mask_64, load_word, trailing_zeros
from nes_worker.kernels.jit import (
    ByteArray,
    MutBoolArray,
    MutByteArray,
    MutInt32Array,
    UInt32Array,
    inline,
    kernel,
)

_ZERO, _ONE = b"01"
_LOWER_CASE = 0x2020202020
_TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"true", b"false"))


@kernel
def parse_booleans(
    data: ByteArray,
    field_offsets: UInt32Array,
    record_offsets: UInt32Array,
    column_index: int,
    is_last_column: bool,
    allow_quotes: bool,
    values: MutBoolArray,
    states: MutByteArray,
) -> int:
    invalid_count = 0
    for row in range(len(record_offsets)):
        start, stop = get_field_span(data, field_offsets, record_offsets[row], column_index, is_last_column)
        start, stop, state = strip_field(data, start, stop, allow_quotes)
        length, lowercase_word = stop - start, load_word(data, start) | _LOWER_CASE
        is_true = (length == 1) & (data[start] == _ONE) | (length == 4) & (
            lowercase_word & 0xFFFFFFFF == _TRUE
        )
        is_false = (length == 1) & (data[start] == _ZERO) | (length == 5) & (
            lowercase_word & 0xFFFFFFFFFF == _FALSE
        )
        values[row] = is_true
        if not is_true | is_false:
            states[row] = state
            invalid_count += 1
    return invalid_count


@inline
def _copy_quoted_string(
    output: MutByteArray, output_offset: int, data: ByteArray, start: int, stop: int
) -> tuple[int, bool]:
    """Unescapes the quoted string `data[start:stop]` into `output` at `output_offset`.

    Returns the new `output_offset`, and whether the string has a closing quote followed only by whitespace.
    """
    start += 1
    while start < stop:
        run_length = trailing_zeros(equal_mask_64(data, start, QUOTE))
        end = min(start + run_length, stop)
        output_offset = copy_bytes(output, output_offset, data, start, end)
        if run_length == 64:
            start = end
        elif end + 1 < stop and data[end + 1] == QUOTE:
            output[output_offset] = QUOTE
            output_offset, start = output_offset + 1, end + 2
        else:
            return output_offset, end < stop and trim_whitespace(data, end + 1, stop)[0] == stop
    return output_offset, False


@kernel
def parse_strings(
    data: ByteArray,
    field_offsets: UInt32Array,
    record_offsets: UInt32Array,
    column_index: int,
    is_last_column: bool,
    allow_quotes: bool,
    should_trim: bool,
    allow_null_literal: bool,
    offsets: MutInt32Array,
    output: MutByteArray,
    states: MutByteArray,
) -> int:
    """Copies the strings of column `column_index` into the Arrow buffers `offsets` and `output`.

    Returns the number of empty, NULL or malformed fields. An unquoted NULL is a NULL literal if
    `allow_null_literal` is true. `output` needs 32 bytes of padding.
    """
    invalid_count = output_offset = offsets[0] = 0
    for row in range(len(record_offsets)):
        start, stop = get_field_span(data, field_offsets, record_offsets[row], column_index, is_last_column)
        if should_trim:
            start, stop = trim_whitespace(data, start, stop)
        state = VALID
        if start == stop:
            state = EMPTY
        elif allow_quotes and data[start] == QUOTE:
            output_offset, is_terminated = _copy_quoted_string(output, output_offset, data, start, stop)
            state = VALID if is_terminated else MALFORMED
        elif allow_null_literal and is_null_literal(data, start, stop):
            state = NULL_LITERAL
        else:
            output_offset = copy_bytes(output, output_offset, data, start, stop)
        offsets[row + 1] = output_offset
        if state != VALID:
            states[row] = state
            invalid_count += 1
    return invalid_count
