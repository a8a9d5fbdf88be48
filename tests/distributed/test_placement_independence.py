"""Tests that a query's result is independent of worker capacities and per-worker settings."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.queries import iter_first_column, plan_sql
from support.run_configs import parse_statements
from support.workers import CREDENTIALS, run_worker

from nes_core.errors import Code, NesError
from nes_core.plan import AssignWatermark
from nes_core.topology import Topology, WorkerSpec
from nes_systest.distributed import ProcessCluster
from nestream.session import Session

SOURCE, SINK = "source-node:8080", "sink-node:8080"
SCHEMA = "SCHEMA(n UINT64) AS SOURCE.SCHEMA"
WRAP = {"sql.integer_overflow": "WRAP"}


def make_topology(slot_count, source_config=None, sink_config=None):
    workers = {
        SOURCE: WorkerSpec(SOURCE, "source-node:9090", slot_count, (SINK,), source_config or {}),
        SINK: WorkerSpec(SINK, "sink-node:9090", None, (), sink_config or {}),
    }
    return Topology(workers, (SOURCE,), (SINK,))


def run_query(session, sql):
    with session:
        return list(iter_first_column(session.execute(*parse_statements(sql))))


@pytest.mark.parametrize("late_rows", ["FAIL", "DROP"])
@pytest.mark.parametrize("slot_count", [0, 1])
@pytest.mark.parametrize("time", ["n", "n + 1"])
def test_overlapping_files_lose_no_rows_at_any_slot_count(tmp_path, time, slot_count, late_rows):
    for name in "part-1.csv", "part-2.csv":
        (tmp_path / name).write_text("".join(f"{n}\n" for n in range(0, 10_000, 10)))
    source = f"File('{tmp_path}/part-*.csv' AS SOURCE.FILE_PATH, {SCHEMA})"
    sql = f"SELECT COUNT(*) FROM {source} WHERE n < 10000 WINDOW TUMBLING({time}, SIZE 5 SEC)"
    session = Session(make_topology(slot_count), overrides={"sql.late_rows": late_rows})
    assert run_query(session, sql) == [1000, 1000]


@pytest.mark.parametrize(
    ("source", "expected_host"),
    [
        ("Kafka('localhost:1' AS SOURCE.BOOTSTRAP_SERVERS, 'events' AS SOURCE.TOPIC", SOURCE),
        ("File('directory.parquet' AS SOURCE.FILE_PATH", SOURCE),
        ("File('one.csv' AS SOURCE.FILE_PATH", SINK),
    ],
)
def test_watermark_assigner_is_pinned_only_to_multi_split_source(source, expected_host):
    sql = f"SELECT COUNT(*) FROM {source}, {SCHEMA}) WINDOW TUMBLING(n, SIZE 5 SEC)"
    hosts = [
        host
        for host, trees in plan_sql(sql, make_topology(0)).fragments.items()
        if any(isinstance(node, AssignWatermark) for tree in trees for node in tree.iter_nodes())
    ]
    assert hosts == [expected_host]


def test_limit_on_single_parquet_file_applies_before_window(tmp_path):
    times = ["1970-01-01T00:00:01Z", "1970-01-01T00:00:02Z", "TOTAL"]
    pq.write_table(pa.table({"at": times}), path := tmp_path / "in.parquet")
    sql = f"SELECT COUNT(*) FROM (SELECT * FROM '{path}' LIMIT 2) WINDOW TUMBLING(at, SIZE 5 SEC)"
    assert run_query(Session(), sql) == [2]


@pytest.fixture
def overflow_sql(tmp_path):
    (tmp_path / "shared").mkdir()
    (path := tmp_path / "shared" / "in.csv").write_text("1\n")
    return f"SELECT CAST(n + 299 AS UINT8) AS v FROM File('{path}' AS SOURCE.FILE_PATH, {SCHEMA})"


@pytest.mark.parametrize("slot_count", [0, 4])
@pytest.mark.parametrize("configs", [(WRAP, {}), ({}, WRAP), (WRAP, {"SQL.Integer_Overflow": "wrap"})])
def test_sql_setting_of_one_worker_applies_to_whole_query(overflow_sql, slot_count, configs):
    assert run_query(Session(make_topology(slot_count, *configs)), overflow_sql) == [44]


def test_conflicting_sql_settings_are_rejected_unless_client_overrides_them(overflow_sql):
    topology = make_topology(0, WRAP, {"sql.integer_overflow": "FAIL"})
    with pytest.raises(NesError, match=f"sql.integer_overflow is WRAP on {SOURCE} and FAIL on {SINK}"):
        run_query(Session(topology), overflow_sql)
    assert run_query(Session(topology, overrides=WRAP), overflow_sql) == [44]


def test_sql_flag_of_worker_is_rejected_if_client_does_not_set_it(overflow_sql, tmp_path):
    with ProcessCluster(make_topology(4, WRAP), tmp_path, forked=True) as cluster:
        assert run_query(cluster.session(), overflow_sql) == [44]
        workers = {host: replace(spec, config={}) for host, spec in cluster.topology.workers.items()}
        cluster.topology = replace(cluster.topology, workers=workers)
        with pytest.raises(NesError, match=r"started with sql\.integer_overflow") as failure:
            run_query(cluster.session(), overflow_sql)
        assert failure.value.code is Code.InvalidConfigParameter


def test_worker_sql_flag_applies_to_single_worker_query(overflow_sql, tmp_path):
    with run_worker(tmp_path, ["--sql.integer_overflow=WRAP", f"--allow-path={tmp_path}"]) as worker:
        assert run_query(Session(worker.topology, remote=True, credentials=CREDENTIALS), overflow_sql) == [44]
