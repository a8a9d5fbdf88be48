import datetime as dt

import pandas as pd
import pyarrow as pa
import pytest

import nestream
from nestream import Code, NesError

MICROS = pa.timestamp("us", "Europe/Berlin")
NANOS = pa.timestamp("ns", "Europe/Berlin")
MICROSECOND_VALUES = [1_000_000, 1_000_001, 1_001_000, 1_001_000, 2_999_999]
WINDOW = "WINDOW TUMBLING(ts, SIZE 1 SEC)"


@pytest.fixture(scope="module")
def db():
    with nestream.connect() as connection:
        connection.register("t", {"ts": pa.array(MICROSECOND_VALUES, MICROS), "v": range(5)})
        connection.register("n", {"at": pa.array([1_000_001_000, 1_000_001_001], NANOS)})
        yield connection


def to_sorted_integer_rows(result):
    return sorted(zip(*(column.cast(pa.int64()).to_pylist() for column in result.to_arrow()), strict=True))


@pytest.mark.parametrize(
    "data_type",
    [
        *(make(unit) for make in (pa.timestamp, pa.duration) for unit in ("s", "ms", "us", "ns")),
        *(MICROS, pa.date32(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")),
    ],
    ids=str,
)
def test_temporal_column_round_trips_with_its_type(db, data_type):
    values = [1001, None, 1002, 7 if pa.types.is_time(data_type) else -7]
    db.register("u", table := pa.table({"x": pa.array(values, data_type), "ts": [0] * 4}))
    assert db.sql("SELECT * FROM u").to_arrow() == table
    extremes = db.sql(f"SELECT MIN(x), MAX(x) FROM u {WINDOW}").to_arrow()
    assert [column[0] for column in extremes] == [table["x"][3], table["x"][2]]


def test_window_over_date_column_has_timestamp_bounds(db):
    day = dt.date(2026, 3, 4)
    db.register("u", {"ts": [day], "wide": pa.array([day], pa.date64())})
    result = db.sql("SELECT end, ts, wide FROM u GROUP BY ts, wide WINDOW TUMBLING(ts, SIZE 1 HOUR)")
    assert result.schema.types == [pa.timestamp("ms"), pa.date32(), pa.date64()]
    assert result.to_arrow().to_pylist() == [{"end": dt.datetime(2026, 3, 4, 1), "ts": day, "wide": day}]


@pytest.mark.parametrize(
    ("condition", "expected_rows"),
    [
        ("ts > 1000", [1, 2, 3, 4]),
        ("ts = 1000", [0]),
        ("ts = 1000.001", [1]),
        ("ts BETWEEN 1000.0005 AND 2999", [1, 2, 3]),
        ("ts IN (1001, 2999, NULL)", [2, 3]),
        ("ts - v > 999", [0, 1, 4]),
        ("FLOOR(ts) = 1000 AND ts IS NOT NULL", [0, 1]),
        ("ts > CASTTOUNIXTS('1970-01-01T00:00:01Z')", [1, 2, 3, 4]),
        ("ts < 9000000000000000000", [0, 1, 2, 3, 4]),
    ],
)
def test_comparisons_use_full_precision(db, condition, expected_rows):
    assert to_sorted_integer_rows(db.sql(f"SELECT ts FROM t WHERE {condition}")) == [
        (MICROSECOND_VALUES[row],) for row in expected_rows
    ]


@pytest.mark.parametrize(
    ("query", "expected_rows"),
    [
        (
            f"SELECT start, ts, COUNT(*) FROM t GROUP BY ts {WINDOW} HAVING ts > start",
            [(1000, 1_000_001, 1), (1000, 1_001_000, 2), (2000, 2_999_999, 1)],
        ),
        (f"SELECT COUNT(DISTINCT ts) FROM t {WINDOW}", [(1,), (3,)]),
        (
            f"SELECT MIN(ts) FROM (SELECT MAX(ts) AS ts FROM t {WINDOW}) WINDOW TUMBLING(ts, SIZE 1 MIN)",
            [(1_001_000,)],
        ),
        (
            "SELECT ts, at FROM t JOIN n ON ts = at WINDOW TUMBLING(ts, at, SIZE 1 SEC)",
            [(1_000_001, 1_000_001_000)],
        ),
        (
            "SELECT a.ts, b.ts AS later FROM t a JOIN t b ON b.ts - a.ts BETWEEN 0.001 AND 0.5 "
            "WINDOW TUMBLING(a.ts, b.ts, SIZE 1 SEC)",
            [(1_000_000, 1_000_001)],
        ),
        (
            "SELECT ts FROM t WHERE v = 4 UNION SELECT at AS ts FROM n",
            [(1_000_001_000,), (1_000_001_001,), (2_999_999_000,)],
        ),
    ],
)
def test_windows_joins_and_unions_preserve_precision(db, query, expected_rows):
    assert to_sorted_integer_rows(db.sql(query)) == expected_rows


@pytest.mark.parametrize(
    "query",
    [
        "SELECT ts + 1 FROM t",
        f"SELECT AVG(ts) FROM t {WINDOW}",
        "SELECT ts FROM t UNION SELECT v AS ts FROM t",
        "SELECT * FROM t INTO Void()",
    ],
)
def test_expression_that_loses_precision_is_rejected(db, query):
    with pytest.raises(NesError, match=r'below a millisecond of "ts" in "t"; write FLOOR\(ts\)') as caught:
        db.sql(query)
    assert caught.value.code is Code.DifferentFieldTypeExpected


def test_arithmetic_accepts_whole_milliseconds_or_explicit_conversion(db):
    result = db.sql("SELECT FLOOR(ts) + 1 AS whole, CAST(ts AS FLOAT64) AS fine FROM t WHERE v = 4")
    assert result.to_arrow().to_pylist() == [{"whole": 3000, "fine": 2999.999}]
    db.register("u", {"ts": pa.array([5000, None], MICROS)})
    assert db.sql("SELECT ts + 1 AS x FROM u").to_arrow()["x"].to_pylist() == [6, None]


def test_stream_casts_to_unit_of_first_batch_or_fails(db):
    def generate_frames(*units):
        return (pd.DataFrame({"ts": pd.Series([1], dtype=f"datetime64[{unit}]")}) for unit in units)

    db.register("u", generate_frames("us", "s"))
    assert to_sorted_integer_rows(db.sql("SELECT ts FROM u")) == [(1,), (1_000_000,)]
    db.register("u", generate_frames("s", "us"))
    with pytest.raises(NesError, match=r"timestamp\[s\] cannot hold"):
        db.sql("SELECT ts FROM u").to_arrow()
    db.register("u", iter([{"ts": [dt.date(2026, 1, 1)]}, {"ts": [dt.datetime(2026, 1, 1, 12)]}]))
    with pytest.raises(NesError, match=r"date32\[day\] cannot hold"):
        db.sql("SELECT ts FROM u").to_arrow()


def test_union_of_time_zones_is_utc_and_accepts_null(db):
    db.register("u", {"ts": pa.array([7], pa.timestamp("s", "Asia/Tokyo"))})
    result = db.sql("SELECT ts FROM t WHERE v = 1 UNION SELECT ts FROM u UNION SELECT NULL").to_arrow()
    assert result.schema.types == [pa.timestamp("us", "UTC")]
    assert set(result["ts"].cast(pa.int64()).to_pylist()) == {1_000_001, 7_000_000, None}


def test_seconds_overflowing_millisecond_range_are_rejected(db):
    db.register("u", {"d": pa.array([1, 2**62], pa.duration("s"))})
    with pytest.raises(NesError, match='in row 2, column "d" cannot hold'):
        db.sql("SELECT d FROM u").to_arrow()


def test_comparing_timestamp_with_string_suggests_cast(db):
    with pytest.raises(NesError, match=r"CASTTOUNIXTS\('2026-01-01T00:00:00Z'\)"):
        db.sql("SELECT ts FROM t WHERE ts > '2026-01-01'")
