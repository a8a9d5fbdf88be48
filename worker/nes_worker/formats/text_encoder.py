"""Encodes batches as CSV or JSON Lines. This module builds a template, and one kernel formats the rows."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nes_core.connectors.formats import Format, Header, OutputFormat
from nes_core.types import DataType, Field, Schema
from nes_worker.arrow import get_string_buffers, get_validity, get_values, make_string_array
from nes_worker.batch import Batch, find_true_indices
from nes_worker.formats.utf8 import is_utf8
from nes_worker.kernels import text_formatting

_MAX_NUMBER_WIDTH = 40
"""An upper bound in bytes for a sign, 20 digits, a decimal point and 17 decimal places."""
_MAX_FIXED_FLOAT_WIDTH = 330
_CSV_NOT_FINITE = (b"nan", b"inf", b"-inf")
# JSON has no non-finite numbers. Protocol Buffers, Jackson and Spark write them as these strings.
_JSON_NOT_FINITE = (b'"NaN"', b'"Infinity"', b'"-Infinity"')
_JSON_ESCAPES = {byte: json.dumps(chr(byte))[1:-1].encode() for byte in (*range(32), *b'"\\')}


@dataclass(frozen=True)
class _ColumnFormat:
    field: Field
    prefix: bytes
    string_style: int
    ambiguous_pattern: str = ""
    """A regex for the strings that need quotes to avoid being read back as NULL or trimmed.

    An empty pattern disables the check.
    """

    @property
    def style(self) -> int:
        data_type = self.field.type
        if data_type.is_integer:
            return text_formatting.SIGNED if data_type.is_signed else text_formatting.UNSIGNED
        if data_type.is_float:
            return text_formatting.FLOAT32 if data_type is DataType.FLOAT32 else text_formatting.FLOAT64
        if data_type.is_string:
            return self.string_style
        assert data_type is DataType.BOOLEAN, data_type
        return text_formatting.BOOLEAN


class _RowTemplate:
    """The constant input of the formatting kernel: column styles, literals and escape sequences."""

    def __init__(
        self,
        columns: Sequence[_ColumnFormat],
        row_end: bytes = b"",
        null: bytes = b"",
        not_finite: Sequence[bytes] = _CSV_NOT_FINITE,
        escapes: Mapping[int, bytes] | None = None,
        decimals: int | None = None,
    ) -> None:
        prefixes = [column.prefix for column in columns]
        literals = [null, b"false", b"true", *not_finite, row_end, *prefixes]
        self._columns = columns
        self._styles = np.array([column.style for column in columns], np.uint8)
        self._literal_data = np.frombuffer(b"".join(literals), np.uint8)
        self._literal_offsets = np.array([0, *accumulate(map(len, literals))], np.int64)
        self._escapes = np.zeros(256, np.int64)
        for byte, escape_sequence in (escapes or {}).items():
            self._escapes[byte] = int.from_bytes(escape_sequence, "little") | len(escape_sequence) << 56
        self._special_bytes = np.resize(np.flatnonzero(self._escapes[32:]) + 32, 3).astype(np.uint8)
        self._decimals = decimals or 0
        self._max_row_width = (
            sum(map(len, prefixes)) + len(columns) * max(_MAX_NUMBER_WIDTH, len(null)) + len(row_end)
        )
        self._max_escape_length = max(map(len, (escapes or {}).values()), default=1)

    def format_rows(self, arrays: Sequence[pa.Array]) -> tuple[pa.Buffer, NDArray[np.int64]]:
        """Returns the text of the columns `arrays`, and the row start offsets plus the end offset."""
        row_count = len(arrays[0])
        value_matrix, text = self._pack_columns(arrays)
        capacity = (
            row_count * (self._max_row_width + self._compute_extra_width(arrays))
            + len(text) * self._max_escape_length
        )
        # Over-allocating is cheap: Arrow's pool reuses memory, and untouched pages are never committed.
        output = pa.allocate_buffer(capacity + text_formatting.PADDING_BYTES, resizable=True)
        offsets = np.zeros(row_count + 1, np.int64)
        text_formatting.format_rows(
            self._styles,
            value_matrix,
            self._compute_value_states(arrays),
            text,
            self._literal_offsets,
            self._escapes,
            self._special_bytes,
            self._decimals,
            np.frombuffer(output, np.uint8),
            offsets[1:],
        )
        return output.slice(0, offsets[-1]), offsets

    def _pack_columns(self, arrays: Sequence[pa.Array]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """Returns `arrays` packed into one int64 matrix and one byte buffer, as the kernel requires.

        The matrix contains numbers and string offsets. The buffer contains the literals and the string data.
        """
        shape = len(arrays), len(arrays[0]) + 1
        value_matrix = np.ndarray(shape, np.int64, pa.allocate_buffer(8 * shape[0] * shape[1]))
        buffers, size = [self._literal_data], len(self._literal_data)
        for column, array, target in zip(self._columns, arrays, value_matrix, strict=True):
            if column.field.type.is_string:
                offsets, data = get_string_buffers(array)
                np.add(offsets, size - int(offsets[0]), out=target, dtype=np.int64)
                buffers.append(data[offsets[0] : offsets[-1]])
                size += len(buffers[-1])
            else:
                values = get_values(array)
                target[:-1] = values.view(f"i{values.itemsize}") if column.field.type.is_float else values
        return value_matrix, np.concatenate([*buffers, np.zeros(text_formatting.PADDING_BYTES, np.uint8)])

    def _compute_value_states(self, arrays: Sequence[pa.Array]) -> NDArray[np.uint8]:
        states = np.full((len(arrays), len(arrays[0])), text_formatting.PRESENT, np.uint8)
        for column, array, target in zip(self._columns, arrays, states, strict=True):
            if (valid := get_validity(array)) is not None:
                np.multiply(~valid, np.uint8(text_formatting.IS_NULL), out=target)
            if column.ambiguous_pattern:
                matches = pc.match_substring_regex(array.view(pa.string()), column.ambiguous_pattern)
                target[find_true_indices(matches)] = text_formatting.AMBIGUOUS
        return states.reshape(-1)

    def _compute_extra_width(self, arrays: Sequence[pa.Array]) -> int:
        """Returns the additional output bytes per row for the float columns in `arrays` that exceed 1e19.

        Only fixed-point notation needs these bytes, because it has no exponent.
        """
        if not self._decimals:
            return 0
        floats = (get_values(array) for array in arrays if pa.types.is_floating(array.type))
        return sum(_MAX_FIXED_FLOAT_WIDTH for values in floats if (np.abs(values) > 1e19).any())


class TextEncoder:
    """Encodes batches of `schema` as CSV or JSON Lines. It is thread-safe."""

    def __init__(
        self, schema: Schema, format: Format, options: OutputFormat, *, quote_chars: bool = True
    ) -> None:
        self._column_names = schema.names
        self._json_string_columns = [
            field.name for field in schema if field.type.is_string and format is Format.JSON
        ]
        if format is Format.JSON:
            self._template = _create_json_template(schema, options)
        else:
            self._template = _create_csv_template(schema, options, quote_chars)
        self.header = _format_header(schema, format, options)
        """The header line of a file, or empty bytes if there is none."""

    def encode(self, batch: Batch) -> memoryview:
        text, _ = self.encode_with_offsets(batch)
        return memoryview(text).cast("B") if len(text) else memoryview(b"")

    def encode_with_offsets(self, batch: Batch) -> tuple[pa.Buffer, NDArray[np.int64]]:
        """Returns the text of `batch`, and each row's start offset followed by the end offset."""
        text, offsets = self._template.format_rows([batch.column(name) for name in self._column_names])
        if all(is_utf8(batch.column(name)) for name in self._json_string_columns):
            return text, offsets
        return _escape_invalid_utf8(text)


def _escape_invalid_utf8(json_lines: pa.Buffer) -> tuple[pa.Buffer, NDArray[np.int64]]:
    """Returns `json_lines` with invalid UTF-8 escaped, and the new row offsets.

    Each invalid byte becomes a surrogate from U+DC80 to U+DCFF, which the JSON decoder converts back.
    """
    escaped = json_lines.to_pybytes().decode(errors="surrogateescape").encode(errors="backslashreplace")
    line_ends = np.flatnonzero(np.frombuffer(escaped, np.uint8) == ord("\n")) + 1
    return pa.py_buffer(escaped), np.append(0, line_ends)


def format_as_text(array: pa.Array, data_type: DataType) -> pa.Array:
    """Returns each value of `array` as unquoted CSV text for `data_type`. NULLs are preserved."""
    if data_type.is_string:
        return array
    text, offsets = _get_value_template(data_type).format_rows([array])
    return make_string_array(offsets.astype(np.int32), np.frombuffer(text, np.uint8), get_validity(array))


def _format_typed_header(schema: Schema) -> bytes:
    """Returns NebulaStream's `name:TYPE:NULLABILITY` header line for `schema`, for any text format."""
    nullability = {True: "IS_NULLABLE", False: "NOT_NULLABLE"}
    columns = (f"{field.name}:{field.type}:{nullability[field.nullable]}" for field in schema)
    return ",".join(columns).encode() + b"\n"


@cache
def _get_value_template(data_type: DataType) -> _RowTemplate:
    return _RowTemplate([_ColumnFormat(Field("", data_type), b"", text_formatting.RAW)])


def _create_json_template(schema: Schema, options: OutputFormat) -> _RowTemplate:
    columns = [
        _ColumnFormat(
            field,
            f"{',' if index else '{'}{json.dumps(field.name, ensure_ascii=False)}:".encode(),
            text_formatting.QUOTED,
        )
        for index, field in enumerate(schema)
    ]
    return _RowTemplate(columns, b"}\n", b"null", _JSON_NOT_FINITE, _JSON_ESCAPES, options.float_decimals)


def _create_csv_template(schema: Schema, options: OutputFormat, quote_chars: bool) -> _RowTemplate:
    is_single_column = len(schema) == 1
    # With one column, an empty field would be a blank line, which readers skip.
    null = options.null_text or ("NULL" if is_single_column else "")
    columns = []
    for index, field in enumerate(schema):
        style = _choose_csv_quoting(field.type, options.quote_strings, quote_chars)
        alternatives = [re.escape(null)] if null else []
        if is_single_column or field.type is DataType.CHAR:
            alternatives.append(r"\s*(?i:NULL)?\s*")
        needs_pattern = field.type.is_string and style == text_formatting.QUOTED_IF_NEEDED and alternatives
        pattern = f"^(?:{'|'.join(alternatives)})$" if needs_pattern else ""
        columns.append(_ColumnFormat(field, options.field_delimiter if index else b"", style, pattern))
    escapes = {
        byte: bytes([byte]) for byte in (*b"\r\n", options.field_delimiter[0], options.tuple_delimiter[0])
    }
    escapes[ord('"')] = b'""'
    return _RowTemplate(
        columns, options.tuple_delimiter, null.encode(), _CSV_NOT_FINITE, escapes, options.float_decimals
    )


def _choose_csv_quoting(data_type: DataType, quote_strings: bool | None, quote_chars: bool) -> int:
    if quote_strings is False or (data_type is DataType.CHAR and not quote_chars):
        return text_formatting.RAW
    return (
        text_formatting.QUOTED
        if quote_strings and data_type is DataType.VARSIZED
        else text_formatting.QUOTED_IF_NEEDED
    )


def _format_header(schema: Schema, format: Format, options: OutputFormat) -> bytes:
    if options.header is Header.TYPED:
        return _format_typed_header(schema)
    if options.header is Header.NONE or format is Format.JSON:
        return b""
    header_schema = Schema.from_fields(Field(name, DataType.VARSIZED) for name in schema.names)
    header_options = OutputFormat(
        field_delimiter=options.field_delimiter, tuple_delimiter=options.tuple_delimiter
    )
    names = [pa.array([name], pa.binary()) for name in schema.names]
    text, _ = _create_csv_template(header_schema, header_options, quote_chars=True).format_rows(names)
    return bytes(text)
