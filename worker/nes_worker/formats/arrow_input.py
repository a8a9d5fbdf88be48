"""Decodes input that arrives as Arrow batches. Columns are matched by name, and converted lazily."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_core.connectors.formats import InputFormat, OnError
from nes_core.connectors.protocols import BatchReader, Context, RecordBatchLike
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion, format_value_for_error
from nes_core.types import DataType, Field, Schema
from nes_worker.arrow import Mask, get_values
from nes_worker.batch import Batch, DeadLetter, LazyBatch, RecordOrigin, SelectedBatch, take_values
from nes_worker.formats.arrow_encodings import VIEW_TYPES, decode_array, get_value_type
from nes_worker.formats.base import DecodeErrorReporter, DecodeTask
from nes_worker.formats.exact_integers import describe_invalid_value
from nes_worker.formats.type_conversion import convert_array


def find_column_indices(declared_schema: Schema, input_schema: pa.Schema, source_name: str) -> dict[str, int]:
    """Returns the index in `input_schema` of each declared column, by exact or else case-insensitive name."""
    names, column_indices = input_schema.names, {}
    folded_names = [name.casefold() for name in names]
    for name in declared_schema.names:
        candidates, key = (names, name) if name in names else (folded_names, name.casefold())
        if key not in candidates:
            message = f'there is no column "{name}"{format_suggestion(name, names)}'
            raise NesError(Code.FieldNotFound, message, SourceLocation(source_name))
        if candidates.count(key) > 1:
            message = f'several columns could be "{name}"; quote the one that is meant'
            raise NesError(Code.FieldAlreadyExists, message, SourceLocation(source_name))
        column_indices[name] = candidates.index(key)
        if pa.types.is_nested(value_type := get_value_type(input_schema.field(column_indices[name]).type)):
            message = (
                f'column "{name}" holds {value_type}, which cannot be read as {declared_schema[name].type}'
            )
            raise NesError(Code.DifferentFieldTypeExpected, message, SourceLocation(source_name))
    return column_indices


def find_required_indices(context: Context, input_schema: pa.Schema, source_name: str) -> list[int]:
    """Returns the indices in `input_schema` of the columns that the query decodes."""
    required = None if context.input_format.on_error is OnError.SKIP else context.required_columns
    indices = find_column_indices(context.schema, input_schema, source_name)
    return sorted({index for name, index in indices.items() if required is None or name in required})


class ArrowTaskReader:
    def __init__(
        self,
        reader: BatchReader,
        schema: Schema,
        options: InputFormat,
        source_name: str,
        error_reporter: DecodeErrorReporter,
    ) -> None:
        self.declared_schema = schema
        self.on_error = options.on_error
        self.exact_integers = options.exact_integers
        self.source_name = source_name
        self.error_reporter = error_reporter
        self._reader = reader
        self._input_schema: pa.Schema | None = None
        self._column_indices: dict[str, int] = {}
        self._read_row_count = 0

    def read_task(self, size: int) -> DecodeTask | None:
        if (batch := self._reader.read_batch(size)) is None:
            return None
        if (input_schema := batch.schema) is not self._input_schema:
            self._column_indices = find_column_indices(self.declared_schema, input_schema, self.source_name)
            self._input_schema = input_schema
        self.error_reporter.add("bytes_in", batch.nbytes)
        converted = _ConvertedBatch(self, batch, self._column_indices, self._read_row_count)
        self._read_row_count += batch.num_rows
        return converted.skip_malformed_rows if self.on_error is OnError.SKIP else lambda: converted

    def snapshot_state(self) -> int:
        return self._read_row_count

    def restore_state(self, state: int) -> None:
        self._read_row_count = state


class _ConvertedBatch(LazyBatch):
    def __init__(
        self,
        task_reader: ArrowTaskReader,
        batch: RecordBatchLike,
        column_indices: dict[str, int],
        row_offset: int,
    ) -> None:
        super().__init__(batch.num_rows)
        self._task_reader = task_reader
        self._batch = batch
        self._column_indices = column_indices
        self._row_offset = row_offset

    def compute_column(self, name: str) -> pa.Array:
        return self._convert_and_validate_column(name, None)

    def compute_column_at(self, name: str, indices: NDArray[np.int64]) -> pa.Array:
        return self._convert_and_validate_column(name, indices)

    def get_record_origins(self, indices: NDArray[np.int64]) -> list[RecordOrigin]:
        return [
            RecordOrigin(self._task_reader.source_name, self._row_offset + int(row) + 1) for row in indices
        ]

    def skip_malformed_rows(self) -> Batch:
        """Returns the valid rows. Rows with an invalid value are counted and written as dead letters.

        All columns are converted, so that the skipped rows do not depend on the query's projection.
        """
        is_malformed = np.zeros(self.num_rows, np.bool_)
        for field in self._task_reader.declared_schema:
            array = self._get_input_column(field.name)
            self.cached_columns[field.name], invalid_mask = self._convert_column(array, field)
            if invalid_mask is not None and len(rows := np.flatnonzero(invalid_mask & ~is_malformed)):
                self._task_reader.error_reporter.add("skipped_records", len(rows))
                self._task_reader.error_reporter.write_dead_letters(self._create_dead_letters(field, rows))
                is_malformed |= invalid_mask
        return SelectedBatch(self, np.flatnonzero(~is_malformed)) if is_malformed.any() else self

    def _get_input_column(self, name: str) -> pa.Array:
        return self._batch.column(self._column_indices[name])

    def _convert_and_validate_column(self, name: str, indices: NDArray[np.int64] | None) -> pa.Array:
        field, array = self._task_reader.declared_schema[name], self._get_input_column(name)
        # Arrow's `take` accepts neither run-end encoding nor views.
        if indices is not None and pa.types.is_run_end_encoded(array.type):
            array = decode_array(array)
        elif indices is not None and array.type in VIEW_TYPES:
            array = array.cast(pa.binary())
        values, invalid_mask = self._convert_column(
            array if indices is None else take_values(array, indices), field
        )
        if invalid_mask is not None and invalid_mask.any():
            if not (field.nullable and self._task_reader.on_error is OnError.NULL):
                first_invalid = int(invalid_mask.argmax())
                row = first_invalid if indices is None else int(indices[first_invalid])
                message = f"in row {self._row_offset + row + 1}, {self._describe_value_error(field, row)}"
                location = SourceLocation(self._task_reader.source_name)
                raise NesError(Code.CannotFormatMalformedStringValue, message, location)
            self._task_reader.error_reporter.add("nulled_values", int(np.count_nonzero(invalid_mask)))
        return values

    def _create_dead_letters(self, field: Field, rows: NDArray[np.int64]) -> Iterator[DeadLetter]:
        for row, origin in zip(rows, self.get_record_origins(rows), strict=True):
            yield DeadLetter("malformed", origin, self._describe_value_error(field, int(row)))

    def _describe_value_error(self, field: Field, row: int) -> str:
        single_value = self._get_input_column(field.name).slice(row, 1)
        text = convert_array(single_value, DataType.VARSIZED).values[0].as_py()
        if text is None:
            return f'column "{field.name}" is NOT NULL, but its value is NULL'
        value = format_value_for_error(text)
        return f'column "{field.name}" cannot hold {value}, {describe_invalid_value(text, field.type)}'

    def _convert_column(self, array: pa.Array, field: Field) -> tuple[pa.Array, Mask | None]:
        """Returns `array` converted to `field.type`, and a mask of the values that are invalid for `field`.

        A mask of None means that all values are valid.
        """
        values, invalid_mask = convert_array(
            array, field.type, exact_integers=self._task_reader.exact_integers
        )
        if values.null_count and not field.nullable:
            return values, get_values(values.is_null())
        return values, invalid_mask
