import queue
import socket
import struct
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

import pytest
from support.connectors import (
    encode_records,
    make_batch,
    open_sink,
    open_source,
    parse_schema,
    read_block,
    read_bytes,
)
from support.queries import UNBOUNDED_SOURCE, iter_first_column, plan_sql
from support.tcp_harnesses import TcpSinkHarness, TcpSourceHarness
from support.workers import wait_until

from nes_core.connectors.protocols import Interrupted
from nes_core.connectors.registry import open_connector
from nes_core.errors import NesError
from nes_core.topology import load_topology
from nes_systest.connectors import SCENARIOS, SCHEMA, Scenario, Tally, batch, play
from nes_systest.connectors.drivers import create_context, make_source_options
from nestream.cluster import Cluster

RECORDS_EXCEEDING_SOCKET_BUFFERS = range(1_000_000)
POOL_THREAD_PREFIX = "tcp-test-pool"


class TcpServer:
    """A server socket on a loopback port. Refuses connections until `socket.listen` is called."""

    def __init__(self):
        self.socket = socket.socket()
        self.socket.bind(("127.0.0.1", 0))
        self.socket.settimeout(60)
        self.options = {"socket_host": "127.0.0.1", "socket_port": self.socket.getsockname()[1]}

    def format_sql_options(self, option_prefix):
        port = self.options["socket_port"]
        return f"'127.0.0.1' AS {option_prefix}.SOCKET_HOST, {port} AS {option_prefix}.SOCKET_PORT"

    def accept_connection(self):
        self.socket.listen()
        return self.socket.accept()[0]

    def connect_source(self, **options):
        self.socket.listen()
        return open_source("TCP", SCHEMA, **self.options, **options), self.accept_connection()

    def connect_sink(self, schema=SCHEMA, **options):
        self.socket.listen()
        return open_sink("TCP", schema, **self.options, **options), self.accept_connection()


@pytest.fixture
def server():
    server = TcpServer()
    with server.socket:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(thread_name_prefix=POOL_THREAD_PREFIX) as pool:
        yield pool


@pytest.fixture
def submit_query():
    topology = load_topology("single-node")
    with Cluster(topology, False) as cluster:
        yield lambda sql: cluster.submit(plan_sql(sql, topology), {})


def read_until_eof(peer):
    with peer, peer.makefile("rb") as stream:
        return stream.read()


def reset_connection(peer):
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


def write_records(writer, numbers):
    writer.write(writer.encode(batch(numbers)))


def is_pool_thread_in_connector(function_names=("read_into", "write")):
    """Returns whether a `pool` fixture thread is executing a connector function in `function_names`."""
    frames = sys._current_frames()
    threads = [thread for thread in threading.enumerate() if thread.name.startswith(POOL_THREAD_PREFIX)]
    return any(
        frame.f_code.co_name in function_names and frame.f_globals["__name__"].startswith("nes_worker.")
        for thread in threads
        if thread.ident in frames
        for frame, _ in traceback.walk_stack(frames[thread.ident])
    )


def assert_task_blocks(future, timeout=60):
    """Asserts that `future` enters the connector within `timeout` seconds, and then blocks.

    `future` must be the only task of the `pool` fixture.
    """
    wait_until(lambda: future.done() or is_pool_thread_in_connector(), timeout)
    assert not wait([future], timeout=0.1).done


def test_assert_task_blocks_fails_unless_task_blocks_in_connector(pool):
    with pytest.raises(TimeoutError):
        assert_task_blocks(Future(), timeout=0.1)
    with pytest.raises(AssertionError):
        assert_task_blocks(pool.submit(int))


@pytest.mark.parametrize("script", SCENARIOS)
@pytest.mark.parametrize("harness_class", [TcpSourceHarness, TcpSinkHarness])
def test_tcp_connector_passes_fault_scenario(harness_class, script):
    with closing(harness_class()) as harness:
        play(harness, script)


@pytest.mark.parametrize("byte_count", range(1, len(encode_records([0])) + 2))
def test_source_emits_only_complete_records_after_reset_at_any_byte(byte_count):
    with closing(TcpSourceHarness()) as harness, Scenario(harness) as run:
        run.cut(after=byte_count)
        run.send(3)
        run.await_fault()
        assert run.finish() == Tally(sent=3, lost=3 - encode_records(range(3))[:byte_count].count(b"\n"))


def test_source_delivers_buffered_bytes_before_reporting_reset(server, pool):
    reader, peer = server.connect_source(flush_interval_ms=60_000, socket_domain="AF_INET")
    peer.sendall(b"1\n2")
    reset_connection(peer)
    assert read_block(reader) == b"1\n2"
    with pytest.raises(Interrupted):
        read_block(reader)
    remaining_bytes = pool.submit(read_bytes, reader)
    with server.accept_connection() as peer:
        peer.sendall(b"3\n")
    assert remaining_bytes.result() == b"3\n"


@pytest.mark.parametrize(
    ("timeout_seconds", "expected_message"),
    # The timeout must not expire before the first retry, even if the thread is descheduled.
    [(0, "reset by peer"), (2.0, "refused, after trying for 2.0 s")],
)
def test_source_fails_after_reconnect_timeout(server, timeout_seconds, expected_message):
    reader, peer = server.connect_source(reconnect_timeout_seconds=timeout_seconds)
    server.socket.close()
    reset_connection(peer)
    with pytest.raises(Interrupted):
        read_block(reader)
    with closing(reader), pytest.raises(NesError, match=f"error 4002.*{expected_message}"):
        read_block(reader)


def test_source_reconnects_after_close_with_on_close_reconnect(server, pool):
    reader, peer = server.connect_source(on_close="RECONNECT")
    peer.close()
    with closing(reader):
        with pytest.raises(Interrupted):
            read_block(reader)
        read = pool.submit(read_block, reader)
        with server.accept_connection() as peer:
            peer.sendall(b"1\n")
            assert read.result() == b"1\n"


def test_idle_read_ignores_connect_timeout_and_returns_on_close(server, pool):
    reader, peer = server.connect_source(connect_timeout_seconds=0.05)
    with peer, closing(reader):
        assert_task_blocks(read := pool.submit(read_block, reader))
        reader.close()
        assert read.result() == peer.recv(1) == b""


def test_refused_first_connection_fails_without_wait_for_server(server):
    refused = f"127.0.0.1:{server.options['socket_port']}: Connection refused"
    with pytest.raises(NesError, match=f"error 4002.*{refused}"):
        open_source("TCP", SCHEMA, **server.options)
    with pytest.raises(NesError, match=f"error 4004.*{refused}"):
        open_sink("TCP", SCHEMA, **server.options, wait_for_server=False)


def test_source_retries_first_connection_with_wait_for_server(server, pool):
    with closing(open_source("TCP", SCHEMA, **server.options, wait_for_server=True)) as reader:
        assert_task_blocks(read := pool.submit(read_block, reader))
        with server.accept_connection() as peer:
            peer.sendall(b"1\n")
            assert read.result() == b"1\n"


def test_reconnect_attempts_back_off_until_close(server, pool):
    attempts = queue.SimpleQueue()
    options = make_source_options("TCP", {**server.options, "wait_for_server": True})
    context = replace(create_context(options), count=lambda counter, amount: attempts.put(time.monotonic()))
    with closing(open_connector(options, context)) as reader:
        read = pool.submit(read_block, reader)
        *_, fourth, fifth = (attempts.get(timeout=60) for _ in range(5))
    assert fifth - fourth >= 0.15, "the first delay is at most 0.02 s, and each retry doubles it"
    assert read.result() == b""


def test_sink_delivers_rows_after_server_becomes_available(server, pool):
    writer = open_sink("TCP", SCHEMA, **server.options)
    assert_task_blocks(write_future := pool.submit(write_records, writer, range(10)))
    peer = server.accept_connection()
    write_future.result()
    writer.close()
    assert read_until_eof(peer) == encode_records(range(10))


def test_interrupt_unblocks_sink_while_server_is_unavailable(server, pool):
    writer = open_sink("TCP", SCHEMA, **server.options)
    assert_task_blocks(write_future := pool.submit(write_records, writer, range(10)))
    writer.interrupt()
    write_future.result()
    writer.close()


def test_sink_fails_after_reconnect_timeout(server):
    writer = open_sink("TCP", SCHEMA, **server.options, reconnect_timeout_seconds=0.05)
    with closing(writer), pytest.raises(NesError, match=r"error 4004.*refused"):
        write_records(writer, range(1))


def test_slow_server_applies_backpressure_without_loss(server, pool):
    writer, peer = server.connect_sink()
    assert_task_blocks(write_future := pool.submit(write_records, writer, RECORDS_EXCEEDING_SOCKET_BUFFERS))
    received = pool.submit(read_until_eof, peer)
    write_future.result()
    writer.close()
    assert received.result() == encode_records(RECORDS_EXCEEDING_SOCKET_BUFFERS)


def test_sink_interrupted_within_row_resets_connection(server):
    writer, peer = server.connect_sink()
    write_records(writer, range(1))
    writer.interrupt()
    write_records(writer, RECORDS_EXCEEDING_SOCKET_BUFFERS)
    writer.close()
    with pytest.raises(ConnectionResetError):
        read_until_eof(peer)


@pytest.mark.parametrize("disconnect", [reset_connection, socket.socket.close])
def test_server_restart_between_rows_loses_no_rows(server, disconnect):
    writer, peer = server.connect_sink()
    write_records(writer, range(1))
    assert peer.recv(100) == encode_records([0])
    disconnect(peer)
    write_records(writer, range(1, 3))
    writer.close()
    assert read_until_eof(server.accept_connection()) == encode_records([1, 2])


def test_sink_close_does_not_reconnect_when_all_rows_are_acknowledged(server):
    writer, peer = server.connect_sink(reconnect_timeout_seconds=0)
    write_records(writer, range(1))
    assert peer.recv(100) == encode_records([0])
    peer.sendall(b"a reply carries the acknowledgement")
    reset_connection(peer)
    writer.close()


def test_sink_resends_from_first_unacknowledged_row_after_reconnect(server, pool):
    schema, rows = parse_schema("N INT64, T VARSIZED"), [(n, "a\n" * 500) for n in range(20_000)]
    writer, peer = server.connect_sink(schema)
    write_future = pool.submit(writer.write, writer.encode(make_batch(schema, rows)))
    peer.recv(1)
    # Until its socket buffer is full, the sink could send more bytes between the peek and the reset.
    wait_until(lambda: is_pool_thread_in_connector(["_poll_connection"]), 60)
    assert_task_blocks(write_future)
    received_byte_count = 1 + len(peer.recv(1 << 25, socket.MSG_PEEK))
    reset_connection(peer)
    received = pool.submit(read_until_eof, server.accept_connection())
    write_future.result()
    writer.close()
    expected_bytes = b"".join(b'%d,"%s"\n' % (n, value.encode()) for n, value in rows)
    resend_offset = len(expected_bytes) - len(received.result())
    assert expected_bytes[resend_offset:] == received.result()
    assert expected_bytes[:resend_offset].endswith(b'"\n')
    assert 0 < resend_offset <= received_byte_count


def test_sink_continues_writing_after_server_half_close(server):
    writer, peer = server.connect_sink(output_format="JSON")
    peer.sendall(b"hello\n")
    peer.shutdown(socket.SHUT_WR)
    for number in range(2):
        write_records(writer, range(number, number + 1))
    writer.close()
    assert read_until_eof(peer) == b'{"N":0,"ECHO":1000000000000}\n{"N":1,"ECHO":1000000000001}\n'


def submit_source_query(server, submit_query, options=""):
    server.socket.listen()
    source = f"TCP({server.format_sql_options('SOURCE')}, SCHEMA(n UINT64) AS SOURCE.SCHEMA {options})"
    return submit_query(f"SELECT n FROM {source}")


def test_query_drops_unfinished_record_and_continues_after_reset(server, submit_query):
    query = submit_source_query(server, submit_query)
    results, peer = iter_first_column(query), server.accept_connection()
    peer.sendall(b"n\n1\n23")
    assert next(results) == 1
    reset_connection(peer)
    with server.accept_connection() as peer:
        peer.sendall(b"n\n45\n")
    assert list(results) == [45]
    counters = [
        metrics.counters for worker_metrics in query.status().metrics.values() for metrics in worker_metrics
    ]
    assert [
        (counter["reconnects"], counter["unfinished_records"])
        for counter in counters
        if "reconnects" in counter
    ] == [(1, 1)]


@pytest.mark.parametrize(
    ("options", "data", "expected"),
    [
        ("", b"1\n23", "error 4002.*UNFINISHED_RECORD"),
        (", 'KEEP' AS SOURCE.UNFINISHED_RECORD", b"1\n23", [1, 23]),
        (", 'DROP' AS SOURCE.UNFINISHED_RECORD", b"1\n23", [1]),
        (", ';' AS INPUT_FORMATTER.TUPLE_DELIMITER", b"1;23;", [1, 23]),
        (", 'JSON' AS INPUT_FORMATTER.TYPE", b'{"n":1}\n{"n":23}', [1, 23]),
        (", 'JSON' AS INPUT_FORMATTER.TYPE", b'{"n":1}\n{"n":23', "error (3002|4000)"),
    ],
)
def test_last_record_without_delimiter_follows_unfinished_record_option(
    server, submit_query, options, data, expected
):
    query = submit_source_query(server, submit_query, options)
    with server.accept_connection() as peer:
        peer.sendall(data)
    if isinstance(expected, str):
        with pytest.raises(NesError, match=expected):
            list(iter_first_column(query))
    else:
        assert list(iter_first_column(query)) == expected


def test_query_with_unavailable_sink_server_can_connect_or_be_stopped(server, submit_query):
    stopped, waiting = (
        submit_query(f"SELECT n FROM {UNBOUNDED_SOURCE} INTO TCP({server.format_sql_options('SINK')})")
        for _ in range(2)
    )
    assert not stopped.wait(0.2)
    stopped.stop()
    # A connection attempt outlives its query, and could otherwise reach the server once it listens.
    for thread in threading.enumerate():
        if thread.name == "tcp-connect":
            wait_until(lambda thread=thread: thread not in threading.enumerate(), 60)
    with server.accept_connection() as peer:
        assert peer.recv(6, socket.MSG_WAITALL) == b"0\n1\n2\n"
        waiting.stop()
