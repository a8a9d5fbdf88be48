"""Serializes batches as a Parquet file.

A string column has the type STRING unless it contains invalid UTF-8, which other readers would reject. Then
it is binary. The two types differ only in the footer, so the type is chosen when the file is finished.
"""

from __future__ import annotations

import io
from collections.abc import Set
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nes_core.types import Schema
from nes_worker.arrow import ARROW_TYPES
from nes_worker.formats.utf8 import is_utf8

_ROW_GROUP_ROWS = 1 << 17
_ROW_GROUP_BYTES = 64 << 20
_MAX_BUFFERED_BATCHES = 256
_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
"""The size of the trailer of a Parquet file: the four-byte footer length, followed by `_MAGIC`."""


class ParquetSerializer:
    """Buffers batches into row groups, and returns the bytes of the file in order."""

    def __init__(self, schema: Schema) -> None:
        self._declared_schema = schema
        self._string_columns = [field.name for field in schema if field.type.is_string]
        self._binary_columns: set[str] = set()
        self._file_schema = _create_file_schema(schema, self._binary_columns)
        self._batches: list[pa.RecordBatch] = []
        self._row_count = self._byte_count = 0
        self._buffer = _WriteBuffer()
        self._writer = _open_writer(self._buffer, self._file_schema, use_dictionary=self._string_columns)

    def convert_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Returns `batch` with the file's schema, as `add_batch` requires. This method is thread-safe."""
        self._binary_columns.update(
            [name for name in self._string_columns if not is_utf8(batch.column(name))]
        )
        # A view, because a cast would reject strings that are not UTF-8.
        columns = [batch.column(field.name).view(field.type) for field in self._file_schema]
        return pa.RecordBatch.from_arrays(columns, schema=self._file_schema)

    def add_batch(self, batch: pa.RecordBatch) -> bytes | None:
        """Buffers `batch`. Returns the next bytes of the file if a row group is complete, or else None."""
        self._batches.append(batch)
        self._row_count += batch.num_rows
        self._byte_count += batch.get_total_buffer_size()
        if self._row_count >= _ROW_GROUP_ROWS or self._byte_count >= _ROW_GROUP_BYTES:
            self._write_row_group()
            return self._buffer.take_bytes()
        if len(self._batches) >= _MAX_BUFFERED_BATCHES:
            # The batches of an unbounded stream may have one row each, and a kilobyte of overhead.
            self._batches = [pa.concat_batches(self._batches)]
        return None

    def finish_file(self) -> bytes:
        """Returns the remaining bytes of the file: the last row group and the footer."""
        with self._writer:
            self._write_row_group()
        final_schema = _create_file_schema(self._declared_schema, self._binary_columns)
        return _replace_schema(self._buffer.take_bytes(), self._file_schema, final_schema)

    def _write_row_group(self) -> None:
        batches, self._batches, self._row_count, self._byte_count = self._batches, [], 0, 0
        if batches:
            self._writer.write_table(pa.Table.from_batches(batches))


class _WriteBuffer(io.RawIOBase):
    """Collects Arrow's writes of one row group, or of the footer."""

    def __init__(self) -> None:
        self._writes: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._writes.append(data)
        return len(data)

    def take_bytes(self) -> bytes:
        writes, self._writes = self._writes, []
        return b"".join(writes)


def _open_writer(buffer: _WriteBuffer, schema: pa.Schema, use_dictionary: list[str]) -> pq.ParquetWriter:
    # A stored Arrow schema would contradict the types that `_replace_schema` sets.
    return pq.ParquetWriter(
        buffer,
        schema,
        compression="snappy",
        use_dictionary=use_dictionary,
        write_batch_size=1 << 14,
        store_schema=False,
    )


def _create_file_schema(declared_schema: Schema, binary_columns: Set[str]) -> pa.Schema:
    return pa.schema(
        pa.field(
            field.name,
            pa.string()
            if field.type.is_string and field.name not in binary_columns
            else ARROW_TYPES[field.type],
            field.nullable,
        )
        for field in declared_schema
    )


def _replace_schema(file_end: bytes, old_schema: pa.Schema, new_schema: pa.Schema) -> bytes:
    """Returns `file_end`, the last bytes of a file, with `old_schema` replaced by `new_schema` in the footer.

    Arrow has no API to edit a footer. A footer begins with the format version and the schema. The footers of
    two empty files therefore differ only in a prefix within these two fields, and all footers with the same
    schema share that prefix.
    """
    if old_schema == new_schema:
        return file_end
    old_footer, new_footer = _create_empty_footer(old_schema), _create_empty_footer(new_schema)
    byte_pairs = zip(reversed(old_footer), reversed(new_footer), strict=False)
    suffix_length = next(index for index, (old, new) in enumerate(byte_pairs) if old != new)
    old_prefix, new_prefix = old_footer[:-suffix_length], new_footer[:-suffix_length]
    pages, footer = _split_footer(file_end)
    assert footer.startswith(old_prefix)
    footer = new_prefix + footer.removeprefix(old_prefix)
    return pages + footer + len(footer).to_bytes(4, "little") + _MAGIC


def _create_empty_footer(schema: pa.Schema) -> bytes:
    _open_writer(buffer := _WriteBuffer(), schema, use_dictionary=[]).close()
    return _split_footer(buffer.take_bytes())[1]


def _split_footer(file_end: bytes) -> tuple[bytes, bytes]:
    """Returns the bytes of `file_end` before the footer, and the footer without the trailer."""
    footer_start = -_TRAILER_BYTES - int.from_bytes(file_end[-_TRAILER_BYTES : -len(_MAGIC)], "little")
    return file_end[:footer_start], file_end[footer_start:-_TRAILER_BYTES]
