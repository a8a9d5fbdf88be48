"""Tests that an inferred float column never rounds an integer, at any position in the input."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import query_rows

import nestream
from nes_coordinator.binder import file_source
from nes_coordinator.checkpoints.fingerprint import compute_fingerprint
from nes_coordinator.sql import parse_statement
from nes_core.errors import NesError, SourceLocation
from nestream.session import Session

INEXACT = 2**53 + 1
LINE_FORMATS = {"in.csv": "{}\n", "in.jsonl": '{{"v": {}}}\n'}


@pytest.fixture(autouse=True)
def use_small_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(file_source, "SAMPLE_BYTES", 100)


def write_value_after_sample(name, sampled_value, later_value):
    Path(name).write_text("".join(map(LINE_FORMATS[name].format, [sampled_value] * 200 + [later_value])))


@pytest.mark.parametrize("name", LINE_FORMATS)
@pytest.mark.parametrize("value", [INEXACT, -INEXACT, 2**64 - 1, 10**23, 10**100])
def test_inexact_integer_after_sample_is_rejected(name, value):
    write_value_after_sample(name, 1.5, value)
    with pytest.raises(NesError, match=rf"{name}:201.*3002.*{str(value)[:40]}.*FLOAT64 would round"):
        query_rows(f"SELECT * FROM '{name}'")


@pytest.mark.parametrize("field", [f'"{INEXACT}"', f" +{INEXACT} ", f"00{INEXACT}", hex(INEXACT)])
def test_inexact_integer_is_rejected_in_any_csv_notation(field):
    write_value_after_sample("in.csv", 1.5, field)
    with pytest.raises(NesError, match=r"in\.csv:201.*3002"):
        query_rows("SELECT * FROM 'in.csv'")


@pytest.mark.parametrize("key", ["V", r"\u0076"])
def test_inexact_integer_is_rejected_under_any_json_key_variant(key):
    Path("in.jsonl").write_text('{"v":1.5}\n' * 200 + f'{{"{key}" : {INEXACT} }}\n')
    with pytest.raises(NesError, match=r"in\.jsonl:201.*3002"):
        query_rows("SELECT * FROM 'in.jsonl'")


@pytest.mark.parametrize("name", LINE_FORMATS)
def test_fraction_after_integer_sample_is_rejected(name):
    write_value_after_sample(name, INEXACT, 1.5)
    with pytest.raises(NesError, match=rf"{name}:201.*3002.*1\.5"):
        query_rows(f"SELECT * FROM '{name}'")


@pytest.mark.parametrize("name", LINE_FORMATS)
@pytest.mark.parametrize("value", [2**53, -(2**53) - 2, 10**20, 2**200, "1e23", f"{INEXACT}.5", "NaN"])
def test_exact_integers_and_large_floats_are_read(name, value):
    write_value_after_sample(name, 1.5, value)
    assert repr(query_rows(f"SELECT * FROM '{name}'")[-1]) == repr((float(value),))


def test_inexact_integer_in_later_parquet_file_is_rejected():
    pq.write_table(pa.table({"v": [1.5]}), "1.parquet")
    pq.write_table(pa.table({"v": [None, 2**53, INEXACT]}), "2.parquet")
    with pytest.raises(NesError, match=rf"2\.parquet.*3002.*row 3.*{INEXACT}.*would round"):
        query_rows("SELECT * FROM '*.parquet'")


@pytest.mark.parametrize(
    "batches",
    [
        [{"v": [1.5]}, {"v": [INEXACT]}],
        [{"v": [1.5]}, {"v": [str(INEXACT)]}],
        [{"v": pa.array([1.5], pa.float32())}, {"v": [2**24 + 1]}],
    ],
)
def test_stream_rounds_integer_only_with_declared_schema(batches):
    with nestream.connect() as db:
        db.register("t", iter(batches))
        with pytest.raises(NesError, match=r"3002.*row 2.*would round"):
            db.sql("SELECT v FROM t").to_arrow()
        db.register("t", iter(batches), schema=pa.table(batches[0]).schema)
        assert db.sql("SELECT v FROM t").to_arrow()["v"].to_pylist() == [1.5, int(batches[1]["v"][0]) - 1]


@pytest.mark.parametrize("data", [{"v": [1.5, INEXACT]}, [{"v": [INEXACT]}, {"v": [1.5]}]])
def test_table_with_inexact_integer_is_rejected(data):
    with nestream.connect() as db, pytest.raises(NesError, match=rf"4000.*{INEXACT}"):
        db.register("t", data)


def test_inferred_float_column_preserves_released_checkpoint_fingerprint():
    Path("in.csv").write_text("v\n1.5\n")
    statement = parse_statement(
        "SELECT v FROM 'in.csv' INTO File('o' AS SINK.FILE_PATH)", SourceLocation("q.sql", 1, 1)
    )
    with Session() as session:
        assert (
            compute_fingerprint(session.plan_query(statement).logical, [])
            == "2820a84259785a16a666af26607c010bdaa3aad8b24aee8f6de7557d98e56ea5"
        )
