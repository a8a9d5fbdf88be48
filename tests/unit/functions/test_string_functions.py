import base64
import re
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.expressions import ColumnData, evaluate_call, generate_operands, zip_operand_values

from nes_coordinator.functions import make_string_literal
from nes_core.errors import Code
from nes_core.expressions import Literal
from nes_core.types import DataType

MALFORMED = Code.FormattingError
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DUCKDB = duckdb.connect()


def generate_strings(alphabet, max_size=6):
    return generate_operands(DataType.VARSIZED, st.text(alphabet, max_size=max_size).map(str.encode), 4)


def make_string_column(*values):
    return ColumnData(DataType.VARSIZED, [value.encode() for value in values])


def apply_per_row(function, *args):
    return [None if None in row else function(*row) for row in zip_operand_values(*args)]


binary_operands = generate_operands(DataType.VARSIZED, st.binary(max_size=12), 4)


@given(generate_strings("ab\0", 20) | binary_operands, st.data())
def test_equality_with_constant_matches_python(text, data):
    non_null_values = [value for (value,) in zip_operand_values(text) if value is not None] or [b""]
    value = data.draw(st.sampled_from(non_null_values))
    for constant in (value, value[:-1], value[:-1] + b"c", value + b"\0"):
        assert evaluate_call("=", text, Literal(constant, DataType.VARSIZED)) == apply_per_row(
            constant.__eq__, text
        )
        assert evaluate_call("!=", Literal(constant, DataType.VARSIZED), text) == apply_per_row(
            constant.__ne__, text
        )


@given(binary_operands, binary_operands)
def test_comparison_length_and_concatenation_are_bytewise(left, right):
    assert evaluate_call("<", left, right) == apply_per_row(bytes.__lt__, left, right)
    assert evaluate_call("CONCAT", left, right, left) == apply_per_row(lambda a, b: a + b + a, left, right)
    assert evaluate_call("OCTET_LENGTH", left) == apply_per_row(len, left)
    assert evaluate_call("CHAR_LENGTH", left) == apply_per_row(
        lambda text: sum(byte >> 6 != 2 for byte in text), left
    )


@given(generate_strings("ab\né%_!", 8), generate_strings("ab%%_é!"), st.sampled_from(["", "!", "%"]))
def test_like_matches_equivalent_regex(text, pattern, escape):
    def is_regex_match(value, like_pattern):
        tokens = re.findall(f"{escape}.|." if escape else ".", like_pattern.decode())
        regex = "".join({"%": ".*", "_": "."}.get(token) or re.escape(token[-1]) for token in tokens)
        return re.fullmatch(regex, value.decode(), re.DOTALL) is not None

    assert evaluate_call("LIKE", text, pattern, make_string_literal(escape)) == apply_per_row(
        is_regex_match, text, pattern
    )


def test_like_avoids_exponential_backtracking():
    assert evaluate_call("LIKE", make_string_column("a" * 2000), make_string_literal("%a" * 100 + "b")) == [
        False
    ]


@pytest.mark.parametrize(
    ("name", "strip"), [("TRIM", str.strip), ("LTRIM", str.lstrip), ("RTRIM", str.rstrip)]
)
@given(text=generate_strings(" aéè€"), characters=generate_strings(" aé€", 3))
def test_trim_matches_python(name, strip, text, characters):
    assert evaluate_call(name, text, characters) == apply_per_row(
        lambda a, b: strip(a.decode(), b.decode()).encode(), text, characters
    )


@given(
    generate_strings("abcé€😀"),
    generate_operands(DataType.INT8, st.integers(-8, 8), 4),
    generate_operands(DataType.INT64, st.integers(-8, 8), 4),
)
def test_substring_matches_duckdb(text, first, count):
    def compute_duckdb_substring(value, *numbers):
        # Use non-ASCII markers, as DuckDB's ASCII fast path differs for a position before the start.
        markers = "".join(chr(0x100 + index) for index in range(len(value.decode())))
        query = f"SELECT substring(?, {', '.join(map(str, numbers))})"
        selected_markers = DUCKDB.execute(query, [markers]).fetchone()[0]
        return "".join(value.decode()[ord(marker) - 0x100] for marker in selected_markers).encode()

    assert evaluate_call("SUBSTRING", text, first, count) == apply_per_row(
        compute_duckdb_substring, text, first, count
    )
    assert evaluate_call("SUBSTRING", text, first) == apply_per_row(compute_duckdb_substring, text, first)


def test_substring_accepts_extreme_integer_arguments():
    maximum, minimum = ColumnData(DataType.UINT64, [2**64 - 1]), ColumnData(DataType.INT64, [-(2**63)])
    assert evaluate_call(
        "SUBSTRING", make_string_column("abc"), ColumnData(DataType.UINT8, [2]), maximum
    ) == [b"bc"]
    assert evaluate_call("SUBSTRING", make_string_column("abc"), maximum, maximum) == [b""]
    assert evaluate_call("SUBSTRING", make_string_column("abc"), minimum) == [b"abc"]


UTF8_EDGE_CASES = [b"A", b"z", "É".encode(), "ж".encode(), b"\xc3", b"\x89", b"\xc0\x80", b"\xed\xa0\x80"]
UTF8_EDGE_CASES += [
    b"\xe0\x9f\xbf",
    b"\xf0\x8f\xbf\xbf",
    b"\xf4\x90\x80\x80",
    "\U0010ffff\ud7ff\u0800".encode(),
]


@pytest.mark.parametrize("name", ["lower", "upper"])
@given(
    text=generate_operands(
        DataType.VARSIZED, st.lists(st.sampled_from(UTF8_EDGE_CASES), max_size=3).map(b"".join), 4
    )
)
def test_case_conversion_preserves_invalid_utf8(name, text):
    def convert_case(value):
        try:
            return getattr(value.decode(), name)().encode()
        except UnicodeDecodeError:
            return getattr(value, name)()

    assert evaluate_call(name, text) == apply_per_row(convert_case, text)


@given(binary_operands)
def test_base64_round_trips(text):
    encoded = evaluate_call("TO_BASE64", text)
    assert encoded == apply_per_row(base64.b64encode, text)
    assert evaluate_call("FROM_BASE64", ColumnData(DataType.VARSIZED, encoded, b"?")) == apply_per_row(
        bytes, text
    )


@given(
    st.lists(st.text("Qg+=- ", min_size=4, max_size=4), max_size=2).map("".join) | st.text("Q=", max_size=9)
)
def test_from_base64_requires_valid_padding(text):
    is_valid = len(text) % 4 == 0 and re.fullmatch("[Qg+]*={0,2}", text)
    assert evaluate_call("FROM_BASE64", make_string_column(text)) == (
        [base64.b64decode(text)] if is_valid else MALFORMED
    )


@given(st.integers(0, 253_402_200_000_000) | st.integers(0, 1 << 41), st.integers(-1439, 1439))
def test_timestamp_functions_match_python(epoch_ms, offset_minutes):
    time = EPOCH + timedelta(milliseconds=epoch_ms)
    times = ColumnData(DataType.UINT64, [epoch_ms, None], null_slot_value=2**64 - 1)
    canonical = time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    assert evaluate_call("CASTFROMUNIXTS", times) == [canonical.encode(), None]
    for field_name in ("year", "month", "day"):
        assert evaluate_call(f"{field_name}_OF", times) == [getattr(time, field_name), None]
    local = time.astimezone(timezone(timedelta(minutes=offset_minutes))).isoformat()
    representations = make_string_column(
        canonical, local, f" {time.replace(tzinfo=None)}\t", format_datetime(time, usegmt=True)
    )
    assert evaluate_call("CASTTOUNIXTS", representations) == [
        epoch_ms,
        epoch_ms,
        epoch_ms,
        epoch_ms // 1000 * 1000,
    ]


@pytest.mark.parametrize("text", ["2100-02-28T23:59:59.5+01:30", "2000-02-29 00:00:00Z"])
def test_mutated_timestamp_is_rejected_or_matches_python(text):
    timestamp_pattern = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:[0-5]\d)?"
    for index in range(len(text)):
        for replacement in ["", *"0123469:-.TZ/x"]:
            mutated = text[:index] + replacement + text[index + 1 :]
            try:
                time = datetime.fromisoformat(mutated)
                epoch_ms = (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1)
            except ValueError:
                epoch_ms = -1
            expected = [epoch_ms] if epoch_ms >= 0 and re.fullmatch(timestamp_pattern, mutated) else MALFORMED
            assert evaluate_call("CASTTOUNIXTS", make_string_column(mutated)) == expected, mutated


def test_invalid_bytes_in_null_slot_are_ignored():
    null_column = ColumnData(DataType.VARSIZED, [None], null_slot_value=b"\xff?")
    for function in ("CASTTOUNIXTS", "FROM_BASE64", "UPPER", DataType.INT8, DataType.CHAR, DataType.BOOLEAN):
        assert evaluate_call(function, null_column) == [None]
