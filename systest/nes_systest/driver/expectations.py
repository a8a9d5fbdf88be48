"""Checks the observed result of a query against the expectation of its case."""

from __future__ import annotations

from typing import TypeAlias, assert_never

from nes_core.errors import NesError
from nes_systest.driver.compare import compare_rows
from nes_systest.driver.engine import QueryOutput
from nes_systest.driver.plan_match import check_plan
from nes_systest.driver.records import Expectation, ExpectedError, ExpectedPlan, ExpectedRows, ReferenceQuery
from nes_systest.reporting.results import Failure

Observation: TypeAlias = QueryOutput | str | NesError
"""The result of a query: its output, the text of its plan, or its error."""


def check_expectation(expectation: Expectation, observed: Observation) -> Failure | None:
    """Returns the failure if `observed` does not satisfy `expectation`, and otherwise None.

    For a `ReferenceQuery` it checks only that the query succeeded; `compare_query_results` checks the rows.
    """
    if isinstance(observed, NesError):
        return _check_error(expectation, observed)
    match expectation:
        case ExpectedError(code):
            return Failure(f"expected error {code.value} ({code.name}), but the query succeeded")
        case ExpectedPlan(lines):
            assert isinstance(observed, str)
            return check_plan(lines, observed)
        case ExpectedRows(lines):
            assert isinstance(observed, QueryOutput)
            return _check_rows(lines, observed)
        case ReferenceQuery() | None:
            return None
        case _:
            assert_never(expectation)


def compare_query_results(first: Observation, second: Observation) -> Failure | None:
    """Returns a failure if `first` differs from the reference result `second`, or if either is an error.

    Returns None if the results match.
    """
    if not isinstance(first, QueryOutput) or not isinstance(second, QueryOutput):
        return check_expectation(None, first) or check_expectation(None, second)
    if first.lines is None or second.lines is None:
        return Failure("a sink discards its rows, so there is nothing to compare")
    if first.schema != second.schema:
        return Failure("the two queries have different columns", f"+ {first.schema}\n- {second.schema}")
    diff = compare_rows(
        first.schema, second.format_rows(), first.format_rows(), first.comparison, is_rounded=False
    )
    summary = f"the rows differ: {len(diff.unexpected)} only in the first query (+), "
    return (
        Failure(f"{summary}{len(diff.missing)} only in the second (-)", diff.format_table()) if diff else None
    )


def _check_error(expectation: Expectation, error: NesError) -> Failure | None:
    if not isinstance(expectation, ExpectedError):
        return Failure(f"the query failed with error {error.code.value} ({error.code.name})", str(error))
    if error.code is (code := expectation.code):
        return None
    return Failure(f"expected error {code.value} ({code.name}), but got {error.code.value}", str(error))


def _check_rows(expected: tuple[str, ...], output: QueryOutput) -> Failure | None:
    if output.lines is None:
        return None
    # A line of spaces is a row only if the result has a single string column.
    if len(output.schema) > 1 or not output.schema.fields[0].type.is_string:
        expected = tuple(line for line in expected if line.strip())
    diff = compare_rows(output.schema, expected, output.format_rows(), output.comparison)
    return Failure(diff.summary, diff.format_table()) if diff else None
