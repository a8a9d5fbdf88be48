"""Opens Arrow's Parquet reader on an input file, and translates its errors to `NesError`."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from nes_core.errors import Code, NesError, SourceLocation

_STREAMING_OPTIONS = {"buffer_size": 128 << 10, "pre_buffer": False}
"""The Arrow reader options that load one page at a time instead of whole column chunks."""


class RandomAccessFile(Protocol):
    """An input file that has no open file descriptor between reads."""

    name: str
    size: int

    def open_verified(self) -> AbstractContextManager[io.FileIO]:
        """Returns a context manager that opens the file, and raises on exit if the file has changed."""

    def read_range(self, offset: int, size: int) -> bytes:
        """Returns up to `size` bytes at `offset`."""


class ParquetFile:
    """Caches the footer of a Parquet file, and opens Arrow readers on demand. No descriptor stays open."""

    def __init__(self, file: RandomAccessFile) -> None:
        self.input = file
        self.metadata: pq.FileMetaData = None
        with self.open_reader() as reader:
            self.metadata, self.schema = reader.metadata, reader.schema_arrow
            leaf_indices = {path[0]: leaf for leaf, path in enumerate(reader.column_paths)}
        self.leaf_indices = [leaf_indices.get(name) for name in self.schema.names]
        """The Parquet leaf column index of each field of `schema`, or None for a field without a leaf."""

    def get_column_chunks(
        self, group_indices: Sequence[int], column_index: int
    ) -> list[pq.ColumnChunkMetaData]:
        return [
            self.metadata.row_group(group).column(self.leaf_indices[column_index]) for group in group_indices
        ]

    @contextmanager
    def open_reader(self, *, streaming: bool = False, **options: Any) -> Iterator[pq.ParquetReader]:
        """Opens a reader with Arrow's `options`, for use by a single thread.

        If `streaming` is true, the reader loads one page at a time instead of whole column chunks.
        """
        with (
            self.input.open_verified() as file,
            pa.OSFile(os.dup(file.fileno())) as source,
            self._translate_errors(),
        ):
            yield self._create_reader(source, **options, **(_STREAMING_OPTIONS if streaming else {}))

    def stream_batches(
        self, group_indices: Sequence[int], column_indices: Sequence[int], batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Yields the columns `column_indices` of the row groups `group_indices`, `batch_rows` rows at a time.

        No file descriptor is open between batches.
        """
        leaf_indices = [self.leaf_indices[index] for index in column_indices]
        with self._translate_errors():
            reader = self._create_reader(_ReopeningFile(self.input), **_STREAMING_OPTIONS)
            yield from reader.iter_batches(batch_rows, group_indices, leaf_indices, use_threads=False)

    def _create_reader(self, source: Any, **options: Any) -> pq.ParquetReader:
        reader = pq.ParquetReader()
        # Spark's INT96 timestamps after the year 2262 would overflow as nanoseconds.
        reader.open(
            source,
            metadata=self.metadata,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
            **options,
        )
        return reader

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            message = f"this is not a valid Parquet file: {error}"
            raise NesError(Code.CannotFormatSourceData, message, SourceLocation(self.input.name)) from None


class _ReopeningFile(io.RawIOBase):
    def __init__(self, file: RandomAccessFile) -> None:
        self._file = file
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._file.size}[whence]
        )
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self._file.read_range(self._offset, size)
        self._offset += len(data)
        return data
