"""Represents the difference between two multisets of rows, and formats that difference for reports."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import TypeAlias

Row: TypeAlias = tuple[str, ...]

DEFAULT_ROW_LIMIT = 20
_MAX_CANDIDATE_COUNT = 1000
_MAX_PADDED_WIDTH = 30


@dataclass(frozen=True)
class RowDiff:
    columns: Sequence[str]
    missing: Sequence[Row]
    unexpected: Sequence[Row]

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected)

    @property
    def summary(self) -> str:
        return f"the rows differ: {len(self.missing)} missing (-), {len(self.unexpected)} unexpected (+)"

    def format_table(self, row_limit: int | None = DEFAULT_ROW_LIMIT) -> str:
        """Returns a text table of the missing rows, each followed by the most similar unexpected row.

        The table has up to `row_limit` distinct missing rows, and then up to `row_limit` unpaired unexpected
        rows. A `row_limit` of None means no limit.
        """
        entries = list(self._pair_similar_rows(row_limit))
        rows = [(" ", *self.columns)]
        rows += [
            (sign, *map(escape_invisible_characters, row), f"({count} times)" if count > 1 else "")
            for sign, row, count in entries
        ]
        widths = [min(max(map(len, cells)), _MAX_PADDED_WIDTH) for cells in zip_longest(*rows, fillvalue="")]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if omitted_count := len(self.missing) + len(self.unexpected) - sum(count for _, _, count in entries):
            lines.append(f"... and {omitted_count} more")
        return "\n".join(lines)

    def _pair_similar_rows(self, row_limit: int | None) -> Iterator[tuple[str, Row, int]]:
        unexpected = Counter(self.unexpected)
        for row, count in islice(Counter(self.missing).items(), row_limit):
            yield "-", row, count
            similarity = {
                other: sum(map(operator.eq, row, other)) for other in islice(unexpected, _MAX_CANDIDATE_COUNT)
            }
            if any(similarity.values()):
                most_similar = max(similarity, key=similarity.__getitem__)
                yield "+", most_similar, unexpected.pop(most_similar)
        for row, count in islice(unexpected.items(), row_limit):
            yield "+", row, count


def escape_invisible_characters(text: str) -> str:
    """Returns `text` with control characters and undecodable bytes escaped.

    If `text` has a leading or trailing space, every space is replaced by a middle dot.
    """
    escaped = "".join(char if char.isprintable() else _escape_character(char) for char in text)
    return escaped if escaped == escaped.strip() else escaped.replace(" ", "·")


def _escape_character(char: str) -> str:
    is_undecodable_byte = "\udc80" <= char <= "\udcff"
    return f"\\x{ord(char) & 0xFF:02x}" if is_undecodable_byte else ascii(char)[1:-1]
