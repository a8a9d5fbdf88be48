"""Snapshots and restores a single row of a lazy batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nes_core.errors import Code, NesError
from nes_worker.batch import Batch, LazyBatch, take_column
from nes_worker.state import StateSnapshot


def snapshot_row(batch: Batch, index: int, column_names: Sequence[str]) -> StateSnapshot:
    """Returns a snapshot of the columns `column_names` in row `index` of `batch`.

    If computing a value fails, the snapshot stores the error. `RestoredRow` raises it only if that column is
    read, as `batch` would have.
    """
    values, errors = {}, []
    for name in column_names:
        try:
            values[name] = take_column(batch, name, np.array([index]))
        except NesError as error:
            location_prefix = f"{error.position}: " if error.position else ""
            errors.append((name, error.code, location_prefix + error.message))
    return {"values": pa.record_batch(values), "errors": errors}


class RestoredRow(LazyBatch):
    """A batch of one row, restored from the result of `snapshot_row`."""

    def __init__(self, snapshot: StateSnapshot) -> None:
        super().__init__(1)
        self._values = snapshot["values"]
        self._errors = {name: NesError(Code(code), message) for name, code, message in snapshot["errors"]}

    def compute_column(self, name: str) -> pa.Array:
        if name in self._errors:
            raise self._errors[name]
        return self._values.column(name)
