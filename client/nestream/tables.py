"""In-memory sources over Python data: bounded tables, and streams of batches."""

from __future__ import annotations

import itertools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from numbers import Number
from pathlib import Path
from typing import Any

import pyarrow as pa

from nes_coordinator.binder.schema_inference import infer_type_from_arrow
from nes_core.connectors import memory
from nes_core.connectors.formats import EXACT_INTEGERS_KEY
from nes_core.connectors.protocols import BatchReader, Context, RecordBatchLike
from nes_core.errors import Code, NesError
from nes_core.plan import ConnectorConfig
from nes_core.types import DataType, Field, Schema
from nes_worker.arrow import get_values, to_arrow_schema
from nes_worker.connectors.memory import IteratorReader, TableReader, register_table
from nes_worker.formats.arrow_encodings import decode_column, get_value_type
from nes_worker.formats.arrow_input import find_column_indices, find_required_indices
from nes_worker.formats.type_conversion import convert_array
from nes_worker.kernels.window_assignment import find_min_max
from nestream.times import (
    get_native_column_name,
    get_units_per_millisecond,
    to_native_unit_values,
)

_SCAN_ROW_COUNT = 1 << 15
"""The row count of each range whose minimum and maximum time `compute_max_out_of_orderness` reads."""
_MIXED_OBJECT_TYPE = pa.opaque(pa.null(), "objects of several types", "Python")
"""The placeholder type of a pandas column that cannot be converted to Arrow."""


class InMemorySource(ABC):
    """Python data that is registered as a source.

    `schema` includes columns of unsupported types, so that a query which reads one fails with a specific
    error.
    """

    def __init__(
        self, name: str, input_schema: pa.Schema, *, streamed: bool, exact_integers: bool = False
    ) -> None:
        if not input_schema.names:
            raise NesError(Code.CannotInferSchema, f'"{name}" has no columns')
        if duplicate_names := [
            column for column in input_schema.names if len(input_schema.get_all_field_indices(column)) > 1
        ]:
            raise NesError(
                Code.FieldAlreadyExists, f'"{name}" has several columns named "{duplicate_names[0]}"'
            )
        self.name = name
        self.arrow_schema = input_schema
        self.unsupported_columns = [
            field.name for field in input_schema if not _is_supported_type(field.type)
        ]
        self.schema = Schema.from_fields(
            Field(field.name, DataType.VARSIZED)
            if field.name in self.unsupported_columns
            else Field(field.name, infer_type_from_arrow(field.type), field.nullable)
            for field in input_schema
        )
        self.submillisecond_columns = [
            field.name for field in input_schema if get_units_per_millisecond(field.type) > 1
        ]
        native_unit_fields = (
            Field(get_native_column_name(name), DataType.INT64, self.schema[name].nullable)
            for name in self.submillisecond_columns
        )
        self.physical_schema = Schema((*self.schema, *native_unit_fields))
        """The columns that a reader returns: `schema`, followed by the native columns."""
        options = {
            "SOURCE.TABLE_ID": register_table(self),
            "SOURCE.STREAMED": str(streamed),
            EXACT_INTEGERS_KEY: str(exact_integers),
        }
        self.config = ConnectorConfig(memory.CONNECTOR_NAME, options)
        self.iterator_error: BaseException | None = None
        """The exception that the iterator of a `BatchStream` has raised, or None if it has not failed."""

    @abstractmethod
    def open_reader(self, context: Context) -> BatchReader: ...

    def can_have_submillisecond_values(self, column: str) -> bool:
        """Returns whether `column`, one of `submillisecond_columns`, may have fractional milliseconds."""
        return True

    def _to_physical_table(self, table: pa.Table) -> pa.Table:
        for index, name in enumerate(table.column_names):
            if name in self.unsupported_columns:
                table = table.set_column(index, name, pa.nulls(table.num_rows))
        for name in self.submillisecond_columns:
            table = table.append_column(
                get_native_column_name(name), to_native_unit_values(decode_column(table[name]))
            )
        return table


class BoundedTable(InMemorySource):
    def __init__(self, name: str, table: pa.Table) -> None:
        super().__init__(name, table.schema, streamed=False)
        self._table = self._to_physical_table(table)
        self._out_of_orderness_by_column: dict[str, int] = {}

    def open_reader(self, context: Context) -> BatchReader:
        return TableReader(self._table, find_required_indices(context, self._table.schema, self.name))

    def can_have_submillisecond_values(self, column: str) -> bool:
        scale = get_units_per_millisecond(self.arrow_schema.field(column).type)
        native_values = self._table.select([get_native_column_name(column)])
        return any(
            (get_values(batch.column(0).drop_null()) % scale).any()
            for batch in _split_into_batches(native_values)
        )

    def compute_max_out_of_orderness(self, column: str) -> int:
        """Returns an upper bound, in milliseconds, on how far a time in `column` lags any earlier row."""
        if column not in self._out_of_orderness_by_column:
            max_time = max_lag = 0
            for batch in _split_into_batches(self._table.select([column])):
                times = get_values(convert_array(batch.column(0), DataType.INT64).values)
                for start in range(0, len(times), _SCAN_ROW_COUNT):
                    range_minimum, range_maximum = find_min_max(times[start : start + _SCAN_ROW_COUNT])
                    max_time = max(max_time, range_maximum)
                    max_lag = max(max_lag, max_time - max(range_minimum, 0))
            self._out_of_orderness_by_column[column] = max_lag
        return self._out_of_orderness_by_column[column]

    def write_parquet(self, path: Path) -> None:
        import pyarrow.parquet as pq

        schema = to_arrow_schema(self.physical_schema)
        with pq.ParquetWriter(path, schema) as writer:
            for batch in _split_into_batches(self._table):
                columns = []
                for index, field in enumerate(self.physical_schema):
                    values, invalid_mask = convert_array(batch.column(index), field.type)
                    if invalid_mask is not None and invalid_mask.any():
                        message = f'the column "{field.name}" of "{self.name}" does not fit {field.type}'
                        raise NesError(Code.CannotFormatMalformedStringValue, message)
                    columns.append(values)
                writer.write_batch(pa.record_batch(columns, schema=schema))


class BatchStream(InMemorySource):
    """A source that reads the tables of the iterator `items`.

    Only one query may open it, because a second query would silently miss the rows already consumed.
    """

    def __init__(self, name: str, items: Iterator[Any], schema: pa.Schema | None) -> None:
        self.name, self._items, self._peeked_tables = name, items, []
        self._open_lock = threading.Lock()
        if schema is None:
            if (first := self._read_next_table()) is None:
                raise NesError(Code.CannotInferSchema, f'"{name}" yielded no batch; pass its schema')
            self._peeked_tables, schema = [first], first.schema
        super().__init__(name, schema, streamed=True, exact_integers=bool(self._peeked_tables))

    def open_reader(self, context: Context) -> BatchReader:
        if not self._open_lock.acquire(blocking=False):
            message = f'"{self.name}" is a stream, which can be read only once; register a new one'
            raise NesError(Code.CannotOpenSource, message)
        return IteratorReader(self._iter_batches())

    def _iter_batches(self) -> Generator[RecordBatchLike]:
        try:
            for table in itertools.chain(self._peeked_tables, iter(self._read_next_table, None)):
                yield from _split_into_batches(self._to_physical_table(self._cast_temporal_columns(table)))
        finally:
            self._peeked_tables = []
            if isinstance(self._items, Generator):
                self._items.close()

    def _cast_temporal_columns(self, table: pa.Table) -> pa.Table:
        """Returns `table` with its temporal columns cast to `arrow_schema`, since units may vary by batch."""
        declared_types = {field.name: get_value_type(field.type) for field in self.arrow_schema}
        temporal_fields = Schema.from_fields(
            field for field in self.schema if pa.types.is_temporal(declared_types[field.name])
        )
        for name, index in find_column_indices(temporal_fields, table.schema, self.name).items():
            if (column := _cast_losslessly(decode_column(table.column(index)), declared_types[name])) is None:
                message = (
                    f'a batch of "{self.name}" has a {table.field(index).type} in "{name}" that '
                    f"{declared_types[name]} cannot hold; "
                    "register the stream with a schema that fits all batches"
                )
                raise NesError(Code.CannotFormatMalformedStringValue, message)
            table = table.set_column(index, name, column)
        return table

    def _read_next_table(self) -> pa.Table | None:
        try:
            return _convert_to_table(next(self._items))
        except StopIteration:
            return None
        except (Exception, SystemExit) as error:
            self.iterator_error = error
            message = f'the iterator of "{self.name}" failed: {type(error).__name__}: {error}'
            raise NesError(Code.CannotOpenSource, message) from error


def is_stream(data: object) -> bool:
    """Returns whether `data` is iterable or an Arrow stream, and is not `Sized` like a table."""
    return not isinstance(data, Sized) and (isinstance(data, Iterable) or hasattr(data, "__arrow_c_stream__"))


def create_in_memory_source(name: str, data: Any, schema: pa.Schema | None) -> InMemorySource:
    try:
        if not is_stream(data):
            table = _convert_to_table(data)
            return BoundedTable(name, table if schema is None else table.select(schema.names).cast(schema))
        if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pa.RecordBatchReader):
            data = pa.RecordBatchReader.from_stream(data)
    except (pa.ArrowException, TypeError, ValueError, KeyError, OverflowError) as error:
        raise NesError(Code.CannotFormatSourceData, f'cannot register "{name}": {error}') from error
    if schema is None and isinstance(data, pa.RecordBatchReader):
        schema = data.schema
    return BatchStream(name, iter(data), schema)


def _convert_to_table(data: Any) -> pa.Table:
    if isinstance(data, pa.Table):
        return data
    if isinstance(data, pa.RecordBatch):
        return pa.Table.from_batches([data])
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return _convert_data_frame(data)
    if isinstance(data, Mapping) and any(map(_is_scalar, data.values())):
        raise TypeError(
            "a dict's values must be columns, not scalars; for rows, use pyarrow.Table.from_pylist"
        )
    if isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__"):
        return pa.table(data)
    if isinstance(data, list | tuple) and data:
        return pa.concat_tables(map(_convert_to_table, data), promote_options="permissive")
    raise TypeError(f"expected a table, a data frame or batches of them, not {type(data).__name__}")


def _is_scalar(column: object) -> bool:
    return isinstance(column, str | bytes | Number)


def _convert_data_frame(frame: Any) -> pa.Table:
    """Converts the pandas `frame` to an Arrow table, in which each named index level is a column.

    A column that cannot be converted has the type `_MIXED_OBJECT_TYPE`, and does not fail the conversion.
    """
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    named_columns = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    columns = []
    for _, values in named_columns:
        try:
            columns.append(pa.array(values, from_pandas=True))
        except (pa.ArrowException, OverflowError):
            columns.append(pa.ExtensionArray.from_storage(_MIXED_OBJECT_TYPE, pa.nulls(len(frame))))
    return pa.table(columns, names=[str(name) for name, _ in named_columns])


def _cast_losslessly(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray | None:
    try:
        cast = column.cast(data_type)
        # Arrow's safe cast from a timestamp to a date silently drops the time of day.
        is_truncated = (
            pa.types.is_date(data_type)
            and pa.types.is_timestamp(column.type)
            and cast.cast(column.type) != column
        )
    except pa.ArrowException:
        return None
    return None if is_truncated else cast


def _split_into_batches(table: pa.Table) -> Iterator[RecordBatchLike]:
    with closing(TableReader(table, range(table.num_columns))) as reader:
        while (batch := reader.read_batch(1 << 20)) is not None:
            yield batch


def _is_supported_type(data_type: pa.DataType) -> bool:
    data_type = get_value_type(data_type)
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.extension_name in ("arrow.json", "arrow.uuid")
    return not (pa.types.is_nested(data_type) or pa.types.is_interval(data_type))
