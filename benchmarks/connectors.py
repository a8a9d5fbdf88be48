"""Compares each connector with a loop that only reads or writes through the same client library."""

from __future__ import annotations

import gzip
import io
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.brokers import iter_broker_comparisons
from benchmarks.comparison import BLOCK_BYTES, Comparison, make_sink_timer, time_call, time_source
from benchmarks.run import BenchmarkRun
from benchmarks.tables import Table
from nes_core.connectors.formats import Format, OutputFormat
from nes_systest.connectors import SCHEMA, batch
from nes_worker.formats.text_encoder import TextEncoder

_BATCH_ROWS = 100_000
_MIN_SECONDS = 2.5
_GZIP_BATCH_STRIDE = 5
"""The step between the batches that the gzip input contains. It has fewer, because gzip is slow."""


def measure_connectors(bench: BenchmarkRun) -> Table:
    table = Table(["Connector", "Library", "Nestream", "Bare", "Ratio"])
    for comparison in chain(_iter_local_comparisons(bench), iter_broker_comparisons(bench)):
        if any(
            name_filter.casefold() in comparison.name.casefold() for name_filter in bench.name_filters or [""]
        ):
            rounds = _measure_rounds(comparison, bench)
            connector_rate, library_rate = (
                comparison.record_count / statistics.median(times) / 1e3
                for times in zip(*rounds, strict=True)
            )
            table.add_row(
                comparison.name,
                comparison.library,
                connector_rate,
                library_rate,
                connector_rate / library_rate,
            )
    return table


def _measure_rounds(comparison: Comparison, bench: BenchmarkRun) -> list[tuple[float, float]]:
    """Returns the durations in seconds of the connector and the library of `comparison`, per round.

    Runs at least `bench.repeat_count` rounds, and for at least `_MIN_SECONDS` scaled to the row count,
    because a measurement of a few milliseconds is mostly noise.
    """
    # Not timed: the first round encodes, loads libraries and touches fresh memory.
    comparison.time_connector()
    comparison.time_library()
    rounds: list[tuple[float, float]] = []
    deadline = time.monotonic() + bench.scale_by_row_count(_MIN_SECONDS)
    while len(rounds) < bench.repeat_count or time.monotonic() < deadline:
        rounds.append((comparison.time_connector(), comparison.time_library()))
    return rounds


def _iter_local_comparisons(bench: BenchmarkRun) -> Iterator[Comparison]:
    row_count = bench.row_count // 2
    batches = [
        batch(range(row_count)[first : first + _BATCH_ROWS]) for first in range(0, row_count, _BATCH_ROWS)
    ]
    blocks = list(map(TextEncoder(SCHEMA, Format.CSV, OutputFormat()).encode, batches))
    yield from _iter_file_comparisons(bench.scratch_directory, row_count, batches, blocks)
    yield from _iter_gzip_comparisons(
        bench.scratch_directory, batches[::_GZIP_BATCH_STRIDE], blocks[::_GZIP_BATCH_STRIDE]
    )
    yield from _iter_parquet_comparisons(bench.scratch_directory, row_count, batches)
    yield from _iter_tcp_comparisons(row_count, batches, blocks)


def _iter_file_comparisons(
    directory: Path, row_count: int, batches: Sequence[pa.RecordBatch], blocks: Sequence[memoryview]
) -> Iterator[Comparison]:
    def write_blocks(path: Path) -> None:
        with path.open("wb", buffering=0) as file:
            file.writelines(blocks)

    write_blocks(source := directory / "in.csv")
    time_connector = partial(time_source, "FILE", {"FILE_PATH": source}, source.stat().st_size)
    yield Comparison(
        "File source", "io", row_count, time_connector, lambda: _time_read_to_end(io.FileIO(source))
    )
    source.unlink()
    sink = directory / "out.csv"
    time_sink = make_sink_timer("FILE", {"FILE_PATH": sink}, batches)
    yield Comparison(
        "File sink",
        "io",
        row_count,
        _remove_output_after(sink, time_sink),
        _remove_output_after(sink, lambda: time_call(partial(write_blocks, sink))),
    )


def _iter_gzip_comparisons(
    directory: Path, batches: Sequence[pa.RecordBatch], blocks: Sequence[memoryview]
) -> Iterator[Comparison]:
    source = directory / "in.csv.gz"
    source.write_bytes(gzip.compress(b"".join(blocks), compresslevel=1))
    time_connector = partial(time_source, "FILE", {"FILE_PATH": source}, sum(map(len, blocks)))
    row_count = sum(map(len, batches))
    yield Comparison(
        "File source, gzip",
        "gzip",
        row_count,
        time_connector,
        lambda: _time_read_to_end(gzip.GzipFile(source)),
    )


def _iter_parquet_comparisons(
    directory: Path, row_count: int, batches: Sequence[pa.RecordBatch]
) -> Iterator[Comparison]:
    table = pa.Table.from_batches(batches)
    source, sink = directory / "in.parquet", directory / "out.parquet"
    pq.write_table(table, source)

    def read_row_groups() -> None:
        with pq.ParquetFile(source) as file:
            for group in range(file.num_row_groups):
                file.read_row_group(group, use_threads=False)

    time_connector = partial(time_source, "FILE", {"FILE_PATH": source}, row_count)
    yield Comparison(
        "File source, Parquet", "pyarrow", row_count, time_connector, partial(time_call, read_row_groups)
    )
    time_sink = make_sink_timer("FILE", {"FILE_PATH": sink}, batches, include_encoding=True)
    # As in the sink, which uses dictionary encoding only for string columns.
    time_library = partial(time_call, partial(pq.write_table, table, sink, use_dictionary=False))
    yield Comparison(
        "File sink, Parquet",
        "pyarrow",
        row_count,
        _remove_output_after(sink, time_sink),
        _remove_output_after(sink, time_library),
    )


def _iter_tcp_comparisons(
    row_count: int, batches: Sequence[pa.RecordBatch], blocks: Sequence[memoryview]
) -> Iterator[Comparison]:
    size = sum(map(len, blocks))

    def send_blocks(connection: socket.socket) -> None:
        with connection:
            for block in blocks:
                connection.sendall(block)

    def receive_blocks(connection: socket.socket) -> None:
        with connection:
            if (received_bytes := _read_to_end(connection.recv_into)) != size:
                raise AssertionError(f"received {received_bytes} bytes, expected {size}")

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        address = server.getsockname()
        options = {"SOCKET_HOST": address[0], "SOCKET_PORT": address[1]}

        def run_client(client: Callable[[socket.socket], None]) -> None:
            client(socket.create_connection(address))

        def time_with_server(serve: Callable[[socket.socket], None], run: Callable[[], float]) -> float:
            server_future = pool.submit(lambda: serve(server.accept()[0]))
            seconds = run()
            server_future.result()
            return seconds

        for name, serve, client, time_connector in (
            ("TCP source", send_blocks, receive_blocks, partial(time_source, "TCP", options, size)),
            ("TCP sink", receive_blocks, send_blocks, make_sink_timer("TCP", options, batches)),
        ):
            time_library = partial(time_call, partial(run_client, client))
            yield Comparison(
                name,
                "socket",
                row_count,
                partial(time_with_server, serve, time_connector),
                partial(time_with_server, serve, time_library),
            )


def _read_to_end(read_into: Callable[[memoryview], int]) -> int:
    return sum(iter(partial(read_into, memoryview(bytearray(BLOCK_BYTES))), 0))


def _time_read_to_end(file: io.FileIO | gzip.GzipFile) -> float:
    with file:
        return time_call(partial(_read_to_end, file.readinto))


def _remove_output_after(output: Path, run: Callable[[], float]) -> Callable[[], float]:
    """Returns a function that calls `run`, deletes `output`, and returns the result of `run`.

    The next measurement then excludes the time to free the cached pages of `output`.
    """

    def run_and_remove() -> float:
        seconds = run()
        output.unlink()
        return seconds

    return run_and_remove
