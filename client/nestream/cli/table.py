"""Formats a stream of batches as a text table. Later rows are unknown, so columns widen on demand."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc
from rich.cells import cell_len

from nes_core.system.terminal import escape_to_single_line
from nes_core.types import Field, Schema
from nes_worker.formats.text_encoder import format_as_text

_MAX_COLUMN_WIDTH = 60
"""The maximum padded width of a column, in terminal cells. A wider value is still printed in full."""


class TableFormatter:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._titles = {name: escape_to_single_line(name) for name in schema.names}
        self._widths = {name: cell_len(title) for name, title in self._titles.items()}
        self._row_count = 0

    def encode_batch(self, batch: pa.RecordBatch) -> bytes:
        """Returns the rows of `batch` as UTF-8 table lines, preceded by the header for the first batch."""
        columns = [self._format_column(field, batch.column(field.name)) for field in self._schema]
        lines = pc.binary_join_element_wise(*columns, " │ ")
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_py()
        header = "" if self._row_count else self._format_header()
        self._row_count += batch.num_rows
        return f"{header}{text}\n".encode()

    def encode_footer(self) -> bytes:
        header = "" if self._row_count else self._format_header()
        return f"{header}({self._row_count:,} row{'' if self._row_count == 1 else 's'})\n".encode()

    def _format_header(self) -> str:
        titles = (
            title + " " * (self._widths[name] - cell_len(title)) for name, title in self._titles.items()
        )
        rules = ("─" * width for width in self._widths.values())
        return f"{' │ '.join(titles).rstrip()}\n{'─┼─'.join(rules)}\n"

    def _format_column(self, field: Field, values: pa.Array) -> pa.Array:
        cells, lengths = _escape_cells(
            format_as_text(values, field.type).cast(pa.binary()).fill_null(b"NULL")
        )
        width = max(self._widths[field.name], min(pc.max(lengths).as_py(), _MAX_COLUMN_WIDTH))
        self._widths[field.name] = width
        padding = pc.binary_repeat(" ", pc.max_element_wise(pc.subtract(width, lengths), 0))
        if field.type.is_integer or field.type.is_float:
            return pc.binary_join_element_wise(padding, cells, "")
        is_last = field.name == self._schema.names[-1]
        return cells if is_last else pc.binary_join_element_wise(cells, padding, "")


def _escape_cells(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Returns the escaped strings of `values`, and their widths in terminal cells.

    Only values with bytes outside printable ASCII are processed in Python.
    """
    lengths = pc.binary_length(values)
    needs_escaping = pc.match_substring_regex(values, "[^ -~]")
    if needs_escaping.true_count:
        escaped = [
            escape_to_single_line(text.decode(errors="backslashreplace"))
            for text in values.filter(needs_escaping).to_pylist()
        ]
        values = pc.replace_with_mask(values, needs_escaping, pa.array(escaped, pa.binary()))
        lengths = pc.replace_with_mask(
            lengths, needs_escaping, pa.array(map(cell_len, escaped), lengths.type)
        )
    return values.cast(pa.string()), lengths
