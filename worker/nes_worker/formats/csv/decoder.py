"""The CSV decoder. It indexes all fields of a block eagerly, and parses each column lazily."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_core.connectors.formats import InputFormat, OnError, Quotes
from nes_core.errors import Code, NesError, SourceLocation, format_value_for_error
from nes_core.types import DataType, Field, Schema
from nes_worker.batch import Batch, DeadLetter, LazyBatch, RecordOrigin, SelectedBatch
from nes_worker.formats.base import CARRIAGE_RETURN_HINT, Block, DecodeErrorReporter
from nes_worker.formats.csv.fields import ColumnFields, ParseResult
from nes_worker.formats.exact_integers import describe_invalid_value
from nes_worker.kernels.csv_index import index_fields
from nes_worker.kernels.field_spans import EMPTY, MALFORMED, VALID

_OFFSET_PADDING = 66
_OTHER_DELIMITERS = {b";": "';'", b"\t": r"'\t'", b"|": "'|'", b",": "','"}


class CsvDecoder:
    def __init__(
        self,
        declared_schema: Schema,
        options: InputFormat,
        source_name: str,
        error_reporter: DecodeErrorReporter,
    ) -> None:
        self.declared_schema = declared_schema
        self.options = options
        self.source_name = source_name
        self.error_reporter = error_reporter
        self.record_delimiter = options.tuple_delimiter[0]
        self.field_count = len(declared_schema)
        self.column_indices = {name: column_index for column_index, name in enumerate(declared_schema.names)}
        self._header_names: list[str] | None = None

    def read_header(self, block: Block) -> Block:
        """Returns `block` without its header, or unchanged if it has no header.

        The first record is a header if it names every declared column. A header sets `column_indices` and
        `field_count`.
        """
        batch = CsvBatch(self, block)
        record_offset = min([*batch.record_offsets[:1], *batch.wrong_field_count_offsets[:1]], default=None)
        if record_offset is None:
            return block
        fields = batch.get_record_fields(int(record_offset))
        names = [_parse_column_name(field) for field in fields]
        column_indices = {name: _find_column_index(name, names) for name in self.declared_schema.names}
        if None in column_indices.values() or len(set(column_indices.values())) < len(column_indices):
            self._header_names = names
            return block
        self.field_count = len(names)
        self.column_indices = {name: index or 0 for name, index in column_indices.items()}
        start = int(batch.field_offsets[record_offset + len(fields)]) + 1
        header_line_count = batch.get_location(start).line - block.first_line
        return replace(
            block,
            start=start,
            first_line=block.first_line + header_line_count,
            line_count=block.line_count - header_line_count,
        )

    def snapshot_state(self) -> dict[str, Any]:
        return {"width": self.field_count, "places": self.column_indices}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.field_count, self.column_indices = state["width"], state["places"]

    def decode(self, block: Block) -> Batch:
        batch = CsvBatch(self, block)
        if self.options.on_error is OnError.SKIP:
            return batch.skip_malformed_rows()
        if len(batch.wrong_field_count_offsets):
            raise batch.make_field_count_error(int(batch.wrong_field_count_offsets[0]))
        return batch

    def get_header_hint(self) -> str:
        """Returns a hint to append to an error in line 1, which may be a header that lacks declared columns.

        Returns an empty string if line 1 resembles neither an incomplete header nor a title.
        """
        names, declared_names = self._header_names or [], self.declared_schema.names
        missing_names = [name for name in declared_names if _find_column_index(name, names) is None]
        if len(missing_names) == len(declared_names) > 1 and sum(map(bool, names)) == 1:
            return "; if this line is a title, a comment or sep=, remove all lines above the header"
        if not missing_names or not all(name[:1].isalpha() for name in names):
            return ""
        return f"; if this line is a header, it lacks the column {', '.join(missing_names)}"


class CsvBatch(LazyBatch):
    """The records of one block that have the expected number of fields.

    `field_offsets` holds the byte offset of each delimiter. A record offset is the index, in `field_offsets`,
    of the delimiter before the record's first field.
    """

    def __init__(self, decoder: CsvDecoder, block: Block) -> None:
        self._decoder = decoder
        self._block = block
        self.field_offsets = np.empty(block.delimiter_count + _OFFSET_PADDING, np.uint32)
        record_offsets, wrong_field_count_offsets = np.empty((2, block.line_count), np.uint32)
        row_count, rejected_count = index_fields(
            block.data,
            block.start,
            block.stop,
            block.delimiter_bitmap,
            block.bitmap_offset,
            block.line_count,
            decoder.record_delimiter,
            decoder.field_count,
            self.field_offsets,
            record_offsets,
            wrong_field_count_offsets,
        )
        self.record_offsets = record_offsets[:row_count]
        self.wrong_field_count_offsets = wrong_field_count_offsets[:rejected_count]
        super().__init__(row_count)

    def compute_column(self, name: str) -> pa.Array:
        return self._parse_and_validate_column(name, self.record_offsets)

    def compute_column_at(self, name: str, indices: NDArray[np.int64]) -> pa.Array:
        return self._parse_and_validate_column(name, self.record_offsets.take(indices))

    def get_record_origins(self, indices: NDArray[np.int64]) -> list[RecordOrigin]:
        return self._build_record_origins(self.record_offsets.take(indices))

    def skip_malformed_rows(self) -> Batch:
        """Returns the well-formed rows. Malformed records are counted and written as dead letters.

        All columns are parsed, so that the skipped records do not depend on the query's projection.
        """
        is_malformed = np.zeros(self.num_rows, np.bool_)
        column_errors = []
        for field in self._decoder.declared_schema:
            fields = self._get_column_fields(field.name, self.record_offsets)
            self.cached_columns[field.name], states = self._parse_fields(field, fields)
            if states is not None:
                is_first_error = _get_invalid_mask(field, states) & ~is_malformed
                column_errors.append((field, states, is_first_error))
                is_malformed |= is_first_error
        if skipped_count := len(self.wrong_field_count_offsets) + int(np.count_nonzero(is_malformed)):
            self._decoder.error_reporter.add("skipped_records", skipped_count)
            self._decoder.error_reporter.write_dead_letters(self._create_dead_letters(column_errors))
        return SelectedBatch(self, np.flatnonzero(~is_malformed)) if is_malformed.any() else self

    def get_record_fields(self, record_offset: int) -> list[bytes]:
        """Returns the raw fields of the record at `record_offset`."""
        data, fields = self._block.data, []
        while True:
            start, stop = self.field_offsets[record_offset : record_offset + 2]
            fields.append(data[start + 1 : stop].tobytes())
            record_offset += 1
            if data[stop] == self._decoder.record_delimiter:
                return fields

    def get_location(self, byte_offset: int) -> SourceLocation:
        preceding_bytes = self._block.data[self._block.start : byte_offset].tobytes()
        delimiter = self._decoder.options.tuple_delimiter
        line = self._block.first_line + preceding_bytes.count(delimiter)
        return SourceLocation(
            self._decoder.source_name, line, len(preceding_bytes) - preceding_bytes.rfind(delimiter)
        )

    def make_field_count_error(self, record_offset: int) -> NesError:
        fields = self.get_record_fields(record_offset)
        line = self._decoder.options.field_delimiter.join(fields).rstrip(b"\r")
        location = self.get_location(int(self.field_offsets[record_offset]) + 1)
        message = f"{self._describe_field_count_error(record_offset)} in {format_value_for_error(line)}"
        return NesError(
            Code.CannotFormatSourceData, message + self._get_format_hint(line, location), location
        )

    def _describe_field_count_error(self, record_offset: int) -> str:
        actual_count = len(self.get_record_fields(record_offset))
        return f"expected {self._decoder.field_count} fields but found {actual_count}"

    def _build_record_origins(self, record_offsets: NDArray[np.uint32]) -> list[RecordOrigin]:
        block, decoder = self._block, self._decoder
        line_ends = (
            np.flatnonzero(block.data[block.start : block.stop] == decoder.record_delimiter) + block.start
        )
        lines = block.first_line + np.searchsorted(
            line_ends, self.field_offsets[record_offsets], side="right"
        )
        texts = (
            decoder.options.field_delimiter.join(self.get_record_fields(record_offset))
            for record_offset in record_offsets.tolist()
        )
        return [
            RecordOrigin(decoder.source_name, line, text.removesuffix(b"\r"))
            for line, text in zip(lines.tolist(), texts, strict=True)
        ]

    def _create_dead_letters(
        self, column_errors: list[tuple[Field, NDArray[np.uint8], NDArray[np.bool_]]]
    ) -> Iterator[DeadLetter]:
        messages = {
            record_offset: self._describe_field_count_error(record_offset)
            for record_offset in self.wrong_field_count_offsets.tolist()
        }
        for field, states, invalid_mask in column_errors:
            fields = self._get_column_fields(field.name, self.record_offsets)
            for row in np.flatnonzero(invalid_mask).tolist():
                text = self._get_field_text(*fields.get_span(row))
                messages[int(self.record_offsets[row])] = _describe_value_error(field, text, states[row])
        record_offsets = sorted(messages)
        origins = self._build_record_origins(np.array(record_offsets, np.uint32))
        for record_offset, origin in zip(record_offsets, origins, strict=True):
            yield DeadLetter("malformed", origin, messages[record_offset])

    def _get_field_text(self, start: int, stop: int) -> bytes:
        return self._block.data[start:stop].tobytes().rstrip(b"\r")

    def _get_column_fields(self, name: str, record_offsets: NDArray[np.uint32]) -> ColumnFields:
        options, column_index = self._decoder.options, self._decoder.column_indices[name]
        strips_carriage_return = (
            column_index == self._decoder.field_count - 1 and options.tuple_delimiter == b"\n"
        )
        return ColumnFields(
            self._block.data,
            self.field_offsets,
            record_offsets,
            column_index,
            strips_carriage_return,
            options.quotes is Quotes.RFC4180,
        )

    def _parse_fields(self, field: Field, fields: ColumnFields) -> ParseResult:
        # With one column, an empty field is a blank line, so even a string needs the NULL literal.
        is_single_column = self._decoder.field_count == 1 and fields.strips_quotes
        exact_integers = self._decoder.options.exact_integers
        return fields.parse_values(
            field.type,
            nullable=field.nullable,
            allows_null_literal=is_single_column,
            exact_integers=exact_integers,
        )

    def _parse_and_validate_column(self, name: str, record_offsets: NDArray[np.uint32]) -> pa.Array:
        field, fields = self._decoder.declared_schema[name], self._get_column_fields(name, record_offsets)
        values, states = self._parse_fields(field, fields)
        if states is not None and (invalid_mask := _get_invalid_mask(field, states)).any():
            if not (field.nullable and self._decoder.options.on_error is OnError.NULL):
                row = int(invalid_mask.argmax())
                raise self._make_value_error(field, *fields.get_span(row), states[row])
            self._decoder.error_reporter.add("nulled_values", int(np.count_nonzero(invalid_mask)))
        return values

    def _make_value_error(self, field: Field, start: int, stop: int, state: int) -> NesError:
        text, location = self._get_field_text(start, stop), self.get_location(start)
        message = _describe_value_error(field, text, state) + self._get_format_hint(text, location)
        return NesError(Code.CannotFormatMalformedStringValue, message, location)

    def _get_format_hint(self, text: bytes, location: SourceLocation) -> str:
        if b"\r" in text:
            return CARRIAGE_RETURN_HINT
        for delimiter, literal in _OTHER_DELIMITERS.items():
            is_frequent = text.count(delimiter) >= max(1, len(self._decoder.declared_schema) - 1)
            if is_frequent and delimiter != self._decoder.options.field_delimiter:
                return f"; if {literal} separates fields, set {literal} AS INPUT_FORMATTER.FIELD_DELIMITER"
        return self._decoder.get_header_hint() if location.line == 1 else ""


def _describe_value_error(field: Field, text: bytes, state: int) -> str:
    if state != MALFORMED:
        reason = f"is NOT NULL, but its field is {'empty' if state == EMPTY else 'NULL'}"
    elif field.type is DataType.VARSIZED:
        value = format_value_for_error(text)
        reason = f"has text after its closing quote in {value}; double a quote that is text"
    else:
        reason = f"cannot hold {format_value_for_error(text)}, {describe_invalid_value(text, field.type)}"
    return f'column "{field.name}" {reason}'


def _get_invalid_mask(field: Field, states: NDArray[np.uint8]) -> NDArray[np.bool_]:
    invalid_mask: NDArray[np.bool_] = states == MALFORMED if field.nullable else states != VALID
    return invalid_mask


def _parse_column_name(field: bytes) -> str:
    """Returns the column name in a header `field`, without quotes or a `:TYPE:NULLABILITY` suffix."""
    name = field.decode(errors="replace").strip()
    if len(name) > 1 and name[0] == name[-1] == '"':
        name = name[1:-1].replace('""', '"')
    parts = name.rsplit(":", 2)
    return parts[0] if len(parts) == 3 and parts[1] in DataType.__members__ else name


def _find_column_index(name: str, header: list[str]) -> int | None:
    if name in header:
        return header.index(name)
    folded_names = [candidate.casefold() for candidate in header]
    return folded_names.index(name.casefold()) if name.casefold() in folded_names else None
