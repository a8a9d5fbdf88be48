"""Buffers rows until their windows fire, for operators that need every row of a window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from nes_core.caching import cached_property
from nes_core.errors import Code, NesError
from nes_core.limits import MAX_COLUMN_STRING_BYTES
from nes_core.types import make_unique_name
from nes_core.windows import Window
from nes_worker.arrow import get_string_buffers, get_string_bytes, get_values, to_arrow
from nes_worker.batch import Batch, SelectedBatch
from nes_worker.event_time import Timestamps, read_timestamps
from nes_worker.kernels.window_assignment import find_min_max, find_time_range_slice

_SMALL_BATCH_ROWS, _SMALL_BATCH_BYTES = 1024, 1 << 20
"""The maximum row count and size in bytes of a buffered batch that may be merged with its successor."""


@dataclass(frozen=True)
class TimestampedBatch:
    """A non-empty `batch` whose first column contains the timestamps. Every row is in at least one window."""

    batch: pa.RecordBatch
    min_timestamp: int
    max_timestamp: int

    @staticmethod
    def from_batch(
        batch: Batch, time_column: str, column_names: Sequence[str], window: Window
    ) -> TimestampedBatch | None:
        """Materializes `time_column` and `column_names` for the rows of `batch` that are in a `window`.

        Returns None if all rows are in the gaps between windows.
        """
        timestamps, min_timestamp, max_timestamp = read_timestamps(batch, time_column)
        if window.slide > window.size:
            indices = np.flatnonzero(timestamps % window.slide < window.size)
            if not len(indices):
                return None
            batch, timestamps = SelectedBatch(batch, indices), timestamps[indices]
            min_timestamp, max_timestamp = find_min_max(timestamps)
        columns = [to_arrow(timestamps), *(batch.column(name) for name in column_names)]
        record_batch = pa.RecordBatch.from_arrays(columns, names=_prepend_time_name(column_names))
        return TimestampedBatch(record_batch, min_timestamp, max_timestamp)

    @cached_property
    def nbytes(self) -> int:
        """The size of `batch` in bytes, excluding unreferenced ranges of shared buffers."""
        return int(self.batch.nbytes)

    @property
    def timestamps(self) -> Timestamps:
        return get_values(self.batch.column(0))

    def compact_buffers(self) -> TimestampedBatch:
        """Returns a compact copy if the buffers of `batch` exceed twice `nbytes`, and otherwise `self`.

        The copy allows the larger buffers to be freed.
        """
        if self.batch.get_total_buffer_size() <= 2 * self.nbytes:
            return self
        return replace(self, batch=pa.concat_batches([self.batch]))

    def select_time_range(self, start: int, end: int) -> TimestampedBatch | None:
        """Returns the rows whose timestamp is in [`start`, `end`), or None if there is none."""
        if start <= self.min_timestamp and self.max_timestamp < end:
            return self
        if self.max_timestamp < start or end <= self.min_timestamp:
            return None
        timestamps = self.timestamps
        first_row, stop_row = find_time_range_slice(timestamps, start, min(end, self.max_timestamp + 1))
        if first_row == stop_row:
            return None
        batch, timestamps = self.batch[first_row:stop_row], timestamps[first_row:stop_row]
        min_timestamp, max_timestamp = find_min_max(timestamps)
        if start <= min_timestamp and max_timestamp < end:
            return TimestampedBatch(batch, min_timestamp, max_timestamp)
        in_range = (timestamps >= start) & (timestamps < end)
        return TimestampedBatch(batch.filter(to_arrow(in_range)), *find_min_max(timestamps[in_range]))


class RowBuffer:
    """The rows of one operator input whose windows have not all fired, in arrival order."""

    def __init__(self) -> None:
        self._batches: list[TimestampedBatch] = []
        self.nbytes = 0

    def append_batch(self, batch: TimestampedBatch) -> None:
        # Merging only batches of similar size copies each row a logarithmic number of times.
        while (
            self._batches
            and len(self._batches[-1].batch) <= min(2 * len(batch.batch), _SMALL_BATCH_ROWS)
            and self._batches[-1].nbytes <= _SMALL_BATCH_BYTES
        ):
            self.nbytes -= self._batches[-1].nbytes
            batch = concatenate_batches([self._batches.pop(), batch])
        self.nbytes += batch.nbytes
        self._batches.append(batch)

    def release_windows(self, window: Window, window_indices: range) -> list[TimestampedBatch]:
        """Returns the rows in the windows `window_indices` of `window`.

        Evicts all rows before the start of window `window_indices.stop`, since no later window contains them.
        """
        released = select_windows(self._batches, window, window_indices)
        next_start = window.get_start(window_indices.stop)
        self._batches = [
            retained if retained is batch else retained.compact_buffers()
            for batch in self._batches
            if (retained := batch.select_time_range(next_start, batch.max_timestamp + 1))
        ]
        self.nbytes = sum(batch.nbytes for batch in self._batches)
        return released

    def snapshot_state(self) -> list[pa.RecordBatch]:
        return [timestamped.batch for timestamped in self._batches]

    def restore_state(self, snapshot: Sequence[pa.RecordBatch]) -> None:
        for stored_batch in filter(len, snapshot):
            # A checkpoint may give the time column the same name as another column.
            batch = stored_batch.rename_columns(_prepend_time_name(stored_batch.schema.names[1:]))
            self.append_batch(TimestampedBatch(batch, *read_timestamps(batch, batch.schema.names[0])[1:]))


def concatenate_batches(batches: Sequence[TimestampedBatch]) -> TimestampedBatch:
    """Concatenates `batches`. Raises an error if a string column would exceed `MAX_COLUMN_STRING_BYTES`."""
    if len(batches) == 1:
        return batches[0]
    record_batches = [timestamped.batch for timestamped in batches]
    if exceeds_byte_limit(batches, MAX_COLUMN_STRING_BYTES):
        _check_string_columns(record_batches)
    return TimestampedBatch(
        pa.concat_batches(record_batches),
        min(batch.min_timestamp for batch in batches),
        max(batch.max_timestamp for batch in batches),
    )


def select_windows(
    batches: Sequence[TimestampedBatch], window: Window, window_indices: range
) -> list[TimestampedBatch]:
    """Returns the rows of `batches` in the time range that the windows `window_indices` span."""
    start, end = window.get_start(window_indices.start), window.get_end(window_indices.stop - 1)
    return [selected for batch in batches if (selected := batch.select_time_range(start, end))]


def exceeds_byte_limit(batches: Sequence[TimestampedBatch], max_bytes: int) -> bool:
    """Returns whether the rows of `batches` occupy more than `max_bytes`."""
    # The buffer size is an upper bound, and is much cheaper to compute than `nbytes`.
    buffer_bytes = sum([timestamped.batch.get_total_buffer_size() for timestamped in batches])
    return buffer_bytes > max_bytes and sum(batch.nbytes for batch in batches) > max_bytes


def _prepend_time_name(column_names: Sequence[str]) -> list[str]:
    """Returns `column_names`, preceded by a name for the time column that differs from all of them."""
    return [make_unique_name("NES.TIME", column_names), *column_names]


def _check_string_columns(batches: Sequence[pa.RecordBatch]) -> None:
    for index, field in enumerate(batches[0].schema):
        if pa.types.is_binary(field.type):
            byte_count = sum(
                get_string_bytes(get_string_buffers(batch.column(index))[0]) for batch in batches
            )
            if byte_count > MAX_COLUMN_STRING_BYTES:
                raise NesError(
                    Code.CannotAllocateBuffer,
                    f'one window holds {byte_count:,} bytes in the column "{field.name}", and the limit is '
                    f"{MAX_COLUMN_STRING_BYTES:,}; shorten the window",
                )
