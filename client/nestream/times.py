"""Converts between Arrow's temporal types and the integers that represent them in a query.

SQL represents every temporal value as whole milliseconds. A column in microseconds or nanoseconds also has a
hidden *native column*, which contains the value in its original unit.
"""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from nes_worker.formats.arrow_encodings import get_value_type
from nes_worker.formats.type_conversion import UNITS_PER_MILLISECOND


def get_units_per_millisecond(data_type: pa.DataType) -> int:
    """Returns the native units per millisecond of `data_type`, or 1 if it needs no native column."""
    return UNITS_PER_MILLISECOND.get(getattr(get_value_type(data_type), "unit", ""), 1)


def get_native_column_name(column: str) -> str:
    return f"NES.TICKS.{column}"


def to_native_unit_values(times: pa.ChunkedArray) -> pa.ChunkedArray:
    return times.cast(get_value_type(times.type)).cast(pa.int64())


def get_window_bound_type(data_type: pa.DataType) -> pa.DataType:
    """Returns the type of window bounds over a `data_type` column: a timestamp or duration in milliseconds.

    A date cannot represent a bound within a day, and a time of day cannot represent 24:00.
    """
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return pa.timestamp("ms", getattr(data_type, "tz", None))
    return pa.duration("ms")


def find_common_temporal_type(data_types: Sequence[pa.DataType]) -> pa.DataType | None:
    """Returns the common temporal type of `data_types` in their finest unit, or None if there is none.

    Timestamps with different time zones are unified to UTC.
    """
    if (
        all(getattr(data_type, "tz", None) for data_type in data_types)
        and len({data_type.tz for data_type in data_types}) > 1
    ):
        data_types = [pa.timestamp(data_type.unit, "UTC") for data_type in data_types]
    if not all(map(pa.types.is_temporal, data_types)):
        return None
    try:
        schemas = [pa.schema([("time", data_type)]) for data_type in data_types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowTypeError:
        return None


def to_temporal_array(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Casts the integers `values` to the temporal type `data_type`.

    `values` are in the unit of `data_type` if that is finer than milliseconds, and otherwise in milliseconds.
    """
    if get_units_per_millisecond(data_type) > 1:
        return values.cast(data_type)
    if pa.types.is_time(data_type):
        return values.cast(pa.int32()).cast(pa.time32("ms")).cast(data_type)
    return (
        values.cast(pa.int64())
        .cast(pa.date64() if pa.types.is_date(data_type) else get_window_bound_type(data_type))
        .cast(data_type)
    )
