"""Reads and validates event-time columns. A valid timestamp is not NULL, and is in [0, `MAX_TIME`)."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_core.errors import Code, NesError
from nes_core.watermarks import NO_WATERMARK
from nes_core.windows import MAX_TIME
from nes_worker.arrow import get_validity, get_values
from nes_worker.batch import Batch
from nes_worker.kernels.window_assignment import find_min_max

Timestamps: TypeAlias = NDArray[np.int64]
"""An array of event times, in milliseconds since the Unix epoch."""

NO_TIMESTAMP = -1


def mask_invalid_timestamps(column: pa.Array) -> Timestamps:
    """Returns the timestamps of a non-empty `column`, with `NO_TIMESTAMP` for each invalid one."""
    timestamps, valid = _get_int64_values(column), get_validity(column)
    min_timestamp, max_timestamp = find_min_max(timestamps)
    if valid is None and min_timestamp >= 0 and max_timestamp < MAX_TIME:
        return timestamps
    in_range = (timestamps >= 0) & (timestamps < MAX_TIME)
    return np.where(in_range if valid is None else in_range & valid, timestamps, NO_TIMESTAMP)


def compute_watermark(column: pa.Array) -> int:
    """Returns the maximum valid timestamp of `column` minus one, but at least `NO_WATERMARK`.

    A window therefore fires only after a timestamp greater than its end.
    """
    max_timestamp = find_min_max(_get_int64_values(column))[1]
    if column.null_count or max_timestamp >= MAX_TIME:
        max_timestamp = find_min_max(mask_invalid_timestamps(column))[1]
    return max(max_timestamp - 1, NO_WATERMARK)


def read_timestamps(batch: Batch, time_column: str) -> tuple[Timestamps, int, int]:
    """Returns the values of `time_column` in a non-empty `batch`, their minimum and their maximum.

    Raises an error if a timestamp is invalid.
    """
    column = batch.column(time_column)
    timestamps = _get_int64_values(column)
    min_timestamp, max_timestamp = find_min_max(timestamps)
    if column.null_count or min_timestamp < 0 or max_timestamp >= MAX_TIME:
        value = column[int(mask_invalid_timestamps(column).argmin())].as_py()
        raise NesError(
            Code.WindowingError,
            f"{_describe_time_column(time_column)} holds {'NULL' if value is None else value}, but a window "
            "needs milliseconds from 0 to 2^62; remove such rows with WHERE",
        )
    return timestamps, min_timestamp, max_timestamp


def _get_int64_values(column: pa.Array) -> Timestamps:
    values = get_values(column)
    return values.view(np.int64) if values.itemsize == 8 else values.astype(np.int64)


def _describe_time_column(name: str) -> str:
    """Describes the column `name` for an error message, omitting a generated name such as `NES.TIME`."""
    return "the time column" if "." in name else f'the time column "{name}"'
