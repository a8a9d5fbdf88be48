"""The lazy output of an aggregation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from nes_core.plan import WINDOW_END, WINDOW_START, Aggregate
from nes_worker.arrow import to_arrow
from nes_worker.batch import LazyBatch
from nes_worker.operators.aggregate.accumulators import Accumulators
from nes_worker.operators.aggregate.panes import PartialAggregates


class AggregateResultBatch(LazyBatch):
    """The output rows of `node`, finalized on demand from `windows`.

    `windows` has one complete state per window and key, with the window start in `pane_starts`.
    """

    def __init__(
        self,
        node: Aggregate,
        accumulators: Accumulators,
        windows: PartialAggregates,
        holistic_results: Mapping[str, pa.Array] = {},
    ) -> None:
        super().__init__(len(windows))
        self._window_size = node.window.size
        self._accumulators = accumulators
        self._windows = windows
        self.cached_columns.update(zip(node.keys, windows.key_columns, strict=True), **holistic_results)

    def compute_column(self, name: str) -> pa.Array:
        if name == WINDOW_START.name:
            return to_arrow(self._windows.pane_starts.view(np.uint64))
        if name == WINDOW_END.name:
            return to_arrow((self._windows.pane_starts + self._window_size).view(np.uint64))
        return self._accumulators.compute_result(name, self._windows.states)
