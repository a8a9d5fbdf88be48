"""Hash tables that map distinct keys to dense ids, for grouping and for joining.

A key consists of a window start (or a pane start) and any number of columns. Each column is normalized to one
int64: a number by its bits, and a string by its id in a `StringDictionary`. After the first NULL, every key
is extended by one int64, a bitmask of its NULL columns.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nes_core.types import DataType
from nes_worker.arrow import (
    NUMPY_TYPES,
    Mask,
    check_string_bytes,
    get_string_buffers,
    get_string_bytes,
    get_validity,
    get_values,
    to_arrow,
)
from nes_worker.kernels.hash_table import (
    LOOKUP_ONLY,
    STRING_HEADER_SIZE,
    encode_nulls,
    get_or_insert_keys,
    get_or_insert_strings,
    hash_keys,
    rebuild_slots,
)
from nes_worker.kernels.jit import Int64Array, Int64Matrix, UInt32Array
from nes_worker.row_sizes import RowSizes
from nes_worker.state.arrays import grow_array

_SLOTS_PER_KEY = 4
"""The inverse of the maximum load factor. Collisions must be rare, as each costs a mispredicted branch."""
_FIXED_WIDTH_DTYPES = {**NUMPY_TYPES, DataType.BOOLEAN: np.dtype(np.bool_)}


class StringDictionary:
    """Assigns consecutive ids to distinct strings in insertion order. It ignores validity bitmaps."""

    def __init__(self, capacity: int) -> None:
        """Allocates space for `capacity` strings, which must be a power of two."""
        self.entry_count = 0
        self._slots = np.zeros(capacity * _SLOTS_PER_KEY, np.uint32)
        self._headers = np.zeros(capacity * STRING_HEADER_SIZE, np.int64)
        self._hashes = np.empty(capacity, np.int64)
        self._offsets = np.zeros(capacity + 1, np.int64)
        self._data = np.empty(0, np.uint8)

    @property
    def nbytes(self) -> int:
        entry_bytes = (2 + STRING_HEADER_SIZE) * self._hashes.nbytes
        return self._slots.nbytes + entry_bytes + int(self._offsets[self.entry_count])

    def encode_strings(self, strings: pa.Array, ids: Int64Array, insert: bool) -> None:
        """Writes the id of each element of `strings` to `ids`.

        An unknown string is assigned the next id if `insert` is true, and `NOT_FOUND` otherwise.
        """
        offsets, data = get_string_buffers(strings)
        used_bytes, input_bytes = int(self._offsets[self.entry_count]), get_string_bytes(offsets)
        if insert and used_bytes + input_bytes > len(self._data):
            used_data, self._data = self._data[:used_bytes], np.empty(2 * used_bytes + input_bytes, np.uint8)
            self._data[:used_bytes] = used_data
        row = 0
        while True:
            storage = self._slots, self._data, self._headers, self._hashes, self._offsets
            capacity = len(self._hashes) if insert else LOOKUP_ONLY
            row, self.entry_count = get_or_insert_strings(
                offsets, data, row, *storage, self.entry_count, capacity, ids
            )
            if row == len(ids):
                return
            self._grow_capacity(4 * capacity)

    def decode_ids(self, ids: Int64Array, valid: Mask | None) -> pa.Array:
        """Returns the string for each of `ids`, or NULL where the optional mask `valid` is false."""
        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self._data)]
        dictionary = pa.Array.from_buffers(pa.large_binary(), self.entry_count, buffers)
        strings = dictionary.take(to_arrow(ids, valid))
        check_string_bytes(strings.buffers()[2].size)
        return strings.cast(pa.binary())

    def get_lengths(self, ids: Int64Array) -> Int64Array:
        return self._offsets[1:].take(ids) - self._offsets.take(ids)

    def _grow_capacity(self, capacity: int) -> None:
        self._slots = _build_slots(self._hashes, capacity)
        self._headers = grow_array(self._headers, capacity * STRING_HEADER_SIZE)
        self._hashes = grow_array(self._hashes, capacity)
        self._offsets = grow_array(self._offsets, capacity + 1)


class GroupHashTable:
    """Assigns consecutive group ids to distinct keys in insertion order.

    Keys compare as in GROUP BY: NULL equals NULL, 0.0 equals -0.0, and all NaNs are equal.
    """

    def __init__(self, key_types: Sequence[DataType], expected_group_count: int = 0) -> None:
        capacity = 1 << max(6, (expected_group_count - 1).bit_length())
        self.key_types = key_types
        self.group_count = 0
        self._dictionaries = {
            index: StringDictionary(min(capacity, 1024))
            for index, data_type in enumerate(key_types)
            if data_type.is_string
        }
        self._keys = np.empty((capacity, 1 + len(key_types)), np.int64)
        self._slots = np.zeros(capacity * _SLOTS_PER_KEY, np.uint32)

    @property
    def capacity(self) -> int:
        """The maximum number of groups that the table can store without resizing."""
        return len(self._keys)

    @property
    def nbytes(self) -> int:
        dictionary_bytes = sum(dictionary.nbytes for dictionary in self._dictionaries.values())
        return self._keys[: self.group_count].nbytes + self._slots.nbytes + dictionary_bytes

    @property
    def window_starts(self) -> Int64Array:
        """The window start of each group, indexed by group id."""
        return self._keys[: self.group_count, 0]

    def get_or_insert_ids(
        self, window_starts: Int64Array, key_columns: Sequence[pa.Array], insert: bool = True
    ) -> UInt32Array:
        """Returns the group id of each row of `window_starts` and `key_columns`.

        An unknown key is assigned the next id if `insert` is true, and `NOT_FOUND` otherwise.
        """
        keys = self._normalize_keys(window_starts, key_columns, insert)
        hashes, group_ids, row = _compute_hashes(keys), np.empty(keys.shape[1], np.uint32), 0
        while True:
            capacity = self.capacity if insert else LOOKUP_ONLY
            row, self.group_count = get_or_insert_keys(
                keys, hashes, row, self._slots, self._keys, self.group_count, capacity, group_ids
            )
            if row == len(group_ids):
                return group_ids
            self._keys = grow_array(self._keys, capacity * (4 if capacity < 1 << 18 else 2))
            self._rehash_keys()

    def get_key_columns(self, group_ids: Int64Array) -> list[pa.Array]:
        """Returns the key columns of the groups `group_ids`."""
        return [self._decode_key_column(index, group_ids) for index in range(len(self.key_types))]

    def measure_keys(self, group_ids: Int64Array) -> RowSizes:
        """Returns the size in bytes of each row that `get_key_columns(group_ids)` would return."""
        sizes = RowSizes(len(group_ids), self._keys.itemsize * len(self.key_types))
        for index, dictionary in self._dictionaries.items():
            sizes += RowSizes(len(group_ids), 0, dictionary.get_lengths(self._keys[:, 1 + index][group_ids]))
        return sizes

    @property
    def _has_null_mask(self) -> bool:
        return bool(self._keys.shape[1] > 1 + len(self.key_types))

    def _rehash_keys(self) -> None:
        keys = np.ascontiguousarray(self._keys[: self.group_count].T)
        self._slots = _build_slots(_compute_hashes(keys), self.capacity)

    def _normalize_keys(
        self, window_starts: Int64Array, key_columns: Sequence[pa.Array], insert: bool
    ) -> Int64Matrix:
        """Returns a matrix whose column i normalizes row i of `window_starts` and `key_columns`.

        If `insert` is true, unknown strings are added to their `StringDictionary`.
        """
        if not self._has_null_mask and any(column.null_count for column in key_columns):
            self._keys = grow_array(self._keys, 2 + len(self.key_types), axis=1)
            self._rehash_keys()
        keys = np.empty((self._keys.shape[1], len(window_starts)), np.int64)
        keys[0] = window_starts
        if self._has_null_mask:
            keys[-1] = 0
        for index, column in enumerate(key_columns):
            normalized = keys[1 + index]
            if index in self._dictionaries:
                self._dictionaries[index].encode_strings(column, normalized, insert)
            elif self.key_types[index].is_float:
                values = get_values(column)
                normalized.view(np.float64)[:] = np.where(np.isnan(values), np.nan, values + 0.0)
            else:
                normalized[:] = get_values(column)
            if (valid := get_validity(column)) is not None:
                encode_nulls(valid, 1 << index, normalized, keys[-1])
        return keys

    def _decode_key_column(self, index: int, group_ids: Int64Array) -> pa.Array:
        normalized, data_type = self._keys[:, 1 + index][group_ids], self.key_types[index]
        valid = self._keys[:, -1][group_ids] >> index & 1 == 0 if self._has_null_mask else None
        if data_type.is_string:
            return self._dictionaries[index].decode_ids(normalized, valid)
        values = normalized.view(np.float64) if data_type.is_float else normalized
        return to_arrow(values.astype(_FIXED_WIDTH_DTYPES[data_type], copy=False), valid)


def _build_slots(hashes: Int64Array, capacity: int) -> UInt32Array:
    """Returns a slot array sized for `capacity` entries, with entry i inserted under `hashes[i]`."""
    slots = np.zeros(capacity * _SLOTS_PER_KEY, np.uint32)
    rebuild_slots(hashes, slots)
    return slots


def _compute_hashes(keys: Int64Matrix) -> Int64Array:
    hashes = np.empty(keys.shape[1], np.int64)
    hash_keys(keys, hashes)
    return hashes
