"""Tests that sources limit the decoded size of their batches, regardless of the input encoding."""

from contextlib import closing
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.connectors import open_source, parse_schema
from support.files import query_rows, read_rows

import nestream
from nes_core.connectors.file import FileSource
from nes_core.connectors.formats import Format, InputFormat
from nes_core.connectors.protocols import Context, RestoreContext
from nes_core.connectors.registry import open_connector, parse_source_options
from nes_worker.formats.parquet import reader as parquet_reader
from nestream.tables import create_in_memory_source

BLOCK_BYTES = 3 << 20
MAX_BATCH_BYTES = 64 << 20
WIDE_TEXTS = [letter * 4000 for letter in "abc"]
SCHEMA = parse_schema("n INT64, text VARSIZED")
PARQUET_WRITERS = {
    **{
        codec: partial(pq.write_table, compression=codec, write_page_checksum=True)
        for codec in ("none", "snappy", "gzip", "brotli", "zstd", "lz4")
    },
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.parquet"


@pytest.fixture
def small_parquet_limits(monkeypatch):
    """Divides the Parquet reader's byte limits by 1024, so that small files exceed the limits."""
    for name in "_MAX_LAZY_BYTES", "_LAZY_BATCH_BYTES", "_STREAMED_BATCH_BYTES":
        monkeypatch.setattr(parquet_reader, name, getattr(parquet_reader, name) >> 10)


def create_dictionary(row_count, texts=WIDE_TEXTS):
    return pa.DictionaryArray.from_arrays((np.arange(row_count) % len(texts)).astype(np.int8), texts)


def create_shared_views(row_count):
    return (
        pl.Series(WIDE_TEXTS).gather(np.arange(row_count) % 3).to_arrow(compat_level=pl.CompatLevel.newest())
    )


def create_int8_chunks():
    """Returns a chunked array of dictionaries that each fit int8 indices, while their union does not."""
    return pa.chunked_array(
        create_dictionary(100, [f"{chunk}-{n}" for n in range(100)]) for chunk in range(3)
    )


def open_parquet(path, **context):
    context = Context(SCHEMA, Path, input_format=InputFormat(Format.PARQUET), **context)
    return open_connector(FileSource(file_path=str(path)), context)


def read_row_counts(reader):
    with closing(reader):
        return [batch.num_rows for batch in iter(lambda: reader.read_batch(BLOCK_BYTES), None)]


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize(
    ("row_count", "row_group_size"), [(600_000, 600_000), (600_000, 10_000), (50_000, 50_000)]
)
def test_parquet_batch_size_is_bounded_for_long_strings(path, row_count, row_group_size, store_schema):
    table = pa.table({"n": np.arange(row_count), "text": create_dictionary(row_count)})
    pq.write_table(table, path, row_group_size=row_group_size, store_schema=store_schema)
    row_counts = read_row_counts(open_parquet(path))
    assert sum(row_counts) == row_count
    assert max(row_counts) * 4000 <= MAX_BATCH_BYTES


@pytest.mark.parametrize("write", PARQUET_WRITERS.values(), ids=PARQUET_WRITERS)
def test_parquet_batch_size_depends_on_longest_dictionary_value(path, write):
    texts = [f"key-{n}" for n in range(99)]
    for last_text, expected_batch_count in ("short", 1), ("x" * 1000, 2):
        dictionary = create_dictionary(100_000, [*texts, last_text])
        write(pa.table({"n": np.arange(100_000), "text": dictionary.cast(pa.string())}), path)
        assert len(read_row_counts(open_parquet(path))) == expected_batch_count


def test_unused_wide_column_does_not_reduce_parquet_batch_row_count(path):
    pq.write_table(pa.table({"n": np.arange(600_000), "text": create_dictionary(600_000)}), path)
    assert read_row_counts(open_parquet(path, required_columns={"n"})) == [600_000]


def create_skewed_table():
    """Returns a table whose long strings come last, after short strings and NULLs."""
    texts = [None, "short"] * 1000 + [f"{'x' * 400}{n % 50}" for n in range(3000)]
    return pa.table({"n": range(len(texts)), "text": texts})


PARQUET_ENCODINGS = {
    "dictionary": {},
    "several dictionaries": {"row_group_size": 700},
    "dictionary, then plain": {"dictionary_pagesize_limit": 1000, "write_batch_size": 10},
    "plain": {"use_dictionary": False},
    "prefix": {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
}


@pytest.mark.parametrize("encoding", PARQUET_ENCODINGS)
def test_parquet_batches_are_bounded_when_restored_after_each_batch(path, encoding, small_parquet_limits):
    pq.write_table(table := create_skewed_table(), path, **PARQUET_ENCODINGS[encoding])
    positions, numbers, texts = None, [], []
    while True:
        with closing(open_parquet(path, resumption=RestoreContext("job", positions))) as reader:
            if (batch := reader.read_batch(BLOCK_BYTES)) is None:
                break
            positions = {"": reader.position()}
        numbers += batch.column(0).to_pylist()
        texts += (batch_texts := batch.column(1).to_pylist())
        assert sum(map(len, filter(None, batch_texts))) <= MAX_BATCH_BYTES >> 10
    assert {"n": numbers, "text": texts} == table.to_pydict()


@pytest.mark.parametrize("encoding", PARQUET_ENCODINGS)
@pytest.mark.parametrize("block_bytes", [4096, BLOCK_BYTES])
def test_query_reads_streamed_parquet(path, encoding, block_bytes, small_parquet_limits):
    pq.write_table(table := create_skewed_table(), path, **PARQUET_ENCODINGS[encoding])
    overrides = {"worker.default_query_execution.operator_buffer_size": str(block_bytes)}
    texts = [text and text.encode() for text in table["text"].to_pylist()]
    assert query_rows(f"SELECT text FROM '{path}'", overrides=overrides) == [(text,) for text in texts]
    assert (
        query_rows(f"SELECT * FROM '{path}' WHERE n % 7 = 0", overrides=overrides)
        == list(enumerate(texts))[::7]
    )


@pytest.mark.parametrize("row_group_size", [100, 300])
@pytest.mark.parametrize("block_bytes", [4096, 100_000, BLOCK_BYTES])
def test_parquet_reads_dictionaries_whose_union_overflows_int8(path, row_group_size, block_bytes):
    pq.write_table(pa.table({"text": (chunks := create_int8_chunks())}), path, row_group_size=row_group_size)
    expected = [(text.encode(),) for text in chunks.to_pylist()]
    assert read_rows(path, parse_schema("text VARSIZED"), block_bytes) == expected


WIDE_TABLES = {
    "dictionary": lambda rows: pa.table({"text": create_dictionary(rows)}),
    "small chunks": lambda rows: pa.table(
        {"text": pa.chunked_array([create_dictionary(1000)] * (rows // 1000))}
    ),
    "run-end": lambda rows: pa.table({"text": pa.RunEndEncodedArray.from_arrays([1, 2, rows], WIDE_TEXTS)}),
    "views": lambda rows: pa.table({"text": create_shared_views(rows)}),
    "pandas": lambda rows: pd.DataFrame({"text": pd.Categorical.from_codes(np.arange(rows) % 3, WIDE_TEXTS)}),
    "polars": lambda rows: (
        pl.Series("text", WIDE_TEXTS, pl.Categorical).gather(np.arange(rows) % 3).to_frame()
    ),
}


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("encoding", WIDE_TABLES)
def test_table_batch_size_is_bounded_for_repeated_long_strings(encoding, is_stream):
    data = WIDE_TABLES[encoding](600_000)
    table = create_in_memory_source("t", iter([data]) if is_stream else data, None)
    row_counts = read_row_counts(
        open_connector(parse_source_options(table.config), Context(table.schema, Path))
    )
    assert sum(row_counts) == 600_000
    assert max(row_counts) * 4000 <= MAX_BATCH_BYTES


@pytest.mark.parametrize("data_type", [pa.string(), pa.large_string(), pa.string_view()], ids=str)
def test_table_batch_size_is_bounded_for_skewed_string_lengths(data_type):
    texts = ["x" * 10_000] * 100 + [""] * 100_000
    table = create_in_memory_source("t", pa.table({"text": pa.array(texts, data_type)}), None)
    with closing(open_connector(parse_source_options(table.config), Context(table.schema, Path))) as reader:
        batches = [batch.column(0).to_pylist() for batch in iter(lambda: reader.read_batch(4096), None)]
    assert [text for batch in batches for text in batch] == texts
    assert max(sum(map(len, batch)) for batch in batches) <= 16 * 4096


@pytest.mark.parametrize(
    "column",
    [
        create_int8_chunks(),
        pa.chunked_array(
            [pa.DictionaryArray.from_arrays([0, 1, None], [letter * 99, None]) for letter in "ab"]
        ),
        pa.RunEndEncodedArray.from_arrays([300, 301, 700], ["a" * 99, None, "b"]).slice(5, 600),
        pa.RunEndEncodedArray.from_arrays([300, 700], pa.array(["a" * 99, "b"], pa.string_view())),
        pa.RunEndEncodedArray.from_arrays([3, 7], pa.array([1000, 2000], pa.timestamp("us"))),
    ],
    ids=["int8 dictionaries", "NULL in dictionaries", "runs", "runs of views", "runs of times"],
)
@pytest.mark.parametrize("block_bytes", [1024, BLOCK_BYTES])
def test_query_reads_encoded_table(column, block_bytes):
    with nestream.connect(settings={"default_query_execution.operator_buffer_size": block_bytes}) as db:
        db.register("t", pa.table({"n": range(len(column)), "v": column}))
        assert db.sql("SELECT v FROM t").to_arrow()["v"].to_pylist() == column.to_pylist()
        assert (
            db.sql("SELECT v FROM t WHERE n % 2 = 0").to_arrow()["v"].to_pylist() == column.to_pylist()[::2]
        )


def test_generator_batch_size_is_bounded_for_long_wordlist_entries(tmp_path):
    (words := tmp_path / "words.txt").write_text("\n".join(WIDE_TEXTS))
    options = {
        "generator_schema": f"SEQUENCE INT64 0 600000 1, WORDLIST {words}",
        "stop_generator_when_sequence_finishes": "ALL",
        "generator_rate_config": "emit_rate 1000000000",
    }
    with closing(open_source("GENERATOR", SCHEMA, **options)) as reader:
        assert 4000 < reader.read_into(memoryview(bytearray(2 * BLOCK_BYTES))) <= BLOCK_BYTES
