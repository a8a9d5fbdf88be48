"""Defines `Result`, which delivers the rows of a statement and controls its query."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from nes_coordinator.jobs.status import QueryStatus
from nes_core.control import State
from nes_core.errors import Code, NesError, format_value_for_error
from nes_worker.formats.utf8 import find_invalid_utf8
from nestream.times import to_temporal_array

if TYPE_CHECKING:
    from nes_coordinator.jobs.handle import QueryHandle
    from nestream.tables import InMemorySource


class _ResultBuffer:
    """A thread-safe queue of the result batches of `query`.

    If `query` fails, the queue ends without an error, and `Result.wait` raises the error.
    """

    def __init__(self, query: QueryHandle) -> None:
        self._incoming_batches = query.iter_batches()
        self._buffered_batches: deque[pa.RecordBatch] = deque()
        self._receive_lock = threading.Lock()
        self._prefetch_deadline = 0.0
        self._is_prefetching = False
        self._prefetch_lock = threading.Lock()

    def take_batch(self) -> pa.RecordBatch | None:
        while True:
            with suppress(IndexError):
                return self._buffered_batches.popleft()
            with self._receive_lock:
                if not (self._buffered_batches or self._receive_batch()):
                    return None

    def start_prefetch(self, seconds: float) -> None:
        """Buffers batches on a background thread for `seconds`, so the query advances without a reader."""
        with self._prefetch_lock:
            self._prefetch_deadline = max(self._prefetch_deadline, time.monotonic() + seconds)
            if not self._is_prefetching:
                self._is_prefetching = True
                threading.Thread(target=self._prefetch_batches, name="nes-results", daemon=True).start()

    def _prefetch_batches(self) -> None:
        while True:
            with self._prefetch_lock:
                self._is_prefetching = time.monotonic() < self._prefetch_deadline
                if not self._is_prefetching:
                    return
            with self._receive_lock:
                if not self._receive_batch():
                    return

    def _receive_batch(self) -> bool:
        with suppress(NesError, StopIteration):
            self._buffered_batches.append(next(self._incoming_batches))
            return True
        return False


class Result:
    """The return value of `Connection.sql`. Its query advances only as fast as its rows are read.

    Iteration yields each row once. `to_arrow` collects the remaining rows, and caches them.
    """

    schema: pa.Schema

    def __init__(
        self,
        schema: pa.Schema,
        rows: QueryHandle | pa.Table,
        stop_all_queries: Callable[[], None],
        input_tables: Sequence[InMemorySource] = (),
    ) -> None:
        self.schema = schema
        self._table: pa.Table | None = rows if isinstance(rows, pa.Table) else None
        self._query: QueryHandle | None = None if self._table is not None else rows
        self._buffer = _ResultBuffer(self._query) if self._query else None
        self._stop_all_queries = stop_all_queries
        self._input_tables = input_tables
        self._is_stop_requested = False

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        """Yields record batches while the query runs. Raises the query's error after the last batch."""
        if self._table is not None:
            yield from self._table.to_batches()
            return
        while self._buffer:
            with self._stop_queries_on_interrupt():
                batch = self._buffer.take_batch()
            if batch is None:
                break
            yield self._convert_batch(batch)
        self.wait()
        if not self._is_stop_requested and self.status().state is State.STOPPED:
            message = "the query was stopped before its end; read a result while its connection is open"
            raise NesError(Code.QueryNotFound, message)

    def to_arrow(self) -> pa.Table:
        """Waits for the query to end, and returns all rows that iteration has not consumed."""
        if self._table is None:
            with self._stop_queries_on_interrupt():
                self._table = pa.Table.from_batches(list(self), self.schema)
        return self._table

    def to_pandas(self) -> Any:
        """Returns `to_arrow()` as a `pandas.DataFrame`. Integer columns with NULLs use a nullable dtype."""
        import pandas  # type: ignore[import-untyped]

        table = self.to_arrow()
        frame = table.to_pandas()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.null_count and pa.types.is_integer(column.type):
                null_mask = column.is_null().to_numpy()
                frame[name] = pandas.arrays.IntegerArray(column.fill_null(0).to_numpy(), null_mask, copy=True)
        return frame

    def to_polars(self) -> Any:
        """Returns `to_arrow()` as a `polars.DataFrame`."""
        import polars

        return polars.DataFrame(self.to_arrow())

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Exports the batches through Arrow's PyCapsule stream interface."""
        return pa.RecordBatchReader.from_batches(self.schema, iter(self)).__arrow_c_stream__(requested_schema)

    def status(self) -> QueryStatus:
        """Returns the query's state, its operator metrics and, if the query has failed, its error."""
        return self._query.status() if self._query else QueryStatus(State.FINISHED, None, {})

    def wait(self, timeout: float | None = None) -> bool:
        """Waits at most `timeout` seconds, or indefinitely if None, and returns whether the query has ended.

        Raises the query's error if it has failed. Rows that arrive during the wait are buffered in memory
        until they are read.
        """
        if not (self._query and self._buffer):
            return True
        try:
            with self._stop_queries_on_interrupt():
                if self._query.wait(0):
                    return True
                if self._query.has_results:
                    self._buffer.start_prefetch(math.inf if timeout is None else timeout)
                return self._query.wait(timeout)
        except NesError as error:
            raise error from next(
                (table.iterator_error for table in self._input_tables if table.iterator_error), None
            )

    def stop(self) -> None:
        """Stops the query without firing its open windows. Buffered rows can still be read."""
        self._is_stop_requested = True
        if self._query:
            self._query.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        columns = ", ".join(f"{field.name}: {field.type}" for field in self.schema)
        return f"<nestream.Result {self.status().state.name} ({columns})>"

    @contextmanager
    def _stop_queries_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._stop_all_queries()
            raise

    def _convert_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = []
        for column, field in zip(batch.columns, self.schema, strict=True):
            try:
                is_time = pa.types.is_temporal(field.type)
                columns.append(to_temporal_array(column, field.type) if is_time else column.cast(field.type))
            except pa.ArrowInvalid as error:
                if self._query:
                    self._query.stop()
                reason = str(error)
                if field.type == pa.string():
                    value = format_value_for_error(repr(find_invalid_utf8(column)), quoted=False)
                    reason = f"{value} is not UTF-8; select its TO_BASE64"
                message = f'the column "{field.name}" cannot be returned as {field.type}: {reason}'
                raise NesError(Code.FormattingError, message) from None
        return pa.record_batch(columns, schema=self.schema)
