"""Maps offsets in SQL text to source locations, and defines spans of that text."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from nes_core.errors import SourceLocation


class SpanKind(Enum):
    STRING = auto()
    QUOTED_IDENTIFIER = auto()
    UNQUOTED = auto()
    """A maximal run of other tokens that no white space or comment separates."""
    UNTERMINATED = auto()
    """The opening delimiter of a string, quoted identifier or comment that has no closing one."""


class Span(NamedTuple):
    kind: SpanKind
    start: int
    end: int


@dataclass(frozen=True)
class SourceText:
    """SQL `text` whose first character is at the source location `origin`."""

    text: str
    origin: SourceLocation
    map_offset: Callable[[int], SourceLocation] | None = None
    """A function from an offset to its location, or None if `text` is a verbatim range of the file."""

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def get_location(self, offset: int) -> SourceLocation:
        if self.map_offset:
            return self.map_offset(offset)
        line_index = bisect_right(self._line_starts, offset) - 1
        first_column = 1 if line_index else max(self.origin.column, 1)
        column = first_column + offset - self._line_starts[line_index]
        return SourceLocation(self.origin.file, max(self.origin.line, 1) + line_index, column)

    def extract_range(self, start: int, end: int) -> SourceText:
        """Returns `text[start:end]` as a `SourceText` that preserves the source locations."""
        map_offset = (lambda offset: self.get_location(start + offset)) if self.map_offset else None
        return SourceText(self.text[start:end], self.get_location(start), map_offset)
