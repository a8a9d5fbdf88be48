"""Linear-probing hash tables that assign the ids 0, 1, 2... to distinct keys in insertion order.

A slot contains an id plus one, or zero if it is empty. The caller chooses `capacity` so that the load factor
is at most 0.5. A kernel stops at the first row that would exceed `capacity`, and returns that row's index.
"""

from __future__ import annotations

from nes_worker.kernels.intrinsics import (
    TILE_SIZE,
    allocate_tile,
    load_word,
    logical_shift_right,
    prefetch,
    to_int64,
    to_unsigned_index,
    wrapping_add,
    wrapping_multiply,
)
from nes_worker.kernels.jit import (
    BoolArray,
    ByteArray,
    Int32Array,
    Int64Array,
    Int64Matrix,
    MutByteArray,
    MutInt64Array,
    MutInt64Matrix,
    MutUInt32Array,
    UInt32Array,
    inline,
    kernel,
)

NOT_FOUND = 0xFFFFFFFF
"""The id of a key that is not in the table."""

LOOKUP_ONLY = -1
"""The `capacity` argument that disables insertion."""

_PREFETCH_DISTANCE = 32
"""The prefetch distance in rows."""
_PREFETCH_MIN_SLOT_COUNT = 1 << 16
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)


@inline
def _mix_hash(state: int, word: int) -> int:
    product = wrapping_multiply(state ^ word, _HASH_MULTIPLIER)
    return product ^ logical_shift_right(product, 29)


@inline
def _finalize_hash(state: int) -> int:
    return logical_shift_right(wrapping_multiply(state, _HASH_MULTIPLIER), 32)


@kernel
def encode_nulls(
    valid: BoolArray, null_bit: int, key_values: MutInt64Array, null_masks: MutInt64Array
) -> None:
    """Zeroes `key_values` and sets `null_bit` in `null_masks` for each row where `valid` is false."""
    for row in range(len(valid)):
        key_values[row] &= -to_int64(valid[row])
        null_masks[row] |= 0 if valid[row] else null_bit


@kernel
def hash_keys(input_keys: Int64Matrix, hashes: MutInt64Array) -> None:
    """Writes the hash of the key `input_keys[:, row]` to `hashes[row]`."""
    for row in range(len(hashes)):
        hashes[row] = _mix_hash(0, input_keys[0, row])
    for key_column in range(1, len(input_keys)):
        for row in range(len(hashes)):
            hashes[row] = _mix_hash(hashes[row], input_keys[key_column, row])
    for row in range(len(hashes)):
        hashes[row] = _finalize_hash(hashes[row])


@kernel
def rebuild_slots(hashes: Int64Array, slots: MutUInt32Array) -> None:
    """Inserts the ids 0, 1, 2... with the given `hashes` into the empty array `slots`."""
    mask = (len(slots) - 1) & NOT_FOUND
    for entry_id in range(len(hashes)):
        prefetch(slots, hashes[min(entry_id + _PREFETCH_DISTANCE, len(hashes) - 1)] & mask)
        slot = hashes[entry_id] & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = entry_id + 1


@kernel
def get_or_insert_keys(
    input_keys: Int64Matrix,
    hashes: Int64Array,
    start_row: int,
    slots: MutUInt32Array,
    stored_keys: MutInt64Matrix,
    entry_count: int,
    capacity: int,
    ids: MutUInt32Array,
) -> tuple[int, int]:
    """Writes the id of the key `input_keys[:, row]` to `ids[row]`, for each row starting at `start_row`.

    A new key is appended to `stored_keys` as a row, or gets `NOT_FOUND` if `capacity` is `LOOKUP_ONLY`.
    Returns the index of the first unprocessed row, and the new `entry_count`.
    """
    # A constant key width makes LLVM specialize the loop and unroll the comparison.
    if len(input_keys) == 2:
        return _get_or_insert_keys(
            2, input_keys, hashes, start_row, slots, stored_keys, entry_count, capacity, ids
        )
    if len(input_keys) == 3:
        return _get_or_insert_keys(
            3, input_keys, hashes, start_row, slots, stored_keys, entry_count, capacity, ids
        )
    return _get_or_insert_keys(
        len(input_keys), input_keys, hashes, start_row, slots, stored_keys, entry_count, capacity, ids
    )


@inline
def _get_or_insert_keys(
    key_width: int,
    input_keys: Int64Matrix,
    hashes: Int64Array,
    start_row: int,
    slots: MutUInt32Array,
    stored_keys: MutInt64Matrix,
    entry_count: int,
    capacity: int,
    ids: MutUInt32Array,
) -> tuple[int, int]:
    mask, row_count = (len(slots) - 1) & NOT_FOUND, len(ids)
    prefetch_stop = row_count - 2 * _PREFETCH_DISTANCE if len(slots) > _PREFETCH_MIN_SLOT_COUNT else 0
    for row in range(max(start_row, 0), row_count):
        if row < prefetch_stop:
            prefetch(slots, hashes[row + 2 * _PREFETCH_DISTANCE] & mask)
            prefetch(stored_keys, (to_int64(slots[hashes[row + _PREFETCH_DISTANCE] & mask]) - 1) * key_width)
        slot = hashes[row] & mask
        while True:
            entry_id = (to_int64(slots[slot]) - 1) & NOT_FOUND
            if entry_id == NOT_FOUND:
                break
            difference = 0
            for key_column in range(key_width):
                difference |= stored_keys[entry_id, key_column] ^ input_keys[key_column, row]
            if not difference:
                break
            slot = (slot + 1) & mask
        if entry_id == NOT_FOUND and capacity >= 0:
            if entry_count == capacity:
                return row, entry_count
            for key_column in range(key_width):
                stored_keys[entry_count, key_column] = input_keys[key_column, row]
            entry_id = entry_count
            slots[slot] = entry_count = entry_count + 1
        ids[row] = entry_id
    return row_count, entry_count


@inline
def _load_prefix_and_suffix(data: ByteArray, start: int, stop: int) -> tuple[int, int]:
    """Returns the first and the last eight bytes of `data[start:stop]` as two words.

    For a string shorter than eight bytes, both words contain the whole string. No read is outside `data`.
    """
    if stop >= 8:
        prefix_offset, half_shift = min(start, stop - 8), 32 - 4 * min(stop - start, 8)
        prefix, suffix = load_word(data, prefix_offset), load_word(data, stop - 8)
        # Two shifts, because a single shift by 64 bits is undefined.
        prefix = logical_shift_right(logical_shift_right(prefix, half_shift), half_shift)
        suffix = logical_shift_right(logical_shift_right(suffix, half_shift), half_shift)
        return prefix, suffix
    word = 0
    for offset in range(start, stop):
        word |= to_int64(data[offset]) << 8 * (offset - start)
    return word, word


_PREFIX, _SUFFIX, _LENGTH, _START = range(4)
STRING_HEADER_SIZE = 4
"""The number of int64 words in a string's header: prefix, suffix, length and start offset.

The prefix, suffix and length decide most comparisons without reading the string data.
"""


@inline
def _hash_strings(
    offsets: Int32Array,
    data: ByteArray,
    prefixes: MutInt64Array,
    suffixes: MutInt64Array,
    hashes: MutInt64Array,
) -> None:
    for row in range(len(offsets) - 1):
        start, stop = to_int64(offsets[row]), to_int64(offsets[row + 1])
        prefixes[row], suffixes[row] = prefix, suffix = _load_prefix_and_suffix(data, start, stop)
        state = wrapping_add(wrapping_multiply(prefix, _HASH_MULTIPLIER), stop - start)
        for offset in range(start + 8, stop - 8, 8):
            state = _mix_hash(state, load_word(data, offset))
        hashes[row] = _finalize_hash(_mix_hash(state, suffix))


@inline
def _prefetch_strings(
    hashes: Int64Array, slots: UInt32Array, stored_data: ByteArray, headers: Int64Array
) -> None:
    """Prefetches the entries of `slots`, `headers` and `stored_data` that a lookup of `hashes` reads.

    Each loop reads the array that the previous loop prefetched.
    """
    mask = (len(slots) - 1) & NOT_FOUND
    for row in range(len(hashes)):
        prefetch(slots, hashes[row] & mask)
    for row in range(len(hashes)):
        prefetch(headers, STRING_HEADER_SIZE * (to_int64(slots[hashes[row] & mask]) - 1))
    for row in range(len(hashes)):
        entry_id = max(to_int64(slots[hashes[row] & mask]) - 1, 0)
        prefetch(stored_data, headers[to_unsigned_index(STRING_HEADER_SIZE * entry_id + _START)] + 16)


@inline
def _has_equal_middle_bytes(
    left: ByteArray, left_start: int, right: ByteArray, right_start: int, length: int
) -> bool:
    """Returns whether the strings of `length` bytes at `left[left_start]` and `right[right_start]` are equal.

    The caller must have verified that their first and last eight bytes are equal.
    """
    offset = 8
    while offset < length - 8 and load_word(left, left_start + offset) == load_word(
        right, right_start + offset
    ):
        offset += 8
    return offset >= length - 8


@kernel
def get_or_insert_strings(
    offsets: Int32Array,
    data: ByteArray,
    start_row: int,
    slots: MutUInt32Array,
    stored_data: MutByteArray,
    headers: MutInt64Array,
    stored_hashes: MutInt64Array,
    stored_offsets: MutInt64Array,
    entry_count: int,
    capacity: int,
    ids: MutInt64Array,
) -> tuple[int, int]:
    """Writes the id of each string in `offsets` and `data` to `ids`, and inserts new strings.

    `start_row`, `capacity` and the return value are as in `get_or_insert_keys`. The string with id n is
    `stored_data[stored_offsets[n] : stored_offsets[n + 1]]`. `stored_data` must have enough free space for
    all input strings.
    """
    mask = (len(slots) - 1) & NOT_FOUND
    prefixes = allocate_tile()
    suffixes = allocate_tile()
    hashes = allocate_tile()
    for tile_start in range(max(start_row, 0), len(ids), TILE_SIZE):
        tile_offsets = offsets[tile_start : tile_start + TILE_SIZE + 1]
        tile_ids = ids[tile_start : tile_start + TILE_SIZE]
        _hash_strings(tile_offsets, data, prefixes, suffixes, hashes)
        if len(slots) > _PREFETCH_MIN_SLOT_COUNT >> 2:
            _prefetch_strings(hashes[: len(tile_ids)], slots, stored_data, headers)
        for row in range(len(tile_ids)):
            start, slot = to_int64(tile_offsets[row]), hashes[row] & mask
            length = tile_offsets[row + 1] - start
            while slots[slot]:
                header_offset = STRING_HEADER_SIZE * ((to_int64(slots[slot]) - 1) & NOT_FOUND)
                difference = headers[header_offset + _PREFIX] ^ prefixes[row]
                difference |= headers[header_offset + _SUFFIX] ^ suffixes[row]
                has_equal_header = not difference | (headers[header_offset + _LENGTH] ^ length)
                if has_equal_header and _has_equal_middle_bytes(
                    data, start, stored_data, headers[header_offset + _START], length
                ):
                    break
                slot = (slot + 1) & mask
            entry_id = (to_int64(slots[slot]) - 1) & NOT_FOUND
            if entry_id == NOT_FOUND and capacity >= 0:
                if entry_count == capacity:
                    return tile_start + row, entry_count
                header_offset, data_offset = STRING_HEADER_SIZE * entry_count, stored_offsets[entry_count]
                headers[header_offset + _PREFIX] = prefixes[row]
                headers[header_offset + _SUFFIX] = suffixes[row]
                headers[header_offset + _LENGTH], headers[header_offset + _START] = length, data_offset
                _copy_unpadded_bytes(stored_data[data_offset : data_offset + length], data[start:])
                stored_hashes[entry_count] = hashes[row]
                stored_offsets[entry_count + 1] = data_offset + length
                entry_id = entry_count
                slots[slot] = entry_count = entry_count + 1
            tile_ids[row] = entry_id
    return len(ids), entry_count


@inline
def _copy_unpadded_bytes(target: MutByteArray, source: ByteArray) -> None:
    for offset in range(len(target)):
        target[offset] = source[offset]
