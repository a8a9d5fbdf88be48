"""The stateless filter and projection. Both compute columns on demand, and only for the selected rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_core.expressions import split_conjuncts
from nes_core.plan import Filter, Project, Values
from nes_worker.arrow import ARROW_TYPES
from nes_worker.batch import Batch, LazyBatch, RecordOrigin, SelectedBatch, filter_batch, get_record_origins
from nes_worker.expressions import Evaluator, compile_expression
from nes_worker.operators.base import OperatorContext


class _ProjectedBatch(LazyBatch):
    def __init__(self, batch: Batch, evaluators: Mapping[str, Evaluator]) -> None:
        super().__init__(batch.num_rows)
        self._batch = batch
        self._evaluators = evaluators

    def compute_column(self, name: str) -> pa.Array:
        return self._evaluators[name](self._batch)

    def compute_column_at(self, name: str, indices: NDArray[np.int64]) -> pa.Array:
        return self._evaluators[name](SelectedBatch(self._batch, indices))

    def get_record_origins(self, indices: NDArray[np.int64]) -> Sequence[RecordOrigin]:
        return get_record_origins(self._batch, indices)


def create_projection(node: Project, context: OperatorContext) -> Callable[[Batch], Batch]:
    """Returns a thread-safe function that maps a batch to the columns `node.items`."""
    evaluators = {item.name: compile_expression(item.expr, context.settings) for item in node.items}
    return lambda batch: _ProjectedBatch(batch, evaluators)


def create_filter(node: Filter, context: OperatorContext) -> Callable[[Batch], Batch]:
    """Returns a thread-safe function that selects the rows of a batch for which `node.predicate` is true.

    The conjuncts are evaluated from left to right, each only on the rows that satisfy all preceding
    conjuncts.
    """
    conjuncts = [
        compile_expression(conjunct, context.settings) for conjunct in split_conjuncts(node.predicate)
    ]

    def apply_filter(batch: Batch) -> Batch:
        for evaluate_conjunct in conjuncts:
            if batch.num_rows:
                batch = filter_batch(batch, evaluate_conjunct(batch))
        return batch

    return apply_filter


def create_values_batch(node: Values) -> pa.RecordBatch:
    """Returns the literal rows of `node` as one batch."""
    columns = [
        pa.array([row[index].value for row in node.rows], ARROW_TYPES[field.type])
        for index, field in enumerate(node.schema)
    ]
    return pa.RecordBatch.from_arrays(columns, names=list(node.schema.names))
