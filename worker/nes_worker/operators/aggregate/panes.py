"""Stores aggregate states by pane and key. A pane is the interval between consecutive window boundaries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nes_core.types import DataType
from nes_worker.arrow import ARROW_TYPES, get_values, to_arrow
from nes_worker.batch import take_values
from nes_worker.event_time import Timestamps
from nes_worker.kernels.accumulators import accumulate_states
from nes_worker.kernels.jit import Int64Array, Int64Matrix, UInt32Array
from nes_worker.operators.aggregate.accumulators import Accumulators
from nes_worker.row_sizes import MAX_OUTPUT_ROWS, RowSizes
from nes_worker.state.arrays import grow_array
from nes_worker.state.hash_table import GroupHashTable


@dataclass(frozen=True, slots=True)
class PartialAggregates:
    """A batch of aggregate states, each for one pane and key. An input row is the state of a one-row group.

    `accumulator_steps` merge `states` into complete states, which have every state column.
    """

    pane_starts: Timestamps
    key_columns: Sequence[pa.Array]
    states: Int64Matrix
    accumulator_steps: Int64Matrix

    def __len__(self) -> int:
        return len(self.pane_starts)

    def take_rows(self, indices: Int64Array) -> PartialAggregates:
        key_columns = [take_values(column, indices) for column in self.key_columns]
        return PartialAggregates(
            self.pane_starts.take(indices),
            key_columns,
            self.states.take(indices, axis=1),
            self.accumulator_steps,
        )

    def to_snapshot(self) -> pa.RecordBatch:
        """Returns a record batch with the checkpoint columns `pane`, `key<index>` and `lane<index>`.

        `states` must be complete, with every state column.
        """
        key_columns = {f"key{index}": column for index, column in enumerate(self.key_columns)}
        state_columns = {f"lane{index}": to_arrow(column) for index, column in enumerate(self.states)}
        return pa.record_batch({"pane": to_arrow(self.pane_starts), **key_columns, **state_columns})

    @staticmethod
    def from_snapshot(
        snapshot: pa.RecordBatch, key_types: Sequence[DataType], accumulators: Accumulators
    ) -> PartialAggregates:
        key_columns = [
            snapshot.column(f"key{index}").cast(ARROW_TYPES[data_type])
            for index, data_type in enumerate(key_types)
        ]
        names = ["pane", *(f"lane{index}" for index in range(accumulators.state_column_count))]
        columns = np.array([get_values(snapshot.column(name)) for name in names], np.int64)
        return PartialAggregates(columns[0], key_columns, columns[1:], accumulators.merge_steps)


def split_groups(groups: GroupHashTable, group_ids: Int64Array, state_column_count: int) -> Iterator[slice]:
    """Returns consecutive slices of `group_ids`, so that the output can be processed in parallel.

    The keys in `groups` and the `state_column_count` state columns of each slice fit in one batch.
    """
    state_sizes = RowSizes(len(group_ids), state_column_count * group_ids.itemsize)
    return (groups.measure_keys(group_ids) + state_sizes).split_rows(MAX_OUTPUT_ROWS)


class PaneTable:
    """A hash table with one complete state per pane and key."""

    def __init__(
        self, key_types: Sequence[DataType], accumulators: Accumulators, expected_group_count: int = 0
    ) -> None:
        self._key_types = key_types
        self._accumulators = accumulators
        self._reset_storage(expected_group_count)

    def _reset_storage(self, expected_group_count: int) -> None:
        self._groups = GroupHashTable(self._key_types, expected_group_count)
        self._states = np.zeros((self._accumulators.state_column_count, self._groups.capacity), np.int64)
        self._removed_before = 0
        self._removed_count = 0

    def __len__(self) -> int:
        return self._groups.group_count - self._removed_count

    @property
    def nbytes(self) -> int:
        return self._groups.nbytes + self._states[:, : self._groups.group_count].nbytes

    def merge_partials(self, partials: PartialAggregates) -> UInt32Array:
        """Merges `partials` into the table, and returns the group id of each row.

        No row of `partials` may belong to a pane that `remove_panes_before` has removed.
        """
        group_ids = self._groups.get_or_insert_ids(partials.pane_starts, partials.key_columns)
        if self._states.shape[1] < self._groups.capacity:
            self._states = grow_array(self._states, self._groups.capacity, axis=1)
        accumulate_states(partials.accumulator_steps, group_ids, partials.states, self._states)
        return group_ids

    def read_all_groups(self) -> PartialAggregates:
        """Returns the states of all groups in insertion order."""
        group_ids = np.flatnonzero(self._groups.window_starts >= self._removed_before)
        return self._gather_groups(self._groups, self._states, group_ids)

    def read_batches(self, group_ids: Int64Array) -> Iterator[PartialAggregates]:
        """Returns the states of `group_ids` in lazy batches, which remain valid if the table is rebuilt."""
        groups, states = self._groups, self._states
        return (
            self._gather_groups(groups, states, group_ids[id_range])
            for id_range in split_groups(groups, group_ids, len(states))
        )

    def remove_panes_before(self, timestamp: int) -> Iterator[PartialAggregates]:
        """Removes the panes that start before `timestamp`, and returns their states in pane order."""
        pane_starts = self._groups.window_starts
        is_closed = pane_starts < timestamp
        group_ids = np.flatnonzero(
            is_closed & (pane_starts >= self._removed_before) if self._removed_count else is_closed
        )
        removed_starts = pane_starts[group_ids]
        if (removed_starts[:-1] > removed_starts[1:]).any():
            group_ids = group_ids.take(removed_starts.argsort(kind="stable"))
        removed_batches = self.read_batches(group_ids)
        self._removed_before = timestamp
        self._removed_count += len(group_ids)
        # Rebuilding only once half of the groups are removed keeps the cost proportional to the output.
        if len(group_ids) and self._removed_count >= len(self):
            remaining_batches = self.read_batches(np.flatnonzero(~is_closed))
            self._reset_storage(self._groups.group_count)
            for partials in remaining_batches:
                self.merge_partials(partials)
        return removed_batches

    def _gather_groups(
        self, groups: GroupHashTable, states: Int64Matrix, group_ids: Int64Array
    ) -> PartialAggregates:
        return PartialAggregates(
            groups.window_starts[group_ids],
            groups.get_key_columns(group_ids),
            states.take(group_ids, axis=1),
            self._accumulators.merge_steps,
        )
