"""Tests the handling of invalid UTF-8 strings in the output formats that require UTF-8."""

import json
from contextlib import closing
from itertools import pairwise

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.connectors import make_batch, open_sink, parse_schema
from support.files import read_rows

import nestream
from nes_core.connectors.formats import Format, OutputFormat
from nes_core.errors import NesError
from nes_worker.formats.parquet import writer as parquet_writer
from nes_worker.formats.text_encoder import TextEncoder

SCHEMA = parse_schema("A VARSIZED, B VARSIZED, N UINT8, C CHAR")
ROWS = [("é".encode(), "é".encode(), 1, b"a"), (None, b"x", 2, b"\xc3"), (b"caf\xe9", None, 3, b"\xa9")]


@pytest.mark.parametrize("group_rows", [1, 1000])
def test_parquet_column_with_invalid_utf8_is_binary(tmp_path, monkeypatch, group_rows):
    monkeypatch.setattr(parquet_writer, "_ROW_GROUP_ROWS", group_rows)
    with closing(open_sink("FILE", SCHEMA, file_path=(path := tmp_path / "out.parquet"))) as writer:
        # The two bytes of column C are UTF-8 only if they are concatenated.
        for rows in ROWS[:1], ROWS[1:]:
            writer.write(writer.encode(make_batch(SCHEMA, rows)))
    assert pq.read_schema(path).types == [pa.binary(), pa.string(), pa.uint8(), pa.binary()]
    expected = [(a, b and b.decode(), n, c) for a, b, n, c in ROWS]
    assert duckdb.read_parquet(str(path)).fetchall() == pl.read_parquet(path).rows() == expected
    assert pd.read_parquet(path)["A"].tolist() == [row[0] for row in ROWS]
    assert read_rows(path, SCHEMA) == ROWS


def test_json_escapes_invalid_utf8_reversibly(tmp_path):
    text, offsets = TextEncoder(SCHEMA, Format.JSON, OutputFormat()).encode_with_offsets(
        make_batch(SCHEMA, ROWS)
    )
    lines = [bytes(text)[start:end].decode() for start, end in pairwise(offsets)]
    assert lines[0] == '{"A":"é","B":"é","N":1,"C":"a"}\n'
    assert json.loads(lines[2])["A"].encode(errors="surrogateescape") == b"caf\xe9"
    (path := tmp_path / "out.jsonl").write_bytes(bytes(text))
    assert read_rows(path, SCHEMA) == ROWS


def test_python_result_error_names_column_and_invalid_value(tmp_path):
    (path := tmp_path / "in.csv").write_bytes(b"name\nab\n\xc3\xa9\ncaf\xe9\ncd\n\xff\n")
    with (
        nestream.connect() as db,
        pytest.raises(NesError, match=r"""4003.*"name".*b'caf\\xe9' is not UTF-8"""),
    ):
        db.sql(f"SELECT * FROM '{path}'").to_arrow()
