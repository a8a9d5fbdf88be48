"""Regroups record batches so that the decoded size of each group is bounded, for any Arrow encoding."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

import pyarrow as pa

from nes_worker.formats.arrow_encodings import MIN_VALUE_BYTES, get_fixed_size, measure_string_bytes

_FILL_RATIO = 0.9
"""The target size of a slice as a fraction of `max_bytes`. The margin makes a second measurement rare."""


class BatchSlicer:
    """Slices large batches without copying, and groups small batches."""

    def __init__(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, column_indices: Iterable[int]
    ) -> None:
        """Creates a slicer of `batches`. Only the `schema` columns at `column_indices` are measured."""
        self._batches = (batch for batch in batches if batch.num_rows)
        self._pending: deque[pa.RecordBatch] = deque()
        sizes = {index: get_fixed_size(schema.field(index).type) for index in column_indices}
        self._text_indices = [index for index, size in sizes.items() if size is None]
        self._fixed_row_bytes = sum(size or MIN_VALUE_BYTES for size in sizes.values())
        self._recent_row_bytes = 1.0

    def read_slices(self, max_rows: int, max_bytes: int) -> list[pa.RecordBatch]:
        """Returns the next rows as slices of at most `max_rows` rows each, or an empty list at end of input.

        The total decoded size is at most `max_bytes`, unless the result is a single row.
        """
        slices: list[pa.RecordBatch] = []
        row_count = byte_count = 0
        # Concatenating slices copies them, so only small slices are combined.
        while row_count <= max_rows // 4 and byte_count <= max_bytes // 4:
            estimated_rows = max(int(_FILL_RATIO * max_bytes / self._recent_row_bytes), 1)
            if (batch := self._pop_batch(min(max_rows, estimated_rows))) is None:
                break
            size = self._measure_batch(batch)
            self._recent_row_bytes = max(size / batch.num_rows, 1)
            if byte_count + size <= max_bytes or (batch.num_rows == 1 and not slices):
                slices.append(batch)
                row_count, byte_count = row_count + batch.num_rows, byte_count + size
            else:
                self._pending.appendleft(batch)
                if slices:
                    break
        return slices

    def _pop_batch(self, max_rows: int) -> pa.RecordBatch | None:
        batch = self._pending.popleft() if self._pending else next(self._batches, None)
        if batch is None or batch.num_rows <= max_rows:
            return batch
        self._pending.appendleft(batch.slice(max_rows))
        return batch.slice(0, max_rows)

    def _measure_batch(self, batch: pa.RecordBatch) -> int:
        text_bytes = sum(measure_string_bytes(batch.column(index)) for index in self._text_indices)
        return int(self._fixed_row_bytes * batch.num_rows + text_bytes)
