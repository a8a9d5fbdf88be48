"""Compares the CSV decoder with Arrow's reader and Python's number parsing, for any block size."""

import io
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nes_core.connectors.formats import InputFormat, OnError, Quotes
from nes_core.errors import Code, NesError
from nes_core.limits import MAX_RECORD_BYTES
from nes_core.types import DataType, Field, Schema
from nes_worker.formats.block_splitter import BlockSplitter
from nes_worker.formats.csv.decoder import CsvDecoder
from nes_worker.formats.text_parsing import parse_text
from nes_worker.runtime.metrics import Counters

INTEGER_TYPES = [data_type for data_type in DataType if data_type.is_integer]


def make_schema(*data_types, nullable=True):
    return Schema.from_fields(
        Field(name, data_type, nullable) for name, data_type in zip("ABCDEF", data_types, strict=False)
    )


def decode_csv(data, schema, block_bytes=1 << 20, error_reporter=None, **options):
    input_format = InputFormat(**options)
    splitter = BlockSplitter(io.BytesIO(data).readinto, input_format, block_bytes, "in.csv")
    decoder = CsvDecoder(schema, input_format, "in.csv", error_reporter or Counters())
    decoded, is_first_block = [], True
    while block := splitter.read_block():
        rows = decoder.decode(decoder.read_header(block) if is_first_block else block)
        decoded += zip(*(rows.column(name).to_pylist() for name in schema.names), strict=True)
        is_first_block = False
    return decoded


def get_decode_error(*args, **options):
    with pytest.raises(NesError) as raised:
        decode_csv(*args, **options)
    return raised.value


bare_fields = st.text('x "', max_size=70).filter(lambda text: not text.startswith('"'))
quoted_fields = st.text('x,"\n\r', max_size=90).map(lambda text: '"' + text.replace('"', '""') + '"')
records = st.lists(st.lists(bare_fields | quoted_fields, min_size=3, max_size=3).map(",".join), min_size=1)


@given(records, st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans(), st.integers(1, 400))
def test_string_fields_match_arrow_csv_reader(lines, line_end, has_final_delimiter, block_bytes):
    data = (line_end.join(lines) + line_end * has_final_delimiter).encode()
    expected = pyarrow.csv.read_csv(
        io.BytesIO(data + b"\n"),
        pyarrow.csv.ReadOptions(column_names=list("ABC")),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys("ABC", pa.binary()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    rows = [tuple(row.values()) for row in expected.to_pylist()]
    assert decode_csv(data, make_schema(*[DataType.VARSIZED] * 3), block_bytes) == rows


@given(st.lists(st.text('x,"', min_size=1, max_size=150), min_size=1), st.integers(1, 400))
def test_quotes_keep_mode_ignores_quoted_delimiters_within_line(lines, block_bytes):
    def split_fields(line):
        fields = [""]
        for index, char in enumerate(line):
            if char == "," and line[:index].count('"') % 2 == 0:
                fields.append("")
            else:
                fields[-1] += char
        return tuple(field.encode() for field in fields)

    schema = make_schema(DataType.VARSIZED, DataType.VARSIZED, nullable=False)
    decoded = decode_csv(
        "\n".join(lines).encode(), schema, block_bytes, quotes=Quotes.KEEP, on_error=OnError.SKIP
    )
    assert decoded == [fields for fields in map(split_fields, lines) if len(fields) == 2]


near_bounds = st.builds(
    int.__add__,
    st.sampled_from([bound for data_type in INTEGER_TYPES for bound in data_type.value_range]),
    st.integers(-2, 2),
)


@given(
    st.sampled_from(INTEGER_TYPES),
    st.lists(st.integers(-(10**25), 10**25) | st.integers(0, 2 * 10**19) | near_bounds),
    st.sampled_from(["{}", " {}\t", "{:030}", "{:#x}"]),
)
def test_integers_parse_exactly_or_as_null_when_out_of_range(data_type, numbers, template):
    minimum, maximum = data_type.value_range
    text = pa.array([template.format(number) for number in numbers], pa.binary())
    assert parse_text(text, data_type).to_pylist() == [
        n if minimum <= n <= maximum else None for n in numbers
    ]


@given(st.lists(st.text("0123456789/:-+._ e", max_size=22)))
def test_non_integer_text_parses_as_null(texts):
    def parse_reference(text):
        digits = text.strip().removeprefix("-")
        return int(text) if digits.isdigit() and -(2**63) <= int(text) < 2**63 else None

    assert parse_text(pa.array(texts, pa.binary()), DataType.INT64).to_pylist() == list(
        map(parse_reference, texts)
    )


float_texts = st.floats(allow_nan=False).map(repr) | st.from_regex(
    r"[-+]?[0-9]{0,18}\.?[0-9]{0,18}", fullmatch=True
)


@given(
    st.lists(float_texts | st.text("0123456789.+-eE ", max_size=6)),
    st.sampled_from([DataType.FLOAT32, DataType.FLOAT64]),
)
def test_floats_are_rounded_correctly(texts, data_type):
    def parse_reference(text):
        try:
            float(text)
        except ValueError:
            return None
        value = (
            pa.scalar(text.strip())
            .cast(pa.float32() if data_type is DataType.FLOAT32 else pa.float64())
            .as_py()
        )
        return None if np.isinf(value) and "inf" not in text else struct.pack("d", value)

    parsed = parse_text(pa.array(texts, pa.binary()), data_type).to_pylist()
    assert [None if value is None else struct.pack("d", value) for value in parsed] == list(
        map(parse_reference, texts)
    )


@pytest.mark.parametrize("data_type", [DataType.FLOAT32, DataType.FLOAT64])
def test_full_precision_and_near_tie_floats_match_arrow(data_type):
    random, target = np.random.default_rng(2), pa.type_for_alias(data_type.name.lower())
    texts = ["9007199254740993", "9007199254740995", "1e23", "-0e999", "1E+2", ".5e-1", "5.e1", "1e-400"]
    for value in np.frombuffer(random.bytes(4000 * data_type.bit_width // 8), f"f{data_type.bit_width // 8}"):
        if np.isfinite(value):
            tie = (Decimal(float(value)) + Decimal(float(np.nextafter(value, 0)))) / 2
            texts += [repr(float(value)), *(f"{tie:.{decimals}e}" for decimals in range(14, 21))]
    texts += [f"{value:.{count % 26}f}" for count, value in enumerate(random.lognormal(0, 12, 4000))]
    assert parse_text(pa.array(texts, pa.binary()), data_type).equals(pa.array(texts).cast(target))


@pytest.mark.parametrize("data_type", [DataType.INT64, DataType.FLOAT64])
def test_quoted_and_unquoted_numbers_parse_in_one_column(data_type):
    fields = {'"12"': 12, "7": 7, '"-3"': -3, '" 4 "': 4, '""': None, '"-"': None, '"1""2"': None, '1"': None}
    fields |= {' " 5" ': 5, '"""6"""': None}
    data = "".join(f"{field},{field}\r\n" for field in fields).encode() * 50
    rows = decode_csv(data, make_schema(data_type, data_type), on_error=OnError.NULL)
    assert rows == [(value, value) for value in fields.values()] * 50


@pytest.mark.parametrize(("data_type", "parse_number"), [(DataType.INT64, int), (DataType.FLOAT64, float)])
def test_numbers_parse_for_every_length_and_decimal_point_position(data_type, parse_number):
    random, texts = np.random.default_rng(1), []
    for longest in range(1, 19):
        for length in random.integers(1, longest + 1, 700):
            text = "".join(random.choice(list("0123456789"), length))
            if data_type.is_float:
                text = text[: (point := random.integers(length + 1))] + "." + text[point:]
            texts.append(random.choice([text, f"-{text}", "", f"{text}.{text}."], p=[0.6, 0.3, 0.05, 0.05]))
    expected = [parse_number(text) if text and text.count(".") < 2 else None for text in texts]
    assert parse_text(pa.array(texts, pa.binary()), data_type).to_pylist() == expected


@pytest.mark.parametrize(
    "data",
    [
        b"1,x\n2,y\n",
        b"\xef\xbb\xbf1,x\r\n\r\n2,y",
        b"1,x\r\n2,y\r\n",
        b"a,b\n1,x\n  \n2,y\n\n",
        b'\xef\xbb\xbf"B", a \r\nx,1\r\n"y","2"\r\n',
        b"A:INT32:IS_NULLABLE,B:VARSIZED:IS_NULLABLE\n1,x\n2,y\n",
        b"extra,a,b\n0,1,x\n0,2,y\n",
    ],
)
def test_bom_crlf_and_header_variants_decode_at_every_block_size(data):
    for block_bytes in range(1, len(data) + 1):
        assert decode_csv(data, make_schema(DataType.INT32, DataType.VARSIZED), block_bytes) == [
            (1, b"x"),
            (2, b"y"),
        ]


@pytest.mark.parametrize(
    ("data", "code", "location", "expected_text"),
    [
        (b'1,"a\nb"\n\n2x,c\n', 3002, "in.csv:4:1", "'2x'"),
        (b'1,a\n2,"b"c\n', 3002, "in.csv:2:3", "closing quote"),
        (b"1,a\n2,b,c\n", 4000, "in.csv:2:1", "found 3"),
        (b"1;a\n", 4000, "in.csv:1:1", "FIELD_DELIMITER"),
        (b"1,a\r2,b\r", 4000, "in.csv:1:1", "TUPLE_DELIMITER"),
        (b"Report,\n,\na,b\n1,x\n", 3002, "in.csv:1:1", "a title"),
        (b"# Exported today\na,b\n1,x\n", 4000, "in.csv:1:1", "a comment"),
        (b"sep=,\na,b\n1,x\n", 3002, "in.csv:1:1", "above the header"),
        (b"a,c\n1,2\n", 3002, "in.csv:1:1", "lacks the column B"),
        (b'1,a\n2,"b\n3,c\n', 4000, "in.csv:2", "never closed"),
        ("1,a\n".encode("utf-16"), 4000, "in.csv:1", "UTF-8"),
    ],
)
@pytest.mark.parametrize("block_bytes", [5, 1000])
def test_error_names_location_and_cause(data, code, location, expected_text, block_bytes):
    error = get_decode_error(data, make_schema(DataType.INT32, DataType.VARSIZED), block_bytes)
    assert (error.code, str(error.position)) == (code, location)
    assert expected_text in error.message


def test_skipped_and_nulled_records_are_counted():
    schema = make_schema(DataType.INT8, DataType.BOOLEAN)
    skipped, nulled = Counters(), Counters()
    assert decode_csv(
        b"1,true\n300,0\n2\nNULL,\n", schema, error_reporter=skipped, on_error=OnError.SKIP
    ) == [
        (1, True),
        (None, None),
    ]
    assert decode_csv(b"300,0\n,yes\n", schema, error_reporter=nulled, on_error=OnError.NULL) == [
        (None, False),
        (None, None),
    ]
    assert (skipped.read_values(), nulled.read_values()) == ({"skipped_records": 2}, {"nulled_values": 2})


@pytest.mark.parametrize("block_bytes", [4096, 64 << 20])
def test_record_longer_than_limit_is_rejected(block_bytes):
    schema, longest = make_schema(DataType.VARSIZED), b"x" * MAX_RECORD_BYTES
    assert decode_csv(b"y\n" + longest + b"\n", schema, block_bytes) == [(b"y",), (longest,)]
    error = get_decode_error(b"y\n" + longest + b"x\n", schema, block_bytes)
    assert (error.code, error.position.line) == (Code.CannotFormatSourceData, 2)
