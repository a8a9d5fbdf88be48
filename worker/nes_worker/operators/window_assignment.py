"""Assigns buffered rows to the windows that fire, in groups of windows whose size is bounded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nes_core.caching import cached_property
from nes_core.windows import Window
from nes_worker.batch import Batch, SelectedBatch
from nes_worker.event_time import Timestamps
from nes_worker.kernels.jit import Int64Array
from nes_worker.kernels.window_assignment import assign_windows
from nes_worker.row_sizes import MAX_STEP_ROWS, RowSizes
from nes_worker.state.row_buffer import (
    TimestampedBatch,
    concatenate_batches,
    exceeds_byte_limit,
    select_windows,
)

_MAX_GROUP_ROWS = 1 << 18
"""The maximum row count after duplicating rows for overlapping windows. A single window may exceed it."""
_MAX_GROUP_BYTES = 64 << 20
"""The maximum input size in bytes of a group of windows. A single window may exceed this limit."""


@dataclass(frozen=True)
class WindowedBatch:
    """The rows of `input_batch`, each repeated once for every window that contains it."""

    input_batch: pa.RecordBatch
    indices: Int64Array | None
    """The `input_batch` row index for each entry of `window_starts`, or None for the identity mapping."""
    window_starts: Timestamps

    @cached_property
    def batch(self) -> Batch:
        """The rows of `input_batch` at `indices`, one for each entry of `window_starts`."""
        return self.input_batch if self.indices is None else SelectedBatch(self.input_batch, self.indices)

    def measure_rows(self, column_names: Iterable[str]) -> RowSizes:
        sizes = RowSizes.from_columns(len(self.input_batch), map(self.input_batch.column, column_names))
        return sizes if self.indices is None else sizes.take_rows(self.indices)

    def split_into_steps(self, column_names: Iterable[str]) -> Iterator[tuple[slice, WindowedBatch]]:
        """Yields consecutive row ranges, each with its rows as a `WindowedBatch`.

        Each range is limited by `MAX_STEP_ROWS` and by the size in bytes of the columns `column_names`.
        """
        if self.indices is None and len(self.window_starts) <= MAX_STEP_ROWS:
            yield slice(0, len(self.window_starts)), self
            return
        for row_range in self.measure_rows(column_names).split_rows(MAX_STEP_ROWS):
            window_starts = self.window_starts[row_range]
            if self.indices is None:
                yield row_range, WindowedBatch(self.input_batch[row_range], None, window_starts)
            else:
                yield row_range, WindowedBatch(self.input_batch, self.indices[row_range], window_starts)


def iter_window_groups(
    inputs: Sequence[Sequence[TimestampedBatch]], window: Window, window_indices: range
) -> Iterator[list[WindowedBatch | None]]:
    """Assigns the rows of `inputs` to the windows `window_indices`, one group of windows at a time.

    Each yielded list has one entry per input, which is None if that input has no row in the group. A group
    that exceeds `_MAX_GROUP_BYTES` or `_MAX_GROUP_ROWS` is bisected.
    """
    all_batches = [batch for batches in inputs for batch in batches]
    if not all_batches:
        return
    min_timestamp = min(batch.min_timestamp for batch in all_batches)
    max_timestamp = max(batch.max_timestamp for batch in all_batches)
    first_index = max(window_indices.start, window.find_first_ending_after(min_timestamp))
    stop_index = min(window_indices.stop, max_timestamp // window.slide + 1)
    if stop_index - first_index == 1 or not exceeds_byte_limit(all_batches, _MAX_GROUP_BYTES):
        inputs = [[concatenate_batches(batches)] if batches else [] for batches in inputs]
        group = [
            _assign_rows(batches[0], window, first_index, stop_index) if batches else None
            for batches in inputs
        ]
        if group.count(None) == inputs.count([]):
            yield group
            return
    middle_index = (first_index + stop_index) // 2
    for half in range(first_index, middle_index), range(middle_index, stop_index):
        yield from iter_window_groups(
            [select_windows(batches, window, half) for batches in inputs], window, half
        )


def _assign_rows(
    timestamped: TimestampedBatch, window: Window, first_index: int, stop_index: int
) -> WindowedBatch | None:
    """Assigns the rows of `timestamped` to the windows with indices in [`first_index`, `stop_index`).

    Returns None if the result would have more rows than both `_MAX_GROUP_ROWS` and `timestamped`.
    """
    batch = timestamped.batch
    row_count = len(batch)
    if stop_index - first_index == 1:
        return WindowedBatch(batch, None, np.full(row_count, window.get_start(first_index)))
    max_windows_per_row = -(-window.size // window.slide)
    capacity = min(max(row_count, _MAX_GROUP_ROWS), row_count * max_windows_per_row)
    indices, window_starts = np.empty((2, capacity), np.int64)
    pair_count = assign_windows(
        timestamped.timestamps, window.size, window.slide, first_index, stop_index, indices, window_starts
    )
    if pair_count > capacity:
        return None
    return WindowedBatch(
        batch, None if pair_count == row_count else indices[:pair_count], window_starts[:pair_count]
    )
