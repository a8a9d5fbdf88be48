"""Tests that the File sink's output round-trips through the File source, for any block size."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.connectors import make_batch, open_sink
from support.files import read_rows

from nes_core.connectors.formats import Header, OutputFormat
from nes_core.types import DataType, Field, Schema


def create_value_strategy(field):
    data_type = field.type
    if data_type.is_integer:
        values = st.integers(*data_type.value_range)
    elif data_type.is_float:
        values = st.floats(width=data_type.bit_width)
    elif data_type is DataType.CHAR:
        values = st.binary(min_size=1, max_size=1) | st.sampled_from([b" ", b'"', b",", b"\r", b"\n", b"\t"])
    elif data_type is DataType.VARSIZED:
        special_strings = [
            b'"',
            b",",
            b"\r",
            b"\n",
            b" ",
            b"\\",
            b"NULL",
            b"null",
            b"\xef\xbb\xbf",
            b"x" * 61,
            b"C0",
        ]
        values = st.lists(st.sampled_from(special_strings) | st.binary(max_size=3), max_size=4).map(b"".join)
    else:
        values = st.booleans()
    return st.none() | values if field.nullable else values


@st.composite
def generate_tables(draw):
    data_types = st.sampled_from(DataType) | st.sampled_from([DataType.VARSIZED, DataType.CHAR])
    columns = draw(st.lists(st.tuples(data_types, st.booleans()), min_size=1, max_size=4))
    schema = Schema.from_fields(Field(f"C{index}", *column) for index, column in enumerate(columns))
    return schema, draw(st.lists(st.tuples(*map(create_value_strategy, schema)), max_size=8))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.csv.gz", "a.jsonl.gz"])
@given(
    table=generate_tables(),
    header=st.sampled_from([Header.NAMES, Header.TYPED]),
    quote_strings=st.sampled_from([None, True]),
    split_index=st.integers(0, 8),
    block_bytes=st.integers(1, 300),
)
def test_file_sink_output_round_trips_through_file_source(
    tmp_path, name, table, header, quote_strings, split_index, block_bytes
):
    schema, rows = table
    batch, output = make_batch(schema, rows), OutputFormat(header=header, quote_strings=quote_strings)
    with closing(open_sink("FILE", schema, output, file_path=tmp_path / name)) as writer:
        for batch_slice in batch[:split_index], batch[split_index:]:
            writer.write(writer.encode(batch_slice))
    # Unlike ==, repr distinguishes -0.0 from 0.0, and is equal for two NaNs.
    assert repr(read_rows(tmp_path / name, schema, block_bytes)) == repr(rows)
