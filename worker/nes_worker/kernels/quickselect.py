"""Finds medians with quickselect, without sorting."""

from __future__ import annotations

from nes_worker.kernels.intrinsics import to_int64
from nes_worker.kernels.jit import Int64Array, MutInt64Array, inline, kernel


@inline
def _select_nth_value(values: MutInt64Array, low: int, high: int, rank: int) -> None:
    """Reorders `values[low:high]` so that `values[rank]` is the element that sorting would put there.

    Afterwards, no element of `values[low:rank]` is greater than `values[rank]`.
    """
    seed = rank
    while high - low > 1:
        seed = (seed * 1103515245 + 12345) & 0x7FFFFFFF
        pivot = values[low + (seed * (high - low) >> 31)]
        boundary = _partition_around_pivot(values, low, high, pivot, 0)
        if rank < boundary:
            high = boundary
        else:
            # If no value is below `pivot`, skip the equal values, so that duplicates make progress.
            low = boundary if boundary > low else _partition_around_pivot(values, low, high, pivot, 1)
            if rank < low:
                return


@inline
def _partition_around_pivot(
    values: MutInt64Array, low: int, high: int, pivot: int, include_equal: int
) -> int:
    """Moves the values below `pivot` to the front of `values[low:high]`, and returns their end index.

    Values equal to `pivot` also move if `include_equal` is 1. The loop is branchless.
    """
    for index in range(max(low, 0), high):
        value = values[index]
        values[index] = values[low]
        values[low] = value
        low += to_int64(value < pivot) | (include_equal & to_int64(value == pivot))
    return low


@kernel
def find_middle_values(
    values: MutInt64Array, group_offsets: Int64Array, lower: MutInt64Array, upper: MutInt64Array
) -> None:
    """Writes the two middle values of each non-empty group n to `lower[n]` and `upper[n]`.

    Group n is `values[group_offsets[n] : group_offsets[n + 1]]`. Each group is reordered in place.
    """
    for group_id in range(len(lower)):
        low, high = group_offsets[group_id], group_offsets[group_id + 1]
        if low < high:
            middle = (low + high) >> 1
            _select_nth_value(values, low, high, middle)
            lower[group_id] = upper[group_id] = values[middle]
            if not (high - low) & 1:
                lower[group_id] = values[low]
                for index in range(low, middle):
                    lower[group_id] = max(lower[group_id], values[index])
