"""A counting sort of row indices by group id, which the runtime can suspend between its steps."""

from __future__ import annotations

from collections.abc import Generator

import numpy as np

from nes_worker.batch import Batch
from nes_worker.kernels.grouping import count_rows_per_group, scatter_row_indices
from nes_worker.kernels.jit import Int64Array, UInt32Array
from nes_worker.operators.base import EMPTY_BATCH
from nes_worker.row_sizes import MAX_STEP_ROWS


def sort_rows_by_group(
    group_ids: UInt32Array, group_count: int
) -> Generator[Batch, None, tuple[Int64Array, Int64Array]]:
    """Sorts the row indices by `group_ids`, and returns `group_offsets` and `row_indices`.

    The rows of group n are `row_indices[group_offsets[n] : group_offsets[n + 1]]`. `group_offsets` includes
    an extra empty group with id `group_count`. Yields `EMPTY_BATCH` after each step.
    """
    group_offsets, row_indices = np.zeros(group_count + 2, np.int64), np.empty(len(group_ids), np.int64)
    step_starts = range(0, len(group_ids), MAX_STEP_ROWS)
    for start in step_starts:
        count_rows_per_group(group_ids[start : start + MAX_STEP_ROWS], group_offsets[2:])
        yield EMPTY_BATCH
    np.cumsum(group_offsets, out=group_offsets)
    for start in step_starts:
        scatter_row_indices(group_ids[start : start + MAX_STEP_ROWS], start, group_offsets[1:], row_indices)
        yield EMPTY_BATCH
    return group_offsets, row_indices
