"""Parses SQL text into statements.

`script` splits sqlglot's tokens into statements. The `*_parser` modules subclass sqlglot's parser and
implement the differences of the dialect. The `*_builder` modules convert sqlglot's tree to `ast`, and reject
every node and argument that they do not consume.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from nes_coordinator.sql.source_text import SourceText
from nes_coordinator.sql.statements import Statement
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.system.recursion import raised_recursion_limit

__all__ = ["parse_script", "parse_statement"]


def parse_script(
    text: str, origin: SourceLocation, map_offset: Callable[[int], SourceLocation] | None = None
) -> list[Statement]:
    """Parses the semicolon-separated statements of `text`, which starts at `origin`.

    If `text` is not a verbatim range of a file, `map_offset` returns the location of each of its offsets.
    """
    _require_matching_sqlglotc()
    # Imported here so that commands which parse no SQL do not load sqlglot.
    from nes_coordinator.sql.script import split_script
    from nes_coordinator.sql.statement_parser import StatementParser

    statements = split_script(SourceText(text, origin, map_offset))
    with raised_recursion_limit:
        return [StatementParser(statement).parse_statement() for statement in statements if statement.tokens]


def parse_statement(
    text: str, origin: SourceLocation, map_offset: Callable[[int], SourceLocation] | None = None
) -> Statement:
    """Parses `text` as exactly one statement, which may end in a semicolon.

    `origin` and `map_offset` determine source locations, as in `parse_script`.
    """
    statements = parse_script(text, origin, map_offset)
    if not statements:
        raise NesError(Code.InvalidQuerySyntax, "expected a statement", origin)
    if len(statements) > 1:
        raise NesError(Code.InvalidQuerySyntax, 'expected nothing after ";"', statements[1].location)
    return statements[0]


@cache
def _require_matching_sqlglotc() -> None:
    """Raises if an upgrade of sqlglot left an older sqlglotc, whose compiled modules shadow the new ones."""
    from importlib.metadata import distributions, version

    for distribution in distributions(name="sqlglotc"):
        if distribution.version != (expected_version := version("sqlglot")):
            message = (
                f"the installed sqlglotc {distribution.version} does not match sqlglot {expected_version}: "
                f"run `pip uninstall sqlglotc` or `pip install sqlglotc=={expected_version}`"
            )
            raise NesError(Code.CannotLoadConfig, message)
