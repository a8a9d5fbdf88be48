"""Tests CREATE statements that are executed twice, as when a notebook cell is rerun."""

import pytest

import nestream
from nes_core.errors import Code, NesError

GENERATOR = """CREATE PHYSICAL SOURCE FOR numbers TYPE Generator SET(
    'SEQUENCE INT64 0 2 1' AS SOURCE.GENERATOR_SCHEMA,
    'ALL' AS SOURCE.STOP_GENERATOR_WHEN_SEQUENCE_FINISHES{})"""


@pytest.fixture
def connection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a", "b":
        (tmp_path / f"{name}.csv").write_text("1\n")
    with nestream.connect() as connection:
        connection.sql("CREATE LOGICAL SOURCE numbers(n INT64)")
        yield connection


def count_rows(connection):
    return connection.sql("SELECT n FROM numbers").to_arrow().num_rows


def test_identical_physical_source_is_rejected_until_dropped(connection):
    declaration = "CREATE PHYSICAL SOURCE FOR numbers TYPE File SET('a.csv' AS SOURCE.FILE_PATH)"
    connection.sql(declaration)
    with pytest.raises(NesError, match="DROP PHYSICAL SOURCE WHERE ID = 1") as failure:
        connection.sql(declaration.lower())
    assert failure.value.code is Code.SourceAlreadyExists
    assert count_rows(connection) == 1
    connection.sql(
        f"DROP PHYSICAL SOURCE WHERE ID = 1; {declaration}; {declaration.replace('a.csv', 'b.csv')}"
    )
    assert count_rows(connection) == 2


def test_only_seeded_generator_may_be_declared_twice(connection):
    connection.sql(GENERATOR.format(""))
    with pytest.raises(NesError, match="twice"):
        connection.sql(GENERATOR.format(""))
    for _ in range(2):
        connection.sql(GENERATOR.format(", 1 AS SOURCE.SEED"))
    assert count_rows(connection) == 6
