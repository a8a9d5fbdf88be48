"""Builds poison pills: records and predicates that make a query fail at a chosen row."""

from __future__ import annotations

from collections.abc import Sequence

_MALFORMED_FIELD = "poison"


def with_malformed_record(lines: Sequence[str], before: int) -> list[str]:
    """Returns the CSV `lines` with a malformed record inserted at index `before`.

    Parsing that record into a numeric column raises error 3002.
    """
    record = ",".join([_MALFORMED_FIELD] * (lines[0].count(",") + 1))
    return [*lines[:before], record, *lines[before:]]


def failing_where(condition: str) -> str:
    """Returns a SQL predicate that raises error 3013 where `condition` is true, and is true otherwise."""
    return f"1 / (CASE WHEN {condition} THEN 0 ELSE 1 END) = 1"
