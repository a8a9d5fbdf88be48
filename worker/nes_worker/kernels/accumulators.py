"""Updates and merges aggregate states.

States are an int64 matrix that is indexed by state column and then by group. Zero is the identity of every
state column. An input row is treated as the state of a one-row group, so the same operations accumulate rows,
merge partial aggregates and combine panes into windows.

Each row of a matrix of accumulator steps holds an operation, its first state column in the target, and its
first state column in the source.
"""

from __future__ import annotations

from nes_worker.kernels.intrinsics import (
    bits_to_float,
    float_to_bits,
    prefetch,
    to_int64,
    unsigned_less_than,
    wrapping_add,
)
from nes_worker.kernels.jit import (
    BoolArray,
    Int64Matrix,
    MutInt64Array,
    MutInt64Matrix,
    UInt32Array,
    inline,
    kernel,
)

INCREMENT, ADD, ADD_WITH_CARRY, ADD_FLOAT, MAX_UNSIGNED, MERGE_MOMENTS = range(6)
"""The operation codes of `apply_operation`.

INCREMENT reads no source. ADD_WITH_CARRY counts signed overflows in the next state column.
MERGE_MOMENTS updates three columns: the count and, as floats, the mean and the sum of squared deviations.
"""

MAGNITUDE_MASK = (1 << 63) - 1
"""All bits except the sign bit."""

_INFINITY_BITS, _NAN_BITS = 0x7FF0 << 48, 0x7FF8 << 48
_PREFETCH_MIN_GROUP_COUNT = 1 << 16
_PREFETCH_DISTANCE = 48


@inline
def apply_operation(
    operation: int,
    target: MutInt64Matrix,
    column: int,
    group_id: int,
    source: Int64Matrix,
    source_column: int,
    source_row: int,
) -> None:
    """Merges `source[source_column, source_row]` into `target[column, group_id]` with `operation`."""
    current = target[column, group_id]
    if operation == INCREMENT:
        target[column, group_id] = current + 1
        return
    value = source[source_column, source_row]
    if operation == ADD:
        target[column, group_id] = current + value
    elif operation == ADD_WITH_CARRY:
        target[column, group_id] = total = wrapping_add(current, value)
        if (current ^ total) & (value ^ total) < 0:
            target[column + 1, group_id] += -1 if value < 0 else 1
    elif operation == ADD_FLOAT:
        target[column, group_id] = float_to_bits(bits_to_float(current) + bits_to_float(value))
    elif operation == MAX_UNSIGNED:
        target[column, group_id] = value if unsigned_less_than(current, value) else current
    elif operation == MERGE_MOMENTS and value:
        # The pairwise update of Chan, Golub and LeVeque avoids the cancellation of a plain sum of squares.
        mean, source_weight = bits_to_float(target[column + 1, group_id]), value / (current + value)
        delta = bits_to_float(source[source_column + 1, source_row]) - mean
        squared_deviations = bits_to_float(target[column + 2, group_id])
        squared_deviations += bits_to_float(source[source_column + 2, source_row])
        target[column, group_id] = current + value
        target[column + 1, group_id] = float_to_bits(mean + delta * source_weight)
        target[column + 2, group_id] = float_to_bits(
            squared_deviations + current * source_weight * delta * delta
        )


@inline
def _accumulate_column(
    operation: int,
    states: MutInt64Matrix,
    column: int,
    group_ids: UInt32Array,
    source: Int64Matrix,
    source_column: int,
) -> None:
    prefetch_stop = len(group_ids) - _PREFETCH_DISTANCE if states.shape[1] > _PREFETCH_MIN_GROUP_COUNT else 0
    for row in range(len(group_ids)):
        if row < prefetch_stop:
            prefetch(states, column * states.shape[1] + to_int64(group_ids[row + _PREFETCH_DISTANCE]))
        apply_operation(operation, states, column, to_int64(group_ids[row]), source, source_column, row)


@kernel
def accumulate_states(
    steps: Int64Matrix, group_ids: UInt32Array, source: Int64Matrix, states: MutInt64Matrix
) -> None:
    """Merges `source[:, row]` into `states[:, group_ids[row]]` for each row, by the accumulator `steps`."""
    for step in range(len(steps)):
        operation, column, source_column = steps[step, 0], max(steps[step, 1], 0), max(steps[step, 2], 0)
        # A constant operation makes LLVM specialize the loop, which removes the dispatch from its body.
        if operation == INCREMENT:
            _accumulate_column(INCREMENT, states, column, group_ids, source, source_column)
        elif operation == ADD_WITH_CARRY:
            _accumulate_column(ADD_WITH_CARRY, states, column, group_ids, source, source_column)
        elif operation == ADD_FLOAT:
            _accumulate_column(ADD_FLOAT, states, column, group_ids, source, source_column)
        elif operation == MAX_UNSIGNED:
            _accumulate_column(MAX_UNSIGNED, states, column, group_ids, source, source_column)
        else:
            _accumulate_column(operation, states, column, group_ids, source, source_column)


@kernel
def encode_sort_keys(values: MutInt64Array, is_float: bool, xor_mask: int) -> None:
    """XORs `values` in place with `xor_mask`.

    If `is_float` is true, `values` are float64 bit patterns, which are first mapped to int64 keys with the
    same order and with NaN as the greatest value.
    """
    for row in range(len(values)):
        bits = values[row]
        if is_float:
            bits = (
                _NAN_BITS if bits & MAGNITUDE_MASK > _INFINITY_BITS else bits ^ (bits >> 63 & MAGNITUDE_MASK)
            )
        values[row] = bits ^ xor_mask


@kernel
def clear_null_states(valid: BoolArray, states: MutInt64Matrix) -> None:
    """Sets `states[:, row]` to zero, the identity state, for each row where `valid` is false."""
    for column in range(len(states)):
        for row in range(len(valid)):
            states[column, row] &= -to_int64(valid[row])
