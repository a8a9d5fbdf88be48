"""The parsed records of a `.test` file, with their source locations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from nes_core.errors import Code, SourceLocation


@dataclass(frozen=True)
class SqlStatement:
    """One SQL statement. Comment lines are empty lines in `text`, so that line numbers match the file."""

    text: str
    location: SourceLocation

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self.text.split("\n") if line.strip())


@dataclass(frozen=True)
class Attachment:
    """The data of a physical source: inline lines, or a file."""

    data: tuple[str, ...] | Path
    location: SourceLocation


@dataclass(frozen=True)
class Definition:
    """A CREATE statement and its optional ATTACH data."""

    sql: SqlStatement
    attachment: Attachment | None = None


@dataclass(frozen=True)
class ExpectedRows:
    lines: tuple[str, ...]


@dataclass(frozen=True)
class ExpectedError:
    code: Code


@dataclass(frozen=True)
class ExpectedPlan:
    """The expected output of EXPLAIN, verbatim or as regex assertions."""

    lines: tuple[str, ...]


@dataclass(frozen=True)
class ReferenceQuery:
    """A second query whose result is the expected result."""

    query: SqlStatement


Expectation: TypeAlias = ExpectedRows | ExpectedError | ExpectedPlan | ReferenceQuery | None
"""The expected result of a case. None requires only that the query succeeds."""


@dataclass(frozen=True)
class Case:
    number: int
    query: SqlStatement
    is_explain: bool
    expectation: Expectation
    expectation_lines: tuple[int, ...]
    """The line numbers of the `----` separator and of the expectation, which `--update` rewrites."""
    variants: tuple[Mapping[str, str], ...]
    """The combinations of settings. The case runs once per combination."""
    is_sequential: bool
    """Whether the case starts only after the previous case has finished."""


@dataclass(frozen=True, eq=False)
class Script:
    """A parsed `.test` file."""

    path: Path
    name: str
    """The name of the file in reports, unique within a run."""
    data_dir: Path
    text: str
    definitions: tuple[Definition, ...]
    cases: tuple[Case, ...]
