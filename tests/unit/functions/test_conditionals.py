import functools

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.expressions import CHECKED_SETTINGS, ColumnData, evaluate_expression

from nes_coordinator.functions import bind_call, make_boolean_literal, make_null_literal, make_number_literal
from nes_coordinator.functions.scalars import TYPING_RULES
from nes_core.errors import Code
from nes_core.expressions import Column
from nes_core.types import DataType
from nes_worker.expressions.registry import FUNCTION_BUILDERS

DUCKDB = duckdb.connect()
DUCKDB.execute(
    "CREATE TABLE t AS FROM (VALUES (-2), (0), (1), (3), (NULL)) a(a), (VALUES (-1), (0), (3), (NULL)) b(b)"
)
ROWS = DUCKDB.execute("FROM t").fetchall()
COLUMNS = {
    name: ColumnData(DataType.INT32, [row[index] for row in ROWS], null_slot_value=0)
    for index, name in enumerate("AB")
}
A, B = (Column(name, DataType.INT32, True) for name in COLUMNS)
ZERO = make_number_literal("0")


def generate_calls(template, name, *operands):
    """Returns a strategy for `(DuckDB SQL, bound expression)` pairs that call the function `name`.

    `operands` are strategies for such pairs, and `template` formats the operands' SQL.
    """

    def build_call(*args):
        sql = template.format(*(sql for sql, _ in args))
        return f"({sql})", bind_call(name, [expr for _, expr in args], CHECKED_SETTINGS)

    return st.builds(build_call, *operands)


def make_guarded_remainder(dividend, divisor):
    """Returns `dividend % divisor`, or NULL for a zero `divisor`, as a `(DuckDB SQL, expression)` pair.

    Both arguments are such pairs. The guard is CASE in Nestream, and NULLIF in DuckDB.
    """
    remainder = bind_call("%", [dividend[1], divisor[1]], CHECKED_SETTINGS)
    expr = bind_call(
        "CASE",
        [bind_call("=", [divisor[1], ZERO], CHECKED_SETTINGS), make_null_literal(), remainder],
        CHECKED_SETTINGS,
    )
    return f"({dividend[0]} % nullif({divisor[0]}, 0))", expr


@functools.cache
def generate_numeric_expressions(depth):
    leaves = [
        ("a", A),
        ("b", B),
        ("NULL::INT", make_null_literal()),
        ("0", ZERO),
        ("3", make_number_literal("3")),
    ]
    if not depth:
        return st.sampled_from(leaves)
    numeric, boolean = generate_numeric_expressions(depth - 1), generate_boolean_expressions(depth - 1)
    return st.one_of(
        generate_numeric_expressions(0),
        generate_calls("{} - {}", "-", numeric, numeric),
        st.builds(make_guarded_remainder, numeric, numeric),
        generate_calls("coalesce({}, {}, {})", "COALESCE", numeric, numeric, numeric),
        generate_calls("nullif({}, {})", "NULLIF", numeric, numeric),
        generate_calls(
            "CASE WHEN {} THEN {} WHEN {} THEN {} ELSE {} END",
            "CASE",
            boolean,
            numeric,
            boolean,
            numeric,
            numeric,
        ),
    )


@functools.cache
def generate_boolean_expressions(depth):
    leaves = [
        ("true", make_boolean_literal(True)),
        ("false", make_boolean_literal(False)),
        ("NULL::BOOL", make_null_literal()),
    ]
    if not depth:
        return st.sampled_from(leaves) | generate_calls(
            "{} < {}", "<", generate_numeric_expressions(0), generate_numeric_expressions(0)
        )
    numeric, boolean = generate_numeric_expressions(depth - 1), generate_boolean_expressions(depth - 1)
    return st.one_of(
        generate_calls("{} AND {} AND {}", "AND", boolean, boolean, boolean),
        generate_calls("{} OR {}", "OR", boolean, boolean),
        generate_calls("NOT {}", "NOT", boolean),
        generate_calls("{} IS NULL", "ISNULL", numeric),
        generate_calls("{} IS DISTINCT FROM {}", "IS_DISTINCT_FROM", numeric, numeric),
        generate_calls("{} BETWEEN {} AND {}", "BETWEEN", numeric, numeric, numeric),
        generate_calls("{} IN ({}, {})", "IN", numeric, numeric, numeric),
    )


@pytest.mark.parametrize(
    "strategy", [generate_numeric_expressions(3), generate_boolean_expressions(3)], ids=["numeric", "boolean"]
)
@given(data=st.data())
def test_random_conditionals_match_duckdb(strategy, data):
    sql, expr = data.draw(strategy)
    assert evaluate_expression(expr, COLUMNS) == [
        value for (value,) in DUCKDB.execute(f"SELECT {sql} FROM t").fetchall()
    ]


@pytest.mark.parametrize("name", ["+", "NULLIF", "COALESCE"])
def test_deep_nesting_avoids_stack_overflow_and_reevaluation(name):
    expr = functools.reduce(lambda left, _: bind_call(name, [left, ZERO], CHECKED_SETTINGS), range(200), A)
    assert evaluate_expression(expr, {"A": ColumnData(DataType.INT32, [7])}) == [7]


def test_error_in_nested_conjunctions_is_not_retried_exponentially():
    failing_predicate = bind_call("=", [bind_call("/", [A, ZERO], CHECKED_SETTINGS), ZERO], CHECKED_SETTINGS)
    expr = functools.reduce(
        lambda inner, _: bind_call("AND", [make_boolean_literal(True), inner], CHECKED_SETTINGS),
        range(60),
        failing_predicate,
    )
    assert evaluate_expression(expr, COLUMNS) == Code.ArithmeticalError


def test_typing_rules_and_builders_cover_same_functions():
    assert {*TYPING_RULES, "CAST"} == set(FUNCTION_BUILDERS)
