"""Formats a small list of records as aligned text columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from nes_core.system.terminal import escape_to_single_line


def format_records(records: Sequence[Mapping[str, Any]]) -> str:
    if not records:
        return "(none)"
    rows = [
        list(records[0]),
        *([escape_to_single_line(_format_cell(value)) for value in each.values()] for each in records),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={text!r}" for key, text in value.items())
    return ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
