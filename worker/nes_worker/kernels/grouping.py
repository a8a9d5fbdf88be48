"""Sorts rows by their `hash_table` group ids, and pairs a join's probe rows with the matching build rows."""

from __future__ import annotations

from nes_worker.kernels.intrinsics import prefetch, to_int64, to_unsigned_index
from nes_worker.kernels.jit import Int64Array, MutInt64Array, UInt32Array, kernel

_PREFETCH_DISTANCE = 32
"""The prefetch distance in rows."""


@kernel
def count_rows_per_group(group_ids: UInt32Array, counts: MutInt64Array) -> None:
    """Increments `counts[group_id]` for each of `group_ids`."""
    for row in range(len(group_ids)):
        counts[to_int64(group_ids[row])] += 1


@kernel
def scatter_row_indices(
    group_ids: UInt32Array, first_row: int, cursors: MutInt64Array, row_indices: MutInt64Array
) -> None:
    """Writes `first_row + row` to `row_indices[cursors[group_ids[row]]]`, and increments that cursor."""
    for row in range(len(group_ids)):
        row_indices[cursors[to_int64(group_ids[row])]] = first_row + row
        cursors[to_int64(group_ids[row])] += 1


@kernel
def emit_join_pairs(
    group_ids: UInt32Array,
    group_offsets: Int64Array,
    row_indices: Int64Array,
    start_row: int,
    emitted_match_count: int,
    probe_indices: MutInt64Array,
    build_indices: MutInt64Array,
) -> tuple[int, int, int]:
    """Writes matching pairs of row indices to `probe_indices` and `build_indices`, until these are full.

    Each probe row, starting at `start_row`, matches the `row_indices` of its group in `group_ids`. The first
    `emitted_match_count` matches of `start_row` are skipped. Returns the pair count, and the `start_row` and
    `emitted_match_count` for the next call.
    """
    pair_count = 0
    for row in range(max(start_row, 0), len(group_ids)):
        if pair_count == len(probe_indices):
            return pair_count, row, 0
        # A prefetch past the array is harmless, but costs a page table walk.
        upcoming_group_id = to_int64(group_ids[min(row + _PREFETCH_DISTANCE, len(group_ids) - 1)])
        prefetch(group_offsets, min(upcoming_group_id, len(group_offsets) - 2))
        # NOT_FOUND is clamped to the trailing empty group. The first pair is written even if the row has no
        # match, because a branch on the match count would often be mispredicted.
        group_id = min(to_int64(group_ids[row]), len(group_offsets) - 2)
        first = group_offsets[to_unsigned_index(group_id)] + emitted_match_count
        stop = group_offsets[to_unsigned_index(group_id + 1)]
        probe_indices[to_unsigned_index(pair_count)] = row
        first_match = row_indices[to_unsigned_index(min(first, len(row_indices) - 1))]
        build_indices[to_unsigned_index(pair_count)] = first_match
        pair_count += to_int64(first < stop)
        for position in range(first + 1, stop):
            if pair_count == len(probe_indices):
                return pair_count, row, position - group_offsets[group_id]
            probe_indices[pair_count], build_indices[pair_count] = row, row_indices[position]
            pair_count += 1
        emitted_match_count = 0
    return pair_count, len(group_ids), 0
