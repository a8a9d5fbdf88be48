import datetime as dt
import itertools
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.workers import CREDENTIALS, TOKEN, run_command, run_topology

import nestream
from nes_coordinator.planner import plan_query
from nes_core.config.settings import Settings
from nes_core.plan import Sink, Source
from nes_core.topology import load_topology
from nestream import Code, NesError, State
from nestream.cluster import Cluster
from nestream.tables import create_in_memory_source

TABLE = pa.table({"ts": [0, 500, 1200], "k": ["a", None, "é"], "v": [1, 2, 4]})
SUMS = "SELECT SUM(v) AS s FROM t WINDOW TUMBLING(ts, SIZE 1 SEC)"
SMALL_BLOCKS = {"default_query_execution.operator_buffer_size": 12_000}


@pytest.fixture
def db():
    with nestream.connect(settings=SMALL_BLOCKS) as connection:
        yield connection


def capture_error(action):
    with pytest.raises(NesError) as caught:
        action()
    return caught.value


def generate_unbounded_batches(closed):
    try:
        for second in itertools.count():
            yield {"ts": [second * 1000], "v": [1]}
    finally:
        closed.set()


def test_documented_examples_run():
    page = Path(__file__).parents[3] / "docs" / "python.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    assert len(examples) == 4
    exec("\n".join(examples), {})


@pytest.mark.parametrize(
    "create_data",
    [
        lambda: TABLE.to_batches(1),
        lambda: iter(TABLE.to_batches(1)),
        TABLE.to_reader,
        TABLE.to_pydict,
        TABLE.to_pandas,
        lambda: TABLE.to_pandas().astype({"k": "category"}).set_index("ts"),
        lambda: pl.DataFrame(TABLE),
        lambda: pl.DataFrame(TABLE).cast({"k": pl.Categorical}),
    ],
)
def test_registered_data_round_trips_for_each_container_type(db, create_data):
    db.register("t", create_data())
    assert pa.table(db.sql("SELECT * FROM T")) == TABLE


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_result_preserves_timestamp_type(db, unit, zone):
    times = pa.array([61, 62], pa.timestamp("s", zone)).cast(pa.timestamp(unit, zone))
    db.register("t", {"ts": times})
    result = db.sql("SELECT end, MIN(ts) AS first, COUNT(ts) AS N FROM t WINDOW TUMBLING(ts, SIZE 1 MINUTE)")
    bound_type = pa.timestamp("ms", zone)
    expected = {"end": pa.scalar(120_000, bound_type).as_py(), "first": times[0].as_py(), "N": 2}
    assert result.to_arrow().to_pylist() == [expected]


@pytest.mark.parametrize("time", ["ts", "ts + 0"])
@pytest.mark.parametrize("keys", [[], ["small"], ["huge", "name"], ["long"], ["sparse"], ["gappy"]])
@pytest.mark.parametrize("shuffled", [False, True])
def test_sliding_windows_are_exact_for_any_row_order(db, time, keys, shuffled):
    random, row_count = np.random.default_rng(1), 10_000
    key_values = random.integers(0, 4, row_count)
    frame = pl.DataFrame(
        {
            "ts": 5000 + (random.permutation(row_count) if shuffled else np.arange(row_count)),
            "small": (key_values - 2).astype(np.int8),
            "huge": key_values.astype(np.uint64) + np.uint64(2**64 - 4),
            "sparse": key_values << 60,
            "gappy": pa.array(key_values, mask=key_values == 1),
            "name": random.choice(
                ["", "a", "aaaaaaaaa", "a" * 10, "sixteen bytes: 1", "sixteen_bytes: 1"], row_count
            ),
            "long": random.choice(["", "the same 1 at both ends", "the same 2 at both ends"], row_count),
            "v": pa.array(random.integers(-9, 9, row_count), mask=random.random(row_count) < 0.1),
        }
    )
    db.register("t", frame)
    items = ", ".join(["start", *keys, "SUM(v) AS s, MIN(v) AS low, COUNT(*) AS n"])
    groups = ", ".join(["start", *keys])
    actual = db.sql(
        f"SELECT {items} FROM t GROUP BY {groups} WINDOW SLIDING({time}, SIZE 2 SEC, ADVANCE BY 1 SEC)"
    )
    panes = pl.concat(frame.with_columns(start=pl.col("ts") // 1000 * 1000 - offset) for offset in (0, 1000))
    expected = panes.sql(f"SELECT {items} FROM self GROUP BY {groups}")
    assert sorted(actual.to_polars().rows(), key=repr) == sorted(expected.rows(), key=repr)


def test_join_of_unsorted_tables_returns_all_matches(db):
    db.register("t", {"ts": np.arange(10_000)[::-1], "k": np.arange(10_000)})
    pairs = db.sql("SELECT a.k FROM t AS a JOIN t AS b ON a.k = b.k WINDOW TUMBLING(a.ts, b.ts, SIZE 1 SEC)")
    assert sorted(pairs.to_arrow()["k"].to_pylist()) == list(range(10_000))


def test_unsupported_column_type_fails_only_when_referenced(db):
    db.register("t", pd.DataFrame({"ts": [1, 2], "v": [3, 4], "tags": [[1], []], "mixed": [1, "x"]}))
    assert db.sql(SUMS).to_arrow().to_pydict() == {"s": [7]}
    for items in "*", "mixed", "tags":
        assert capture_error(lambda items=items: db.sql(f"SELECT {items} FROM t")).code == 2006


def test_column_names_differing_only_in_case_require_quotes(db):
    db.register("t", {"a": [1], "A": [2]})
    assert db.sql('SELECT "a", "A" FROM t').to_arrow().to_pylist() == [{"a": 1, "A": 2}]
    assert "ambiguous" in capture_error(lambda: db.sql("SELECT a FROM t")).message


def test_result_preserves_binary_type_and_schema_of_empty_table(db):
    db.register("t", data := pa.table({"b": [b"\xff"], "d": pa.array([dt.timedelta(1)], pa.duration("ms"))}))
    assert db.sql("SELECT * FROM t").to_arrow() == data
    db.register("T", data.slice(0, 0))
    assert db.sql("SELECT * FROM t").to_arrow() == data.slice(0, 0)


def test_to_pandas_preserves_nullable_integers(db):
    db.register("t", frame := pd.DataFrame({"a": pd.array([2**60 + 1, None], "Int64"), "b": [1, 2]}))
    pd.testing.assert_frame_equal(db.sql("SELECT * FROM t").to_pandas(), frame)


def test_local_file_does_not_shadow_default_topology(tmp_path):
    (tmp_path / "single-node").write_text("notes")
    assert run_command("nestream", "explain", "-c", "SELECT 1", cwd=tmp_path).returncode == 0


def test_in_memory_table_requires_its_id_and_same_process(db, tmp_path):
    table = create_in_memory_source("t", TABLE, None)
    forged_config = replace(table.config, options={"SOURCE.TABLE_ID": "t"})

    def count_result_rows(topology, config, **remote):
        plan = Sink(Source(table.schema, "t", (config,)), table.schema, None, None)
        with Cluster(topology, **remote) as cluster:
            query = cluster.submit(plan_query(plan, topology, Settings()), {})
            return sum(batch.num_rows for batch in query.iter_batches())

    embedded = load_topology("single-node")
    assert count_result_rows(embedded, table.config) == 3
    assert "only the process" in capture_error(lambda: count_result_rows(embedded, forged_config)).message
    with run_topology("single-node", tmp_path, forked=True) as workers:
        error = capture_error(
            lambda: count_result_rows(workers.topology, table.config, remote=True, credentials=CREDENTIALS)
        )
    assert "only the process" in error.message
    for connector in "NES.MEMORY", '"NES.MEMORY"':
        sql = f"SELECT * FROM {connector}('t' AS SOURCE.TICKET, SCHEMA(v INT64) AS SOURCE.SCHEMA)"
        assert capture_error(lambda sql=sql: db.sql(sql)).code in (
            Code.InvalidQuerySyntax,
            Code.InvalidIdentifier,
        )


def test_register_rejects_invalid_data_and_existing_name(db):
    for data in 7, "file.csv", [], [{"a": 1}], {"a": "one row"}, {"a": [1], "b": []}:
        assert capture_error(lambda data=data: db.register("t", data)).code is Code.CannotFormatSourceData
    db.sql("CREATE LOGICAL SOURCE t (a INT64)")
    assert capture_error(lambda: db.register("t", TABLE)).code is Code.SourceAlreadyExists
    assert db.sql("SHOW LOGICAL SOURCES").to_arrow()["name"].to_pylist() == ["T"]


def test_iterator_is_read_once_and_its_exception_fails_query(db):
    def yield_table_then_raise():
        yield TABLE
        raise KeyError("gone")

    db.register("t", yield_table_then_raise())
    result = db.sql(SUMS)
    error = capture_error(result.to_arrow)
    assert (error.code, type(error.__cause__)) == (Code.CannotOpenSource, KeyError)
    assert result.status().state is State.FAILED
    assert "only once" in capture_error(lambda: db.sql(SUMS)).message


def test_query_on_blocked_iterator_can_be_stopped(db):
    release = threading.Event()

    def yield_table_then_block():
        yield TABLE
        release.wait()

    db.register("t", yield_table_then_block())
    result = db.sql(SUMS)
    assert next(iter(result)).to_pydict() == {"s": [3]}
    assert not result.wait(0.01)
    result.stop()
    release.set()
    assert (result.status().state, result.to_arrow().num_rows) == (State.STOPPED, 0)


def test_wait_buffers_rows_beyond_channel_capacity():
    with nestream.connect(settings={**SMALL_BLOCKS, "worker.network.max_unacknowledged_bytes": 1}) as db:
        db.register("t", table := pa.table({"v": np.arange(100_000)}))
        result = db.sql("SELECT v FROM t")
        assert result.wait()
    assert result.to_arrow() == table


def test_garbage_collected_result_stops_query(db):
    db.register("t", generate_unbounded_batches(closed := threading.Event()))
    next(iter(db.sql(SUMS)))
    assert closed.wait(60)


def test_reading_result_after_connection_close_raises(db):
    db.register("t", generate_unbounded_batches(threading.Event()))
    result = db.sql(SUMS)
    db.close()
    assert capture_error(result.to_arrow).code is Code.QueryNotFound
    assert "closed" in capture_error(lambda: db.sql(SUMS)).message


def test_import_is_lazy_and_interrupt_and_exit_stop_all_queries():
    program = f"""
import itertools, os, signal, sys, nestream
assert "pyarrow" not in sys.modules
signal.signal(signal.SIGINT, signal.default_int_handler)
def rows(interrupt_at):
    for n in itertools.count():
        if n == interrupt_at:
            os.kill(os.getpid(), {signal.SIGINT.value})
        yield dict(v=[n])
db = nestream.connect()
db.register("t", rows(None))
other = db.sql("SELECT v FROM t INTO Void()")
db.register("t", rows(50))
try:
    db.sql("SELECT v FROM t").to_arrow()
except KeyboardInterrupt:
    print(other.status().state.name)
db.register("t", rows(None))
abandoned = db.sql("SELECT v FROM t")
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout) == (0, "STOPPED\n"), process.stderr


def test_registered_table_is_uploaded_to_remote_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("NES_TOKEN", TOKEN)
    with (
        run_topology("single-node", tmp_path) as cluster,
        nestream.connect(cluster.file, remote=True) as db,
    ):
        db.register("t", TABLE.append_column("tags", [[[1], [], None]]))
        assert db.sql(SUMS).to_arrow().to_pydict() == {"s": [3, 4]}
        assert db.sql("SELECT ts, k, v FROM t").to_arrow() == TABLE
        assert capture_error(lambda: db.register("u", iter([TABLE]))).code is Code.UnsupportedQuery
        db.register("t", times := pa.table({"ts": pa.array([1, None], pa.timestamp("ns"))}))
        assert db.sql("SELECT * FROM t").to_arrow() == times
