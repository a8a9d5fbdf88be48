"""Tests that a query at each limit runs, also on a remote worker, and a query over the limit is rejected."""

import inspect
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.workers import CREDENTIALS, run_worker

import nestream
from nes_coordinator.sql import parse_statement
from nes_core import limits
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.system.recursion import raised_recursion_limit
from nestream.session import Session

ONE_ROW = "(VALUES (1, 5)) AS t(a, ts)"
WINDOW = "WINDOW TUMBLING(ts, SIZE 10 MS)"


def repeat_pattern(pattern, count, separator=", "):
    return separator.join(pattern.format(n=n, previous=n - 1) for n in range(1, count + 1))


def make_subqueries(count):
    return "SELECT a + 1 AS a FROM (" * count + "SELECT 0 AS a" + ") WHERE a >= 0" * count


def make_stacked_windows(count):
    step = (
        f"w{{n}} AS (SELECT SUM(a * 1) AS a, start AS ts FROM w{{previous}} "
        f"WHERE a > 0 {WINDOW} HAVING a > 0)"
    )
    return f"WITH w0 AS (SELECT * FROM {ONE_ROW}), {repeat_pattern(step, count)} SELECT a FROM w{count}"


def make_joins(count):
    step = "JOIN t AS t{n} ON t0.a = t{n}.a WINDOW TUMBLING(t0.ts, t{n}.ts, SIZE 10 MS)"
    return f"WITH t(a, ts) AS (VALUES (1, 5)) SELECT t0.a FROM t AS t0 {repeat_pattern(step, count, ' ')}"


def make_operator_chain(count):
    return f"SELECT a{' + 1' * count} FROM {ONE_ROW}"


def make_filter_over_chains(count):
    return (
        "SELECT a FROM ("
        + f"SELECT a{' + 0' * 150} AS a FROM (" * count
        + "SELECT 1 AS a"
        + ")" * count
        + ") WHERE a = 1"
    )


def make_group_by_query(count):
    return f"SELECT COUNT(*) FROM {ONE_ROW} GROUP BY {repeat_pattern('a + {n}', count)} {WINDOW}"


def make_sliding_window_query(count):
    return f"SELECT a FROM {ONE_ROW} GROUP BY a WINDOW SLIDING(ts, SIZE {count} MS, ADVANCE BY 1 MS)"


def make_statement_of_length(size):
    return "SELECT 1 AS a INTO Print() /*".ljust(size - 2) + "*/"


DEPTH = limits.MAX_SQL_DEPTH
LIMIT_CASES = {
    "parentheses": (lambda n: f"SELECT {'(' * n}7{')' * n}", DEPTH - 1, ["7"]),
    "calls": (lambda n: f"SELECT {'ABS(' * n}a{')' * n} FROM {ONE_ROW}", DEPTH - 1, ["1"]),
    "subqueries": (make_subqueries, DEPTH - 1, [str(DEPTH - 1)]),
    "stacked windows": (make_stacked_windows, DEPTH - 1, ["1"]),
    "joins": (make_joins, DEPTH, ["1"]),
    "operators": (make_operator_chain, limits.MAX_EXPRESSION_HEIGHT, [str(limits.MAX_EXPRESSION_HEIGHT + 1)]),
    "conversions": (
        lambda n: f"SELECT a{'::INT8::FLOAT32' * (n // 2)}{'::INT8' * (n % 2)} FROM {ONE_ROW}",
        limits.MAX_EXPRESSION_HEIGHT,
        ["1.0"],
    ),
    "union": (
        lambda n: repeat_pattern("SELECT 1 AS a", n, " UNION "),
        limits.MAX_QUERY_RELATIONS - 1,
        ["1"] * (limits.MAX_QUERY_RELATIONS - 1),
    ),
    "keys": (make_group_by_query, limits.MAX_KEYS, ["1"]),
    "windows per row": (make_sliding_window_query, limits.MAX_WINDOWS_PER_ROW, ["1"] * 6),
    "window size": (
        lambda n: f"SELECT end FROM {ONE_ROW} WINDOW TUMBLING(ts, SIZE {n} MS)",
        limits.MAX_WINDOW_MS,
        [str(limits.MAX_WINDOW_MS)],
    ),
}
LONG_LIST_QUERIES = {
    "AND": f"SELECT a FROM {ONE_ROW} WHERE {repeat_pattern('a <= {n}', 2000, ' AND ')}",
    "OR": f"SELECT a FROM {ONE_ROW} WHERE {repeat_pattern('a >= {n}', 2000, ' OR ')}",
    "IN": f"SELECT a FROM {ONE_ROW} WHERE a IN ({repeat_pattern('{n}', 5000)})",
    "CASE": f"SELECT CASE a {repeat_pattern('WHEN {n} THEN {n}', 1000, ' ')} END FROM {ONE_ROW}",
    "COALESCE": f"SELECT COALESCE({repeat_pattern('NULLIF(a, 1)', 1000)}, a) FROM {ONE_ROW}",
    "concatenation": (
        f"SELECT CHAR_LENGTH({repeat_pattern('s', 2000, ' || ')}) / 2000 FROM (VALUES ('x')) AS t(s)"
    ),
    "VALUES": f"SELECT a FROM (VALUES {repeat_pattern('({n})', 5000)}) AS t(a) WHERE a = 1",
    "filter over computed columns": make_filter_over_chains(20),
}


@pytest.fixture(scope="module")
def session():
    with Session() as session:
        yield session


@pytest.fixture
def run_query(session, tmp_path):
    def get_output_lines(sql):
        path = tmp_path / "out.csv"
        into = f" INTO File('{path}' AS SINK.FILE_PATH)"
        session.execute(parse_statement(sql + into, SourceLocation("query"))).wait()
        return path.read_text().splitlines()[1:]

    return get_output_lines


@pytest.mark.parametrize("name", LIMIT_CASES)
def test_query_at_limit_runs(run_query, name):
    make_query, limit, expected_rows = LIMIT_CASES[name]
    assert run_query(make_query(limit)) == expected_rows


def test_worker_process_runs_plans_of_maximum_depth(tmp_path):
    """Verifies that the worker process raises its own recursion limit, independently of the client."""
    with (
        run_worker(tmp_path) as worker,
        Session(worker.topology, remote=True, credentials=CREDENTIALS) as session,
    ):
        cases = [
            LIMIT_CASES[name]
            for name in ("subqueries", "stacked windows", "joins", "operators", "conversions")
        ]
        queries = [(make_query(limit), expected_rows) for make_query, limit, expected_rows in cases]
        for sql, expected_rows in [*queries, (LONG_LIST_QUERIES["filter over computed columns"], ["1"])]:
            handle = session.execute(parse_statement(sql, SourceLocation("query")))
            assert [
                str(value) for batch in handle.iter_batches() for value in batch[0].to_pylist()
            ] == expected_rows


@contextmanager
def lower_recursion_limit():
    """Temporarily sets the recursion limit to 200 frames above the current stack depth.

    This simulates an application that calls Nestream from a deep stack.
    """
    original_limit, lowered_limit = sys.getrecursionlimit(), len(inspect.stack(0)) + 200
    sys.setrecursionlimit(lowered_limit)
    try:
        yield
    finally:
        sys.setrecursionlimit(original_limit)


def test_python_api_runs_deep_plan_under_low_recursion_limit():
    with nestream.connect() as db, lower_recursion_limit():
        assert db.sql(make_joins(DEPTH)).to_arrow()[0].to_pylist() == [1]


def test_recursion_limit_is_raised_again_after_application_lowers_it():
    with raised_recursion_limit, lower_recursion_limit():
        assert parse_statement(LIMIT_CASES["calls"][0](DEPTH - 1), SourceLocation("query"))


def test_explain_command_renders_deep_expression_under_low_recursion_limit():
    script = "import sys; from nestream.cli import main; sys.setrecursionlimit(200); sys.exit(main())"
    sql = make_operator_chain(limits.MAX_EXPRESSION_HEIGHT)
    subprocess.run([sys.executable, "-c", script, "explain", "-c", sql], check=True)


@pytest.mark.parametrize("factor", [1, 10])
@pytest.mark.parametrize("name", LIMIT_CASES)
def test_query_over_limit_is_rejected(run_query, name, factor):
    make_query, limit, _ = LIMIT_CASES[name]
    with pytest.raises(NesError, match="limit") as error_info:
        run_query(make_query(limit * factor + 1))
    assert error_info.value.code is Code.UnsupportedQuery


@pytest.mark.parametrize("name", LONG_LIST_QUERIES)
def test_long_list_does_not_count_toward_depth_limit(run_query, name):
    assert run_query(LONG_LIST_QUERIES[name]) == ["1"]


def test_statement_over_byte_limit_is_rejected():
    assert parse_statement(make_statement_of_length(limits.MAX_SQL_BYTES), SourceLocation("query"))
    with pytest.raises(NesError, match=f"limit of {limits.MAX_SQL_BYTES} bytes"):
        parse_statement(make_statement_of_length(limits.MAX_SQL_BYTES + 1), SourceLocation("query"))


def test_exponentially_growing_plan_is_rejected(run_query):
    step = "w{n} AS (SELECT a FROM w{previous} UNION SELECT a FROM w{previous})"
    with pytest.raises(NesError, match=f"limit of {limits.MAX_QUERY_RELATIONS}"):
        run_query(f"WITH w0 AS (SELECT 1 AS a), {repeat_pattern(step, 25)} SELECT a FROM w25")


def test_exponentially_growing_expression_is_rejected(run_query):
    expression = "a"
    for _ in range(28):
        expression = f"CASE {expression} WHEN 1 THEN 1 WHEN 2 THEN 2 END"
    with pytest.raises(NesError, match=f"limit of {limits.MAX_QUERY_TERMS}"):
        run_query(f"SELECT {expression} FROM {ONE_ROW}")


@pytest.mark.parametrize(
    "template", ["CAST({} BETWEEN 0 AND 1 AS INT8)", "NULLIF({}, 0)", "CAST({} IN (1, a) AS INT8)"]
)
def test_operand_compared_twice_is_evaluated_once(run_query, template):
    expression = "a"
    for _ in range(28):
        expression = template.format(expression)
    assert run_query(f"SELECT {expression} AS b FROM {ONE_ROW}") == ["1"]
