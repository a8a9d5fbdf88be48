"""Defines the test result types that the console, JUnit and pytest reports share."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from textwrap import indent

from nes_core.errors import NesError, SourceLocation


class Status(Enum):
    PASSED = "PASSED"
    FAILED = "FAILED"
    ERROR = "ERROR"
    """The test is invalid, or its query could not be executed."""
    UNLOADABLE = "UNLOADABLE"
    """The file could not be loaded, so none of its cases ran."""
    SKIPPED = "SKIPPED"
    """The file requires a module that is not installed, so none of its cases ran."""


@dataclass(frozen=True)
class Failure:
    summary: str
    """A one-line description of the failure."""
    details: str = ""

    @staticmethod
    def from_error(error: NesError, details: str = "") -> Failure:
        """Returns a failure with the code and message of `error` as its summary, and with `details`.

        The summary omits the source location, which is stored in `Result.location`.
        """
        return Failure(str(NesError(error.code, error.message, worker=error.worker)), details)


@dataclass(frozen=True)
class Result:
    suite: str
    """The name of the test's file."""
    name: str
    location: SourceLocation
    status: Status
    seconds: float = 0.0
    failure: Failure | None = None
    query: str = ""
    rerun_command: str = ""
    """The shell command that runs only this test."""
    note: str = ""
    """The reason for a skip, or a warning, for example that no rows were compared."""
    subject: str = ""
    """The labels of the tested models, assertions or macros, for model tests."""

    def format_failure(self) -> str:
        """Returns a report of `failure` with its location, query and rerun command, or "" if it is None."""
        if not self.failure:
            return ""
        sections = (
            indent(self.query, "| "),
            self.failure.details,
            self.rerun_command and f"rerun: {self.rerun_command}",
        )
        body = indent("\n".join(section for section in sections if section), "  ")
        return f"{self.location}: {self.failure.summary}\n{body}".rstrip()


def make_load_failure(name: str, path: Path, error: NesError, rerun_command: str) -> Result:
    location = error.position or SourceLocation(str(path))
    failure = Failure.from_error(error)
    return Result(name, name, location, Status.UNLOADABLE, failure=failure, rerun_command=rerun_command)
