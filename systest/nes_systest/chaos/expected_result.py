"""Checks the result of a chaos round, which must be the exact output or an allowed error.

A wrong row fails the round in both cases.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from nes_core.errors import Code

_MAX_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class ExpectedResult:
    text: str
    """The output of the query without faults and without its LIMIT."""
    limit: int | None = None
    allowed_errors: Collection[Code] = ()
    """The error codes that the query may fail with."""
    must_fail: bool = False

    @property
    def estimated_bytes(self) -> float:
        """The estimated size in bytes of the complete output, scaled down to `limit` rows if set."""
        return len(self.text) * ((self.limit + 1) / self.text.count("\n") if self.limit else 1)

    def check_result(self, exit_status: int, code: Code | None, text: str) -> str | None:
        """Returns the failure message for a `nes run` process, or None if its result is acceptable.

        The process ended with `exit_status` and wrote the output `text`. `code` is its error code, or None if
        it reported no error.
        """
        if exit_status and code not in self.allowed_errors:
            return (
                f"the query failed with error {code.value}"
                if code
                else f"nes run ended with status {exit_status}"
            )
        if not exit_status and self.must_fail:
            return "the query succeeded despite a poison pill"
        if exit_status:
            # A killed sink may have written an incomplete line.
            text = text[: text.rfind("\n") + 1]
        expected, actual = Counter(self.text.splitlines(True)), Counter(text.splitlines(True))
        if unexpected := actual - expected:
            return _describe_rows(unexpected, "wrong or repeated")
        if exit_status:
            return None
        if self.limit:
            row_count = actual.total() - 1
            return None if row_count == self.limit else f"there are {row_count} rows under LIMIT {self.limit}"
        return _describe_rows(missing, "missing") if (missing := expected - actual) else None


def _describe_rows(rows: Counter[str], description: str) -> str:
    examples = ", ".join(map(repr, list(rows)[:_MAX_EXAMPLE_COUNT]))
    return f"{rows.total()} rows are {description}, such as {examples}"
