"""The LIMIT operator."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nes_core.plan import Limit
from nes_worker.batch import Batch, SelectedBatch
from nes_worker.operators.base import Operator, OperatorContext
from nes_worker.state import StateSnapshot


class LimitOperator(Operator):
    """Emits the first `node.row_count` input rows, and then finishes."""

    def __init__(self, node: Limit, context: OperatorContext) -> None:
        self._remaining_rows = node.row_count
        self.is_finished = not self._remaining_rows

    def on_batch(self, prepared: Batch, input_index: int) -> Iterator[Batch]:
        row_count = min(self._remaining_rows, prepared.num_rows)
        self._remaining_rows -= row_count
        self.is_finished = not self._remaining_rows
        yield prepared if row_count == prepared.num_rows else SelectedBatch(prepared, np.arange(row_count))

    def snapshot_state(self) -> StateSnapshot:
        return {"wanted": self._remaining_rows}

    def restore_state(self, snapshot: StateSnapshot) -> None:
        self._remaining_rows = snapshot["wanted"]
        self.is_finished = not self._remaining_rows
