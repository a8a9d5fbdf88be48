"""Decodes the columns of consecutive Parquet row groups, and estimates their decoded size."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from nes_worker.formats.arrow_encodings import MIN_VALUE_BYTES, get_fixed_size, get_string_lengths
from nes_worker.formats.parquet.dictionary_page import find_max_dictionary_length, get_chunk_offset
from nes_worker.formats.parquet.file import ParquetFile

_MAX_DICTIONARY_INDEX_BYTES = 8
"""The average encoded value size at which a string column counts as no longer dictionary-encoded."""
_PREFIX_ENCODING = "DELTA_BYTE_ARRAY"
_MAX_TEXT_BATCH_ROWS = 4096
"""The batch row limit for strings without a dictionary, whose lengths may far exceed the average."""


class RowGroups:
    """Consecutive row groups that are read together. Each column is decoded once, on first use."""

    def __init__(self, file: ParquetFile, group_indices: list[int], *, row_limit: int | None = None) -> None:
        self.file = file
        self._group_indices = group_indices
        self._row_limit = row_limit
        self._columns: dict[int, pa.ChunkedArray] = {}
        self._lock = threading.Lock()

    def get_column(self, index: int) -> pa.ChunkedArray:
        with self._lock:
            if index not in self._columns:
                self._columns[index] = self._decode_column(index)
            return self._columns[index]

    def get_end_offset(self) -> int:
        """Returns the file offset after the last page of these row groups."""
        groups = map(self.file.metadata.row_group, self._group_indices)
        chunks = (group.column(leaf) for group in groups for leaf in range(group.num_columns))
        return int(
            max(
                get_chunk_offset(column_chunk) + column_chunk.total_compressed_size for column_chunk in chunks
            )
        )

    def estimate_value_bytes(self, index: int) -> int:
        """Returns an upper bound on the average decoded size in bytes of a value of column `index`.

        If `is_prefix_encoded(index)` is true, the result is only an estimate.
        """
        if size := get_fixed_size(self.file.schema.field(index).type):
            return size
        chunks = self.file.get_column_chunks(self._group_indices, index)
        with self.file.input.open_verified() as file:
            shared_length = max(find_max_dictionary_length(file, column_chunk) for column_chunk in chunks)
        if self.is_prefix_encoded(index):
            shared_length = max(shared_length, self._read_first_length(index))
        return MIN_VALUE_BYTES + _get_average_size(chunks) + shared_length

    def is_prefix_encoded(self, index: int) -> bool:
        """Returns whether column `index` uses DELTA_BYTE_ARRAY, whose size is known only after decoding."""
        if get_fixed_size(self.file.schema.field(index).type):
            return False
        return any(
            _PREFIX_ENCODING in column_chunk.encodings
            for column_chunk in self.file.get_column_chunks(self._group_indices, index)
        )

    def is_read_as_dictionary(self, index: int) -> bool:
        """Returns whether column `index` is read as an Arrow dictionary array.

        With a dictionary array, only the rows that pass a filter are expanded.
        """
        # By default Arrow restores a stored dictionary type, whose index type may be too narrow.
        if pa.types.is_dictionary(data_type := self.file.schema.field(index).type):
            return True
        if get_fixed_size(data_type):
            return False
        chunks = self.file.get_column_chunks(self._group_indices, index)
        # Arrow cannot build a dictionary from DELTA encodings, and row groups may differ in encoding.
        if any(
            encoding.startswith("DELTA_") for column_chunk in chunks for encoding in column_chunk.encodings
        ):
            return False
        return chunks[0].has_dictionary_page and _get_average_size(chunks) < _MAX_DICTIONARY_INDEX_BYTES

    def stream_columns(self, value_bytes: Mapping[int, int], max_bytes: int) -> Iterator[pa.RecordBatch]:
        """Yields batches of about `max_bytes` decoded bytes. Only dictionary columns are fully materialized.

        `value_bytes` maps the index of each column to read to its `estimate_value_bytes` result.
        """
        indices = list(value_bytes)
        streamed_indices = [index for index in indices if not self.is_read_as_dictionary(index)]
        batch_rows = max(
            max_bytes // max(sum(value_bytes[index] for index in streamed_indices), MIN_VALUE_BYTES), 1
        )
        if any(get_fixed_size(self.file.schema.field(index).type) is None for index in streamed_indices):
            batch_rows = min(batch_rows, _MAX_TEXT_BATCH_ROWS)
        start = 0
        for batch in self.file.stream_batches(self._group_indices, streamed_indices, batch_rows):
            decoded = dict(zip(streamed_indices, batch.columns, strict=True))
            columns = [
                decoded[index] if index in decoded else self.get_column(index).slice(start, batch.num_rows)
                for index in indices
            ]
            yield from pa.table(columns, names=list(map(str, indices))).to_batches()
            start += batch.num_rows

    def _decode_column(self, index: int) -> pa.ChunkedArray:
        leaf_indices = [self.file.leaf_indices[index]]
        read_dictionary = leaf_indices if self.is_read_as_dictionary(index) else None
        with self.file.open_reader(
            streaming=bool(self._row_limit), read_dictionary=read_dictionary
        ) as reader:
            if self._row_limit:
                batches = reader.iter_batches(
                    self._row_limit, self._group_indices, leaf_indices, use_threads=False
                )
                return _read_first_rows(batches, self._row_limit)
            return reader.read_row_groups(self._group_indices, leaf_indices, use_threads=False).column(0)

    def _read_first_length(self, index: int) -> int:
        first_row = next(self.file.stream_batches(self._group_indices, [index], batch_rows=1))
        return int(get_string_lengths(first_row.column(0))[0])


def _get_average_size(chunks: list[pq.ColumnChunkMetaData]) -> int:
    return int(
        sum(column_chunk.total_uncompressed_size for column_chunk in chunks)
        // sum(column_chunk.num_values for column_chunk in chunks)
    )


def _read_first_rows(batches: Iterator[pa.RecordBatch], row_count: int) -> pa.ChunkedArray:
    """Reads from `batches` until it has at least `row_count` rows, and returns their first column.

    Several batches may be needed, because Arrow ends a batch where the dictionary changes.
    """
    chunks = []
    while row_count > 0:
        chunks.append(next(batches).column(0))
        row_count -= len(chunks[-1])
    return pa.chunked_array(chunks)
