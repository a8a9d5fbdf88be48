"""Implements `--update`: rewrites the expectations of failing cases, and preserves all other bytes.

A new expectation is written only if, parsed again, it passes all runs of the case. That excludes cases whose
runs disagree, and rows that the format cannot represent, such as `a # b`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nes_core.errors import Code, NesError
from nes_systest.driver.engine import QueryOutput
from nes_systest.driver.expectations import Observation, check_expectation
from nes_systest.driver.fields import split_fields
from nes_systest.driver.parser import END_OF_PLAN, load_script, parse_script
from nes_systest.driver.plan_match import has_assertions, normalize_plan_lines
from nes_systest.driver.records import ExpectedPlan, Script
from nes_systest.driver.runner import CaseOutcome, CaseRun

# These codes indicate a cluster failure or a bug, so they are never written as an expected result.
_INFRASTRUCTURE_ERROR_CODES = (
    Code.DistributedFailure,
    Code.QueryNotFound,
    Code.QueryStartFailed,
    Code.QueryStopFailed,
    Code.QueryStatusFailed,
    Code.UnknownException,
    Code.TestException,
)


@dataclass(frozen=True)
class UpdateResult:
    run: CaseRun
    """One run of the failing case."""
    error_message: str | None
    """The reason why the case was not updated, or None after a successful update."""


class _NotUpdatableError(Exception):
    pass


def update_expectations(outcomes: Iterable[CaseOutcome]) -> list[UpdateResult]:
    cases: dict[Script, dict[int, list[CaseOutcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        cases[outcome.run.script][outcome.run.case.number].append(outcome)
    updates = []
    for script, outcomes_by_case in cases.items():
        failing_cases = [
            case_outcomes
            for _, case_outcomes in sorted(outcomes_by_case.items())
            if any(outcome.failure for outcome in case_outcomes)
        ]
        updates += _update_script(script, failing_cases) if failing_cases else []
    return updates


def _update_script(script: Script, failing_cases: Sequence[Sequence[CaseOutcome]]) -> list[UpdateResult]:
    if load_script(script.path, script.name).text != script.text:
        return [
            UpdateResult(case_outcomes[0].run, "the file changed during the run")
            for case_outcomes in failing_cases
        ]
    lines = script.path.read_bytes().splitlines(keepends=True)
    newline = b"\r\n" if lines[0].endswith(b"\r\n") else b"\n"
    updates = []
    for case_outcomes in failing_cases:
        try:
            expectation_lines = _build_expectation(script, case_outcomes)
        except _NotUpdatableError as error:
            updates.append(UpdateResult(case_outcomes[0].run, str(error)))
            continue
        # Old lines are emptied and not removed, so that the line numbers of later cases stay valid.
        separator_number, *old_line_numbers = case_outcomes[0].run.case.expectation_lines
        for number in old_line_numbers:
            lines[number - 1] = b""
        new_lines = [
            lines[separator_number - 1].rstrip(b"\r\n"),
            *(line.encode() for line in expectation_lines),
        ]
        lines[separator_number - 1] = newline.join(new_lines) + newline
        updates.append(UpdateResult(case_outcomes[0].run, None))
    if any(update.error_message is None for update in updates):
        script.path.write_bytes(b"".join(lines))
    return updates


def _build_expectation(script: Script, case_outcomes: Sequence[CaseOutcome]) -> list[str]:
    case = case_outcomes[0].run.case
    observations = [outcome.observed for outcome in case_outcomes if outcome.observed is not None]
    if not case.expectation_lines:
        raise _NotUpdatableError('it has no "----" block')
    if isinstance(case.expectation, ExpectedPlan) and has_assertions(case.expectation.lines):
        raise _NotUpdatableError("regex assertions cannot be derived from a plan")
    if len(observations) < len(case_outcomes):
        raise _NotUpdatableError("it timed out")
    expectation_lines = _format_expectation(observations[0])
    if not _matches_observations(expectation_lines, script, case.is_explain, observations[:1]):
        raise _NotUpdatableError("its result cannot be written in a .test file")
    if not _matches_observations(expectation_lines, script, case.is_explain, observations[1:]):
        raise _NotUpdatableError("its result depends on the settings")
    return expectation_lines


def _format_expectation(observed: Observation) -> list[str]:
    if isinstance(observed, QueryOutput):
        return [
            _replace_empty_fields_with_null(line, len(observed.schema)) for line in observed.format_rows()
        ]
    if isinstance(observed, str):
        return [*normalize_plan_lines(observed.split("\n")), END_OF_PLAN]
    if observed.code in _INFRASTRUCTURE_ERROR_CODES:
        raise _NotUpdatableError(f"error {observed.code.value} is not caused by the query")
    return [f"ERROR {observed.code.value}"]


def _replace_empty_fields_with_null(line: str, column_count: int) -> str:
    fields = split_fields(line)
    return ",".join(field or "NULL" for field in fields) if len(fields) == column_count else line


def _matches_observations(
    expectation_lines: list[str], script: Script, is_explain: bool, observations: Sequence[Observation]
) -> bool:
    """Returns whether `expectation_lines`, serialized and parsed again, match all `observations`.

    The lines are parsed with the paths of `script`, as a plan if `is_explain` and otherwise as rows.
    """
    text = "\n".join(["EXPLAIN;" if is_explain else "SELECT;", "----", *expectation_lines, ""])
    try:
        reloaded_text = text.encode().decode().replace("\r", "\n")
        (case,) = parse_script(reloaded_text, script.path, script.name, script.data_dir).cases
    except (NesError, ValueError):
        return False
    return not any(check_expectation(case.expectation, observed) for observed in observations)
