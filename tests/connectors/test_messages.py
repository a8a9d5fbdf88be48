"""Tests the broker-independent decoding and encoding of messages."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.connectors import CounterRecorder, make_batch, parse_schema

from nes_core.connectors.formats import Format, InputFormat, OnError
from nes_core.connectors.protocols import Context
from nes_core.errors import NesError
from nes_worker.formats.block_splitter import get_record_syntax
from nes_worker.formats.message_encoder import MessageEncoder
from nes_worker.formats.message_input import MessageTaskReader
from nes_worker.kernels.csv_index import find_last_record_boundary

SCHEMA = parse_schema("A INT32, B VARSIZED")


class FakeMessageReader:
    def __init__(self, reads):
        self._reads = iter(reads)

    def read_messages(self, size):
        return next(self._reads, [])


def decode_messages(*reads, error_reporter=None, **options):
    error_reporter = CounterRecorder() if error_reporter is None else error_reporter
    task_reader, rows = (
        MessageTaskReader(FakeMessageReader(reads), SCHEMA, InputFormat(**options), "topic", error_reporter),
        [],
    )
    while task := task_reader.read_task(1 << 20):
        if (decoded := task()) is not None:
            rows += zip(*(decoded.column(name).to_pylist() for name in SCHEMA.names), strict=True)
    return rows


def test_message_contains_any_record_count_with_optional_final_delimiter():
    rows = decode_messages([b""], [b"1,a", b"2,b\r\n", b"", b'3,"c\nd"\n4,5" pipe'], [b"\xef\xbb\xbf5,e"])
    assert rows == [(1, b"a"), (2, b"b"), (3, b"c\nd"), (4, b'5" pipe'), (5, b"e")]


def test_unclosed_quote_affects_only_its_message():
    messages, error_reporter = [b"1,a\n2,b", b'3,"c', b"4,d", b'5,"e', b"6,f"], CounterRecorder()
    assert [
        row[0] for row in decode_messages(messages, error_reporter=error_reporter, on_error=OnError.SKIP)
    ] == [1, 2, 4, 6]
    assert error_reporter["skipped_records"] == 2
    with pytest.raises(NesError, match="a quote is never closed in the message '3,\"c'") as raised:
        decode_messages([b"0,z"], messages)
    assert raised.value.position.line == 4


def test_json_message_is_indented_object_or_json_lines():
    error_reporter = CounterRecorder()
    messages = [b'{\n "a": 1,\n "b": "x"\n}\n', b'{"a":2}\n{"a":3}', b'{\n"a":\n{"a":9}\n', b'{"a":4}']
    rows = decode_messages(messages, error_reporter=error_reporter, type=Format.JSON, on_error=OnError.SKIP)
    assert (rows, error_reporter["skipped_records"]) == ([(1, b"x"), (2, None), (3, None), (4, None)], 1)


@given(st.lists(st.sampled_from([b'"', b'"', b",", b"\n", b"1", b"\xff", b"\r"]), max_size=12).map(b"".join))
def test_unclosed_quote_detection_matches_csv_index_kernel(message):
    data, stop = (
        np.frombuffer(bytearray(bytes(64) + message + b"\n" + bytes(64)), np.uint8),
        65 + len(message),
    )
    has_unclosed_quote = (
        find_last_record_boundary(
            data, 64, stop, *get_record_syntax(InputFormat()), np.empty(stop, np.int64)
        )[0]
        < stop
    )
    try:
        decode_messages([message])
    except NesError as error:
        assert ("never closed" in error.message) == has_unclosed_quote
    else:
        assert not has_unclosed_quote
    assert decode_messages([message, b"7,z"], on_error=OnError.SKIP)[-1] == (7, b"z")


@pytest.mark.parametrize("format", [Format.CSV, Format.JSON])
@pytest.mark.parametrize(("rows_per_message", "message_count"), [(1, 3), (2, 2), (5, 1)])
def test_encoded_messages_round_trip(format, rows_per_message, message_count):
    rows = [(1, b'a\n"b'), (None, None), (3, b"")]
    messages = MessageEncoder(Context(SCHEMA, None), format, rows_per_message).encode(
        make_batch(SCHEMA, rows)
    )
    assert (len(messages), decode_messages(messages, type=format)) == (message_count, rows)
