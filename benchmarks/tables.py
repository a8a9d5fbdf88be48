"""Formats results as Markdown tables, and writes them into docs/performance.md."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

PERFORMANCE_PAGE = Path(__file__).parent.parent / "docs" / "performance.md"

Cell: TypeAlias = str | float


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: list[Sequence[Cell]] = field(default_factory=list)

    def add_row(self, *cells: Cell) -> None:
        self.rows.append(cells)

    def to_markdown(self) -> str:
        rule = ["---", *["--:"] * (len(self.header) - 1)]
        return "\n".join(
            f"| {' | '.join(map(_format_cell, row))} |" for row in (self.header, rule, *self.rows)
        )

    def publish_section(self, section: str) -> None:
        """Writes this table between the two `<!-- {section} -->` markers of `PERFORMANCE_PAGE`.

        The previous text between the markers is replaced.
        """
        marker = f"<!-- {section} -->"
        page, match_count = re.subn(
            f"{marker}.*{marker}",
            lambda _: f"{marker}\n{self.to_markdown()}\n{marker}",
            PERFORMANCE_PAGE.read_text(),
            flags=re.S,
        )
        if not match_count:
            raise LookupError(f"{PERFORMANCE_PAGE} lacks two lines {marker}")
        PERFORMANCE_PAGE.write_text(page)


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}"
