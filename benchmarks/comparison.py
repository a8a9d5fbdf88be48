"""Times source and sink connectors without the engine, for comparison with their client libraries."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pyarrow as pa

from nes_core.config.settings import Settings
from nes_core.connectors.protocols import BatchReader, MessageReader, OffsetCommitter, SplitReader
from nes_core.connectors.registry import open_connector
from nes_systest.connectors.drivers import create_context, make_sink_options, make_source_options

BLOCK_BYTES = Settings().block_bytes


@dataclass(frozen=True)
class Comparison:
    """One benchmark of a connector against the client library that it uses.

    `time_connector` and `time_library` each return the seconds to transfer `record_count` records.
    """

    name: str
    library: str
    record_count: int
    time_connector: Callable[[], float]
    time_library: Callable[[], float]


def time_call(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_source(connector: str, options: Mapping[str, object], expected_size: int) -> float:
    """Returns the seconds to open the source `connector` with `options` and read `expected_size`.

    `expected_size` is in rows for a `BatchReader`, and otherwise in bytes. Each split is read on its own
    thread.
    """
    parsed_options = make_source_options(connector, options)
    start = time.perf_counter()
    opened = open_connector(parsed_options, create_context(parsed_options))
    readers = list(opened.values()) if isinstance(opened, Mapping) else [opened]
    counts, end_times = [0] * len(readers), []

    def read_split(index: int) -> None:
        reader, buffer = readers[index], memoryview(pa.allocate_buffer(BLOCK_BYTES)).cast("B")
        read_once = _make_read_function(reader, buffer)
        committer = reader if isinstance(reader, OffsetCommitter) else None
        while count := read_once():
            counts[index] += count
            if committer:
                committer.commit(committer.position())
            if sum(counts) >= expected_size:
                end_times.append(time.perf_counter())
                for other_reader in readers:
                    other_reader.close()
                return

    with ThreadPoolExecutor(len(readers)) as pool, ExitStack() as stack:
        for reader in readers:
            stack.callback(reader.close)
        list(pool.map(read_split, range(len(readers))))
    if not end_times:
        raise AssertionError(f"the {connector} source ended after {sum(counts)} of {expected_size}")
    return end_times[0] - start


def _make_read_function(reader: SplitReader, buffer: memoryview) -> Callable[[], int]:
    if isinstance(reader, MessageReader):
        return lambda: sum(map(len, reader.read_messages(BLOCK_BYTES)))
    if isinstance(reader, BatchReader):
        return lambda: _decode_batch(reader)
    return lambda: reader.read_into(buffer)


def _decode_batch(reader: BatchReader) -> int:
    if (batch := reader.read_batch(BLOCK_BYTES)) is None:
        return 0
    for index in range(len(batch.schema)):
        batch.column(index)
    return batch.num_rows


def make_sink_timer(
    connector: str,
    options: Mapping[str, object],
    batches: Sequence[pa.RecordBatch],
    *,
    include_encoding: bool = False,
) -> Callable[[], float]:
    """Returns a function that measures the seconds to write `batches` to the sink `connector` and close it.

    If `include_encoding` is true, the time includes encoding, which the compared library must then perform
    too. Otherwise `batches` are encoded once. Encoding before each run would reuse the most recently freed
    memory, and leave the page cache with pages that a virtual machine must first request from its host.
    """
    parsed_options = make_sink_options(connector, options)
    encoded_batches: list[object] = []

    def time_writes() -> float:
        with closing(open_connector(parsed_options, create_context(parsed_options))) as writer:
            if not (include_encoding or encoded_batches):
                encoded_batches.extend(map(writer.encode, batches))
            start = time.perf_counter()
            for encoded in encoded_batches or map(writer.encode, batches):
                writer.write(encoded)
        return time.perf_counter() - start

    return time_writes
