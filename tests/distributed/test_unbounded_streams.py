"""Tests watermark progress on unbounded sources, where no end of stream fires the open windows."""

import os
import threading
from itertools import islice
from types import SimpleNamespace

import pytest
from support.queries import TcpProducer, format_file_source, iter_first_column, plan_sql
from support.workers import wait_until

from nes_coordinator.diagnosis import OperatorGraph, why_no_output
from nes_core.errors import Code, NesError
from nes_core.topology import load_topology
from nes_worker.runtime.sources import idleness
from nes_worker.runtime.stream_element import StreamElement
from nestream.cluster import Cluster

IDLE_TIMEOUT = {"sql.idle_timeout_ms": "30"}
DROP_LATE_ROWS = {"sql.late_rows": "DROP"}
MAX_TIME_JUMP = {"sql.max_time_jump_ms": "60000"}
WINDOW_1S = "WINDOW TUMBLING(n, SIZE 1 SEC)"
DAY_MS = 86_400_000


@pytest.fixture
def producer_a():
    with TcpProducer() as producer:
        yield producer


@pytest.fixture
def producer_b():
    with TcpProducer() as producer:
        yield producer


@pytest.fixture
def submit_query():
    topology = load_topology("single-node")
    with Cluster(topology, False) as cluster:
        yield lambda sql, overrides=None, query_id=None: cluster.submit(
            plan_sql(sql, topology), overrides or {}, query_id
        )


def iter_rows(query):
    for batch in query.iter_batches():
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def sum_metric(query, metric_name, operator_kind=None):
    operators = OperatorGraph(query.status()).operators
    return sum(
        operator[metric_name] for operator in operators if operator_kind in (None, operator.metrics.kind)
    )


def format_union(*sources):
    return "(" + " UNION ALL ".join(f"SELECT n FROM\n{source}" for source in sources) + ")"


def format_pinned_source(host, producer):
    return producer.sql.replace("(", f"""('{host}' AS "SOURCE"."HOST", """, 1)


@pytest.mark.parametrize("aggregate", ["COUNT(*)", "COUNT(DISTINCT n)"])
def test_idle_source_does_not_block_windows(harness, producer_a, producer_b, aggregate):
    union_sql = format_union(producer_a.sql, format_pinned_source(harness.sink, producer_b))
    query = harness.submit(f"SELECT start, {aggregate} FROM {union_sql} {WINDOW_1S}", IDLE_TIMEOUT)
    results = iter_rows(query)
    producer_b.send([100, 1500])
    assert next(results) == (0, 1)
    producer_b.send([2500])
    assert next(results) == (1000, 1)


def test_idle_named_pipe_on_another_worker_does_not_block_windows(producer_b, tmp_path):
    # The planner cannot distinguish a pipe from a file, so it marks the pipe's channel as bounded.
    os.mkfifo(pipe := tmp_path / "pipe")
    topology = load_topology("two-node")
    union_sql = format_union(
        format_file_source(pipe), format_pinned_source(topology.sink_hosts[0], producer_b)
    )
    sql = f"SELECT start, COUNT(*) FROM {union_sql} {WINDOW_1S}"
    with pipe.open("r+b", buffering=0), Cluster(topology, False) as cluster:
        query = cluster.submit(plan_sql(sql, topology), IDLE_TIMEOUT)
        producer_b.send([100, 1500])
        assert next(iter_rows(query)) == (0, 1)


@pytest.mark.parametrize("aggregate", ["COUNT(*)", "COUNT(DISTINCT n)"])
def test_idle_source_resumes_without_losing_earlier_rows(harness, producer_a, producer_b, aggregate):
    union_sql = format_union(producer_a.sql, format_pinned_source(harness.sink, producer_b))
    query = harness.submit(f"SELECT start, {aggregate} FROM {union_sql} {WINDOW_1S}", IDLE_TIMEOUT)
    results = iter_rows(query)
    producer_a.send([1, 2])
    wait_until(lambda: sum_metric(query, "rows_out", "WATERMARK_ASSIGNER") == 2)
    producer_b.send([100, 1500])
    assert next(results) == (0, 3)
    producer_a.send([1200, 2500])
    assert next(results) == (1000, 2)


def test_idle_watermark_propagates_through_relays(producer_a, producer_b):
    topology = load_topology("eight-node")
    first, *_, last = topology.source_hosts
    union_sql = format_union(format_pinned_source(first, producer_a), format_pinned_source(last, producer_b))
    sql = f"SELECT start, COUNT(*) FROM {union_sql} {WINDOW_1S}"
    with Cluster(topology, False) as cluster:
        query = cluster.submit(plan_sql(sql, topology), IDLE_TIMEOUT)
        assert len(query.status().metrics) > 3
        producer_a.send([1])
        wait_until(lambda: sum_metric(query, "rows_out", "WATERMARK_ASSIGNER") == 1)
        producer_b.send([100, 1500])
        assert next(iter_rows(query)) == (0, 2)


def test_outer_join_fires_with_idle_input(harness, producer_a, producer_b):
    pinned_source = format_pinned_source(harness.sink, producer_a)
    query = harness.submit(
        f"SELECT l, r FROM (SELECT n AS l FROM {pinned_source})"
        f" LEFT JOIN (SELECT n AS r FROM {producer_b.sql})"
        " ON l = r WINDOW TUMBLING(l, r, SIZE 1 SEC)",
        IDLE_TIMEOUT,
    )
    producer_a.send([100, 1500])
    assert next(iter_rows(query)) == (100, None)


def test_window_below_join_fires_with_idle_source(harness, producer_a, producer_b):
    sliding_window = "WINDOW SLIDING(n, SIZE 2 SEC, ADVANCE BY 1 SEC)"
    pinned_source = format_pinned_source(harness.sink, producer_b)
    query = harness.submit(
        f"SELECT x, y FROM (SELECT start AS l, COUNT(*) AS x FROM {producer_a.sql} {sliding_window})"
        f" JOIN (SELECT start AS r, COUNT(*) AS y FROM {pinned_source} {sliding_window})"
        " ON l = r WINDOW TUMBLING(l, r, SIZE 1 SEC)",
        IDLE_TIMEOUT,
    )
    producer_a.send([1, 2, 3])
    wait_until(lambda: sum_metric(query, "rows_out", "WATERMARK_ASSIGNER") == 3)
    producer_b.send([100, 2500])
    assert next(iter_rows(query)) == (3, 1)


def test_file_is_read_to_end_in_union_with_idle_source(submit_query, producer_a, tmp_path):
    (tmp_path / "in.csv").write_text("".join(f"{n}\n" for n in range(0, 5000, 10)))
    small_blocks = {"worker.default_query_execution.operator_buffer_size": "64"}
    union_sql = format_union(producer_a.sql, format_file_source(tmp_path / "in.csv"))
    query = submit_query(f"SELECT COUNT(*) FROM {union_sql} {WINDOW_1S}", IDLE_TIMEOUT | small_blocks)
    results = iter_first_column(query)
    assert list(islice(results, 4)) == [100] * 4
    producer_a.send([4999])
    producer_a.close_connection()
    assert list(results) == [101]


@pytest.mark.parametrize("late_row_settings", [{}, DROP_LATE_ROWS])
def test_late_row_from_resumed_source_does_not_refire_window(
    harness, producer_a, producer_b, late_row_settings
):
    union_sql = format_union(producer_a.sql, format_pinned_source(harness.sink, producer_b))
    query = harness.submit(
        f"SELECT start, COUNT(*) FROM {union_sql} {WINDOW_1S}", IDLE_TIMEOUT | late_row_settings
    )
    results = iter_rows(query)
    producer_b.send([100, 1500])
    assert next(results) == (0, 1)
    producer_a.send([500])
    producer_a.close_connection()
    producer_b.close_connection()
    if late_row_settings:
        assert list(results) == [(1000, 1)]
        assert sum_metric(query, "late_rows") == 1
    else:
        with pytest.raises(NesError, match="time 500") as raised:
            list(results)
        assert raised.value.code == Code.WindowingError


class FakeSource:
    """A pipeline source whose `poll` pops from `elements`, and a waker that increments `wakeup_count`."""

    is_unbounded = can_become_idle = True

    def __init__(self):
        self.elements, self.wakeup_count = [], 0

    def start(self, waker):
        pass

    def poll(self):
        return self.elements.pop(0) if self.elements else None

    def wake(self):
        self.wakeup_count += 1


def test_idleness_detector_ignores_backpressure_and_stops_timer_when_idle(monkeypatch):
    now, source, request_times = 0.0, FakeSource(), []
    monkeypatch.setattr(idleness, "time", SimpleNamespace(monotonic=lambda: now))
    detector = idleness.IdlenessDetector(source, 1000, lambda: request_times.append(now))
    detector.start(source)
    assert detector.on_timer() == 1
    source.elements.append(StreamElement(batch="waiting for credit"))
    now = 100
    assert detector.on_timer() is None
    assert detector.poll().watermark_status is None and detector.poll() is None
    assert request_times == [100] and detector.on_timer() == 1
    now = 101
    assert detector.poll().watermark_status.is_idle and detector.poll() is None
    assert detector.on_timer() is None and source.wakeup_count == 1
    source.elements.append(StreamElement(batch="resumed"))
    assert not detector.poll().watermark_status.is_idle
    assert detector.poll().batch == "resumed"


def test_diagnosis_suggests_idle_timeout_only_with_active_source(submit_query, producer_a, producer_b):
    query = submit_query(f"SELECT COUNT(*) FROM {format_union(producer_a.sql, producer_b.sql)} {WINDOW_1S}")
    producer_a.send([100, 1500])
    wait_until(lambda: any("sql.idle_timeout_ms" in reason for reason in why_no_output(query.status())))
    with TcpProducer() as single_producer:
        query = submit_query(f"SELECT COUNT(*) FROM {single_producer.sql} {WINDOW_1S}", IDLE_TIMEOUT)
        single_producer.send([100])
        wait_until(
            lambda: any("all its sources are idle" in reason for reason in why_no_output(query.status()))
        )


def test_filtered_rows_advance_watermark(harness, producer_a):
    query = harness.submit(f"SELECT start, COUNT(*) FROM {producer_a.sql} WHERE n < 1000 {WINDOW_1S}")
    producer_a.send([100])
    wait_until(lambda: sum_metric(query, "rows_out", "WATERMARK_ASSIGNER") == 1)
    producer_a.send([1500])
    assert next(iter_rows(query)) == (0, 1)


def test_outlier_timestamp_is_dropped(harness, producer_a):
    query = harness.submit(f"SELECT start, COUNT(*) FROM {producer_a.sql} {WINDOW_1S}", MAX_TIME_JUMP)
    for row_count, timestamp in enumerate([1000, DAY_MS + 1000, 2000, 3000, 4001], 1):
        producer_a.send([timestamp])
        wait_until(lambda row_count=row_count: sum_metric(query, "rows_out", "SOURCE") == row_count)
    assert list(islice(iter_rows(query), 3)) == [(1000, 1), (2000, 1), (3000, 1)]
    wait_until(lambda: sum_metric(query, "outlying_rows") == 1)


def test_time_jump_is_confirmed_by_other_source(submit_query, producer_a, producer_b):
    query = submit_query(
        f"SELECT start, COUNT(*) FROM {format_union(producer_a.sql, producer_b.sql)} {WINDOW_1S}",
        IDLE_TIMEOUT | MAX_TIME_JUMP,
    )
    producer_a.send([DAY_MS])
    wait_until(lambda: any("holds 1 row" in reason for reason in why_no_output(query.status())))
    producer_b.send([DAY_MS + 1, DAY_MS + 2, DAY_MS + 3, DAY_MS + 1500])
    assert next(iter_rows(query)) == (DAY_MS, 4)


def test_record_longer_than_block_is_decoded_and_fires_window(submit_query, producer_a):
    source = producer_a.sql.replace("n UINT64", "n UINT64, text VARSIZED")
    query = submit_query(
        f"SELECT MAX(CHAR_LENGTH(text)) FROM {source} {WINDOW_1S}",
        {"worker.default_query_execution.operator_buffer_size": "4096"},
    )
    producer_a.send([f"100,{'x' * 10_000}", "1500,y"])
    assert next(iter_first_column(query)) == 10_000


def test_reused_query_id_starts_without_state(submit_query, producer_a, producer_b):
    first = submit_query(f"SELECT start, COUNT(*) FROM {producer_a.sql} {WINDOW_1S}", query_id="same")
    producer_a.send([100, 1500])
    assert next(iter_rows(first)) == (0, 1)
    first.stop()
    second = submit_query(f"SELECT start, COUNT(*) FROM {producer_b.sql} {WINDOW_1S}", query_id="same")
    producer_b.send([200, 1600, 2500])
    assert list(islice(iter_rows(second), 2)) == [(0, 1), (1000, 1)]


def test_slow_sink_applies_backpressure_without_loss(harness, producer_a):
    small_buffers = {
        "worker.network.max_unacknowledged_bytes": "1",
        "worker.default_max_inflight_buffers": "2",
        "worker.default_query_execution.operator_buffer_size": "4096",
    }
    query = harness.submit(f"SELECT n FROM {producer_a.sql}", small_buffers | IDLE_TIMEOUT)
    threading.Thread(target=producer_a.send, args=(range(100_000),), daemon=True).start()
    wait_until(lambda: sum_metric(query, "blocked_ms", "SOURCE") > 100)
    assert sum_metric(query, "rows_out", "SOURCE") < 50_000
    assert list(islice(iter_first_column(query), 100_000)) == list(range(100_000))


@pytest.mark.parametrize("thread_count", ["1", "2"])
def test_self_join_reads_named_pipe_once(submit_query, tmp_path, thread_count):
    os.mkfifo(pipe := tmp_path / "pipe")
    text = "".join(f"{n}\n" for n in range(5000))
    writer = threading.Thread(target=pipe.write_text, args=(text,), daemon=True)
    writer.start()
    query = submit_query(
        f"SELECT l FROM (SELECT n AS l FROM {format_file_source(pipe)})"
        f" JOIN (SELECT n AS r FROM {format_file_source(pipe)})"
        " ON l = r WINDOW TUMBLING(l, r, SIZE 1 SEC)",
        {
            "worker.query_engine.number_of_worker_threads": thread_count,
            "worker.default_max_inflight_buffers": "1",
            "worker.default_query_execution.operator_buffer_size": "256",
        },
    )
    assert sorted(iter_first_column(query)) == list(range(5000))
    assert sum_metric(query, "rows_out", "SOURCE") == 5000


def test_second_reader_of_named_pipe_is_rejected_until_first_stops(submit_query, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    first = submit_query(f"SELECT n FROM {format_file_source(pipe)}", {})
    with pytest.raises(NesError, match="is being read already"):
        submit_query(f"SELECT n FROM {format_file_source(pipe)}", {})
    first.stop()
    second = submit_query(f"SELECT n FROM {format_file_source(pipe)}", {})
    pipe.write_text("1\n")
    assert list(iter_first_column(second)) == [1]


def test_shared_unbounded_source_is_throttled_by_slower_consumer(submit_query, producer_a):
    query = submit_query(
        f"WITH s AS (SELECT n FROM {producer_a.sql}) SELECT n FROM s"
        " UNION ALL SELECT COUNT(*) AS n FROM s WINDOW TUMBLING(n, SIZE 1 HOUR)",
        {
            "worker.network.max_unacknowledged_bytes": "1",
            "worker.default_query_execution.operator_buffer_size": "4096",
        },
    )
    threading.Thread(target=producer_a.send, args=(range(200_000),), daemon=True).start()
    wait_until(lambda: sum_metric(query, "blocked_ms", "SOURCE") > 100)
    assert sum_metric(query, "rows_out", "SOURCE") < 200_000
    assert list(islice(iter_first_column(query), 200_000)) == list(range(200_000))
