import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.connectors import CounterRecorder, decode_rows, parse_schema

from nes_core.connectors.formats import Format, InputFormat, OnError
from nes_core.errors import NesError
from nes_worker.formats.json.record_parser import KeyMatcher, RecordParser


def decode_json(text, columns, **options):
    return decode_rows(text.encode(), parse_schema(columns), type=Format.JSON, **options)


@pytest.mark.parametrize(
    ("column", "line", "code", "expected_text"),
    [
        ("INT8", '{"a":300}', 3002, 'column "A" cannot hold 300'),
        ("INT8", '{"a":1.0}', 3002, "1.0"),
        ("INT8", '{"a":"1"}', 3002, '"1"'),
        ("INT8", '{"a":true}', 3002, "true"),
        ("INT8", '{"a":{"x":1}}', 3002, "an object"),
        ("UINT64", '{"a":' + "9" * 5000 + "}", 3002, "999..."),
        ("FLOAT32", '{"A":1e39}', 3002, "1e39"),
        ("FLOAT64", '{"A":1e309}', 3002, "1e309"),
        ("BOOLEAN", '{"a":1}', 3002, "BOOLEAN"),
        ("CHAR", '{"A":"xy"}', 3002, '"xy"'),
        ("VARSIZED", '{"a":[1]}', 3002, "an array"),
        ("VARSIZED", r'{"a":"\ud800"}', 3002, r"\ud800"),
        ("INT8 NOT NULL", '{"a":null}', 3002, "NOT NULL"),
        ("INT8 NOT NULL", '{"b":1}', 2004, 'column "A"'),
        ("INT8", '{"a":2x}', 4000, "input:2:7"),
        ("INT8", '[{"a":1}]', 4000, "one object on each line"),
        ("INT8", '{"A":1}{"A":2}\n{"A":\n3}', 4000, "Extra data"),
        ("INT8", '{"b":' + "[" * 100_000 + "}", 4000, "Nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_error_names_line_and_value(column, line, code, expected_text):
    with pytest.raises(NesError) as raised:
        decode_json(f"\n{line}\n", f"A {column}")
    assert (raised.value.code, raised.value.position.line) == (code, 2)
    assert expected_text in str(raised.value)


def test_decoder_accepts_bom_crlf_and_blank_lines():
    assert decode_json('\ufeff{"a": 1}\r\n\r\n \t{"a": 2} \r\n  \n{"a": 3}', "A INT8") == [(1,), (2,), (3,)]


def test_decoder_accepts_custom_record_delimiter():
    assert decode_json('{"A":1}|{"A":\n2}|', "A INT8", tuple_delimiter=b"|") == [(1,), (2,)]


@pytest.mark.parametrize("key", ["deviceid", "DeviceId", "deviceID", r"device\u0049D"])
@pytest.mark.parametrize("common_line", ['{"deviceId":1}', '{"deviceId":1,"undeclared":0}'])
def test_key_variant_in_later_record_is_not_decoded_as_null(common_line, key):
    lines = [common_line] * 500 + ["{}", f'{{"{key}" :2}}']
    assert decode_json("\n".join(lines), "DEVICEID INT8")[-3:] == [(1,), (None,), (2,)]


def test_key_precedence_is_exact_name_then_first_record_variant():
    assert decode_json('{"id":1,"ID":2}\n{"id":3}', "ID INT8, id INT8") == [(2, 1), (None, 3)]
    assert decode_json('{"id":1,"ID":2}', "ID INT8") == [(2,)]
    for last in ("{}", '{"id":"x"}'):
        text = '{"id":1}\n{"ID":2,"id":3}\n{"ID":4}\n' + last
        assert decode_json(text, "ID INT8", on_error=OnError.NULL) == [(1,), (3,), (4,), (None,)]


def test_skip_policy_drops_only_malformed_lines():
    lines, error_reporter = [f'{{"a":{index}}}' for index in range(3000)], CounterRecorder()
    lines[0], lines[1500], lines[2999] = '{"a":"x"}', '{"a":', "{}"
    rows = decode_json(
        "\n".join(lines), "A INT16 NOT NULL", on_error=OnError.SKIP, error_reporter=error_reporter
    )
    assert rows == [(index,) for index in range(3000) if index not in (0, 1500, 2999)]
    assert error_reporter == {"skipped_records": 3}


def test_error_in_later_block_reports_absolute_line():
    with pytest.raises(NesError) as raised:
        decode_json('{"a":1}\n' * 4321 + '{"a":"x"}\n{"a":\n', "A INT8", block_bytes=20_000)
    assert (raised.value.code, raised.value.position.line) == (3002, 4322)


def test_null_policy_applies_to_nullable_columns_only():
    error_reporter = CounterRecorder()
    rows = decode_json(
        '{"a":"x","b":1}\n{"b":2}',
        "A INT8, B INT8 NOT NULL",
        on_error=OnError.NULL,
        error_reporter=error_reporter,
    )
    assert (rows, error_reporter) == ([(None, 1), (None, 2)], {"nulled_values": 1})
    with pytest.raises(NesError, match="3002"):
        decode_json('{"a":1,"b":"x"}', "A INT8, B INT8 NOT NULL", on_error=OnError.NULL)


def test_valid_lines_bypass_slow_path(monkeypatch):
    parsed_lines, original = [], RecordParser.parse_lines
    monkeypatch.setattr(
        RecordParser, "parse_lines", lambda *args: parsed_lines.extend(args[1]) or original(*args)
    )
    lines = (json.dumps({"id": index, "note": None, "more": {"x": [1]}}) for index in range(5000))
    assert len(decode_json("\r\n".join(lines), "ID INT32 NOT NULL, NOTE VARSIZED, ABSENT INT8")) == 5000
    assert not parsed_lines


KEYS = st.sampled_from(["AB", "ab", "Ab", "aB", "other"])
VALUES = st.sampled_from(
    [
        "1",
        "-0",
        "-1",
        "256",
        "1.5",
        "1e2",
        "1e39",
        "NaN",
        '"NaN"',
        '"x"',
        '""',
        "true",
        "null",
        "{}",
        "[1]",
        "0x1",
    ]
)
LINES = st.builds('{{"{}":{}}}'.format, KEYS, VALUES) | st.sampled_from(
    ["", " ", "{}", "{", "}", "{}{}", "1"]
)


@given(
    st.lists(LINES, min_size=1, max_size=6),
    st.sampled_from(["UINT8", "INT64 NOT NULL", "FLOAT32", "FLOAT64", "BOOLEAN", "CHAR", "VARSIZED"]),
    st.integers(1, 60),
)
def test_fast_path_matches_record_parser(lines, column, block_bytes):
    schema = parse_schema(f"AB {column}")
    reader = RecordParser(
        schema, KeyMatcher(schema), InputFormat(on_error=OnError.SKIP), "input", CounterRecorder()
    )
    expected = reader.parse_lines([line.encode() for line in lines], 1)[0].column(0).to_pylist()
    rows = decode_json("\n".join(lines), f"AB {column}", on_error=OnError.SKIP, block_bytes=block_bytes)
    assert repr([value for (value,) in rows]) == repr(expected)
