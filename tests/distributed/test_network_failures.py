import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.queries import TcpProducer, iter_first_column, plan_sql
from support.workers import CREDENTIALS, build_environment, run_topology, run_worker, wait_until

from nes_core.errors import Code, NesError
from nes_systest.fault_proxy import FaultProxy
from nes_worker.query_manager import MAX_RETAINED_QUERIES
from nestream.cluster import Cluster

SHORT_NETWORK_TIMEOUT = {"worker.network.patience_ms": "1500"}


@pytest.fixture
def harness(two_nodes):
    """Yields a two-worker harness with `proxies`, a TCP `producer` and a `submit` function.

    The fault proxies intercept the data channel, the result channel and the source worker's control plane.
    """
    topology = two_nodes.topology
    source_host, sink_spec = topology.source_hosts[0], topology.workers[topology.sink_hosts[0]]
    with ExitStack() as stack:
        data_proxy, results_proxy, control_proxy = (
            stack.enter_context(FaultProxy(address))
            for address in (sink_spec.data_address, sink_spec.data_address, source_host)
        )
        workers = {**topology.workers, sink_spec.host: replace(sink_spec, data_address=data_proxy.address)}
        topology = replace(topology, workers=workers)
        addresses = {data_proxy.address: results_proxy.address, source_host: control_proxy.address}
        cluster = stack.enter_context(Cluster(topology, True, credentials=CREDENTIALS, addresses=addresses))
        producer = stack.enter_context(TcpProducer())
        yield SimpleNamespace(
            proxies={"data": data_proxy, "results": results_proxy, "control": control_proxy},
            producer=producer,
            submit=lambda overrides, producer=producer: cluster.submit(
                plan_sql(f"SELECT n FROM {producer.sql}", topology), overrides
            ),
        )


@pytest.mark.parametrize(
    ("proxy_name", "fault", "fault_count"),
    [
        ("data", "cut", 6),
        ("results", "cut", 6),
        ("control", "cut", 2),
        ("data", "stall", 1),
        ("results", "stall", 1),
    ],
)
def test_channel_resumes_without_loss_or_duplicates_after_fault(harness, proxy_name, fault, fault_count):
    proxy, rows_per_round = harness.proxies[proxy_name], 20_000
    results = iter_first_column(harness.submit({}))
    harness.producer.send(range(rows_per_round))
    received = []
    for round_number in range(1, fault_count + 1):
        # Half of the rows stay unread, so each fault is injected while frames are unacknowledged.
        received += islice(results, round_number * rows_per_round - rows_per_round // 2 - len(received))
        connection_count = proxy.connections
        getattr(proxy, fault)()
        harness.producer.send(range(round_number * rows_per_round, (round_number + 1) * rows_per_round))
        wait_until(lambda: proxy.connections > connection_count)  # noqa: B023
    harness.producer.close_connection()
    assert [*received, *results] == list(range((fault_count + 1) * rows_per_round))


def test_channel_without_credit_does_not_block_shared_connection(harness):
    with TcpProducer() as blocked_producer:
        blocked_query = harness.submit({"worker.network.max_unacknowledged_bytes": "1"}, blocked_producer)
        results = iter_first_column(harness.submit({}))
        for n in range(20):
            blocked_producer.send([n])
            harness.producer.send([n])
            assert next(results) == n
            if n == 10:
                assert harness.proxies["data"].connections == harness.proxies["results"].connections == 1
                harness.proxies["data"].cut()
        blocked_producer.close_connection()
        assert list(iter_first_column(blocked_query)) == list(range(20))


@pytest.mark.parametrize(
    ("proxy_name", "expected_message"), [("data", "the channel (to|from)"), ("control", "lost the worker")]
)
def test_permanent_connection_loss_fails_query(harness, proxy_name, expected_message):
    results = iter_first_column(harness.submit(SHORT_NETWORK_TIMEOUT))
    harness.producer.send([1])
    assert next(results) == 1
    harness.proxies[proxy_name].refuse()
    harness.proxies[proxy_name].cut()
    with pytest.raises(NesError, match=expected_message) as raised:
        list(results)
    assert raised.value.code is Code.DistributedFailure
    harness.proxies[proxy_name].heal()


def test_killed_worker_fails_query_with_host_in_error(tmp_path):
    with (
        run_topology("two-node", tmp_path) as process_cluster,
        Cluster(process_cluster.topology, True, credentials=CREDENTIALS) as cluster,
        TcpProducer() as producer,
    ):
        results = iter_first_column(
            cluster.submit(
                plan_sql(f"SELECT n FROM {producer.sql}", process_cluster.topology), SHORT_NETWORK_TIMEOUT
            )
        )
        producer.send([1])
        assert next(results) == 1
        sink_worker = process_cluster.workers["sink-node:8080"]
        sink_worker.process.kill()
        with pytest.raises(NesError, match=sink_worker.host):
            list(results)
        assert producer.was_closed_by_reader()


def test_sigterm_fails_queries_and_removes_scratch_space(tmp_path):
    with (
        run_worker(tmp_path) as worker,
        Cluster(worker.topology, True, credentials=CREDENTIALS) as cluster,
        TcpProducer() as producer,
    ):
        results = iter_first_column(
            cluster.submit(plan_sql(f"SELECT n FROM {producer.sql}", worker.topology), {})
        )
        producer.send([1])
        assert next(results) == 1
        worker.process.terminate()
        with pytest.raises(NesError, match="shutting down"):
            list(results)
        assert worker.process.wait() == 0
        assert not list(worker.temporary_directory.glob("nes-*")) and "Traceback" not in worker.log


def test_scratch_space_is_removed_after_client_or_worker_is_killed(tmp_path):
    with run_worker(tmp_path, ["--worker.network.patience_ms=500"]) as worker, TcpProducer() as producer:
        script = tmp_path / "q.sql"
        script.write_text(
            f"CREATE WORKER '{worker.host}' SET ('{worker.data_address}' AS DATA);"
            f"SELECT n FROM {producer.sql} INTO Void();"
        )
        with subprocess.Popen(
            [sys.executable, "-m", "nestream", "run", script, "--remote"], env=build_environment()
        ) as client_process:
            wait_until(lambda: ": started" in worker.log)
            (scratch_directory,) = worker.temporary_directory.glob("nes-*/client-*")
            client_process.send_signal(signal.SIGKILL)
        assert producer.was_closed_by_reader()
        wait_until(lambda: not scratch_directory.exists())
    assert scratch_directory.parent.exists()
    with run_worker(tmp_path):
        assert not scratch_directory.parent.exists()


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads resource usage from /proc")
def test_repeated_queries_leak_no_threads_descriptors_or_memory(two_nodes):
    def read_resource_usage(pid):
        """Returns the thread count, the descriptor count and the resident MiB of the process `pid`."""
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        descriptor_count = len(list(Path(f"/proc/{pid}/fd").iterdir()))
        return int(status["Threads"]), descriptor_count, int(status["VmRSS"].split()[0]) >> 10

    def run_queries(query_count):
        for _ in range(query_count):
            with TcpProducer() as producer:
                query = cluster.submit(plan_sql(f"SELECT n FROM {producer.sql}", two_nodes.topology), {})
                producer.send([1])
                assert next(iter_first_column(query)) == 1
                query.stop()
        return [
            read_resource_usage(pid)
            for pid in (os.getpid(), *(worker.process.pid for worker in two_nodes.workers.values()))
        ]

    with Cluster(two_nodes.topology, True, credentials=CREDENTIALS) as cluster:
        initial_usage, final_usage = run_queries(30), run_queries(MAX_RETAINED_QUERIES)
    for initial_values, final_values in zip(initial_usage, final_usage, strict=True):
        growth = [final - initial for initial, final in zip(initial_values, final_values, strict=True)]
        assert max(growth) <= 20, (initial_usage, final_usage)
