"""Tests that a table uploaded to a worker is deleted once no query can read the table."""

import pyarrow as pa
import pytest
from support.workers import TOKEN, run_worker, wait_until

import nestream
from nes_core.errors import NesError


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with run_worker(tmp_path_factory.mktemp("scratch")) as worker:
        yield worker


@pytest.fixture
def connection(worker, monkeypatch):
    monkeypatch.setenv("NES_TOKEN", TOKEN)
    monkeypatch.setattr("nestream.connection.load_topology", lambda _: worker.topology)
    settings = {
        "default_query_execution.operator_buffer_size": 1000,
        "worker.network.max_unacknowledged_bytes": 1,
    }
    with nestream.connect("topology", remote=True, settings=settings) as connection:
        yield connection


def count_files(worker):
    return len(list(worker.temporary_directory.glob("*/client-*/*")))


def read_values(connection, name):
    return connection.sql(f"SELECT v FROM {name}").to_arrow()["v"].to_pylist()


def test_replaced_dropped_and_rejected_tables_are_deleted(worker, connection):
    for value in range(4):
        connection.register("t", {"v": [value]})
        assert read_values(connection, "t") == [value]
    assert count_files(worker) == 1
    connection.sql("DROP LOGICAL SOURCE WHERE NAME = 't'; CREATE LOGICAL SOURCE taken(v INT64)")
    assert count_files(worker) == 0
    with pytest.raises(NesError, match="already exists"):
        connection.register("taken", {"v": [1]})
    assert count_files(worker) == 0


def test_uploaded_file_is_retained_while_another_table_references_it(connection):
    for name, value in ("a", 1), ("b", 1), ("b", 1), ("a", 2):
        connection.register(name, {"v": [value]})
    assert (read_values(connection, "a"), read_values(connection, "b")) == ([2], [1])


def test_replaced_table_is_retained_until_query_finishes(worker, connection):
    connection.register("t", table := pa.table({"v": range(500_000)}))
    result = connection.sql("SELECT v FROM t")
    connection.register("t", {"v": [1]})
    assert count_files(worker) == 2
    assert result.to_arrow() == table
    wait_until(lambda: result.status().state.is_final)
    connection.register("t", {"v": [2]})
    assert count_files(worker) == 1
