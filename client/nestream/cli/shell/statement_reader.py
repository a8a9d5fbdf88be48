"""Parses statements from input that arrives line by line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nes_coordinator.sql import parse_script
from nes_coordinator.sql.script import StatementEndDetector, UnterminatedTokenError, split_script
from nes_coordinator.sql.source_text import SourceText
from nes_coordinator.sql.statements import Statement
from nes_core.errors import NesError, SourceLocation


def is_input_complete(text: str) -> bool:
    """Returns whether `text` can be parsed without reading more input.

    This is true if no token follows the last semicolon, or if `text` has a lexical error other than an
    unterminated token.
    """
    try:
        *_, remainder = split_script(SourceText(text, SourceLocation("")))
    except NesError as error:
        return not isinstance(error, UnterminatedTokenError)
    return not remainder.tokens


def read_statements(lines: Iterable[bytes]) -> Iterator[Statement]:
    """Parses `lines` incrementally, and yields each complete statement before reading the next line."""
    pending_lines: list[str] = []
    first_line_number, detector = 1, StatementEndDetector()
    for line in lines:
        pending_lines.append(line.decode("utf-8" if pending_lines else "utf-8-sig", "surrogateescape"))
        if (
            detector.consume_line(pending_lines[-1])
            and b";" in line
            and is_input_complete(text := "".join(pending_lines))
        ):
            yield from parse_script(text, SourceLocation("<stdin>", first_line_number, 1))
            first_line_number += len(pending_lines)
            pending_lines.clear()
    yield from parse_script("".join(pending_lines), SourceLocation("<stdin>", first_line_number, 1))
