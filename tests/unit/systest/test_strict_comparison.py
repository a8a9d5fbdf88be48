"""Tests that strict comparison rejects wrong results that `--profile nebulastream` accepts."""

import pytest

TIMESTAMP = "FLOAT64(1799215201000) AS t"


def format_case(select_list, expected_row):
    return f"SELECT {select_list} INTO File();\n----\n{expected_row}\n"


@pytest.mark.parametrize(
    ("select_list", "wrong_row", "correct_row"),
    [
        (TIMESTAMP, "1799230000000", "1799215201000.0"),
        ("'press 1' AS s", "press,1", "press 1"),
        ("'press' AS s, 1 AS n", "press 1", "press,1"),
        ("'a b' AS s, 'c' AS t", "a,b c", "a b,c"),
        ("1 AS n, ' a  b' AS s", "1,a b", "1, a  b"),
        ("1 AS n, 'null' AS s", "1,NULL", '1,"null"'),
        ("1.5 AS f", "1.5.7", "1.5"),
    ],
)
def test_wrong_row_passes_only_in_lenient_mode_and_is_updated(
    run_systest, write_file, select_list, wrong_row, correct_row
):
    path = write_file("a.test", format_case(select_list, wrong_row))
    assert run_systest().cases == [("a:01", "FAILED")]
    assert run_systest("--profile", "nebulastream").cases == [("a:01", "PASSED")]
    assert run_systest("--update").exit_status == 0
    assert path.read_text() == format_case(select_list, correct_row)
    assert run_systest().cases == [("a:01", "PASSED")]


@pytest.mark.parametrize(
    ("first", "second", "expected_status"),
    [
        (TIMESTAMP, "FLOAT64(1799215201001) AS t", "FAILED"),
        ("0.300001 AS f", "0.3 AS f", "FAILED"),
        ("'a b' AS s, 'c' AS t", "'a' AS s, 'b c' AS t", "FAILED"),
        ("0.1 + 0.2 AS f", "0.3 AS f", "PASSED"),
    ],
)
def test_query_pair_tolerates_only_rounding_errors(run_systest, write_file, first, second, expected_status):
    write_file("a.test", f"SELECT {first};\n====\nSELECT {second};\n")
    assert run_systest().cases == [("a:01", expected_status)]


def test_custom_null_text_parses_as_null_in_string_column(run_systest, write_file):
    case = format_case("1 AS n, NULLIF('a', 'a') AS s", "1,")
    write_file("a.test", f"Configuration OUTPUT_FORMATTER.NULL_TEXT: null\n{case}")
    assert run_systest().exit_status == 0


@pytest.mark.parametrize(
    ("expected_row", "expected_status"), [("1,plant/#", "PASSED"), ("1,plant/", "FAILED")]
)
def test_hash_in_string_and_row_does_not_start_comment(
    run_systest, write_file, expected_row, expected_status
):
    write_file(
        "a.test",
        "CREATE LOGICAL SOURCE s(topic VARSIZED);\nCREATE PHYSICAL SOURCE FOR s TYPE File;\n"
        "ATTACH INLINE\nplant/#\nplant/+\n\n"
        "SELECT 1 AS n, topic FROM s WHERE topic = 'plant/#'; # it's a filter\n----\n"
        f"{expected_row}\n",
    )
    assert run_systest().cases == [("a:01", expected_status)]
