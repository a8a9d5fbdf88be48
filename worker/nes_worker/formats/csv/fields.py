"""Parses one column of text fields into typed values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nes_core.types import DataType
from nes_worker.arrow import (
    NUMPY_TYPES,
    NumpyArray,
    get_string_buffers,
    get_values,
    make_string_array,
    to_arrow,
)
from nes_worker.formats.base import PADDING
from nes_worker.formats.exact_integers import find_rounded_integers
from nes_worker.kernels.field_parsing import parse_booleans, parse_strings
from nes_worker.kernels.field_spans import EMPTY, MALFORMED, NEEDS_SLOW_PATH, VALID
from nes_worker.kernels.number_parsing import parse_floats, parse_integers

_FLOAT_PATTERN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_FLOAT32 = np.finfo(np.float32)
_FLOAT32_TRUNCATED_BITS = (1 << 29) - 1
"""The mask of the FLOAT64 mantissa bits that FLOAT32 does not have."""


class ParseResult(NamedTuple):
    values: pa.Array
    """The parsed values, with NULL for each empty, NULL or malformed field."""
    states: NDArray[np.uint8] | None
    """The state of each field, as defined in `kernels.field_spans`, or None if all fields are valid."""


# Not frozen: an instance is created for each column of each block, and frozen dataclasses construct slower.
@dataclass(slots=True)
class ColumnFields:
    """The byte ranges of one column's fields, as `kernels.csv_index.index_fields` computes them."""

    data: NDArray[np.uint8]
    field_offsets: NDArray[np.uint32]
    record_offsets: NDArray[np.uint32]
    column_index: int
    strips_carriage_return: bool
    """Whether a trailing carriage return is part of the line terminator, and is excluded from the field."""
    strips_quotes: bool
    """Whether enclosing double quotes are removed from a field, instead of being part of its value."""

    @staticmethod
    def from_array(text: pa.Array) -> ColumnFields:
        """Returns the values of the binary array `text` as fields. NULL becomes an empty field."""
        offsets, data = get_string_buffers(pc.binary_join_element_wise(text.fill_null(b""), b"", b" "))
        field_offsets = (offsets + (PADDING - 1)).astype(np.uint32)
        return ColumnFields(
            np.pad(data, PADDING), field_offsets, np.arange(len(text), dtype=np.uint32), 0, False, False
        )

    def get_span(self, row: int) -> tuple[int, int]:
        index = self.record_offsets[row] + self.column_index
        return int(self.field_offsets[index]) + 1, int(self.field_offsets[index + 1])

    def parse_values(
        self,
        data_type: DataType,
        *,
        nullable: bool = True,
        allows_null_literal: bool = False,
        exact_integers: bool = False,
    ) -> ParseResult:
        """Parses each field as `data_type`, and returns the values and the field states.

        For VARSIZED, an empty field is NULL only if `nullable` is true, and the unquoted text `NULL` only if
        `allows_null_literal` is also true. With `exact_integers`, an integer that a float type would round is
        malformed.
        """
        row_count = len(self.record_offsets)
        states = np.zeros(row_count, np.uint8)
        values: NumpyArray
        if data_type.is_string:
            is_char = data_type is DataType.CHAR
            return self._parse_strings(
                states,
                is_char=is_char,
                trims_whitespace=is_char,
                nullable=nullable,
                allows_null_literal=allows_null_literal,
            )
        if data_type is DataType.BOOLEAN:
            values = np.empty(row_count, np.bool_)
            null_count = parse_booleans(*self._get_kernel_arguments(), values, states)
        elif data_type.is_integer:
            values = np.empty(row_count, np.int64)
            null_count = parse_integers(
                *self._get_kernel_arguments(), *_MAX_MAGNITUDES[data_type], values, states
            )
            dtype = NUMPY_TYPES[data_type]
            values = values.view(dtype) if data_type.bit_width == 64 else values.astype(dtype)
        else:
            assert data_type.is_float, data_type
            values, null_count = self._parse_floats(data_type, states)
            if exact_integers:
                states[rounded := find_rounded_integers(values, self._get_number_text)] = MALFORMED
                null_count += len(rounded)
        if null_count:
            return ParseResult(to_arrow(values, states == VALID), states)
        return ParseResult(to_arrow(values), None)

    def _get_kernel_arguments(self) -> tuple[Any, Any, Any, int, bool, bool]:
        return (
            self.data,
            self.field_offsets,
            self.record_offsets,
            self.column_index,
            self.strips_carriage_return,
            self.strips_quotes,
        )

    def _parse_strings(
        self,
        states: NDArray[np.uint8],
        *,
        is_char: bool,
        trims_whitespace: bool,
        nullable: bool,
        allows_null_literal: bool,
    ) -> ParseResult:
        offsets, string_data = np.empty(len(states) + 1, np.int32), np.empty(len(self.data), np.uint8)
        parses_null_literal = is_char or (allows_null_literal and nullable)
        null_count = parse_strings(
            *self._get_kernel_arguments(), trims_whitespace, parses_null_literal, offsets, string_data, states
        )
        string_data.resize(offsets[-1], refcheck=False)
        if is_char:
            states[(np.diff(offsets) != 1) & (states == VALID)] = MALFORMED
        elif null_count and not nullable:
            states[states == EMPTY] = VALID
        if (null_count or is_char) and states.any():
            return ParseResult(make_string_array(offsets, string_data, states == VALID), states)
        return ParseResult(make_string_array(offsets, string_data), None)

    def _parse_floats(self, data_type: DataType, states: NDArray[np.uint8]) -> tuple[NumpyArray, int]:
        values: NumpyArray = np.empty(len(states), np.float64)
        null_count = parse_floats(*self._get_kernel_arguments(), values, states)
        if data_type is DataType.FLOAT32:
            if (is_at_risk := _find_double_rounding_risks(values)).any():
                values[is_at_risk] = 0
                states[is_at_risk & (states == VALID)], null_count = NEEDS_SLOW_PATH, 1
            values = values.astype(np.float32)
        if null_count and len(rows := np.flatnonzero(states == NEEDS_SLOW_PATH)):
            slow_path_fields = replace(self, record_offsets=self.record_offsets[rows])
            values[rows], valid = slow_path_fields._parse_floats_with_arrow(data_type)
            states[rows] = np.where(valid, VALID, MALFORMED)
            null_count = int(np.count_nonzero(states))
        return values, null_count

    def _get_trimmed_text(self) -> pa.Array:
        states = np.zeros(len(self.record_offsets), np.uint8)
        parsed = self._parse_strings(
            states, is_char=False, trims_whitespace=True, nullable=True, allows_null_literal=False
        )
        return parsed.values.fill_null(b"").view(pa.string())

    def _get_number_text(self, rows: NDArray[np.intp]) -> pa.Array:
        """Returns the trimmed text of the fields at `rows`, with hexadecimal INT64 values in decimal."""
        fields = replace(self, record_offsets=self.record_offsets[rows])
        integers = fields.parse_values(DataType.INT64).values.cast(pa.string())
        return pc.coalesce(integers, pc.ascii_trim_whitespace(fields._get_trimmed_text()))

    def _parse_floats_with_arrow(self, data_type: DataType) -> tuple[NumpyArray, NDArray[np.bool_]]:
        text = self._get_trimmed_text()
        arrow_type = pa.from_numpy_dtype(NUMPY_TYPES[data_type])
        try:
            values, valid = get_values(text.cast(arrow_type)), np.ones(len(text), np.bool_)
        except (pa.ArrowInvalid, UnicodeDecodeError):
            # Arrow's cast stops at the first invalid value, so replace all invalid values with NULL first.
            text = pc.ascii_trim(text, " \t\r\n")
            is_float_literal = pc.match_substring_regex(text.view(pa.binary()), _FLOAT_PATTERN)
            integers = self.parse_values(DataType.INT64).values.cast(arrow_type, safe=False)
            numbers = pc.coalesce(pc.if_else(is_float_literal, text, None).cast(arrow_type), integers)
            values, valid = get_values(numbers), get_values(numbers.is_valid())
        if (is_infinite := np.isinf(values)).any():
            is_infinity_literal = pc.match_substring(text.view(pa.binary()), "inf", ignore_case=True)
            valid &= ~is_infinite | get_values(is_infinity_literal)
        return values, valid


def _find_double_rounding_risks(doubles: NumpyArray) -> NDArray[np.bool_]:
    """Returns a mask of the `doubles` whose cast to FLOAT32 may differ from parsing their text as FLOAT32.

    Double rounding is correct within FLOAT32's normal range, except for a tie between two FLOAT32 values.
    """
    magnitudes = np.abs(doubles)
    is_subnormal = (magnitudes < _FLOAT32.smallest_normal) & (magnitudes > 0)
    is_tie = doubles.view(np.int64) & _FLOAT32_TRUNCATED_BITS == 1 << 28
    is_at_risk: NDArray[np.bool_] = (magnitudes > _FLOAT32.max) | is_subnormal | is_tie
    return is_at_risk


def _wrap_to_int64(magnitude: int) -> int:
    return magnitude - (1 << 64) if magnitude >= 1 << 63 else magnitude


_MAX_MAGNITUDES = {
    data_type: (_wrap_to_int64(-data_type.value_range[0]), _wrap_to_int64(data_type.value_range[1]))
    for data_type in DataType
    if data_type.is_integer
}
