"""Assigns timestamps to panes and windows."""

from __future__ import annotations

from nes_worker.kernels.intrinsics import to_unsigned_index, unsigned_less_than
from nes_worker.kernels.jit import Int64Array, MutInt64Array, inline, kernel

NO_PANE = -1
"""The pane start of a timestamp that is in the gap between two windows."""


@kernel
def find_min_max(timestamps: Int64Array) -> tuple[int, int]:
    minimum = maximum = timestamps[0]
    for row in range(len(timestamps)):
        minimum, maximum = min(minimum, timestamps[row]), max(maximum, timestamps[row])
    return minimum, maximum


@kernel
def find_time_range_slice(timestamps: Int64Array, start: int, end: int) -> tuple[int, int]:
    """Returns the shortest index range of `timestamps` that contains every value in [`start`, `end`)."""
    first, stop = 0, len(timestamps)
    while first < stop and not start <= timestamps[to_unsigned_index(first)] < end:
        first += 1
    while first < stop and not start <= timestamps[to_unsigned_index(stop - 1)] < end:
        stop -= 1
    return first, stop


@inline
def _get_pane_bounds(timestamp: int, size: int, slide: int) -> tuple[int, int]:
    """Returns the start and end of the pane or gap at `timestamp`, for windows of `size` and `slide`."""
    start, end_offset = timestamp - timestamp % slide, size % slide
    if timestamp - start < end_offset:
        return start, start + end_offset
    return start + end_offset, start + slide


@kernel
def assign_panes(timestamps: Int64Array, size: int, slide: int, pane_starts: MutInt64Array) -> None:
    """Writes the pane start of each of `timestamps` to `pane_starts`, or `NO_PANE` in a gap between windows.

    Consecutive rows usually share a pane, so the division runs only when the pane changes.
    """
    start = pane_size = pane = 0
    for row in range(len(timestamps)):
        if not unsigned_less_than(timestamps[row] - start, pane_size):
            start, end = _get_pane_bounds(timestamps[row], size, slide)
            pane_size, pane = end - start, start if start % slide < size else NO_PANE
        pane_starts[row] = pane


@kernel
def assign_windows(
    timestamps: Int64Array,
    size: int,
    slide: int,
    first_window: int,
    stop_window: int,
    row_indices: MutInt64Array,
    window_starts: MutInt64Array,
) -> int:
    """Writes a pair to `row_indices` and `window_starts` for each row and each window that contains it.

    Only windows with indices in [`first_window`, `stop_window`) are included. Returns the pair count. A
    result above `len(row_indices)` means that the output is incomplete, and is only a lower bound.
    """
    pair_count = start = pane_size = row_first_window = row_stop_window = 0
    for row in range(len(timestamps)):
        if not unsigned_less_than(timestamps[row] - start, pane_size):
            start, end = _get_pane_bounds(timestamps[row], size, slide)
            pane_size = end - start
            row_first_window = max(first_window, (start - size) // slide + 1)
            row_stop_window = min(stop_window, start // slide + 1)
        if pair_count + row_stop_window - row_first_window > len(row_indices):
            return pair_count + row_stop_window - row_first_window
        for window_index in range(row_first_window, row_stop_window):
            row_indices[pair_count], window_starts[pair_count] = row, window_index * slide
            pair_count += 1
    return pair_count
