"""Tests deterministic fault scenarios through the public API of `nes_systest.distributed`."""

import re
from pathlib import Path

import pytest
from support.counting_query import SINK, SOURCE, CountingQuery
from support.queries import TcpProducer, format_file_sink, format_file_source, iter_first_column, start_query

from nes_core.errors import Code, NesError
from nes_core.topology import Topology, WorkerSpec
from nes_systest.distributed import ProcessCluster, failing_where, wait_until, with_malformed_record

EDGE, RELAY, SERVER = "edge:1", "relay:1", "server:1"


def create_chain_topology(edge_capacity):
    specs = (
        WorkerSpec(EDGE, "edge:2", edge_capacity, (RELAY,)),
        WorkerSpec(RELAY, "relay:2", 0, (SERVER,)),
        WorkerSpec(SERVER, "server:2"),
    )
    return Topology({spec.host: spec for spec in specs}, (EDGE,), (SERVER,))


@pytest.fixture
def cluster(tmp_path):
    with ProcessCluster("two-node", tmp_path, proxied=True, forked=True) as process_cluster:
        yield process_cluster


def test_capacity_determines_placement_and_rows_follow_planned_route(tmp_path):
    with ProcessCluster(create_chain_topology(1), tmp_path, proxied=True, forked=True) as cluster:
        (source := cluster.shared / "in.csv").write_text("".join(f"{n}\n" for n in range(20_000)))
        sql = f"SELECT * FROM {format_file_source(source)} WHERE n < 10 INTO {format_file_sink('out.csv')}"
        relayed_bytes = []
        for capacity, filter_worker in (1, EDGE), (0, SERVER):
            cluster.rewire(create_chain_topology(capacity))
            layout = cluster.layout(sql)
            assert layout.workers_of("SELECTION") == {filter_worker}
            assert layout.operators[RELAY] == []
            assert layout.routes == {(EDGE, RELAY), (RELAY, SERVER)}
            with cluster.run(sql) as run:
                assert run.wait() == 0, run.log
            relayed_bytes.append(cluster.link(RELAY).forwarded.total())
        assert relayed_bytes[0] < 20_000 * 8 < relayed_bytes[1]
        assert cluster.link(EDGE).connections == 0


@pytest.mark.parametrize("name", [SOURCE, SINK])
@pytest.mark.parametrize(("fault", "recovery"), [("pause", "resume"), ("partition", "heal")])
def test_no_row_is_lost_after_pause_or_partition_ends(cluster, name, fault, recovery):
    with cluster.session() as session, TcpProducer() as producer:
        results = iter_first_column(start_query(session, f"SELECT n FROM {producer.sql}"))
        producer.send([0])
        assert next(results) == 0
        getattr(cluster, fault)(name)
        producer.send(range(1, 1000))
        producer.close_connection()
        getattr(cluster, recovery)(name)
        assert list(results) == list(range(1, 1000))


@pytest.mark.parametrize("fault", ["partition", "kill", "restart"])
def test_worker_loss_without_checkpoints_is_error_2303(cluster, fault):
    counting_query = CountingQuery(cluster, row_count=60_000, rate=1000)
    with cluster.run(counting_query.sql, "--set=worker.network.patience_ms=1000") as run:
        counting_query.wait_for_rows(1, run)
        getattr(cluster, fault)(SOURCE)
        assert run.wait() == 1
        assert run.error_code is Code.DistributedFailure, run.log
    assert counting_query.read_rows() == counting_query.expected[: len(counting_query.read_rows())]
    wait_until(lambda: re.search(": (stopped|failed)", cluster.log(SINK)))


def test_poison_pill_fails_only_its_own_query(cluster):
    lines = [str(n) for n in range(100)]
    (cluster.shared / "good.csv").write_text("\n".join(lines))
    (cluster.shared / "bad.csv").write_text("\n".join(with_malformed_record(lines, 50)))
    valid_source, malformed_source = (
        format_file_source(cluster.shared / name) for name in ("good.csv", "bad.csv")
    )
    with cluster.session() as session, TcpProducer() as producer:
        concurrent_query = start_query(
            session, f"SELECT n FROM {producer.sql} WHERE {failing_where('n = 50')}"
        )
        for sql, code in (
            (f"SELECT n FROM {malformed_source}", Code.CannotFormatMalformedStringValue),
            (f"SELECT n FROM {valid_source} WHERE {failing_where('n = 50')}", Code.ArithmeticalError),
        ):
            with pytest.raises(NesError) as raised:
                list(iter_first_column(start_query(session, sql)))
            assert (raised.value.code, raised.value.worker) == (code, cluster.hosts[SOURCE])
        producer.send(range(50))
        producer.close_connection()
        assert list(iter_first_column(concurrent_query)) == list(range(50))


def test_unknown_worker_name_error_suggests_closest_name(cluster):
    with pytest.raises(NesError, match=f'did you mean "{SINK}"'):
        cluster.kill("sink-node")


def test_documented_example_passes(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "distributed-tests.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    namespace["test_a_restart_repeats_no_row"](tmp_path)


def test_stalled_link_with_full_socket_buffers_reconnects(cluster):
    # Cancelling a gRPC call does not interrupt a write that is blocked on a full socket buffer.
    settings = {"worker.network.patience_ms": "8000", "worker.network.max_unacknowledged_bytes": str(1 << 26)}
    row_count = 15_000_000
    (cluster.shared / "in.csv").write_text("7\n" * row_count)
    # After this many bytes, gRPC's flow-control window exceeds the socket buffers.
    cluster.link(SINK).stall(after=60_000_000)
    with cluster.session(settings) as session:
        query = start_query(session, f"SELECT n FROM {format_file_source(cluster.shared / 'in.csv')}")
        assert sum(batch.num_rows for batch in query.iter_batches()) == row_count
    assert "reconnecting" in cluster.log(SOURCE)
