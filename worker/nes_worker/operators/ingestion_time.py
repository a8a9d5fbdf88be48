"""Assigns timestamps from the worker's clock, for windows over ingestion time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nes_core.plan import AssignIngestionTime
from nes_core.watermarks import NO_WATERMARK
from nes_worker.arrow import to_arrow
from nes_worker.batch import Batch, ExtendedBatch
from nes_worker.operators.base import Operator, OperatorContext
from nes_worker.state import StateSnapshot


class IngestionTimeAssigner(Operator):
    """Appends the monotonic processing time to each batch as the column `node.time_column`.

    The output watermark equals the processing time. It advances without input, so the runtime polls
    `get_output_watermark`.
    """

    def __init__(self, node: AssignIngestionTime, context: OperatorContext) -> None:
        self._time_column = node.time_column
        self._clock = context.clock
        self._current_time = 0

    def on_batch(self, prepared: Batch, input_index: int) -> Iterator[Batch]:
        timestamps = np.full(prepared.num_rows, self.get_output_watermark(NO_WATERMARK), np.uint64)
        yield ExtendedBatch(prepared, {self._time_column: to_arrow(timestamps)})

    def get_output_watermark(self, input_watermark: int) -> int:
        self._current_time = max(self._current_time, self._clock())
        return self._current_time

    def snapshot_state(self) -> StateSnapshot:
        return {"now": self._current_time}

    def restore_state(self, snapshot: StateSnapshot) -> None:
        self._current_time = snapshot["now"]
