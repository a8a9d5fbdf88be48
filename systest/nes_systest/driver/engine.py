"""The interface between the test runner and the engine under test."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nes_core.config.settings import Comparison
from nes_core.types import Schema
from nes_systest.driver.fields import quote_null_strings
from nes_systest.driver.records import Script, SqlStatement


@dataclass(frozen=True)
class QueryOutput:
    """The output and run time of a query that ended without an error."""

    schema: Schema
    lines: tuple[str, ...] | None
    """The lines that the sink wrote, or None if its output cannot be read back."""
    seconds: float = 0.0
    """The time from deployment to the end of the query."""
    inputs: tuple[Path, ...] = ()
    """The input files of the query. A file that several sources read is listed once per source."""
    null_text: str = ""
    """The string that the sink wrote for NULL."""
    comparison: Comparison = Comparison.STRICT
    """The value of `systest.comparison` in this run."""

    def format_rows(self) -> list[str]:
        """Returns `lines` in the notation of a test file's expected rows."""
        if self.comparison is Comparison.LENIENT:
            return list(self.lines or ())
        return [quote_null_strings(line, self.schema, self.null_text) for line in self.lines or ()]


class EngineSession(Protocol):
    """Runs queries against the catalog of one test file. Implementations must be thread-safe."""

    def run_query(
        self, query: SqlStatement, settings: Mapping[str, str], deadline: float | None
    ) -> QueryOutput:
        """Runs `query` with `settings`, and returns its output. Raises `NesError` if the query fails.

        At the monotonic time `deadline` (None for no deadline), stops the query and raises `TimeoutError`.
        """

    def explain_query(
        self, query: SqlStatement, settings: Mapping[str, str], deadline: float | None
    ) -> str: ...


class Engine(Protocol):
    def load_script(self, script: Script) -> EngineSession:
        """Applies the CREATE statements of `script` to a new session, and returns that session.

        Raises the `NesError` of the first statement that fails.
        """

    def interrupt_queries(self) -> None:
        """Stops all running queries, and aborts every query that is submitted afterwards."""
