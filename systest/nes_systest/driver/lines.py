"""Splits a `.test` file into lines, strips their comments and recognises directives."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from nes_systest.driver.comments import strip_data_comment, strip_sql_comment


class Directive(Enum):
    CREATE = auto()
    ATTACH = auto()
    SELECT = auto()
    WITH = auto()
    VALUES = auto()
    EXPLAIN = auto()
    GLOBALCONFIGURATION = auto()
    CONFIGURATION = auto()
    SEQUENTIAL_EXECUTION = auto()
    EXPECT = auto()
    COMPARE = auto()


QUERY_DIRECTIVES = (Directive.SELECT, Directive.WITH, Directive.VALUES, Directive.EXPLAIN)
SEPARATOR_DIRECTIVES = (Directive.EXPECT, Directive.COMPARE)

_DIRECTIVE = re.compile(
    r"(?u:\s)*(?:(?P<EXPECT>----)|(?P<COMPARE>====)"
    r"|(?P<word>CREATE|ATTACH|SELECT|WITH|VALUES|EXPLAIN|(?:GLOBAL)?CONFIGURATION|SEQUENTIAL_EXECUTION)"
    r"(?=(?u:\s)|[(*;#]|$))",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    raw_text: str
    """The line including its trailing comment, which `text` omits."""

    @property
    def is_blank(self) -> bool:
        return not self.text.strip()

    @property
    def directive_text(self) -> str:
        """`raw_text` up to its first `#` outside quotes, for parsing a directive or an expected error."""
        return strip_sql_comment(self.raw_text, "")[0]

    @property
    def directive(self) -> Directive | None:
        """The directive at the start of `text`, or None. It applies only to a line outside other records."""
        if not (match := _DIRECTIVE.match(self.text)):
            return None
        return Directive[(match["word"] or match.lastgroup or "").upper()]


class LineCursor:
    """A cursor over the lines of `text`. It skips lines that start with `#`, so comments end no record."""

    def __init__(self, text: str) -> None:
        self._lines = [
            Line(number, strip_data_comment(line), line)
            for number, line in enumerate(text.removesuffix("\n").split("\n"), 1)
            if not line.startswith("#")
        ]
        self._index = 0
        self._next_non_blank: list[Line | None] = [None] * (len(self._lines) + 1)
        for index, line in reversed(list(enumerate(self._lines))):
            self._next_non_blank[index] = self._next_non_blank[index + 1] if line.is_blank else line

    def peek_line(self) -> Line | None:
        return self._lines[self._index] if self._index < len(self._lines) else None

    def consume_line(self) -> Line:
        self._index += 1
        return self._lines[self._index - 1]

    def consume_lines_until(self, is_end: Callable[[Line], bool]) -> Iterator[Line]:
        """Consumes and yields lines until `is_end` is true for the next line, or the file ends."""
        while (line := self.peek_line()) and not is_end(line):
            yield self.consume_line()

    def consume_statement(self, is_end: Callable[[Line, Line], bool]) -> list[Line]:
        """Consumes and returns the lines of one SQL statement, without their `#` comments.

        Stops when `is_end(last_line, next_line)` is true, or at end of file.
        """
        lines: list[Line] = []
        open_delimiter = ""
        while line := self.peek_line():
            # Inside quotes, a line that starts with an indented `#` is content, even if `is_blank` is true.
            is_quoted_text = open_delimiter and line.raw_text.lstrip().startswith("#")
            if lines and not is_quoted_text and is_end(lines[-1], line):
                break
            text, open_delimiter = strip_sql_comment(self.consume_line().raw_text, open_delimiter)
            lines.append(replace(line, text=text))
        return lines

    def skip_blank_lines(self) -> Line | None:
        """Advances to the next non-blank line, and returns that line unconsumed, or None at end of file."""
        while (line := self.peek_line()) and line.is_blank:
            self.consume_line()
        return line

    def is_at_record_boundary(self) -> bool:
        """Returns whether the cursor is at blank lines that precede a directive or the end of the file."""
        line, next_non_blank = self.peek_line(), self._next_non_blank[self._index]
        return line is not next_non_blank and (next_non_blank is None or next_non_blank.directive is not None)
