"""Tests Parquet interoperability with Arrow, Polars, DuckDB, pandas and Spark's conventions."""

from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.connectors import CounterRecorder, open_sink, parse_schema, write_rows
from support.files import query_rows, read_rows

from nes_core.errors import NesError

TIMESTAMP = datetime(2027, 1, 4, 12, 0, 0, 123_999, UTC)
TIMESTAMP_MS = 1_799_064_000_123
TABLE = pa.table(
    {
        "ts": pa.array([TIMESTAMP, None], pa.timestamp("us", "UTC")),
        "Site": pa.array(["hall", None]).dictionary_encode(),
        "price": pa.array([Decimal("0.07"), None], pa.decimal128(9, 2)),
        "n": pa.array([-3, None], pa.int16()),
        "tags": [[1], None],
        "day": [date(1970, 1, 3), None],
    }
)
WRITERS = {
    "arrow": pq.write_table,
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
    "as spark": lambda table, path: pq.write_table(
        table, path, flavor="spark", store_schema=False, store_decimal_as_integer=True
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.parquet"


@pytest.mark.parametrize("writer", WRITERS)
def test_types_of_each_writer_are_inferred_or_converted(path, writer):
    WRITERS[writer](TABLE, path)
    expected = [(TIMESTAMP_MS, b"hall", 0.07, -3, 172_800_000), (None,) * 5]
    assert query_rows(f"SELECT * FROM '{path}'") == expected
    declared = parse_schema("TS UINT64, SITE VARSIZED, PRICE FLOAT64, N INT64, DAY INT32")
    assert read_rows(path, declared) == expected
    assert query_rows(f"SELECT * FROM '{path}' WHERE n < 0") == expected[:1]


def test_text_encoding_may_differ_between_row_groups(path):
    values = "SELECT CASE WHEN i < 122880 THEN 'a' ELSE 'x' || i END AS s FROM range(130000) t(i)"
    duckdb.execute(f"COPY ({values}) TO '{path}' (PARQUET_VERSION v2)")
    assert query_rows(f"SELECT s FROM '{path}'") == [(s.encode(),) for (s,) in duckdb.sql(values).fetchall()]


@pytest.mark.parametrize(
    ("values", "data_type", "expected"),
    [
        (pa.array([127, 128, -129]), "INT8", [127, None, None]),
        (pa.array([1, -1]), "UINT64", [1, None]),
        (pa.array([2**63 - 1, 2**63], pa.uint64()), "INT64", [2**63 - 1, None]),
        (pa.array([2.0, 2.5, float("nan"), 2.0**63]), "INT64", [2, None, None, None]),
        (pa.array([0.5, 1e300, float("inf")]), "FLOAT32", [0.5, None, float("inf")]),
        (pa.array([Decimal("12.00"), Decimal("12.50")]), "INT32", [12, None]),
        (pa.array([Decimal(2**64 - 1), Decimal(2**64)]), "UINT64", [2**64 - 1, None]),
        (pa.array([Decimal("0.1234567890123456789012")]), "FLOAT64", [0.1234567890123456789012]),
        (pa.array([-1], pa.timestamp("ns")), "INT64", [-1]),
        (pa.array(["7", "seven"], pa.large_string()), "INT32", [7, None]),
        (pa.array(["a", "b"] * 50, pa.string_view()), "VARSIZED", [b"a", b"b"] * 50),
        (pa.array(["a", "ab", ""]), "CHAR", [b"a", None, None]),
        (pa.array([1, 0, 2]), "BOOLEAN", [True, False, None]),
        (pa.array([12]), "VARSIZED", [b"12"]),
    ],
)
def test_conversion_is_exact_or_marks_value_malformed(path, values, data_type, expected):
    pq.write_table(pa.table({"a": values}), path)
    schema, error_reporter = parse_schema(f"A {data_type}"), CounterRecorder()
    assert read_rows(path, schema, on_error="NULL", error_reporter=error_reporter) == [
        (value,) for value in expected
    ]
    assert error_reporter["nulled_values"] == expected.count(None)
    assert read_rows(path, schema, on_error="SKIP") == [(value,) for value in expected if value is not None]
    if None in expected:
        with pytest.raises(NesError, match=f'3002.*row {expected.index(None) + 1}, column "A" cannot hold'):
            read_rows(path, schema)


@pytest.mark.parametrize(
    ("columns", "message_pattern"),
    [
        ("PRIZE FLOAT64", '2004.*no column "PRIZE"; did you mean "price"'),
        ("TAGS VARSIZED", "2006.*holds list"),
        ("N INT64 NOT NULL", '3002.*row 2, column "N" is NOT NULL'),
    ],
)
def test_missing_nested_or_null_column_is_rejected(path, columns, message_pattern):
    pq.write_table(TABLE, path)
    with pytest.raises(NesError, match=message_pattern):
        read_rows(path, parse_schema(columns))


@pytest.mark.parametrize("group_rows", [1000, 70_000, 2_000_000])
@pytest.mark.parametrize("block_bytes", [4096, 1 << 20])
def test_row_order_is_preserved_for_any_row_group_size(path, group_rows, block_bytes):
    pl.select(n=pl.int_range(1_100_000)).write_parquet(path, row_group_size=group_rows)
    overrides = {"worker.default_query_execution.operator_buffer_size": str(block_bytes)}
    actual = query_rows(f"SELECT n FROM '{path}' WHERE n % 127 = 0", overrides=overrides)
    assert actual == [(n,) for n in range(0, 1_100_000, 127)]


def test_filter_reads_pandas_extension_type(path):
    pd.DataFrame({"n": [1, 2], "month": pd.period_range("1970-01", periods=2, freq="M")}).to_parquet(path)
    assert query_rows(f"SELECT month FROM '{path}' WHERE n = 2") == [(b"1",)]


def test_directory_of_parquet_files_is_read_in_order(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number in range(2):
        pq.write_table(pa.table({"n": [number]}), path / f"part-{number}.snappy.parquet")
    assert query_rows(f"SELECT * FROM '{path}'") == [(0,), (1,)]


def test_truncated_file_is_error_4000(path):
    pq.write_table(TABLE, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(NesError, match=r"4000.*not a valid Parquet file"):
        read_rows(path, parse_schema("N INT64"))


def test_polars_and_duckdb_read_sink_output(path):
    write_rows(
        "FILE", parse_schema("A UINT8, B VARSIZED"), [(200, "é".encode()), (None, None)], file_path=path
    )
    assert (
        pl.read_parquet(path).rows()
        == duckdb.read_parquet(str(path)).fetchall()
        == [(200, "é"), (None, None)]
    )


@pytest.mark.parametrize(
    ("connector", "options"),
    [
        ("FILE", {"file_path": "a.parquet", "append": True}),
        ("FILE", {"file_path": "a.parquet.gz"}),
        ("PRINT", {"output_format": "PARQUET"}),
        ("MQTT", {"output_format": "PARQUET", "server_uri": "127.0.0.1:1", "topic": "t"}),
        ("KAFKA", {"output_format": "PARQUET", "bootstrap_servers": "127.0.0.1:1", "topic": "t"}),
    ],
)
def test_unsupported_parquet_sink_options_are_rejected(tmp_path, connector, options):
    with pytest.raises(NesError, match=r"(?i)1000.*parquet"):
        open_sink(connector, parse_schema("A INT8"), resolve_path=tmp_path.joinpath, **options)
