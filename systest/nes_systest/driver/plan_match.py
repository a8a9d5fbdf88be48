"""Checks the output of EXPLAIN against verbatim text or regex assertions."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence

from nes_systest.reporting.results import Failure

_TAG = re.compile(r"</?!?REGEX>")
_ASSERTION = re.compile(r"<(!?REGEX)>(?:\n(?P<multiline>(?s:.*?))\n|(?P<inline>.*))</\1>(?:\n+|\Z)")


def normalize_plan_lines(lines: Iterable[str]) -> list[str]:
    return [line.rstrip() for line in lines if line.strip()]


def has_assertions(expected: Sequence[str]) -> bool:
    return any(_TAG.search(line) for line in expected)


def check_plan(expected: Sequence[str], plan: str) -> Failure | None:
    actual_lines = normalize_plan_lines(plan.split("\n"))
    if has_assertions(expected):
        return _check_assertions(expected, "\n".join(actual_lines))
    if (expected_lines := normalize_plan_lines(expected)) == actual_lines:
        return None
    diff = difflib.unified_diff(
        expected_lines, actual_lines, n=len(expected_lines) + len(actual_lines), lineterm=""
    )
    return Failure("the plan differs: expected (-), actual (+)", "\n".join(list(diff)[3:]))


def _check_assertions(expected: Sequence[str], plan: str) -> Failure | None:
    try:
        violations = [
            f"{'nothing matches' if must_match else 'something matches the forbidden'} {pattern!r}"
            for must_match, pattern in _parse_assertions(expected)
            if bool(_compile_pattern(pattern).search(plan)) != must_match
        ]
    except ValueError as error:
        return Failure(f"invalid regex assertion: {error}")
    return Failure("; ".join(violations).replace("\\\\", "\\"), plan) if violations else None


def _parse_assertions(lines: Sequence[str]) -> Iterator[tuple[bool, str]]:
    """Yields `(must_match, pattern)` for each regex assertion in `lines`.

    Raises `ValueError` for a malformed assertion.
    """
    text = "\n".join(line.rstrip() for line in lines).strip("\n")
    offset = 0
    while offset < len(text):
        if not (match := _ASSERTION.match(text, offset)):
            line = text[offset:].partition("\n")[0]
            reason = (
                "is not one complete, closed assertion"
                if _TAG.search(line)
                else "has no tags, but other lines do"
            )
            raise ValueError(f"the line {line!r} {reason}")
        pattern = match["multiline"] or match["inline"] or ""
        if _TAG.search(pattern):
            raise ValueError(f"tags are nested in {pattern!r}")
        if not pattern.strip():
            raise ValueError("a pattern is empty")
        yield match[1] == "REGEX", pattern
        offset = match.end()


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.ASCII)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} does not compile: {error}") from None
