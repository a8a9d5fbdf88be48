"""Batch size limits, and the per-row byte sizes with which operators enforce them for rows of any width."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_worker.arrow import get_string_buffers

MAX_BATCH_BYTES = 8 << 20
"""The maximum size in bytes of a batch that an operator builds. Only a single-row batch may exceed it."""

MAX_OUTPUT_ROWS = 1 << 16
"""The maximum row count of a batch that an operator emits."""

MAX_STEP_ROWS = 1 << 19
"""The maximum number of rows that a long computation processes between two suspension points."""

_OFFSET_BYTES = 4


@dataclass(slots=True)
class RowSizes:
    """The size in bytes of each of `row_count` rows: `fixed_bytes` plus the row's entry in `string_bytes`.

    `string_bytes` is None if there is no string column.
    """

    row_count: int
    fixed_bytes: int
    string_bytes: NDArray[np.int64] | None = None

    @staticmethod
    def from_columns(row_count: int, columns: Iterable[pa.Array]) -> RowSizes:
        sizes = RowSizes(row_count, 0)
        for column in columns:
            if pa.types.is_binary(column.type):
                offsets, _ = get_string_buffers(column)
                lengths = np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
                sizes += RowSizes(row_count, _OFFSET_BYTES, lengths)
            else:
                sizes += RowSizes(row_count, max(column.type.bit_width // 8, 1))
        return sizes

    def __add__(self, other: RowSizes) -> RowSizes:
        """Returns the sizes of rows that have the columns of both `self` and `other`."""
        left, right = self.string_bytes, other.string_bytes
        string_bytes = right if left is None else left if right is None else left + right
        return RowSizes(self.row_count, self.fixed_bytes + other.fixed_bytes, string_bytes)

    def take_rows(self, indices: NDArray[np.int64]) -> RowSizes:
        string_bytes = None if self.string_bytes is None else self.string_bytes.take(indices)
        return RowSizes(len(indices), self.fixed_bytes, string_bytes)

    def split_rows(self, max_rows: int) -> Iterator[slice]:
        """Yields consecutive non-empty slices that cover all rows, each of at most `max_rows` rows.

        Only a single-row slice may exceed `MAX_BATCH_BYTES`.
        """
        max_rows = min(max_rows, max(MAX_BATCH_BYTES // max(self.fixed_bytes, 1), 1))
        for start in range(0, self.row_count, max_rows):
            stop = min(start + max_rows, self.row_count)
            lengths = None if self.string_bytes is None else self.string_bytes[start:stop]
            if lengths is None or lengths.sum() + len(lengths) * self.fixed_bytes <= MAX_BATCH_BYTES:
                yield slice(start, stop)
                continue
            cumulative_bytes, first_row = np.cumsum(lengths + self.fixed_bytes), 0
            while first_row < len(cumulative_bytes):
                byte_limit = (cumulative_bytes[first_row - 1] if first_row else 0) + MAX_BATCH_BYTES
                stop_row = max(int(cumulative_bytes.searchsorted(byte_limit, side="right")), first_row + 1)
                yield slice(start + first_row, start + stop_row)
                first_row = stop_row
