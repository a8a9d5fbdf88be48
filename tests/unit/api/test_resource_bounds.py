"""Tests the bounds on a query's time slice, batch size and state size, and on a session's lifetime."""

import gc
import itertools
import os
import threading
import weakref
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from support.workers import wait_until

import nestream
from nes_core.errors import Code, NesError
from nes_worker.operators import window_assignment
from nes_worker.state import row_buffer

WIDE_BYTES = 10_000
MAX_BATCH_BYTES = 9 << 20
WINDOW = "WINDOW TUMBLING(a.t, b.t, SIZE 1 DAY)"
MEMORY_LIMIT = "worker.query_memory_limit_in_bytes"


def get_counter(result, kind, name):
    operators = (each for metrics in result.status().metrics.values() for each in metrics)
    return sum(each.counters.get(name, 0) for each in operators if each.kind == kind)


@pytest.mark.parametrize(
    "condition",
    [
        pytest.param(f"a.v > b.v + 1000000 {WINDOW}", id="no pair meets the condition"),
        pytest.param(
            "a.v = -b.v WINDOW SLIDING(a.t, b.t, SIZE 1000 SEC, ADVANCE BY 1 MS)", id="no window has a match"
        ),
    ],
)
def test_long_joins_are_cancellable_and_do_not_starve_other_queries(condition):
    """Runs a short query concurrently with joins that would each compute for many minutes.

    Closing the connection waits for the thread pool, so the test ends only if the joins can be stopped.
    """
    row_count = 400_000
    with nestream.connect() as connection:
        connection.register("r", pa.table({"t": np.arange(row_count) + 10**6, "v": np.arange(row_count) + 1}))
        sql = f"SELECT a.v FROM r a JOIN r b ON {condition}"
        joins = [connection.sql(sql) for _ in range(min(len(os.sched_getaffinity(0)), 8))]
        wait_until(lambda: all(get_counter(join, "JOIN", "rows_in") == 2 * row_count for join in joins))
        concurrent_query = connection.sql("SELECT COUNT(*) AS n FROM r WINDOW TUMBLING(t, SIZE 1 DAY)")
        assert concurrent_query.to_arrow()["n"].to_pylist() == [row_count]
        assert not any(join.status().state.is_final for join in joins)


def make_wide_table(row_count, time_step=0):
    values = [f"{index:04}".ljust(WIDE_BYTES, "x") for index in range(row_count)]
    return pa.table({"t": np.arange(row_count) * time_step, "k": np.zeros(row_count, int), "s": values})


SLIDING = "WINDOW SLIDING(t + 100, SIZE 40 MS, ADVANCE BY 1 MS)"


@pytest.mark.parametrize(
    ("sql", "expected_row_count"),
    [
        pytest.param(f"SELECT a.s FROM w a JOIN w b ON a.k = b.k {WINDOW}", 10_000, id="join"),
        pytest.param(f"SELECT a.s FROM w a JOIN w b ON a.s <= b.s {WINDOW}", 5050, id="join condition"),
        pytest.param(
            "SELECT a.s FROM w a LEFT JOIN w b ON a.k > b.k "
            "WINDOW SLIDING(a.t + 100, b.t, SIZE 40 MS, ADVANCE BY 1 MS)",
            4000,
            id="unmatched rows",
        ),
        pytest.param(f"SELECT s, COUNT(*) FROM w GROUP BY s {SLIDING}", 4000, id="sliding aggregate"),
        pytest.param(f"SELECT s, MEDIAN(k) FROM w GROUP BY s {SLIDING}", 4000, id="holistic aggregate"),
        pytest.param("SELECT s FROM many GROUP BY s WINDOW TUMBLING(t, SIZE 1 DAY)", 3000, id="many keys"),
    ],
)
def test_batches_of_wide_rows_are_bounded_in_bytes(sql, expected_row_count):
    with nestream.connect() as connection:
        connection.register("w", make_wide_table(100))
        connection.register("many", make_wide_table(3000))
        sizes = [(batch.num_rows, batch.nbytes) for batch in connection.sql(sql)]
    assert sum(row_count for row_count, _ in sizes) == expected_row_count
    assert max(size for _, size in sizes) <= MAX_BATCH_BYTES


def test_one_wide_row_does_not_shrink_batches_of_narrow_rows():
    table = pa.table({"t": [0] * 301, "k": [1] + [0] * 300, "s": ["x" * (12 << 20)] + ["y"] * 300})
    with nestream.connect() as connection:
        connection.register("w", table)
        batches = list(connection.sql(f"SELECT a.s FROM w a JOIN w b ON a.k = b.k {WINDOW}"))
    assert sum(batch.num_rows for batch in batches) == 90_001
    assert len(batches) <= 4


def test_string_size_limit_applies_per_window(monkeypatch):
    monkeypatch.setattr(row_buffer, "MAX_COLUMN_STRING_BYTES", 50 * WIDE_BYTES)
    monkeypatch.setattr(window_assignment, "_MAX_GROUP_BYTES", 20 * WIDE_BYTES)
    monkeypatch.setattr(row_buffer, "_SMALL_BATCH_BYTES", 0)
    sql = "SELECT COUNT(DISTINCT s) AS n FROM w WINDOW TUMBLING(t, SIZE {} MS) WATERMARK(t, 1 DAY)"
    with nestream.connect() as connection:
        connection.register("w", iter(make_wide_table(100, 1).to_batches(5)))
        assert connection.sql(sql.format(25)).to_arrow()["n"].to_pylist() == [25] * 4
        connection.register("w", iter(make_wide_table(100, 1).to_batches(5)))
        with pytest.raises(NesError, match='1,000,000 bytes in the column "s"') as failure:
            connection.sql(sql.format(100)).to_arrow()
    assert failure.value.code is Code.CannotAllocateBuffer


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT MEDIAN(v) FROM r WINDOW TUMBLING(t, SIZE 1 DAY)",
        "SELECT COUNT(DISTINCT v) FROM r WINDOW TUMBLING(t, SIZE 1 DAY)",
        f"SELECT a.v FROM r a JOIN r b ON a.v = b.v AND a.v + b.v = 0 {WINDOW}",
    ],
    ids=["median", "distinct", "join"],
)
def test_memory_limit_counts_only_referenced_bytes_of_table_slices(sql):
    table = pa.table({"t": np.arange(200_000), "v": np.arange(200_000)})

    def count_rows(limit):
        settings = {"default_query_execution.operator_buffer_size": 20_000, MEMORY_LIMIT: limit}
        with nestream.connect(settings=settings) as connection:
            connection.register("r", table)
            return connection.sql(sql).to_arrow().num_rows

    assert count_rows(5 * table.nbytes) == 1
    with pytest.raises(NesError, match=MEMORY_LIMIT):
        count_rows(table.nbytes // 2)


@pytest.mark.parametrize("settings", [{}, {"sql.late_rows": "DROP"}, {"sql.idle_timeout_ms": 1000}], ids=str)
def test_merge_cost_is_linear_in_overlapping_file_count(tmp_path, settings):
    """Measures the function call count on the engine's threads, which is independent of machine speed."""
    calls = itertools.count()

    def count_calls_per_file(file_count):
        (directory := tmp_path / str(file_count)).mkdir()
        for index in range(file_count):
            (directory / f"{index}.csv").write_text("0\n5000\n")
        first_call = next(calls)
        source = f"File('{directory}/*.csv' AS SOURCE.FILE_PATH, SCHEMA(t INT64) AS SOURCE.SCHEMA)"
        with nestream.connect(settings=settings) as connection:
            result = connection.sql(f"SELECT COUNT(*) AS n FROM {source} WINDOW TUMBLING(t, SIZE 1 SEC)")
            assert result.to_arrow()["n"].to_pylist() == [file_count] * 2
        return (next(calls) - first_call) / file_count

    count_calls_per_file(20)  # Loads the kernels.
    threading.setprofile(lambda *_: next(calls))
    try:
        assert count_calls_per_file(600) < 1.3 * count_calls_per_file(60)
    finally:
        threading.setprofile(None)


@pytest.mark.parametrize("divisor", [1, 0], ids=["finished query", "failed query"])
def test_unreferenced_connection_is_freed_without_garbage_collection(divisor):
    def run_query():
        connection = nestream.connect()
        connection.register("r", pa.table({"n": [divisor]}))
        with suppress(NesError):
            connection.sql("SELECT 1 / n FROM r").to_arrow()
        return weakref.ref(connection._session)

    gc.disable()
    try:
        session_reference = run_query()
        wait_until(lambda: session_reference() is None)
    finally:
        gc.enable()
