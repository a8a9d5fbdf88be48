"""The lazy output of a window join: pairs of row indices, from which columns are gathered on demand."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from nes_core.plan import WINDOW_END, WINDOW_START, Join
from nes_worker.arrow import ARROW_TYPES, to_arrow
from nes_worker.batch import LazyBatch, take_column
from nes_worker.event_time import Timestamps
from nes_worker.kernels.jit import Int64Array
from nes_worker.operators.window_assignment import WindowedBatch
from nes_worker.row_sizes import MAX_OUTPUT_ROWS, RowSizes

InputRowSizes: TypeAlias = list[RowSizes | None]
"""The row sizes of each join input. An empty list means that `MAX_OUTPUT_ROWS` rows always fit in a batch."""


@dataclass(frozen=True, slots=True)
class RowSelection:
    """The rows at `indices` of the join input `windowed`."""

    windowed: WindowedBatch
    indices: Int64Array

    @property
    def window_starts(self) -> Timestamps:
        return self.windowed.window_starts.take(self.indices)

    def take_rows(self, indices: Int64Array | slice) -> RowSelection:
        input_indices = self.indices[indices] if isinstance(indices, slice) else self.indices.take(indices)
        return RowSelection(self.windowed, input_indices)


class JoinedBatch(LazyBatch):
    """A lazy batch of join output, whose row i combines row i of `left` with row i of `right`.

    If `left` or `right` is None, the columns of that input are NULL.
    """

    def __init__(self, node: Join, left: RowSelection | None, right: RowSelection | None) -> None:
        non_null_side = left or right
        assert non_null_side
        super().__init__(len(non_null_side.indices))
        self._node = node
        self._non_null_side = non_null_side
        self.sides = left, right

    def compute_column(self, name: str) -> pa.Array:
        if name in (WINDOW_START.name, WINDOW_END.name):
            offset = self._node.window.size if name == WINDOW_END.name else 0
            return to_arrow((self._non_null_side.window_starts + offset).view(np.uint64))
        side = self.sides[name in self._node.right.schema]
        if side is None:
            return pa.nulls(self.num_rows, ARROW_TYPES[self._node.schema[name].type])
        return take_column(side.windowed.batch, name, side.indices)

    def compute_column_at(self, name: str, indices: Int64Array) -> pa.Array:
        return self.take_rows(indices).compute_column(name)

    def take_rows(self, indices: Int64Array | slice) -> JoinedBatch:
        return JoinedBatch(self._node, *(side and side.take_rows(indices) for side in self.sides))

    def split_by_size(self, input_sizes: InputRowSizes) -> Iterator[JoinedBatch]:
        """Returns the rows as non-empty batches within `MAX_OUTPUT_ROWS` and `MAX_BATCH_BYTES`.

        The size of an output row is the sum of its input rows' sizes in `input_sizes`.
        """
        if not input_sizes and self.num_rows <= MAX_OUTPUT_ROWS:
            return iter([self] if self.num_rows else [])
        output_sizes = RowSizes(self.num_rows, 0)
        for side, sizes in zip(self.sides, input_sizes, strict=False):
            if side and sizes:
                output_sizes += sizes.take_rows(side.indices)
        return map(self.take_rows, output_sizes.split_rows(MAX_OUTPUT_ROWS))
