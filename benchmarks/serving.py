"""Measures worker processes: exchange throughput, event latency and the CPU load of idle queries."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil

from benchmarks.engines import format_source_statements
from benchmarks.run import BenchmarkRun
from benchmarks.tables import Table
from benchmarks.workers import start_two_workers
from benchmarks.workloads import TUMBLING_SUM
from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.sql import parse_script
from nes_core.errors import SourceLocation
from nes_systest.distributed import ProcessCluster

_EVENTS_PER_MS = 100
_IDLE_QUERY_COUNT = 200
_FEW_KEYS = "SELECT start, SUM(amount) FROM readings GROUP BY sensor % 100 WINDOW TUMBLING(ts, SIZE 10 SEC)"
_SUMS = "SELECT end, SUM(amount) FROM events GROUP BY sensor WINDOW TUMBLING"
_IDLE_KINDS = {
    "on event time": f"{_SUMS}(ts, SIZE 1 SEC) INTO Void();",
    "on ingestion time, 5 s windows, results to the client": f"{_SUMS}(SIZE 5 SEC);",
}


def measure_serving(bench: BenchmarkRun) -> Table:
    table = Table(["Measure", "Result"])
    with start_two_workers(bench) as workers:
        declarations = format_source_statements(bench.create_job(TUMBLING_SUM, file_count=1))
        raw = [
            _measure_traffic(workers, declarations, "SELECT * FROM readings")
            for _ in range(1 + bench.repeat_count)
        ]
        table.add_row(
            "Raw rows from file to server, MB/s", np.median([sent / s for sent, s in raw[1:]]) / 1e6
        )
        partial, _ = _measure_traffic(workers, declarations, _FEW_KEYS)
        table.add_row("Bytes of raw rows per byte of partial aggregates, 100 keys", raw[0][0] / partial)
        _measure_latencies(workers, 0.1)  # Loads the kernels.
        latencies = _measure_latencies(workers, max(bench.scale_by_row_count(10), 0.3))
        for percent in 50, 99:
            table.add_row(f"Event to result, p{percent}, ms", float(np.percentile(latencies, percent)))
        for kind, query in _IDLE_KINDS.items():
            for host, load in _measure_idle_load(workers, query, max(bench.scale_by_row_count(5), 0.1)):
                table.add_row(f"{_IDLE_QUERY_COUNT} idle queries {kind}, {host}, % of a core", load)
    return table


@contextmanager
def _start_queries(workers: ProcessCluster, statements: Sequence[str]) -> Iterator[list[QueryHandle]]:
    with workers.session() as session:
        outcomes = map(
            session.execute, parse_script("\n".join(statements), SourceLocation("benchmark", 1, 1))
        )
        yield [outcome for outcome in outcomes if isinstance(outcome, QueryHandle)]


def _measure_traffic(workers: ProcessCluster, declarations: Sequence[str], query: str) -> tuple[int, float]:
    """Runs `query` after the source `declarations`, and returns its traffic and duration.

    The traffic is the bytes of Arrow data sent between `workers`, and the duration is in seconds.
    """
    start = time.perf_counter()
    with _start_queries(workers, [*declarations, f"{query} INTO Void();"]) as (running,):
        running.wait()
        seconds, operators = time.perf_counter() - start, sum(running.status().metrics.values(), ())
    return sum(
        metrics.counters["bytes_out"] for metrics in operators if metrics.operator.startswith("SEND")
    ), seconds


def _format_event_source(server: socket.socket) -> list[str]:
    address = f"'127.0.0.1' AS SOURCE.SOCKET_HOST, {server.getsockname()[1]} AS SOURCE.SOCKET_PORT"
    return [
        "CREATE LOGICAL SOURCE events (ts INT64, sensor INT32, amount INT32);",
        f"CREATE PHYSICAL SOURCE FOR events TYPE TCP SET ({address});",
    ]


def _measure_latencies(workers: ProcessCluster, seconds: float) -> list[float]:
    """Sends events to a windowed query for `seconds`, and returns each window's latency in milliseconds.

    The latency runs from the scheduled send time of the event that fires the window to the arrival of its
    results.
    """
    arrivals: dict[int, float] = {}
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        _start_queries(workers, [*_format_event_source(server), f"{_SUMS}(ts, SIZE 10 MS);"]) as (query,),
    ):
        start, duration_ms = time.perf_counter(), int(seconds * 1000)
        sender_thread = threading.Thread(target=_send_events, args=(server.accept()[0], start, duration_ms))
        sender_thread.start()
        for batch in query.iter_batches():
            arrivals.update(dict.fromkeys(batch.column(0).unique().to_pylist(), time.perf_counter()))
        sender_thread.join()
    return [(arrival - start) * 1000 - (end + 1) for end, arrival in arrivals.items() if end < duration_ms]


def _send_events(connection: socket.socket, start: float, duration_ms: int) -> None:
    lines = b"".join(b"T,%d,%d\n" % (sensor, sensor % 7) for sensor in range(_EVENTS_PER_MS))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    with connection:
        for time_ms in range(duration_ms):
            time.sleep(max(start + time_ms / 1000 - time.perf_counter(), 0))
            connection.sendall(lines.replace(b"T", b"%d" % time_ms))


def _measure_idle_load(workers: ProcessCluster, query: str, seconds: float) -> list[tuple[str, float]]:
    """Returns the host name and CPU load, in percent of one core, of each of `workers`.

    The load is measured for `seconds` while `_IDLE_QUERY_COUNT` copies of `query` wait on idle TCP sources.
    """
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=_IDLE_QUERY_COUNT))
        queries = [query] * _IDLE_QUERY_COUNT
        running = stack.enter_context(_start_queries(workers, [*_format_event_source(server), *queries]))
        processes = {host: psutil.Process(workers.workers[host].process.pid) for host in workers.hosts}
        for _ in "settle", "measure":
            for process in processes.values():
                process.cpu_percent()
            time.sleep(seconds)
        loads = [(host.partition(":")[0], process.cpu_percent()) for host, process in processes.items()]
        if any(handle.wait(0) for handle in running):
            raise RuntimeError("an idle query has ended")
        return loads
