"""Columnar batches with late materialization: a column is computed when it is first read.

This pushes predicates and projections into the decoder. A filter reads only its own columns and selects rows.
The other columns are then decoded, or gathered from a join's inputs, only for the selected rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nes_worker.arrow import get_values, is_numeric, to_arrow

_ARRAY_TAKE, _NO_BOUNDS_CHECK = pc.get_function("array_take"), pc.TakeOptions(boundscheck=False)


class Batch(Protocol):
    """The subset of the `pyarrow.RecordBatch` interface that operators use."""

    @property
    def num_rows(self) -> int: ...

    def column(self, name: str) -> pa.Array: ...


class RecordOrigin(NamedTuple):
    """The `source` name, `line` number and undecoded `text` of a row. An unknown field is None."""

    source: str | None = None
    line: int | None = None
    text: bytes | None = None


class DeadLetter(NamedTuple):
    """A rejected record, with the category (`reason`) and description (`detail`) of its error."""

    reason: str
    record: RecordOrigin
    detail: str


DeadLetterCallback: TypeAlias = Callable[[Iterable[DeadLetter]], None]


class LazyBatch:
    """A batch that computes each column on first access, and caches it."""

    def __init__(self, num_rows: int) -> None:
        self.num_rows = num_rows
        self.cached_columns: dict[str, pa.Array] = {}

    def column(self, name: str) -> pa.Array:
        array = self.cached_columns.get(name)
        if array is None:
            array = self.cached_columns[name] = self.compute_column(name)
        return array

    def compute_column(self, name: str) -> pa.Array:
        raise NotImplementedError

    def compute_column_at(self, name: str, indices: NDArray[np.int64]) -> pa.Array:
        """Returns the values of column `name` at `indices`. An override may compute only those rows."""
        return take_values(self.column(name), indices)

    def get_record_origins(self, indices: NDArray[np.int64]) -> Sequence[RecordOrigin]:
        return [RecordOrigin()] * len(indices)


class SelectedBatch(LazyBatch):
    """A lazy view of the rows of `batch` at the selection vector `indices`."""

    def __init__(self, batch: Batch, indices: NDArray[np.int64]) -> None:
        super().__init__(len(indices))
        self._batch = batch
        self._indices = indices

    def compute_column(self, name: str) -> pa.Array:
        return take_column(self._batch, name, self._indices)

    def compute_column_at(self, name: str, indices: NDArray[np.int64]) -> pa.Array:
        return take_column(self._batch, name, self._indices[indices])

    def get_record_origins(self, indices: NDArray[np.int64]) -> Sequence[RecordOrigin]:
        return get_record_origins(self._batch, self._indices[indices])


class ExtendedBatch(LazyBatch):
    """A lazy view of `batch` with the additional `columns`."""

    def __init__(self, batch: Batch, columns: Mapping[str, pa.Array]) -> None:
        super().__init__(batch.num_rows)
        self._batch = batch
        self.cached_columns.update(columns)

    def compute_column(self, name: str) -> pa.Array:
        return self._batch.column(name)

    def compute_column_at(self, name: str, indices: NDArray[np.int64]) -> pa.Array:
        return take_column(self._batch, name, indices)

    def get_record_origins(self, indices: NDArray[np.int64]) -> Sequence[RecordOrigin]:
        return get_record_origins(self._batch, indices)


def take_values(array: pa.Array, indices: NDArray[np.int64]) -> pa.Array:
    """Returns the values of `array` at `indices`, which must be within bounds."""
    if array.null_count or not is_numeric(array):
        return _ARRAY_TAKE.call([array, to_arrow(indices)], _NO_BOUNDS_CHECK)
    return to_arrow(get_values(array).take(indices))


def take_column(batch: Batch, name: str, indices: NDArray[np.int64]) -> pa.Array:
    """Returns column `name` of `batch` at `indices`, computing only those rows if `batch` supports it."""
    if isinstance(batch, LazyBatch) and name not in batch.cached_columns:
        return batch.compute_column_at(name, indices)
    return take_values(batch.column(name), indices)


def get_record_origins(batch: Batch, indices: NDArray[np.int64]) -> Sequence[RecordOrigin]:
    """Returns the `RecordOrigin` of each row of `batch` at `indices`, for dead letters.

    This runs Python code per row, so it is slow for many `indices`.
    """
    if isinstance(batch, LazyBatch):
        return batch.get_record_origins(indices)
    return [RecordOrigin()] * len(indices)


def find_true_indices(mask: pa.Array) -> NDArray[np.int64]:
    """Returns the indices at which the boolean array `mask` is true, rather than false or NULL."""
    return np.flatnonzero(get_values(mask.fill_null(False) if mask.null_count else mask))


def filter_batch(batch: Batch, mask: pa.Array) -> Batch:
    """Returns the rows of `batch` for which `mask` is true."""
    indices = find_true_indices(mask)
    return batch if len(indices) == batch.num_rows else SelectedBatch(batch, indices)


def materialize_batch(batch: Batch, names: Sequence[str]) -> pa.RecordBatch:
    """Computes the columns `names` of `batch`, and returns them as an Arrow record batch."""
    return pa.RecordBatch.from_arrays([batch.column(name) for name in names], names=list(names))
