"""Date and time functions. A timestamp is milliseconds since the Unix epoch, in UTC."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nes_core.errors import Code, NesError
from nes_worker.arrow import get_string_buffers, get_validity, get_values, to_arrow
from nes_worker.expressions.compiler import FunctionBuilder, wrap_array_function
from nes_worker.expressions.operands import find_first_row, format_row_value
from nes_worker.kernels.timestamp_parsing import parse_timestamps

_END_OF_YEAR_9999 = 253_402_300_799_999
_DATE_LENGTH = len("1970-01-01")
_TIMESTAMP_LENGTH = len("1970-01-01 00:00:00.000")


def parse_unix_timestamps(strings: pa.Array) -> pa.Array:
    timestamps, valid = np.empty(len(strings), np.int64), get_validity(strings)
    parse_timestamps(*get_string_buffers(strings), timestamps)
    if (row := find_first_row(timestamps < 0, valid)) is not None:
        expected = "expected a time from 1970 on, such as 2024-02-29T12:00:00.000Z"
        raise NesError(
            Code.FormattingError, f"cannot read {format_row_value(strings, row)} as a timestamp: {expected}"
        )
    return to_arrow(timestamps.view(np.uint64), valid)


def format_unix_timestamps(timestamps: pa.Array) -> pa.Array:
    strings = _to_arrow_timestamps(timestamps).cast(pa.string()).view(pa.binary())
    strings = pc.binary_replace_slice(strings, _DATE_LENGTH, _DATE_LENGTH + 1, "T")
    return pc.binary_replace_slice(strings, _TIMESTAMP_LENGTH, _TIMESTAMP_LENGTH, "Z")


def make_calendar_field_builder(arrow_name: str) -> FunctionBuilder:
    function = pc.get_function(arrow_name)
    return wrap_array_function(
        lambda timestamps: function.call([_to_arrow_timestamps(timestamps)]).view(pa.uint64())
    )


def _to_arrow_timestamps(timestamps: pa.Array) -> pa.Array:
    if (
        row := find_first_row(get_values(timestamps) > _END_OF_YEAR_9999, get_validity(timestamps))
    ) is not None:
        message = (
            f"the time {format_row_value(timestamps, row)} lies after the year 9999; is it in milliseconds?"
        )
        raise NesError(Code.FormattingError, message)
    return timestamps.view(pa.timestamp("ms"))
