"""The loop of the Two-Stacks algorithm, which `operators.aggregate.two_stacks` explains."""

from __future__ import annotations

from nes_worker.kernels.accumulators import apply_operation
from nes_worker.kernels.intrinsics import to_int64
from nes_worker.kernels.jit import Int64Array, Int64Matrix, MutInt64Array, MutInt64Matrix, inline, kernel

PANE_START, KEY_ID, NEXT_ENTRY = range(3)
"""The indices on axis 0 of `entries`. Axis 1 is the entry index, as in `entry_states`."""

FRONT_ENTRY, PANE_COUNT, IS_ACTIVE = range(3)
"""The indices on axis 0 of `key_metadata`. Axis 1 is the key id, as in `back_aggregates`.
PANE_COUNT counts the key's entries in the current window. IS_ACTIVE is 1 if `active_keys` lists the key.
"""

WINDOW_INDEX, FRONT, PIVOT, BACK, ACTIVE_KEY_COUNT = range(5)
"""The indices of `cursor`."""


@kernel
def slide_windows(
    merge_steps: Int64Matrix,
    size: int,
    slide: int,
    stop_window: int,
    entries: MutInt64Matrix,
    entry_states: MutInt64Matrix,
    entry_count: int,
    key_metadata: MutInt64Matrix,
    back_aggregates: MutInt64Matrix,
    active_keys: MutInt64Array,
    cursor: MutInt64Array,
    output_starts: MutInt64Array,
    output_key_ids: MutInt64Array,
    output_states: MutInt64Matrix,
) -> tuple[int, int]:
    """Writes one row per key of each unfired window before index `stop_window` to the `output_*` arrays.

    Merges the panes in `entries` into windows of length `size` and step `slide`, and advances `cursor`.
    `output_states` must be zeroed. Returns the number of rows written, and the output capacity that the next
    window requires, or 0 if all windows were written.
    """
    row_count = 0
    while cursor[FRONT] < entry_count:
        window_index = max(cursor[WINDOW_INDEX], (entries[PANE_START, cursor[FRONT]] - size) // slide + 1)
        if window_index >= stop_window:
            break
        start = window_index * slide
        while cursor[FRONT] < cursor[BACK] and entries[PANE_START, cursor[FRONT]] < start:
            if cursor[FRONT] == cursor[PIVOT]:
                _flip_stacks(merge_steps, entries, entry_states, key_metadata, back_aggregates, cursor)
            key_id = entries[KEY_ID, cursor[FRONT]]
            key_metadata[FRONT_ENTRY, key_id] = entries[NEXT_ENTRY, cursor[FRONT]]
            key_metadata[PANE_COUNT, key_id] -= 1
            cursor[FRONT] += 1
        while cursor[BACK] < entry_count and entries[PANE_START, cursor[BACK]] < start + size:
            key_id = entries[KEY_ID, cursor[BACK]]
            _merge_state(merge_steps, back_aggregates, key_id, entry_states, cursor[BACK])
            key_metadata[PANE_COUNT, key_id] += 1
            if not key_metadata[IS_ACTIVE, key_id]:
                key_metadata[IS_ACTIVE, key_id], active_keys[cursor[ACTIVE_KEY_COUNT]] = 1, key_id
                cursor[ACTIVE_KEY_COUNT] += 1
            cursor[BACK] += 1
        cursor[WINDOW_INDEX] = window_index
        if row_count + cursor[ACTIVE_KEY_COUNT] > len(output_starts):
            return row_count, cursor[ACTIVE_KEY_COUNT]
        key_count = _compact_active_keys(key_metadata, active_keys, cursor[ACTIVE_KEY_COUNT])
        cursor[ACTIVE_KEY_COUNT] = key_count
        key_ids = active_keys[:key_count]
        _emit_window(
            merge_steps, entry_states, key_metadata, back_aggregates, key_ids, output_states, row_count
        )
        for index in range(key_count):
            output_starts[row_count + index], output_key_ids[row_count + index] = start, active_keys[index]
        row_count += key_count
        cursor[WINDOW_INDEX] = window_index + 1
    return row_count, 0


@inline
def _merge_state(
    merge_steps: Int64Matrix,
    target: MutInt64Matrix,
    target_index: int,
    source: Int64Matrix,
    source_index: int,
) -> None:
    for step in range(len(merge_steps)):
        column = max(merge_steps[step, 1], 0)
        apply_operation(merge_steps[step, 0], target, column, target_index, source, column, source_index)


@inline
def _flip_stacks(
    merge_steps: Int64Matrix,
    entries: MutInt64Matrix,
    entry_states: MutInt64Matrix,
    key_metadata: MutInt64Matrix,
    back_aggregates: MutInt64Matrix,
    cursor: MutInt64Array,
) -> None:
    """Moves the back stack to the empty front stack, converting `entry_states` to suffix aggregates."""
    for entry_index in range(cursor[BACK] - 1, cursor[FRONT] - 1, -1):
        key_id = entries[KEY_ID, entry_index]
        entries[NEXT_ENTRY, entry_index] = next_entry = key_metadata[FRONT_ENTRY, key_id]
        if next_entry:
            _merge_state(merge_steps, entry_states, entry_index, entry_states, next_entry - 1)
        key_metadata[FRONT_ENTRY, key_id] = entry_index + 1
        for column in range(len(back_aggregates)):
            back_aggregates[column, key_id] = 0
    cursor[PIVOT] = cursor[BACK]


@inline
def _compact_active_keys(key_metadata: MutInt64Matrix, active_keys: MutInt64Array, key_count: int) -> int:
    """Removes the keys without a pane from `active_keys[:key_count]`, and returns the remaining count."""
    remaining_count = 0
    for index in range(key_count):
        active_keys[remaining_count] = key_id = active_keys[index]
        key_metadata[IS_ACTIVE, key_id] = is_active = to_int64(key_metadata[PANE_COUNT, key_id] > 0)
        remaining_count += is_active
    return remaining_count


@inline
def _emit_window(
    merge_steps: Int64Matrix,
    entry_states: Int64Matrix,
    key_metadata: Int64Matrix,
    back_aggregates: Int64Matrix,
    key_ids: Int64Array,
    output_states: MutInt64Matrix,
    first_row: int,
) -> None:
    """Writes the merged front and back aggregates of `key_ids` to `output_states[:, first_row:]`."""
    for column in range(len(back_aggregates)):
        for index in range(len(key_ids)):
            output_states[column, first_row + index] = back_aggregates[column, key_ids[index]]
    for step in range(len(merge_steps)):
        operation, column = merge_steps[step, 0], max(merge_steps[step, 1], 0)
        for index in range(len(key_ids)):
            front_entry = key_metadata[FRONT_ENTRY, key_ids[index]]
            if front_entry:
                apply_operation(
                    operation, output_states, column, first_row + index, entry_states, column, front_entry - 1
                )
