import pytest
from hypothesis import given
from hypothesis import strategies as st

from nes_core.types import DataType, Field, Schema
from nes_systest.driver.compare import compare_rows
from nes_systest.driver.plan_match import check_plan


def make_schema(types):
    return Schema.from_fields(Field(f"C{index}", DataType[name]) for index, name in enumerate(types.split()))


@pytest.mark.parametrize(
    ("types", "expected", "actual", "is_equal"),
    [
        ("INT32 INT32", "1, 2", "1,2", True),
        ("INT32 INT32", "1 null", "1,", True),
        ("INT32 INT32", "1", "1,", False),
        ("INT32", "0", "", False),
        ("INT32", "1.0", "1", False),
        ("UINT64", "18446744073709551614", "18446744073709551615", False),
        ("BOOLEAN BOOLEAN", "TRUE,0", "true,false", True),
        ("BOOLEAN", "20", "true", True),
        ("BOOLEAN", "yes", "true", False),
        ("FLOAT64", "100", "100.0001", True),
        ("FLOAT64", "100", "100.01", False),
        ("FLOAT64", "-0.0000000025", "-2.5e-09", True),
        ("FLOAT64", "0", "-0.0", True),
        ("FLOAT64", "0", "1e-300", False),
        ("FLOAT64", "1.7e308", "1.1e308", False),
        ("FLOAT64", "1e308", "inf", False),
        ("FLOAT64", "nan", "1.0", False),
        ("FLOAT64", "1_0", "10.0", False),
        ("FLOAT32", "1.5f", "1.5", True),
        ("FLOAT32", "23.200001", "23.2", True),
        ("FLOAT32", "23.20001", "23.2", False),
        ("FLOAT64", "1799230000000", "1799215201000.0", False),
        ("FLOAT64", "1799215201000001", "1799215201000000.0", False),
        ("FLOAT64", "1799215201.123", "1799215201.124", False),
        ("FLOAT64", "1.79922e12", "1799215201000.0", True),
        ("FLOAT64", "1.79923e12", "1799215201000.0", False),
        ("FLOAT64", "0.666667", "0.6666666666666666", True),
        ("FLOAT64", "0.666666", "0.6666666666666666", False),
        ("FLOAT64", "-1000000.2", "-1000000.25", True),
        ("FLOAT64", "-1000000.3", "-1000000.25", True),
        ("FLOAT64", "0.30000000000000004", "0.3", True),
        ("FLOAT64", "2", "2.4", False),
        ("FLOAT64", "0e999", "1.0", False),
        ("FLOAT64", "1.7976931348623157e308", "inf", False),
        ("FLOAT64", "Infinity", "inf", True),
        ("INT32 INT32", "1,2", "1 2", False),
        ("VARSIZED", "press,1", "press 1", False),
        ("VARSIZED", "a", "a ", False),
        ("VARSIZED FLOAT64", '"a, ""b"",", 1.50', '"a, ""b"",",1.5', True),
        ("VARSIZED", "a", '"a"', False),
        ("VARSIZED", "a", "A", False),
        ("VARSIZED", "NULL", '""', False),
        ("VARSIZED FLOAT64", "a b,1.5", "a b,1.5", True),
    ],
)
def test_fields_match_by_data_type(types, expected, actual, is_equal):
    assert (not compare_rows(make_schema(types), [expected], [actual])) == is_equal


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(-3, 3), st.integers(1, 3)), min_size=1), st.randoms()
)
def test_rows_match_as_multiset_regardless_of_order_and_format(rows, random):
    columns = make_schema("INT32 FLOAT64 FLOAT32")
    expected = [f"{key} {a * 10} {b}" for key, a, b in rows]
    actual = [f"{key},{a * 10 * (1 + random.uniform(-1e-6, 1e-6)):e},{b}.0" for key, a, b in rows]
    random.shuffle(actual)
    assert not compare_rows(columns, expected, actual)
    diff = compare_rows(columns, expected, actual + actual[:1])
    assert (len(diff.missing), len(diff.unexpected)) == (0, 1)
    diff = compare_rows(columns, expected, actual[1:])
    assert (len(diff.missing), len(diff.unexpected)) == (1, 0)


def test_floats_with_nested_tolerance_intervals_all_match():
    assert not compare_rows(make_schema("FLOAT64"), ["1", "1.0000010"], ["1.000001", "1.000009"])


def test_diff_pairs_similar_rows_and_escapes_white_space():
    diff = compare_rows(
        make_schema("INT32 VARSIZED"), ["1,a", "2,b"], ["2,b\t", "1,a b ", "9,\udcff", "9,\udcff"]
    )
    assert diff.format_table().split("\n") == [
        "   C0  C1",
        "-  1   a",
        "+  1   a·b·",
        "-  2   b",
        "+  2   b\\t",
        "+  9   \\xff  (2 times)",
    ]


def test_diff_is_truncated_at_row_limit():
    table = compare_rows(make_schema("INT32"), [], map(str, range(1000))).format_table()
    assert table.endswith("+  19\n... and 980 more")


PLAN = "SINK(FILE)  \n\n  SOURCE(S)\n"


@pytest.mark.parametrize(
    ("expected", "expected_message"),
    [
        ("\nSINK(FILE)\n  SOURCE(S) ", None),
        ("SINK(FILE)\nSOURCE(S)", "the plan differs"),
        ("", "the plan differs"),
        ("<REGEX>^SINK</REGEX>\n\n<!REGEX>^  SOURCE</!REGEX>\n<REGEX>\nFILE\\)\n +SOURCE\n</REGEX>", None),
        ("<REGEX>SINK.*SOURCE</REGEX>", "nothing matches"),
        ("<REGEX>SINK</REGEX>\n<!REGEX>SOURCE</!REGEX>", "forbidden"),
        ("SINK(FILE)\n<REGEX>S</REGEX>", "no tags"),
        ("<REGEX></REGEX>", "empty"),
        ("<REGEX>\n</REGEX>", "invalid regex"),
        ("<REGEX>S</!REGEX>", "closed"),
        ("<REGEX>\nS", "closed"),
        (" <REGEX>S</REGEX>", "not one complete"),
        ("<REGEX><REGEX>S</REGEX></REGEX>", "nested"),
        ("<!REGEX>(</!REGEX>", "does not compile"),
    ],
)
def test_plan_matches_verbatim_or_by_regex_assertions(expected, expected_message):
    failure = check_plan(expected.split("\n"), PLAN)
    assert expected_message in failure.summary if expected_message else failure is None
