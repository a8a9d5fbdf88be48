"""Opens and calls a connector in tests, with the engine's threading model but without the engine."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

from nes_core.connectors.formats import InputFormat, OutputFormat
from nes_core.connectors.protocols import (
    BatchReader,
    Context,
    Interrupted,
    InterruptibleWriter,
    MessageReader,
    OffsetCommitter,
    RestoreContext,
    SinkOptions,
    SourceOptions,
    SplitReader,
    Writer,
)
from nes_core.connectors.registry import (
    SINK_PREFIX,
    SOURCE_PREFIX,
    open_connector,
    parse_sink_options,
    parse_source_options,
)
from nes_core.plan import ConnectorConfig
from nes_systest.connectors.records import SCHEMA, DeliveryTracker, batch
from nes_systest.connectors.rigs import Rig, SinkRig, SourceRig
from nes_systest.connectors.watchdog import SerialExecutor, assert_condition, run_in_thread, wait_for_result

T = TypeVar("T")

READ_BYTES = 10_007
"""The requested size of each read. It is prime, so that reads end inside a record."""


def make_source_options(connector: str, options: Mapping[str, object]) -> SourceOptions:
    return parse_source_options(_create_connector_config(connector, SOURCE_PREFIX, options))


def make_sink_options(connector: str, options: Mapping[str, object]) -> SinkOptions:
    return parse_sink_options(_create_connector_config(connector, SINK_PREFIX, options))


def create_context(options: SourceOptions | SinkOptions, resumption: RestoreContext | None = None) -> Context:
    """Returns a connector context with `SCHEMA` and the default format options.

    The extension of `options.path` selects the input format. `resumption` is the checkpoint state to restore,
    or None if checkpoints are disabled.
    """
    input_format = InputFormat.parse({}, {}, options.path)
    return Context(SCHEMA, Path, OutputFormat(), input_format, resumption=resumption, is_embedded=True)


def read_records(
    reader: SplitReader, size: int, incomplete_line: bytes
) -> tuple[bytes | pa.RecordBatch | None, bytes]:
    """Reads about `size` bytes from `reader`, continuing the previous read's `incomplete_line`.

    Returns the complete records, or None at end of input, and the new incomplete line.
    """
    if isinstance(reader, MessageReader):
        return b"\n".join(messages) if (messages := reader.read_messages(size)) else None, b""
    if isinstance(reader, BatchReader):
        if (input_batch := reader.read_batch(size)) is None:
            return None, b""
        columns = {name: input_batch.column(index) for index, name in enumerate(input_batch.schema.names)}
        return pa.record_batch(columns), b""
    buffer = memoryview(bytearray(size))
    if not (byte_count := reader.read_into(buffer)):
        return None, incomplete_line
    complete_lines, _, remainder = (incomplete_line + buffer[:byte_count]).rpartition(b"\n")
    return complete_lines, remainder


def _create_connector_config(connector: str, prefix: str, options: Mapping[str, object]) -> ConnectorConfig:
    prefixed_options = {
        prefix + key.upper(): str(value) for key, value in options.items() if value is not None
    }
    return ConnectorConfig(connector, prefixed_options)


class _Driver:
    def __init__(self, rig: Rig, tracker: DeliveryTracker) -> None:
        self._timeout_seconds = rig.patience_seconds
        self._tracker = tracker
        self._send_executor = SerialExecutor()
        self._pending_sends: list[Future[None]] = []

    def stop_executor(self) -> None:
        self._send_executor.close()

    def _call_with_timeout(self, operation: str, function: Callable[[], T]) -> T:
        return wait_for_result(run_in_thread(function), operation, self._timeout_seconds)

    def _submit_send(self, function: Callable[[], None]) -> Future[None]:
        self._pending_sends.append(self._send_executor.submit(function))
        return self._pending_sends[-1]

    def _raise_send_errors(self) -> None:
        while self._pending_sends and self._pending_sends[0].done():
            self._pending_sends.pop(0).result()

    def _wait_for_sends(self, operation: str) -> None:
        while self._pending_sends:
            wait_for_result(self._pending_sends.pop(0), operation, self._timeout_seconds)


class SourceDriver(_Driver):
    def __init__(self, rig: SourceRig, tracker: DeliveryTracker) -> None:
        super().__init__(rig, tracker)
        self._rig = rig
        self._readers: list[SplitReader] = []
        self._read_futures: list[Future[None]] = []
        self._end_expected = threading.Event()
        self._is_cancelled = False
        if rig.live:
            self._open_source()

    def send_records(self, numbers: range) -> Future[None]:
        return self._submit_send(partial(self._rig.send, numbers))

    def poll_results(self) -> None:
        """Raises the exception of any background send or read that has failed."""
        self._raise_send_errors()
        for future in self._read_futures:
            if future.done():
                future.result()

    def finish(self) -> None:
        self._wait_for_sends("the rig's send")
        if self._rig.ends:
            self._end_expected.set()
            self._rig.end()
        if not self._readers:
            self._open_source()
        if self._rig.ends:
            self._wait_for_reads("a read at the end of the input")
        self.cancel()

    def cancel(self) -> None:
        if not self._is_cancelled:
            self._is_cancelled = True
            if not self._readers:
                self._wait_for_sends("the rig's send")
                self._open_source()
            self._end_expected.set()
            self.close()
            self._wait_for_reads("a read of a closed source")

    def close(self) -> None:
        for reader in self._readers:
            self._call_with_timeout("close", reader.close)

    def _open_source(self) -> None:
        options = make_source_options(self._rig.connector, self._rig.options())
        opened = self._call_with_timeout("opening", lambda: open_connector(options, create_context(options)))
        self._readers = list(opened.values()) if isinstance(opened, Mapping) else [opened]
        self._read_futures = [run_in_thread(partial(self._consume_split, reader)) for reader in self._readers]
        self._rig.ready()

    def _consume_split(self, reader: SplitReader) -> None:
        for records in self._iterate_records(reader):
            self._tracker.track_records(records)
            if isinstance(reader, OffsetCommitter):
                reader.commit(reader.position())
        assert_condition(
            self._end_expected.is_set() or not self._rig.live, "the stream ended, but its input had not"
        )

    def _iterate_records(self, reader: SplitReader) -> Iterator[bytes | pa.RecordBatch]:
        incomplete_line = b""
        while True:
            try:
                records, incomplete_line = read_records(reader, READ_BYTES, incomplete_line)
            except Interrupted:
                incomplete_line = b""
                continue
            if records is None:
                break
            yield records
        if incomplete_line and not self._is_cancelled:
            yield incomplete_line

    def _wait_for_reads(self, operation: str) -> None:
        for future in self._read_futures:
            wait_for_result(future, operation, self._timeout_seconds)


class SinkDriver(_Driver):
    def __init__(self, rig: SinkRig, tracker: DeliveryTracker) -> None:
        super().__init__(rig, tracker)
        self._rig = rig
        self._is_closing = False
        options = make_sink_options(rig.connector, rig.options())
        self.writer: Writer = self._call_with_timeout(
            "opening", lambda: open_connector(options, create_context(options))
        )

    def send_records(self, numbers: range) -> Future[None]:
        encoded = self.writer.encode(batch(numbers))
        return self._submit_send(partial(self._write_unless_closing, encoded))

    def poll_results(self) -> None:
        """Passes newly received records to the tracker. Re-raises the exception of a failed write."""
        self._raise_send_errors()
        if self._rig.live or self._is_closing:
            for records in self._rig.received():
                self._tracker.track_records(records)

    def finish(self) -> None:
        self._wait_for_sends("a write")
        self._is_closing = True
        self.close()

    def cancel(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            if isinstance(self.writer, InterruptibleWriter):
                self._call_with_timeout("interrupt", self.writer.interrupt)
            self._wait_for_sends("a write of a stopped query")
            self.close()

    def close(self) -> None:
        wait_for_result(self._send_executor.submit(self.writer.close), "close", self._timeout_seconds)

    def _write_unless_closing(self, encoded: Any) -> None:
        if not self._is_closing:
            self.writer.write(encoded)


Driver: TypeAlias = SourceDriver | SinkDriver
