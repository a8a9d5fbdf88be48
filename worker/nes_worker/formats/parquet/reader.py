"""Reads a Parquet file in batches whose required columns have a bounded decoded size.

Row groups of ordinary size are decoded lazily, hence in parallel and only for the columns that a filter
needs. Row groups that may exceed `_MAX_LAZY_BYTES` are decoded page by page while reading, and measured
exactly.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from nes_worker.formats.batch_slicer import BatchSlicer
from nes_worker.formats.parquet.file import ParquetFile
from nes_worker.formats.parquet.row_groups import RowGroups

_MIN_READ_ROWS = 1 << 18
"""Consecutive row groups are coalesced until they reach this row count or `_MIN_READ_BYTES` bytes."""
_MIN_READ_BYTES = 16 << 20
_MAX_BATCH_ROWS = 1 << 20
"""The maximum row count of a batch. Larger row groups are split into several batches."""
_MAX_LAZY_BYTES = 256 << 20
"""The maximum estimated decoded size of lazily decoded row groups. Larger row groups are streamed."""
_LAZY_BATCH_BYTES = 64 << 20
_STREAMED_BATCH_BYTES = 16 << 20
_SAMPLE_READ_BYTES = 128 << 10
"""The `first_read_size` below which `read_batches` begins with a small sample of the first rows."""


@dataclass(frozen=True)
class ParquetBatch:
    """A range of `num_rows` rows of `row_groups`, beginning at row `start`.

    Columns that are not in `streamed_columns` are decoded on access.
    """

    row_groups: RowGroups
    start: int
    num_rows: int
    encoded_row_bytes: float
    streamed_columns: Mapping[int, pa.ChunkedArray] = field(default_factory=dict)

    @property
    def schema(self) -> pa.Schema:
        return self.row_groups.file.schema

    @property
    def nbytes(self) -> int:
        return round(self.encoded_row_bytes * self.num_rows)

    def column(self, index: int) -> pa.Array:
        if (values := self.streamed_columns.get(index)) is None:
            values = self.row_groups.get_column(index).slice(self.start, self.num_rows)
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def read_batches(
    file: ParquetFile, column_indices: list[int], first_read_size: int, skipped_row_count: int
) -> Iterator[ParquetBatch]:
    """Yields the batches of `file` after its first `skipped_row_count` rows.

    Only the columns at `column_indices` count towards the batch size. If `first_read_size` is below
    `_SAMPLE_READ_BYTES` and no row is skipped, the first batch is a sample of about that many bytes.
    """
    needs_sample = first_read_size < _SAMPLE_READ_BYTES and not skipped_row_count
    for group_indices, row_count, encoded_bytes in _coalesce_row_groups(file.metadata):
        start, skipped_row_count = skipped_row_count, max(skipped_row_count - row_count, 0)
        if start >= row_count:
            continue
        row_groups, encoded_row_bytes = RowGroups(file, group_indices), encoded_bytes / row_count
        value_bytes = {index: row_groups.estimate_value_bytes(index) for index in column_indices}
        row_bytes = max(sum(value_bytes.values()), 1)
        if needs_sample:
            needs_sample, start = False, min(max(first_read_size // max(row_bytes, 32), 1), row_count)
            yield ParquetBatch(RowGroups(file, group_indices, row_limit=start), 0, start, encoded_row_bytes)
        if row_bytes * row_count > _MAX_LAZY_BYTES or any(map(row_groups.is_prefix_encoded, column_indices)):
            for offset, table in _stream_tables(row_groups, value_bytes, start):
                columns = dict(zip(column_indices, table.columns, strict=True))
                yield ParquetBatch(row_groups, offset, table.num_rows, encoded_row_bytes, columns)
        else:
            batch_rows = min(max(_LAZY_BATCH_BYTES // row_bytes, 1), _MAX_BATCH_ROWS)
            for offset in range(start, row_count, batch_rows):
                yield ParquetBatch(row_groups, offset, min(batch_rows, row_count - offset), encoded_row_bytes)


def _stream_tables(
    row_groups: RowGroups, value_bytes: Mapping[int, int], start: int
) -> Iterator[tuple[int, pa.Table]]:
    """Yields the rows of `row_groups` starting at row `start`, as pairs of a row offset and a table.

    `value_bytes` maps the index of each column to read to its estimated value size in bytes.
    """
    schema = pa.schema(map(row_groups.file.schema.field, value_bytes))
    batches = row_groups.stream_columns(value_bytes, _STREAMED_BATCH_BYTES)
    slicer = BatchSlicer(batches, schema, range(len(schema)))
    offset = 0
    while slices := slicer.read_slices(_MAX_BATCH_ROWS, _STREAMED_BATCH_BYTES):
        table = pa.Table.from_batches(slices)
        if offset + table.num_rows > start:
            yield max(offset, start), table.slice(max(start - offset, 0))
        offset += table.num_rows


def _coalesce_row_groups(metadata: pq.FileMetaData) -> Iterator[tuple[list[int], int, int]]:
    """Yields the indices of row groups to read together, their row count and their uncompressed size."""
    group_indices, row_count, byte_count = [], 0, 0
    for group_index in range(metadata.num_row_groups):
        if (group := metadata.row_group(group_index)).num_rows:
            group_indices.append(group_index)
            row_count, byte_count = row_count + group.num_rows, byte_count + group.total_byte_size
        if row_count >= _MIN_READ_ROWS or byte_count >= _MIN_READ_BYTES:
            yield group_indices, row_count, byte_count
            group_indices, row_count, byte_count = [], 0, 0
    if group_indices:
        yield group_indices, row_count, byte_count
