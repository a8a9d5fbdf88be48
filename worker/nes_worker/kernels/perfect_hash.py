"""Computes group ids as row-major indices into a dense array, whose first dimension is the pane."""

from __future__ import annotations

from nes_worker.kernels.intrinsics import to_int64, unsigned_less_than
from nes_worker.kernels.jit import Int64Array, MutUInt32Array, kernel


@kernel
def assign_pane_indices(
    timestamps: Int64Array, origin: int, pane_size: int, group_ids: MutUInt32Array
) -> None:
    """Sets `group_ids[row]` to the pane index `(timestamps[row] - origin) // pane_size` for each row.

    Consecutive rows usually share a pane, so the division runs only when the pane changes.
    """
    pane_start, pane_index = origin, 0
    for row in range(len(timestamps)):
        if not unsigned_less_than(timestamps[row] - pane_start, pane_size):
            pane_index = (timestamps[row] - origin) // pane_size
            pane_start = origin + pane_index * pane_size
        group_ids[row] = pane_index


@kernel
def add_key_dimension(
    key_values: Int64Array, min_value: int, dimension_size: int, group_ids: MutUInt32Array
) -> None:
    """Extends `group_ids` by a dimension of `dimension_size`, indexed by `key_values - min_value`."""
    for row in range(len(key_values)):
        group_ids[row] = to_int64(group_ids[row]) * dimension_size + (key_values[row] - min_value)
