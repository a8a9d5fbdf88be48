"""The slow path of JSON input, which defines its rules and errors. It parses one record at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from nes_core.connectors.formats import InputFormat, OnError
from nes_core.errors import Code, NesError, SourceLocation, format_value_for_error
from nes_core.types import DataType, Field, Schema
from nes_worker.batch import DeadLetter, RecordOrigin
from nes_worker.formats.base import CARRIAGE_RETURN_HINT, DecodeErrorReporter
from nes_worker.formats.csv.fields import ColumnFields
from nes_worker.formats.exact_integers import describe_invalid_value

_MAX_KEY_VARIANTS = 4
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_MISSING = object()


@dataclass(frozen=True, slots=True)
class _NumberLiteral:
    """The unparsed text of a JSON number, which is parsed later as the type of its column."""

    text: str


_parse_json = json.JSONDecoder(
    parse_int=_NumberLiteral, parse_float=_NumberLiteral, parse_constant=_NumberLiteral
).decode


class KeyMatcher:
    """Matches JSON keys to columns case-insensitively, and records the case variants that occur."""

    def __init__(self, schema: Schema) -> None:
        self._column_names = frozenset(schema.names)
        self._columns_by_folded_name = {name.casefold(): name for name in reversed(schema.names)}
        self.key_variants: Mapping[str, tuple[str, ...]] = {name: (name,) for name in schema.names}
        """Maps each column name to its JSON keys, with the preferred key first.

        The mapping is copy-on-write, so it needs no lock.
        """

    def set_preferred_keys(self, first_line: bytes) -> None:
        """Sets each column's preferred key to the case variant in the JSON object `first_line`.

        The exact column name is preferred if it is a key of `first_line`, or if no variant is.
        """
        with suppress(json.JSONDecodeError):
            record = _parse_object(_decode_line(first_line))
            keys_by_column = {self._find_column(key): key for key in record}
            self.key_variants = {
                name: (name if name in record else keys_by_column.get(name, name),)
                for name in self.key_variants
            }

    def match_keys(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values of `record` by column name, and adds new keys to `key_variants`.

        If several keys match a column, the preferred key takes precedence, unless its value is null.
        """
        values: dict[str, Any] = {}
        for key, value in record.items():
            if name := self._find_column(key):
                key_variants = self.key_variants[name]
                if key not in key_variants and len(key_variants) < _MAX_KEY_VARIANTS:
                    self.key_variants = {**self.key_variants, name: (*key_variants, key)}
                if values.get(name) is None or (key == key_variants[0] and value is not None):
                    values[name] = value
        return values

    def _find_column(self, key: str) -> str | None:
        return key if key in self._column_names else self._columns_by_folded_name.get(key.casefold())


@dataclass(frozen=True)
class _RecordError:
    line: int
    code: Code
    message: str
    nullable: bool = False
    """Whether `ON_ERROR = NULL` may replace the value with NULL."""
    column: int = 0


class RecordParser:
    def __init__(
        self,
        schema: Schema,
        key_matcher: KeyMatcher,
        options: InputFormat,
        source_name: str,
        error_reporter: DecodeErrorReporter,
    ) -> None:
        self._schema = schema
        self._key_matcher = key_matcher
        self._on_error = options.on_error
        self._exact_integers = options.exact_integers
        self._source_name = source_name
        self._error_reporter = error_reporter

    def parse_lines(self, lines: Sequence[bytes], first_line: int) -> tuple[pa.RecordBatch, set[int]]:
        """Returns the rows parsed from `lines`, and the line numbers of the skipped records.

        `first_line` is the line number of `lines[0]`.
        """
        records, record_errors = {}, []
        for line_number, line in enumerate(lines, first_line):
            if text := _decode_line(line):
                try:
                    records[line_number] = self._key_matcher.match_keys(_parse_object(text))
                except json.JSONDecodeError as error:
                    excerpt = format_value_for_error(text, quoted=False)
                    message = f"{excerpt} is not a JSON object: {error.msg.removesuffix(' at')}"
                    message += _get_layout_hint(text, error.pos)
                    record_errors.append(
                        _RecordError(line_number, Code.CannotFormatSourceData, message, column=error.pos + 1)
                    )
        columns = {}
        for field in self._schema:
            values = {
                line_number: record.get(field.name, _MISSING) for line_number, record in records.items()
            }
            column = pa.array([_get_value_text(field.type, value) for value in values.values()], pa.binary())
            if not field.type.is_string:
                fields = ColumnFields.from_array(column)
                column = fields.parse_values(field.type, exact_integers=self._exact_integers).values
            columns[field.name] = column
            record_errors.extend(_find_column_errors(field, values, columns[field.name]))
        batch = pa.RecordBatch.from_pydict(columns)
        skipped_lines = self._apply_error_policy(record_errors)
        if skipped_lines:
            messages = {record_error.line: record_error.message for record_error in reversed(record_errors)}
            self._error_reporter.write_dead_letters(
                DeadLetter(
                    "malformed", self.create_record_origin(line, lines[line - first_line]), messages[line]
                )
                for line in sorted(skipped_lines)
            )
        is_kept = pa.array([line_number not in skipped_lines for line_number in records], pa.bool_())
        return batch.filter(is_kept), skipped_lines

    def create_record_origin(self, line_number: int, line: bytes) -> RecordOrigin:
        return RecordOrigin(self._source_name, line_number, line.removesuffix(b"\r"))

    def _apply_error_policy(self, record_errors: list[_RecordError]) -> set[int]:
        """Applies the ON_ERROR policy to `record_errors`, and returns the line numbers to skip.

        Raises `NesError` for the earliest error that the policy neither skips nor replaces with NULL.
        """
        if not record_errors:
            return set()
        if self._on_error is OnError.SKIP:
            skipped_lines = {record_error.line for record_error in record_errors}
            self._error_reporter.add("skipped_records", len(skipped_lines))
            return skipped_lines
        is_null_policy = self._on_error is OnError.NULL
        if fatal_errors := [error for error in record_errors if not (is_null_policy and error.nullable)]:
            first_error = min(fatal_errors, key=lambda error: error.line)
            location = SourceLocation(self._source_name, first_error.line, first_error.column)
            raise NesError(first_error.code, first_error.message, location)
        self._error_reporter.add("nulled_values", len(record_errors))
        return set()


def _decode_line(line: bytes) -> str:
    """Decodes `line` without trailing whitespace. Invalid UTF-8 bytes are preserved, as in CSV."""
    return line.rstrip(b" \t\r\n").decode(errors="surrogateescape")


def _parse_object(text: str) -> dict[str, Any]:
    try:
        record = _parse_json(text)
    except RecursionError:
        raise json.JSONDecodeError("Nested too deeply", text, 0) from None
    if not isinstance(record, dict):
        raise json.JSONDecodeError("Expecting one object on each line", text, 0)
    return record


def _get_layout_hint(text: str, error_offset: int) -> str:
    if "\r" in text[: error_offset + 1]:
        return CARRIAGE_RETURN_HINT
    if text.lstrip().startswith("[") or text.lstrip() == "{":
        return "; a JSON array or indented JSON must first be converted to one object on each line"
    return ""


def _get_value_text(data_type: DataType, value: Any) -> bytes | None:
    """Returns the JSON `value` as text to parse as `data_type`, or None if it is invalid for that type."""
    match value:
        case _NumberLiteral(text) if data_type.is_numeric:
            return text.encode()
        case bool() if data_type is DataType.BOOLEAN:
            return b"true" if value else b"false"
        case str() if data_type.is_string or (data_type.is_float and value in _NOT_FINITE):
            try:
                encoded = value.encode(errors="surrogateescape")
            except UnicodeEncodeError:
                return None
            return encoded if data_type is not DataType.CHAR or len(encoded) == 1 else None
    return None


def _find_column_errors(field: Field, values: Mapping[int, Any], column: pa.Array) -> Iterator[_RecordError]:
    subject = f'column "{field.name}"'
    for (line, value), valid in zip(values.items(), column.is_valid().to_pylist(), strict=True):
        if valid or (field.nullable and (value is None or value is _MISSING)):
            continue
        if value is _MISSING:
            yield _RecordError(line, Code.FieldNotFound, f"{subject} is NOT NULL, but its key is missing")
        else:
            number_text = value.text.encode() if isinstance(value, _NumberLiteral) else b""
            reason = (
                f"cannot hold {_describe_value(value)}, {describe_invalid_value(number_text, field.type)}"
            )
            message = f"{subject} {'is NOT NULL, but its value is null' if value is None else reason}"
            yield _RecordError(line, Code.CannotFormatMalformedStringValue, message, field.nullable)


def _describe_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    text = value.text if isinstance(value, _NumberLiteral) else json.dumps(value, ensure_ascii=False)
    return format_value_for_error(text, quoted=False)
