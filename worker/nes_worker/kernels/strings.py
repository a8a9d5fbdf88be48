"""Kernels for string functions. A character is one byte and the UTF-8 continuation bytes after it.

An operand other than the first has either one value per row, or a single value for all rows.
"""

from __future__ import annotations

from nes_worker.kernels.intrinsics import load_word
from nes_worker.kernels.jit import (
    ByteArray,
    Int32Array,
    Int64Array,
    MutBoolArray,
    MutByteArray,
    MutInt32Array,
    inline,
    kernel,
)

_ANY_SEQUENCE, _ANY_CHARACTER = ord("%"), ord("_")


@inline
def _is_continuation_byte(data: ByteArray, offset: int) -> bool:
    return bool(data[offset] & 0xC0 == 0x80)


@inline
def _find_next_character(data: ByteArray, offset: int, end: int) -> int:
    offset += 1
    while offset < end and _is_continuation_byte(data, offset):
        offset += 1
    return offset


@inline
def _get_value_range(offsets: Int32Array, row: int) -> tuple[int, int]:
    index = row if len(offsets) > 2 else 0
    return offsets[index] + 0, offsets[index + 1] + 0


@inline
def _has_equal_bytes(
    left: ByteArray, left_offset: int, right: ByteArray, right_offset: int, size: int
) -> bool:
    equal_count = 0
    while equal_count < size and left[left_offset + equal_count] == right[right_offset + equal_count]:
        equal_count += 1
    return equal_count == size


@inline
def _append_value(
    data: ByteArray, start: int, end: int, row: int, output_offsets: MutInt32Array, output_data: MutByteArray
) -> None:
    offset_delta = output_offsets[row] - start
    for offset in range(start, end):
        output_data[offset_delta + offset] = data[offset]
    output_offsets[row + 1] = offset_delta + end


@kernel
def compare_to_constant(
    offsets: Int32Array, data: ByteArray, constant: ByteArray, size: int, is_equal: MutBoolArray
) -> None:
    """Sets `is_equal` for each value that equals `constant[:size]`. `constant` needs 8 bytes of padding."""
    mask = -1 if size >= 8 else (1 << 8 * size) - 1
    prefix = load_word(constant, 0) & mask
    for row in range(len(is_equal)):
        start = offsets[row]
        has_equal_length = offsets[row + 1] - start == size
        if start + 8 > len(data):
            is_equal[row] = has_equal_length and _has_equal_bytes(data, start, constant, 0, size)
            continue
        # Branchless, because the outcome is unpredictable.
        is_equal[row] = has_equal_length & (load_word(data, start) & mask == prefix)
        if size > 8 and is_equal[row]:
            is_equal[row] = _has_equal_bytes(data, start + 8, constant, 8, size - 8)


@inline
def _is_utf8(data: ByteArray, offset: int, end: int) -> bool:
    while offset < end:
        lead_byte = data[offset]
        size = _find_next_character(data, offset, end) - offset
        if size != (1 if lead_byte < 0x80 else 2 if lead_byte < 0xE0 else 3 if lead_byte < 0xF0 else 4):
            return False
        if size > 1:
            pair = lead_byte << 8 | data[offset + 1]
            is_overlong = pair < 0xC280 or 0xE080 <= pair < 0xE0A0 or 0xF080 <= pair < 0xF090
            if is_overlong or 0xEDA0 <= pair < 0xEE00 or pair >= 0xF490:  # surrogates, and past U+10FFFF
                return False
        offset += size
    return True


@kernel
def validate_utf8(offsets: Int32Array, data: ByteArray, is_utf8: MutBoolArray) -> None:
    for row in range(len(is_utf8)):
        start, end = _get_value_range(offsets, row)
        is_utf8[row] = _is_utf8(data, start, end)


@inline
def _is_like_match(
    data: ByteArray,
    offset: int,
    end: int,
    pattern: ByteArray,
    pattern_offset: int,
    pattern_end: int,
    escape: int,
) -> bool:
    """Returns whether `data[offset:end]` matches the LIKE pattern `pattern[pattern_offset:pattern_end]`.

    `escape` is the escape byte, or negative for none. A mismatch backtracks only to the most recent `%`, so
    no pattern takes exponential time.
    """
    backtrack_pattern_offset, backtrack_offset = -1, 0
    while offset < end:
        is_escaped = pattern_offset + 1 < pattern_end and pattern[pattern_offset] == escape
        if pattern_offset < pattern_end and not is_escaped and pattern[pattern_offset] == _ANY_SEQUENCE:
            pattern_offset += 1
            if pattern_offset == pattern_end:
                return True
            backtrack_pattern_offset, backtrack_offset = pattern_offset, offset
        elif pattern_offset < pattern_end and not is_escaped and pattern[pattern_offset] == _ANY_CHARACTER:
            pattern_offset, offset = pattern_offset + 1, _find_next_character(data, offset, end)
        elif pattern_offset < pattern_end and pattern[pattern_offset + is_escaped] == data[offset]:
            pattern_offset, offset = pattern_offset + is_escaped + 1, offset + 1
        elif backtrack_pattern_offset < 0:
            return False
        else:
            backtrack_offset = _find_next_character(data, backtrack_offset, end)
            pattern_offset, offset = backtrack_pattern_offset, backtrack_offset
    while (
        pattern_offset < pattern_end
        and pattern[pattern_offset] == _ANY_SEQUENCE
        and (escape != _ANY_SEQUENCE or pattern_offset + 1 == pattern_end)
    ):
        pattern_offset += 1
    return pattern_offset == pattern_end


@kernel
def match_like_pattern(
    offsets: Int32Array,
    data: ByteArray,
    pattern_offsets: Int32Array,
    patterns: ByteArray,
    escape: int,
    matches: MutBoolArray,
) -> None:
    for row in range(len(matches)):
        start, end = _get_value_range(offsets, row)
        pattern_start, pattern_end = _get_value_range(pattern_offsets, row)
        matches[row] = _is_like_match(data, start, end, patterns, pattern_start, pattern_end, escape)


@inline
def _is_in_character_set(
    data: ByteArray, start: int, end: int, characters: ByteArray, offset: int, set_end: int
) -> bool:
    while offset < set_end:
        character_end = _find_next_character(characters, offset, set_end)
        if character_end - offset == end - start and _has_equal_bytes(
            data, start, characters, offset, end - start
        ):
            return True
        offset = character_end
    return False


@kernel
def trim_strings(
    offsets: Int32Array,
    data: ByteArray,
    character_offsets: Int32Array,
    characters: ByteArray,
    trim_left: bool,
    trim_right: bool,
    output_offsets: MutInt32Array,
    output_data: MutByteArray,
) -> None:
    for row in range(len(offsets) - 1):
        start, end = _get_value_range(offsets, row)
        set_start, set_end = _get_value_range(character_offsets, row)
        while trim_left and start < end:
            character_end = _find_next_character(data, start, end)
            if not _is_in_character_set(data, start, character_end, characters, set_start, set_end):
                break
            start = character_end
        while trim_right and start < end:
            character_start = end - 1
            while character_start > start and _is_continuation_byte(data, character_start):
                character_start -= 1
            if not _is_in_character_set(data, character_start, end, characters, set_start, set_end):
                break
            end = character_start
        _append_value(data, start, end, row, output_offsets, output_data)


@inline
def _skip_characters(data: ByteArray, offset: int, end: int, count: int) -> int:
    while count > 0 and offset < end:
        offset, count = _find_next_character(data, offset, end), count - 1
    return offset


@inline
def _count_characters(data: ByteArray, offset: int, end: int) -> int:
    count = 0
    while offset < end:
        offset, count = _find_next_character(data, offset, end), count + 1
    return count


@kernel
def extract_substrings(
    offsets: Int32Array,
    data: ByteArray,
    positions: Int64Array,
    lengths: Int64Array,
    output_offsets: MutInt32Array,
    output_data: MutByteArray,
) -> None:
    """Copies a substring of each string in `offsets` and `data` to `output_offsets` and `output_data`.

    `positions` and `lengths` are in characters. A position is 1-based, or relative to the end if it is
    negative. A negative length selects the characters before the position.
    """
    for row in range(len(offsets) - 1):
        start, end = _get_value_range(offsets, row)
        position = positions[row if len(positions) > 1 else 0]
        length = lengths[row if len(lengths) > 1 else 0]
        start_index = position - 1 if position >= 0 else position + _count_characters(data, start, end)
        skip_count = max(min(start_index, start_index + length), 0)
        start = _skip_characters(data, start, end, skip_count)
        end = _skip_characters(data, start, end, max(start_index, start_index + length) - skip_count)
        _append_value(data, start, end, row, output_offsets, output_data)
