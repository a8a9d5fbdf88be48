"""Tests the start, stop and failure of queries, on both embedded and remote clusters."""

from pathlib import Path

import pytest
from support.queries import (
    UNBOUNDED_SOURCE,
    TcpProducer,
    format_file_sink,
    format_file_source,
    iter_first_column,
)
from support.workers import run_command, wait_until

from nes_core.control import State
from nes_core.errors import Code, NesError

SUITE = Path(__file__).parents[1] / "systests"


def test_systest_suite_passes_on_remote_workers_without_shared_directory(two_nodes):
    process = run_command("nes_systest", "-t", SUITE, "--clusterConfig", two_nodes.file, "--remote")
    assert process.returncode == 0, process.stdout[-5000:] + process.stderr
    assert all(": finished" in worker.log for worker in two_nodes.workers.values())


def test_input_file_is_uploaded_and_output_file_is_fetched(harness, tmp_path):
    local_path = tmp_path / "in.csv"
    for count in (0, 300_000, 3):
        text = "".join(f"{n}\n" for n in range(count))
        local_path.write_text(text)
        source, sink = (
            harness.cluster.share_file(harness.source, local_path),
            harness.cluster.allocate_output_path(harness.sink, "out.csv"),
        )
        query = harness.submit(f"SELECT n FROM {format_file_source(source)} INTO {format_file_sink(sink)}")
        assert query.wait()
        assert harness.cluster.fetch_file(harness.sink, sink).decode() == f"N\n{text}"
    status = query.status()
    assert status.state is State.FINISHED
    assert status.metrics[harness.source][0].counters["rows_out"] == 3
    with pytest.raises(NesError, match="No such file"):
        harness.cluster.fetch_file(harness.sink, sink)


def test_rows_arrive_incrementally_and_stop_closes_source(harness):
    with TcpProducer() as producer:
        query = harness.submit(f"SELECT n + 1 AS m FROM {producer.sql}")
        results = iter_first_column(query)
        for n in range(3):
            producer.send([n])
            assert next(results) == n + 1
        assert not query.wait(0) and query.status().state is State.RUNNING
        query.stop()
        assert list(results) == [] and query.status().state is State.STOPPED
        assert producer.was_closed_by_reader()


def test_limit_finishes_query_with_idle_source(harness):
    with TcpProducer() as producer:
        query = harness.submit(f"SELECT n FROM {producer.sql} LIMIT 2")
        producer.send([5, 6])
        assert list(iter_first_column(query)) == [5, 6]
        assert query.status().state is State.FINISHED and producer.was_closed_by_reader()


def test_upstream_failure_is_reported_as_query_error(harness):
    with TcpProducer() as producer:
        query = harness.submit(f"SELECT n FROM {producer.sql}")
        producer.send(["1", "oops"])
        with pytest.raises(NesError, match="oops") as failure:
            list(iter_first_column(query))
    assert failure.value.worker == harness.source
    assert query.status().state is State.FAILED


def test_sink_failure_closes_source(harness):
    with TcpProducer() as producer:
        unwritable = harness.cluster.allocate_output_path(harness.sink, "missing") + "/" + "x" * 300
        query = harness.submit(f"SELECT n FROM {producer.sql} INTO {format_file_sink(unwritable)}")
        with pytest.raises(NesError) as failure:
            query.wait()
        assert (failure.value.code, failure.value.worker) == (Code.CannotOpenSink, harness.sink)
        assert producer.was_closed_by_reader()


def test_source_open_failure_does_not_create_sink_file(harness):
    sink = harness.cluster.allocate_output_path(harness.sink, "out.csv")
    with pytest.raises(NesError) as failure:
        harness.submit(f"SELECT n FROM {format_file_source('missing.csv')} INTO {format_file_sink(sink)}")
    assert (failure.value.code, failure.value.worker) == (Code.InvalidConfigParameter, harness.source)
    assert failure.value.position.file == "q.sql"
    assert not Path(sink).exists()


def test_workers_apply_overrides_and_deliver_all_rows_with_minimal_credit(harness, tmp_path):
    (tmp_path / "in.csv").write_text("".join(f"{n}\n" for n in range(2000)))
    source = format_file_source(harness.cluster.share_file(harness.source, tmp_path / "in.csv"))
    overrides = {
        "worker.network.max_unacknowledged_bytes": "1",
        "worker.default_query_execution.operator_buffer_size": "64",
    }
    batches = list(harness.submit(f"SELECT n FROM {source}", overrides).iter_batches())
    assert len(batches) > 50
    assert [n for batch in batches for n in batch.column(0).to_pylist()] == list(range(2000))


def test_cluster_close_stops_queries_and_deletes_scratch_directory(harness):
    scratch = Path(harness.cluster.allocate_output_path(harness.sink, "a")).parent
    unread = harness.submit(
        f"SELECT n FROM {UNBOUNDED_SOURCE}", {"worker.network.max_unacknowledged_bytes": "1"}
    )
    wait_until(lambda: unread.status().metrics[harness.source][0].counters["rows_out"])
    harness.cluster.close()
    assert unread.status().state is State.STOPPED
    assert not scratch.exists()


def test_ingestion_time_window_fires_while_source_is_idle(harness):
    with TcpProducer() as producer:
        results = iter_first_column(
            harness.submit(f"SELECT SUM(n) FROM {producer.sql} WINDOW TUMBLING(SIZE 100 MS)")
        )
        for n in 3, 4:
            producer.send([n])
            assert next(results) == n


def test_ingestion_time_file_source_is_not_blocked_by_idle_stream(harness, tmp_path):
    (tmp_path / "in.csv").write_text("1\n" * 20_000)
    file = format_file_source(harness.cluster.share_file(harness.source, tmp_path / "in.csv"))
    with TcpProducer() as producer:
        query = harness.submit(
            f"SELECT SUM(n) FROM (SELECT n FROM {file} UNION ALL SELECT n FROM {producer.sql})"
            " WINDOW TUMBLING(SIZE 10000 DAYS)",
            {"worker.default_query_execution.operator_buffer_size": "256"},
        )
        wait_until(
            lambda: any(
                operator.counters.get("rows_out") == 20_000
                for operator in query.status().metrics[harness.source]
            )
        )
        producer.close_connection()
        assert list(iter_first_column(query)) == [20_000]


def test_worker_monitor_detects_completion_and_failure_of_idle_queries(harness, monkeypatch):
    monkeypatch.setattr("nes_coordinator.jobs.attempt.LONG_POLL_SECONDS", 0)
    with TcpProducer() as valid_producer, TcpProducer() as invalid_producer:
        finishing_query, failing_query = (
            harness.submit(f"SELECT n FROM {producer.sql}") for producer in (valid_producer, invalid_producer)
        )
        invalid_producer.send(["oops"])
        with pytest.raises(NesError, match="oops"):
            failing_query.wait(60)
        valid_producer.send([1])
        valid_producer.close_connection()
        assert list(iter_first_column(finishing_query)) == [1]


def test_ingestion_time_window_supports_two_consumers(harness, tmp_path):
    (tmp_path / "in.csv").write_text("1\n2\n")
    file = format_file_source(harness.cluster.share_file(harness.source, tmp_path / "in.csv"))
    sums = f"SELECT MEDIAN(n) AS m FROM {file} WINDOW TUMBLING(SIZE 10000 DAYS)"
    query = harness.submit(f"WITH sums AS ({sums}) SELECT m FROM sums UNION ALL SELECT m FROM sums")
    assert list(iter_first_column(query)) == [1.5, 1.5]
