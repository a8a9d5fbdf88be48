"""Tests the ClickHouse backend of `modeltest` on embedded ClickHouse.

All cases share one `modeltest` process, so an error in one case must not abort the other cases.
"""

import pytest
from support.streambuild import format_test, read_junit_results, run_modeltest, write_project

PASS, FAIL, ERROR = "pass", "failure", "error"

# Each case has a column type, the actual value, the expected value and the expected status.
CAST_CASES = [
    ("UInt8", "10", "10.0", PASS),
    ("UInt8", "10", "'10'", PASS),
    ("UInt8", "10", "10.9", FAIL),
    ("UInt8", "10", "266", FAIL),
    ("UInt8", "10", "'266'", FAIL),
    ("UInt8", "255", "-1", FAIL),
    ("UInt8", "1", "true", PASS),
    ("UInt8", "0", "NULL", ERROR),
    ("UInt64", "18446744073709551615", "18446744073709551615", PASS),
    ("UInt64", "18446744073709551615", "-1", FAIL),
    ("Nullable(Int8)", "NULL", "NULL", PASS),
    ("Nullable(Int8)", "NULL", "'junk'", FAIL),
    ("Nullable(Int8)", "0", "NULL", FAIL),
    ("Nullable(String)", "NULL", "'NULL'", FAIL),
    ("Nullable(Date)", "NULL", "'junk'", FAIL),
    ("Bool", "true", "1", PASS),
    ("Bool", "true", "2", FAIL),
    ("Decimal(12, 2)", "'250.5'", "'250.50'", PASS),
    ("Decimal(12, 2)", "'0.29'", "0.29", PASS),
    ("Decimal(12, 2)", "'19.99'", "19.99", PASS),
    ("Decimal(12, 2)", "'250.55'", "250.555", FAIL),
    ("Float32", "0.1", "0.1", PASS),
    ("Float32", "16777216", "16777217", FAIL),
    ("Float64", "0.1 + 0.2", "0.3", FAIL),
    ("Float64", "0 / 0", "nan", PASS),
    ("Float64", "-0.0", "0", PASS),
    ("Float64", "1 / 0", "inf", PASS),
    ("Float64", "1e20", "1e20", PASS),
    ("Date", "'2031-03-04'", "'2031-03-04'", PASS),
    ("Date", "'2031-03-04'", "toDateTime('2031-03-04 00:00:00')", PASS),
    ("Date", "'2031-03-04'", "toDateTime('2031-03-04 06:00:00')", FAIL),
    ("Date", "'1970-01-01'", "'1960-01-01'", FAIL),
    ("DateTime('UTC')", "'2031-03-04 23:00:00'", "toDateTime('2031-03-05 08:00:00', 'Asia/Tokyo')", PASS),
    ("DateTime('UTC')", "'2031-03-04 06:00:00'", "toDateTime64('2031-03-04 06:00:00.5', 3, 'UTC')", FAIL),
    ("DateTime64(3)", "'2031-03-04 06:00:00.12'", "'2031-03-04 06:00:00.120000'", PASS),
    ("DateTime64(3)", "'2031-03-04 06:00:00.123'", "'2031-03-04 06:00:00.1234'", FAIL),
    ("Nullable(DateTime64(3))", "NULL", "NULL", PASS),
    ("Array(UInt8)", "[10]", "[10.0]", PASS),
    ("Array(UInt8)", "[10]", "'[10]'", PASS),
    ("Array(UInt8)", "[]", "[]", PASS),
    ("Array(Array(UInt8))", "[[10]]", "[[266]]", FAIL),
    ("Map(String, UInt8)", "map('a', 10)", "map('a', 10)", PASS),
    ("Map(String, UInt8)", "map('a', 10)", "map('a', 10.9)", FAIL),
    ("Tuple(a String, b Int8)", "('x', 1)", "('x', 1)", PASS),
    ("Tuple(a String, b Int8)", "('x', 1)", "('x', 257)", FAIL),
    ("Enum8('a, b' = 1)", "1", "'a, b'", PASS),
    ("LowCardinality(Nullable(String))", "'5'", "5", PASS),
    ("String", "unhex('ff')", "unhex('fe')", FAIL),
    ("Float64", "9007199254740992", "9007199254740993", FAIL),
    ("Tuple(Float64, Int64)", "(1, 9007199254740992)", "(1, 9007199254740993)", FAIL),
    ("Float32", "0", "1e-60", FAIL),
    ("UInt8", "0", "1e-60", FAIL),
    ("Int64", "5", "toDateTime64(5, 3)", PASS),
    ("Int64", "5", "toDateTime64(5.25, 3)", FAIL),
    ("Array(UInt8)", "[10]", "'[266]'", FAIL),
    ("Array(Float32)", "[1, 0.1]", "'[1.0, 0.1]'", PASS),
    ("Enum8('2' = 1)", "1", "1", PASS),
    ("Enum8('2' = 1)", "1", "'2'", PASS),
    ("Enum8('2' = 1)", "1", "1.5", FAIL),
    ("IPv4", "'0.0.0.1'", "1", PASS),
    ("IPv4", "'0.0.0.1'", "4294967297", FAIL),
    ("Date", "10", "10", PASS),
    ("Date", "10", "10.5", FAIL),
    ("Date", "0", "-3", FAIL),
    ("Date", "'2031-03-04'", "'20310304'", PASS),
    ("DateTime('UTC')", "'2031-03-04 06:00:00'", "1930370400", PASS),
    ("DateTime('UTC')", "0", "-5", FAIL),
    ("DateTime('UTC')", "'2031-03-05 01:00:00'", "'2031-03-04 25:00:00'", FAIL),
    ("Nullable(DateTime64(3, 'UTC'))", "'2031-03-04 06:00:00.5'", "1930370400.5", PASS),
]

TILL_MOCK = "__source__till AS (SELECT 1 AS n UNION ALL SELECT 1)"
EXPECTED_SALES = "__expected__sales AS (SELECT 1 AS n FROM numbers(2))"


def format_macro_ctes(actual, expected):
    return [f"__macro_actual__ AS ({actual})", f"__macro_expected__ AS ({expected})"]


# Maps a test name to its CTEs, its expected status and a substring of its failure text.
MODEL_TESTS = {
    "chain": ([TILL_MOCK, "__expected__total AS (SELECT 4 AS n)", EXPECTED_SALES], PASS, ""),
    "missing duplicate": ([TILL_MOCK, EXPECTED_SALES.replace("2", "3")], FAIL, "1 missing (-), 0 unexpected"),
    "expectation is not a mock": (
        [TILL_MOCK, "__expected__sales AS (SELECT 7 AS n)", "__expected__total AS (SELECT 4 AS n)"],
        FAIL,
        ": sales: the rows differ",
    ),
    "empty": ([TILL_MOCK, "__expected__sales AS (SELECT 1 AS n WHERE 0)"], FAIL, "(2 times)"),
    "mocked model": (["__ref__gross AS (@rows(@series(4)))", "__expected__total AS (SELECT 6 n)"], PASS, ""),
    "star": ([TILL_MOCK, "__expected__sales AS (SELECT * FROM __source__till)"], PASS, ""),
    "assertion": (
        [TILL_MOCK, "__assert__big AS (SELECT * FROM __ref(gross) WHERE n > 1)"],
        FAIL,
        "assert big",
    ),
    "assertion on a source": (
        [TILL_MOCK, "__assert__x AS (SELECT n FROM __source(till) WHERE n > 1)"],
        PASS,
        "",
    ),
    "column list": (["__source__till(n) AS (SELECT 1 FROM numbers(2))", EXPECTED_SALES], PASS, ""),
    "recursive": (
        [
            "RECURSIVE up AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM up WHERE n < 3)",
            "__ref__gross AS (SELECT n FROM up)",
            "__expected__total AS (SELECT 6 AS n)",
        ],
        PASS,
        "",
    ),
    "header in a string": (
        ["h AS (SELECT '\nTEST ();' AS s) /*\nTEST ();*/", TILL_MOCK, EXPECTED_SALES],
        PASS,
        "",
    ),
    "unclosed quote": (["h AS (SELECT 'oops)", TILL_MOCK, EXPECTED_SALES], ERROR, "never closed"),
    "odd ); name": ([TILL_MOCK, EXPECTED_SALES], PASS, ""),
    "execution": (["__source__till AS (SELECT 1 AS m)", EXPECTED_SALES], ERROR, "UNKNOWN_IDENTIFIER"),
    "misspelt mock": (
        [TILL_MOCK, "__ref__gros AS (SELECT 1)", EXPECTED_SALES],
        ERROR,
        'did you mean "__ref__gross"',
    ),
    "misspelt assertion": (
        [TILL_MOCK, EXPECTED_SALES, "__asert__x AS (SELECT 1 AS n)"],
        ERROR,
        'mean "__assert__x"',
    ),
    "misspelt role": (
        [TILL_MOCK, EXPECTED_SALES, "expected_total AS (SELECT 0 AS n)"],
        ERROR,
        'mean "__expected__total"',
    ),
    "helper like a role": (
        [
            "expected_sales AS (SELECT 1 AS n, 2 AS m FROM numbers(2))",
            "spare AS (SELECT 1)",
            TILL_MOCK,
            "__expected__sales AS (SELECT * EXCEPT (m) REPLACE (n * 1 AS n) FROM expected_sales)",
        ],
        PASS,
        "",
    ),
    "wrong prefix": (
        ["__ref__till AS (SELECT 1 AS n)", EXPECTED_SALES],
        ERROR,
        'did you mean "__source__till"',
    ),
    "unmocked": (["__ref__gross AS (SELECT 1)", EXPECTED_SALES], ERROR, "mock it as __source__till"),
    "mocked and expected": (
        ["__ref__sales AS (SELECT 1 AS n)", EXPECTED_SALES],
        ERROR,
        "both mocked and expected",
    ),
    "no mock": ([EXPECTED_SALES], ERROR, "needs a mock"),
    "no target": ([TILL_MOCK], ERROR, "needs __expected__"),
    "unknown column": (
        [TILL_MOCK, "__expected__sales AS (SELECT 1 AS nn)"],
        ERROR,
        'no column "nn"; did you',
    ),
    "unnamed column": ([TILL_MOCK, "__expected__sales AS (SELECT 1 + n)"], ERROR, "needs a name"),
    "union column count": (
        [TILL_MOCK, "__expected__sales AS (SELECT 1 AS n UNION ALL SELECT 1, 2)"],
        ERROR,
        "2 column(s)",
    ),
    "seed": ([TILL_MOCK, "__seed__x AS (SELECT 1)", EXPECTED_SALES], ERROR, "not supported"),
    "semicolon": ([TILL_MOCK, "__expected__sales AS (SELECT 1 AS n;)"], ERROR, '";" is not allowed'),
    "scalar": (["5 AS k", TILL_MOCK, EXPECTED_SALES], ERROR, "name AS (query)"),
    "repeated": ([TILL_MOCK, TILL_MOCK, EXPECTED_SALES], ERROR, "defined twice"),
    "unknown macro": (["__source__till AS (@row([1]))", EXPECTED_SALES], ERROR, 'did you mean "rows"'),
    "macro of a list": (["__source__till AS (@series(1))", EXPECTED_SALES], ERROR, "must return a string"),
    "macro with code": (["__source__till AS (@rows([1 + 1]))", EXPECTED_SALES], ERROR, "invalid arguments"),
}
MACRO_TESTS = {
    "integer and float": (format_macro_ctes("SELECT @taxed('1') AS x", "SELECT 2.0 AS x"), PASS, ""),
    "count and float": (format_macro_ctes("SELECT count() AS x", "SELECT 1.0 AS x"), ERROR, "NO_COMMON_TYPE"),
    "nulls": (format_macro_ctes("SELECT NULL AS x, 0 / 0 AS y", "SELECT NULL AS x, nan AS y"), PASS, ""),
    "duplicates": (
        format_macro_ctes("@rows([1, 1, 2])", "SELECT 1 AS n UNION ALL SELECT 3"),
        FAIL,
        "1 missing (-), 2 un",
    ),
    "number and string": (format_macro_ctes("SELECT 1 AS x", "SELECT '1' AS x"), ERROR, ""),
    "other columns": (format_macro_ctes("SELECT 1 AS x", "SELECT 1 AS y"), ERROR, "expected columns are (y)"),
    "call in expected": (format_macro_ctes("SELECT 1 AS n", "@rows([1])"), ERROR, "only __macro_actual__"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    files = {
        "tests/models.sql": "\ufeff-- A comment first.\n"
        + "".join(format_test(name, *ctes) for name, (ctes, *_) in MODEL_TESTS.items()).replace("\n", "\r\n"),
        "tests/macros.sql": "".join(
            format_test(name, *ctes, mode="macro") for name, (ctes, *_) in MACRO_TESTS.items()
        ),
    }
    for index, (type_name, actual, expected, _) in enumerate(CAST_CASES):
        query = f"SELECT CAST({actual} AS {type_name}) AS `the value` FROM __source(till)"
        files[f"pipelines/pl__in/cast_{index}.sql"] = f"MODEL ();\n{query}"
        expectation = f"__expected__cast_{index} AS (SELECT {expected} AS `the value` FROM numbers(2))"
        files[f"tests/cast_{index}.sql"] = format_test(f"cast {index}", TILL_MOCK, expectation)
    project_directory = write_project(tmp_path_factory.mktemp("shop"), files)
    process = run_modeltest(project_directory, "--junit", "report.xml")
    assert (process.returncode, process.stderr) == (1, "")
    return read_junit_results(project_directory / "report.xml")


@pytest.mark.parametrize(
    "index", range(len(CAST_CASES)), ids=[f"{case[2]} as {case[0]}" for case in CAST_CASES]
)
def test_expected_value_matches_only_if_cast_is_lossless(results, index):
    status, failure_text = results[f"cast {index}"]
    assert status == CAST_CASES[index][-1], failure_text


@pytest.mark.parametrize("name", [*MODEL_TESTS, *MACRO_TESTS])
def test_model_test_reports_expected_status_and_message(results, name):
    _, status, expected_message = (MODEL_TESTS | MACRO_TESTS)[name]
    assert results[name][0] == status, results[name][1]
    assert expected_message in results[name][1]
