"""Partitions a sequence of random values among generated fields, which each consume a random count."""

from __future__ import annotations

from nes_worker.kernels.jit import Int64Array, MutInt64Matrix, UInt32Array, kernel


@kernel
def assign_random_offsets(
    random_values: UInt32Array,
    min_lengths: Int64Array,
    length_range_sizes: Int64Array,
    field_offsets: MutInt64Matrix,
) -> int:
    """Sets `field_offsets[field, row]` to the index of the field's first value in `random_values`.

    With that first value r, the field consumes `min_lengths[field] + r % length_range_sizes[field]` further
    values. Returns the total number of values consumed.
    """
    consumed_count = 0
    for row in range(field_offsets.shape[1]):
        for field in range(len(min_lengths)):
            field_offsets[field, row] = consumed_count
            consumed_count += (
                1 + min_lengths[field] + random_values[consumed_count] % length_range_sizes[field]
            )
    return consumed_count
