"""Combines closed panes into overlapping windows, at a cost proportional to the output.

This is the Two-Stacks algorithm for sliding-window aggregation, run for all keys at once. One queue holds an
entry per pane and key, in pane order. The current window covers the entries [FRONT, BACK), in two stacks:

- The front stack, [FRONT, PIVOT). Each entry holds a suffix aggregate: its own state merged with all later
  entries of its key in that stack. FRONT_ENTRY refers to each key's first entry, and NEXT_ENTRY links them.
- The back stack, [PIVOT, BACK). Its entries are also merged into one back aggregate per key.

A window's result is therefore one merge per key, and no state is ever subtracted. When the front stack is
empty, the stacks are flipped: PIVOT moves to BACK, and the entries before it become suffix aggregates.

FRONT_ENTRY and NEXT_ENTRY hold an entry index plus one, or zero for none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nes_core.types import DataType
from nes_core.windows import Window
from nes_worker.kernels.accumulators import accumulate_states
from nes_worker.kernels.two_stacks import (
    ACTIVE_KEY_COUNT,
    BACK,
    FRONT,
    FRONT_ENTRY,
    IS_ACTIVE,
    KEY_ID,
    NEXT_ENTRY,
    PANE_COUNT,
    PANE_START,
    PIVOT,
    WINDOW_INDEX,
    slide_windows,
)
from nes_worker.operators.aggregate.accumulators import Accumulators
from nes_worker.operators.aggregate.panes import PartialAggregates, split_groups
from nes_worker.row_sizes import MAX_OUTPUT_ROWS
from nes_worker.state import StateSnapshot
from nes_worker.state.arrays import grow_array
from nes_worker.state.hash_table import GroupHashTable

_KEY_EVICTION_MARGIN = 1 << 16
"""Eviction starts when the inactive key count exceeds the active key count by more than this margin."""


class TwoStacksAggregator:
    """Stores the closed panes of open sliding windows, and merges them into window results.

    `kernels.two_stacks` describes the layout of the arrays.
    """

    def __init__(self, window: Window, key_types: Sequence[DataType], accumulators: Accumulators) -> None:
        self._window = window
        self._accumulators = accumulators
        self._merge_steps = accumulators.merge_steps
        self._key_table = GroupHashTable(key_types)
        self._entry_count = 0
        self._entries = np.zeros((3, 0), np.int64)
        self._entry_states = np.zeros((accumulators.state_column_count, 0), np.int64)
        self._key_metadata = np.zeros((3, 0), np.int64)
        self._back_aggregates = np.zeros((accumulators.state_column_count, 0), np.int64)
        self._active_keys = np.zeros(0, np.int64)
        self._cursor = np.zeros(5, np.int64)

    @property
    def nbytes(self) -> int:
        arrays = (
            self._entries[:, : self._entry_count],
            self._entry_states[:, : self._entry_count],
            self._key_metadata,
            self._back_aggregates,
            self._active_keys,
        )
        return self._key_table.nbytes + sum(array.nbytes for array in arrays)

    def fire_windows(
        self, closed_panes: Iterable[PartialAggregates], stop_window: int
    ) -> Iterator[PartialAggregates]:
        """Appends `closed_panes`, and yields the states of the unfired windows before index `stop_window`.

        `closed_panes` must be in pane order. In each yielded batch, `pane_starts` contains the window starts.
        """
        # Eviction retains only the keys of the current window, so it must run before `_append_entries`.
        if self._key_table.group_count > 2 * self._cursor[ACTIVE_KEY_COUNT] + _KEY_EVICTION_MARGIN:
            self._evict_inactive_keys()
        for partials in closed_panes:
            self._append_entries(partials)
        max_windows_per_pane = -(-self._window.size // self._window.slide)
        max_row_count = (self._entry_count - int(self._cursor[FRONT])) * max_windows_per_pane
        capacity = min(MAX_OUTPUT_ROWS, max_row_count + int(self._cursor[ACTIVE_KEY_COUNT]))
        while capacity:
            window_starts, key_ids = np.empty((2, capacity), np.int64)
            states = np.zeros((len(self._entry_states), capacity), np.int64)
            row_count, required_capacity = slide_windows(
                self._merge_steps, self._window.size, self._window.slide, stop_window,
                self._entries, self._entry_states, self._entry_count,
                self._key_metadata, self._back_aggregates, self._active_keys, self._cursor,
                window_starts, key_ids, states,
            )  # fmt: skip
            for row_range in split_groups(self._key_table, key_ids[:row_count], len(states)):
                key_columns = self._key_table.get_key_columns(key_ids[row_range])
                yield PartialAggregates(
                    window_starts[row_range], key_columns, states[:, row_range], self._merge_steps
                )
            capacity = required_capacity and max(required_capacity, MAX_OUTPUT_ROWS)

    def snapshot_state(self) -> StateSnapshot:
        """Returns the cursor and the entries starting at `FRONT`.

        `restore_state` derives the entry links, key metadata and back aggregates from this snapshot.
        """
        window_index, front, pivot, back, _ = self._cursor.tolist()
        pane_starts, key_ids, _ = self._entries[:, front : self._entry_count].copy()
        states = self._entry_states[:, front : self._entry_count].copy()
        entries = PartialAggregates(
            pane_starts, self._key_table.get_key_columns(key_ids), states, self._merge_steps
        )
        return {
            "cells": entries.to_snapshot(),
            "window": window_index,
            "pivot": pivot - front,
            "newest": back - front,
        }

    def restore_state(self, snapshot: StateSnapshot) -> None:
        entries = PartialAggregates.from_snapshot(
            snapshot["cells"], self._key_table.key_types, self._accumulators
        )
        pivot, back = snapshot["pivot"], snapshot["newest"]
        if not 0 <= pivot <= back <= len(entries):
            raise ValueError(
                f"the sliding window state has pivot {pivot} and end {back}; "
                f"expected 0 <= pivot <= end <= {len(entries)}"
            )
        self._append_entries(entries)
        key_ids = self._entries[KEY_ID, :back]

        front_by_key = key_ids[:pivot].argsort(kind="stable")
        has_predecessor = np.diff(key_ids[front_by_key], prepend=-1) == 0
        predecessors = front_by_key[np.flatnonzero(has_predecessor) - 1]
        self._entries[NEXT_ENTRY, predecessors] = front_by_key[has_predecessor] + 1
        first_entries = front_by_key[~has_predecessor]
        self._key_metadata[FRONT_ENTRY, key_ids[first_entries]] = first_entries + 1

        back_states = np.ascontiguousarray(self._entry_states[:, pivot:back])
        accumulate_states(
            self._merge_steps, key_ids[pivot:].astype(np.uint32), back_states, self._back_aggregates
        )

        active_keys, pane_counts = np.unique(key_ids, return_counts=True)
        self._key_metadata[PANE_COUNT, active_keys] = pane_counts
        self._key_metadata[IS_ACTIVE, active_keys] = 1
        self._active_keys[: len(active_keys)] = active_keys
        self._cursor[[WINDOW_INDEX, PIVOT, BACK, ACTIVE_KEY_COUNT]] = (
            snapshot["window"],
            pivot,
            back,
            len(active_keys),
        )

    def _append_entries(self, partials: PartialAggregates) -> None:
        new_count = len(partials)
        if self._entry_count + new_count > self._entries.shape[1]:
            self._reserve_entries(new_count)
        new_entries = slice(self._entry_count, self._entry_count + new_count)
        self._entries[PANE_START, new_entries] = partials.pane_starts
        self._entries[KEY_ID, new_entries] = self._key_table.get_or_insert_ids(
            np.zeros(new_count, np.int64), partials.key_columns
        )
        self._entry_states[:, new_entries] = partials.states
        self._entry_count = new_entries.stop
        if len(self._active_keys) < self._key_table.group_count:
            capacity = self._key_table.capacity
            self._key_metadata = grow_array(self._key_metadata, capacity, axis=1)
            self._back_aggregates = grow_array(self._back_aggregates, capacity, axis=1)
            self._active_keys = grow_array(self._active_keys, capacity)

    def _reserve_entries(self, new_count: int) -> None:
        """Reallocates the queue for `new_count` more entries, and drops the entries before `FRONT`."""
        front = int(self._cursor[FRONT])
        retained, capacity = slice(front, self._entry_count), 2 * (self._entry_count - front + new_count)
        self._entries = grow_array(self._entries[:, retained], capacity, axis=1)
        self._entry_states = grow_array(self._entry_states[:, retained], capacity, axis=1)
        self._entry_count -= front
        self._cursor[FRONT : BACK + 1] -= front
        for entry_links in self._entries[NEXT_ENTRY], self._key_metadata[FRONT_ENTRY]:
            np.maximum(entry_links - front, 0, out=entry_links)

    def _evict_inactive_keys(self) -> None:
        """Rebuilds the key table with only the active keys, and updates all stored key ids."""
        active_keys = self._active_keys[: self._cursor[ACTIVE_KEY_COUNT]]
        new_ids = np.zeros(self._key_table.group_count, np.int64)
        key_columns = self._key_table.get_key_columns(active_keys)
        self._key_table = GroupHashTable(self._key_table.key_types, len(active_keys))
        new_ids[active_keys] = self._key_table.get_or_insert_ids(
            np.zeros(len(active_keys), np.int64), key_columns
        )
        self._entries[KEY_ID, : self._entry_count] = new_ids[self._entries[KEY_ID, : self._entry_count]]
        self._key_metadata = self._key_metadata.take(active_keys, axis=1)
        self._back_aggregates = self._back_aggregates.take(active_keys, axis=1)
        self._active_keys = np.arange(len(active_keys))
