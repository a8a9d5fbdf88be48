"""The memory source, which reads the tables and iterators that this process has registered."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Protocol
from weakref import WeakValueDictionary

import pyarrow as pa

from nes_core.connectors.memory import MemorySource
from nes_core.connectors.protocols import BatchReader, Context, RecordBatchLike
from nes_core.errors import Code, NesError
from nes_worker.formats.arrow_encodings import decode_column
from nes_worker.formats.batch_slicer import BatchSlicer

_BYTES_PER_ROW = 4
"""The assumed row size for converting a block size to a row count.

It is small, because rows that need no decoding require large batches to amortize Python calls.
"""
_MAX_BATCH_BLOCKS = 8
"""The limit on a batch's decoded bytes, as a multiple of the block size."""


class RegisteredTable(Protocol):
    def open_reader(self, context: Context) -> BatchReader: ...


_tables_by_id: WeakValueDictionary[str, RegisteredTable] = WeakValueDictionary()


def register_table(table: RegisteredTable) -> str:
    """Registers `table` and returns its id, which is valid until `table` is garbage-collected."""
    _tables_by_id[table_id := secrets.token_hex(16)] = table
    return table_id


def open_memory_source(options: MemorySource, context: Context) -> BatchReader:
    if (table := _tables_by_id.get(options.table_id)) is None:
        raise NesError(Code.CannotOpenSource, "only the process that registered a table can read it")
    return table.open_reader(context)


class TableReader:
    live = False

    def __init__(self, table: pa.Table, column_indices: Iterable[int]) -> None:
        """Creates a reader of `table`. Only the columns at `column_indices` count towards batch sizes."""
        self._slicer: BatchSlicer | None = BatchSlicer(table.to_batches(), table.schema, column_indices)

    def read_batch(self, size: int) -> RecordBatchLike | None:
        if not (slicer := self._slicer):
            return None
        slices = slicer.read_slices(max(size // _BYTES_PER_ROW, 1), size * _MAX_BATCH_BLOCKS)
        return _ConcatenatedBatch(slices) if len(slices) > 1 else slices[0] if slices else None

    def close(self) -> None:
        self._slicer = None


class _ConcatenatedBatch:
    """A batch that concatenates `slices` lazily, so that unused columns are not copied or decoded."""

    def __init__(self, slices: list[pa.RecordBatch]) -> None:
        self._table = pa.Table.from_batches(slices)
        self.schema: pa.Schema = self._table.schema
        self.num_rows: int = self._table.num_rows
        self.nbytes: int = self._table.nbytes

    def column(self, index: int) -> pa.Array:
        return pa.concat_arrays(decode_column(self._table.column(index)).chunks)


class IteratorReader:
    """Reads record batches from the user's generator `batches`, which cannot be interrupted.

    If `close` is called during `read_batch`, the generator is closed when `read_batch` returns.
    """

    live = True

    def __init__(self, batches: Generator[RecordBatchLike]) -> None:
        self._batches = batches
        self._closed = threading.Event()

    def read_batch(self, size: int) -> RecordBatchLike | None:
        while not self._closed.is_set():
            batch = next(self._batches, None)
            if batch is None or (batch.num_rows and not self._closed.is_set()):
                return batch
        self.close()
        return None

    def close(self) -> None:
        self._closed.set()
        with suppress(ValueError):  # "generator already executing"
            self._batches.close()
