"""Indexes the records and fields of delimited text, using a bitmask for each 64 bytes."""

from __future__ import annotations

from nes_worker.kernels.intrinsics import (
    count_ones,
    equal_mask_64,
    leading_zeros,
    logical_shift_right,
    to_int64,
    to_unsigned_index,
    trailing_zeros,
)
from nes_worker.kernels.jit import (
    ByteArray,
    Int64Array,
    MutInt64Array,
    MutUInt32Array,
    UInt32Array,
    inline,
    kernel,
)

NO_QUOTES, RFC_QUOTES, TOGGLING_QUOTES = range(3)
"""The quoting modes.

A double quote is ordinary text with `NO_QUOTES`, encloses a whole field with `RFC_QUOTES`, and toggles
quoting within a line with `TOGGLING_QUOTES`.
"""

_QUOTE, _SPACE, _TAB, _RETURN = b'" \t\r'


@inline
def _compute_prefix_xor(bits: int) -> int:
    """Returns a mask whose bit i is the XOR of the bits 0 to i of `bits`."""
    for log_shift in range(6):
        bits ^= bits << (1 << log_shift)
    return bits


@inline
def _find_delimiters(
    data: ByteArray,
    offset: int,
    start: int,
    stop: int,
    field_delimiter: int,
    record_delimiter: int,
    quoting: int,
    state: int,
) -> tuple[int, int, int]:
    """Scans `data[offset : offset + 64]`, of which only the bytes before `stop` are input.

    Returns the bitmask of unquoted delimiters, the bitmask of all line ends, and the next `state`. Bit 0 of
    `state` is set if the previous byte opened or closed a quote, and bit 1 if a quote is open.
    """
    line_ends = equal_mask_64(data, offset, record_delimiter)
    quotes = equal_mask_64(data, offset, _QUOTE) & -to_int64(quoting != NO_QUOTES)
    delimiters = equal_mask_64(data, offset, field_delimiter) | line_ends
    if stop - offset >= 64 and not quotes | state:
        return delimiters, line_ends, 0
    in_range_mask = -1 if stop - offset >= 64 else (1 << (stop - offset)) - 1
    line_ends = line_ends & in_range_mask
    delimiters = delimiters & in_range_mask
    quotes = quotes & in_range_mask
    previous_byte = data[to_unsigned_index(offset - 1)]
    can_open_quote = (
        state & 1
        | to_int64(offset == start)
        | to_int64(previous_byte == field_delimiter)
        | to_int64(previous_byte == record_delimiter)
    )
    while True:
        quoted_mask = _compute_prefix_xor(quotes) ^ -(state >> 1)
        # Flip the first quote bit at which toggling violates the quoting mode, and recompute the mask.
        if quoting == RFC_QUOTES:
            invalid_toggles = quotes & quoted_mask & ~((delimiters | quotes) << 1 | can_open_quote)
        else:
            invalid_toggles = line_ends & quoted_mask
        if not invalid_toggles:
            return (
                delimiters & ~quoted_mask,
                line_ends,
                logical_shift_right(quotes, 63) | logical_shift_right(quoted_mask, 63) << 1,
            )
        quotes ^= invalid_toggles & -invalid_toggles


@kernel
def find_last_record_boundary(
    data: ByteArray,
    start: int,
    stop: int,
    field_delimiter: int,
    record_delimiter: int,
    quoting: int,
    delimiter_bitmap: MutInt64Array,
) -> tuple[int, int, int]:
    """Finds the end of the last complete record in `data[start:stop]`, and fills `delimiter_bitmap`.

    Returns the end offset, the line count up to that offset, and an upper bound on the field count, or
    `(start, 0, 0)` if no record is complete. Sets bit i of `delimiter_bitmap[n]` if `data[start + 64 * n +
    i]` is an unquoted delimiter.
    """
    last_offset, last_record_ends, preceding_line_count, line_count, field_count, state = start, 0, 0, 0, 0, 0
    for offset in range(start, stop, 64):
        delimiters, line_ends, state = _find_delimiters(
            data, offset, start, stop, field_delimiter, record_delimiter, quoting, state
        )
        delimiter_bitmap[to_unsigned_index((offset - start) >> 6)] = delimiters
        if delimiters & line_ends:
            last_offset, last_record_ends, preceding_line_count = offset, delimiters & line_ends, line_count
        line_count += count_ones(line_ends)
        field_count += count_ones(delimiters)
    if not last_record_ends:
        return start, 0, 0
    trailing_byte_count = leading_zeros(last_record_ends)
    last_line_ends = equal_mask_64(data, last_offset, record_delimiter) << trailing_byte_count
    return (
        last_offset + 64 - trailing_byte_count,
        preceding_line_count + count_ones(last_line_ends),
        field_count,
    )


@kernel
def index_fields(
    data: ByteArray,
    start: int,
    stop: int,
    delimiter_bitmap: Int64Array,
    bitmap_start: int,
    line_count: int,
    record_delimiter: int,
    column_count: int,
    field_offsets: MutUInt32Array,
    record_offsets: MutUInt32Array,
    invalid_record_offsets: MutUInt32Array,
) -> tuple[int, int]:
    """Writes each delimiter's offset to `field_offsets`, and each record's first index to `record_offsets`.

    `delimiter_bitmap` comes from `find_last_record_boundary`, and begins at the byte `bitmap_start`. The
    record count is at most `line_count`. `field_offsets` needs 64 entries of padding.

    Field c of record r is between the delimiters `record_offsets[r] + c` and `record_offsets[r] + c + 1`.
    Blank records are skipped. Any other record without `column_count` fields is listed in
    `invalid_record_offsets` instead. Returns the counts of valid and invalid records.
    """
    field_offsets[0] = start - 1
    field_count, skipped_bits = 0, (start - bitmap_start) & 63
    for offset in range(start - skipped_bits, stop, 64):
        delimiters = delimiter_bitmap[to_unsigned_index((offset - bitmap_start) >> 6)]
        if offset < start:
            delimiters &= -1 << skipped_bits
        if stop - offset < 64:
            delimiters &= ~(-1 << (stop - offset))
        output_index = field_count
        field_count += count_ones(delimiters)
        # Writing six entries at a time, even past the last delimiter, avoids branches.
        while output_index < field_count:
            for unroll_index in range(1, 7):
                delimiter_offset = offset + trailing_zeros(delimiters)
                field_offsets[to_unsigned_index(output_index + unroll_index)] = delimiter_offset
                delimiters &= delimiters - 1
            output_index += 6
    if column_count > 1 and field_count == line_count * column_count:
        mismatch = 0
        for index in range(line_count):
            record_offsets[index] = index * column_count
        for index in range(line_count):
            record_end = field_offsets[to_unsigned_index((index + 1) * column_count)]
            mismatch |= to_int64(data[record_end]) ^ record_delimiter
        if not mismatch:
            return line_count, 0
    return _classify_records(
        data,
        field_offsets[: field_count + 1],
        record_delimiter,
        column_count,
        record_offsets,
        invalid_record_offsets,
    )


@inline
def _classify_records(
    data: ByteArray,
    field_offsets: UInt32Array,
    record_delimiter: int,
    column_count: int,
    record_offsets: MutUInt32Array,
    invalid_record_offsets: MutUInt32Array,
) -> tuple[int, int]:
    """Writes the `field_offsets` index of each non-blank record to one of the two output arrays.

    A record with `column_count` fields goes to `record_offsets`, and any other to `invalid_record_offsets`.
    Returns the valid and invalid record counts.
    """
    valid_count = invalid_count = record_offset = 0
    for index in range(1, len(field_offsets)):
        if data[field_offsets[index]] == record_delimiter:
            if index - record_offset == 1 and _is_blank(
                data,
                to_int64(field_offsets[record_offset]) + 1,
                to_int64(field_offsets[index]),
                column_count > 1,
            ):
                pass
            elif index - record_offset == column_count:
                record_offsets[valid_count] = record_offset
                valid_count += 1
            else:
                invalid_record_offsets[invalid_count] = record_offset
                invalid_count += 1
            record_offset = index
    return valid_count, invalid_count


@inline
def _is_blank(data: ByteArray, start: int, stop: int, allow_spaces: bool) -> bool:
    while start < stop and (
        data[start] == _RETURN or (allow_spaces and (data[start] == _SPACE or data[start] == _TAB))
    ):
        start += 1
    return start == stop
