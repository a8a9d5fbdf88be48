import json
import math

import numpy as np
import pyarrow as pa
import pytest
from support.connectors import make_batch, parse_schema

from nes_core.connectors.formats import Format, Header, OutputFormat
from nes_core.types import DataType
from nes_worker.arrow import ARROW_TYPES
from nes_worker.formats.text_encoder import TextEncoder, format_as_text


def encode_rows(columns, rows, format=Format.CSV, **options):
    schema = parse_schema(columns)
    return bytes(TextEncoder(schema, format, OutputFormat(**options)).encode(make_batch(schema, rows)))


def format_values(values, data_type):
    return [
        text.decode()
        for text in format_as_text(pa.array(values, ARROW_TYPES[data_type]), data_type).to_pylist()
    ]


def generate_floats(dtype):
    """Returns an array of `dtype` floats that cover the edge cases of decimal formatting.

    These are random bit patterns, short decimals, rounding ties, subnormals, and all powers of 2 and 10 with
    their adjacent floats.
    """
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    with np.errstate(over="ignore"):
        powers_of_two = np.ldexp(dtype(1), np.arange(limits.minexp - limits.nmant, limits.maxexp))
        edges = np.concatenate(
            [powers_of_two, np.array([float(f"1e{e}") for e in range(-323, 309)]).astype(dtype)]
        )
        values = [edges, np.nextafter(edges, dtype(0)), np.nextafter(edges, dtype(np.inf)), [0.0, -0.0]]
    values.append(np.frombuffer(random.bytes(5000 * limits.bits // 8), dtype))
    values.append(random.integers(-(10**9), 10**9, 5000) / 10.0 ** random.integers(0, 14, 5000))
    values.append(random.integers(0, 10**4, 5000) / 2.0 ** random.integers(0, 20, 5000))
    values.append(np.arange(100) * limits.smallest_subnormal)
    return np.concatenate([np.asarray(sample, dtype) for sample in values])


@pytest.mark.parametrize("data_type", [data_type for data_type in DataType if data_type.is_integer])
def test_integers_of_every_digit_count_match_str(data_type):
    minimum, maximum = data_type.value_range
    boundary_values = [
        sign * 10**power + step for sign in (1, -1) for power in range(20) for step in (-1, 0, 1)
    ]
    values = [minimum, maximum, *(value for value in boundary_values if minimum <= value <= maximum)]
    assert format_values(values, data_type) == list(map(str, values))


def test_float64_output_matches_python_repr():
    values = generate_floats(np.float64).tolist()
    assert format_values(values, DataType.FLOAT64) == list(map(repr, values))


def test_float32_output_has_shortest_round_trip_digits():
    values = generate_floats(np.float32)
    assert format_values(values, DataType.FLOAT32) == [repr(float(str(value))) for value in values]


@pytest.mark.parametrize("decimals", [1, 6, 17])
@pytest.mark.parametrize("data_type", [DataType.FLOAT32, DataType.FLOAT64])
def test_fixed_decimals_match_printf_rounding(data_type, decimals):
    values = [x for x in generate_floats(np.dtype(data_type.name.lower()).type).tolist() if math.isfinite(x)]
    trimmed = [f"{value:.{decimals}f}".rstrip("0") for value in values]
    written = encode_rows(f"A {data_type}", [(value,) for value in values], float_decimals=decimals)
    assert written.decode().split() == [text + "0" * text.endswith(".") for text in trimmed]


def test_format_as_text_preserves_nulls_of_sliced_array():
    array = pa.array([False, True, None, False]).slice(1)
    assert format_as_text(array, DataType.BOOLEAN).to_pylist() == [b"true", None, b"false"]
    assert format_as_text(array.slice(0, 0), DataType.BOOLEAN).to_pylist() == []


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (b"a b\tc", {}, b"a b\tc"),
        (b"a,b", {}, b'"a,b"'),
        (b"x" * 70 + b"\r", {}, b'"' + b"x" * 70 + b'\r"'),
        (b'a"b', {}, b'"a""b"'),
        (b"", {}, b'""'),
        (b"\xef\xbb\xbfa", {}, b'"\xef\xbb\xbfa"'),
        (b"NULL", {}, b"NULL"),
        (None, {}, b""),
        (None, {"null_text": "n/a"}, b"n/a"),
        (b"n/a", {"null_text": "n/a"}, b'"n/a"'),
        (b"a", {"quote_strings": True}, b'"a"'),
        (b'a,"b', {"quote_strings": False}, b'a,"b'),
    ],
)
def test_csv_strings_are_quoted_and_escaped_by_options(value, options, expected):
    assert encode_rows("A VARSIZED, B INT8", [(value, 1)], **options) == expected + b",1\n"


def test_single_column_csv_writes_null_literal():
    assert encode_rows("A VARSIZED", [(None,), (b"NULL",), (b"",)]) == b'NULL\n"NULL"\n""\n'


def test_csv_supports_multi_byte_delimiters():
    written = encode_rows(
        "A VARSIZED, B CHAR", [(b"a,b", b"|")], field_delimiter=b"||", tuple_delimiter=b"\r\n"
    )
    assert written == b'a,b||"|"\r\n'


def test_json_escapes_control_characters_and_non_finite_floats():
    text = "".join(map(chr, range(200)))
    rows = [(text.encode(), value) for value in (math.nan, math.inf, -math.inf, None)]
    lines = encode_rows('A"\\ VARSIZED, B FLOAT32', rows, Format.JSON).splitlines()
    expected = [{'A"\\': text, "B": value} for value in ("NaN", "Infinity", "-Infinity", None)]
    assert list(map(json.loads, lines)) == expected


@pytest.mark.parametrize(
    ("format", "header", "expected"),
    [
        (Format.CSV, Header.NAMES, b'A,"B""C"\n'),
        (Format.CSV, Header.NONE, b""),
        (Format.JSON, Header.NAMES, b""),
        (Format.JSON, Header.TYPED, b'A:INT8:NOT_NULLABLE,B"C:CHAR:IS_NULLABLE\n'),
    ],
)
def test_header_depends_on_format_and_option(format, header, expected):
    schema = parse_schema('A INT8 NOT NULL, B"C CHAR')
    assert TextEncoder(schema, format, OutputFormat(header=header)).header == expected
