"""Generates the watermark of one split, and removes its late rows and timestamp outliers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from nes_core.config.settings import LateRows
from nes_core.plan import AssignWatermark
from nes_core.watermarks import MAX_WATERMARK, NO_WATERMARK
from nes_core.windows import MAX_TIME
from nes_worker.batch import Batch, DeadLetter, SelectedBatch, get_record_origins
from nes_worker.event_time import NO_TIMESTAMP, Timestamps, mask_invalid_timestamps
from nes_worker.kernels.lateness import ACCEPTED, LATE, OUTLIER, PENDING, classify_timestamps
from nes_worker.operators.base import Operator, OperatorContext
from nes_worker.state import StateSnapshot
from nes_worker.state.row_snapshot import RestoredRow, snapshot_row

_PreparedBatch: TypeAlias = tuple[Batch, Timestamps]


class WatermarkGenerator(Operator):
    """Generates the watermark of one split, and rejects late rows and timestamp outliers.

    Each row is classified by the timestamps of the adjacent rows, so results do not depend on batch
    boundaries. A row whose timestamp jumps forward by more than `sql.max_time_jump_ms` is buffered, together
    with the following rows, until `sql.time_jump_rows` further rows confirm the jump or one row identifies it
    as an outlier.
    """

    def __init__(self, node: AssignWatermark, context: OperatorContext) -> None:
        settings = context.settings
        self._time_column = node.time_column
        self._column_names = node.schema.names
        self._window = node.window
        self._allowed_lateness = (
            node.window.watermark_delay if settings.late_rows is LateRows.DROP else MAX_TIME
        )
        self._max_time_jump = settings.max_time_jump_ms or MAX_TIME
        self._confirmation_row_count = settings.time_jump_rows
        self._write_dead_letters = context.write_dead_letters
        self._max_timestamp = NO_TIMESTAMP
        self._pending_batches: list[_PreparedBatch] = []
        self._late_row_count = self._outlier_row_count = 0

    def prepare_batch(self, batch: Batch, input_index: int) -> _PreparedBatch:
        return batch, mask_invalid_timestamps(batch.column(self._time_column))

    def on_batch(self, prepared: _PreparedBatch, input_index: int) -> Iterator[Batch]:
        return self._classify_rows([*self._pending_batches, prepared])

    def on_watermark(self, watermark: int) -> Iterator[Batch]:
        if watermark == MAX_WATERMARK:
            yield from self._classify_rows(self._pending_batches, is_end_of_input=True)

    def advance_watermark(self, watermark: int) -> Iterator[Batch]:
        """Advances the watermark of an idle split to `watermark`, which other splits have reached.

        Reclassifies the pending rows, and yields the accepted rows. A timestamp jump to at most
        `sql.max_time_jump_ms` after `watermark` counts as confirmed.
        """
        if watermark > self.get_output_watermark(watermark):
            timestamp = min(watermark + 1, MAX_TIME - 1)
            yield from self._classify_rows(self._pending_batches, confirmed_timestamp=timestamp)
            self._max_timestamp = max(self._max_timestamp, timestamp)

    def get_output_watermark(self, input_watermark: int) -> int:
        return max(self._max_timestamp - 1, NO_WATERMARK)

    def snapshot_state(self) -> StateSnapshot:
        pending_rows = [
            snapshot_row(batch, index, self._column_names)
            for batch, timestamps in self._pending_batches
            for index in range(len(timestamps))
        ]
        return {
            "latest": self._max_timestamp,
            "held": pending_rows,
            "late": self._late_row_count,
            "outlying": self._outlier_row_count,
        }

    def restore_state(self, snapshot: StateSnapshot) -> None:
        self._max_timestamp = snapshot["latest"]
        self._late_row_count, self._outlier_row_count = snapshot["late"], snapshot["outlying"]
        self._pending_batches = [self.prepare_batch(RestoredRow(row), 0) for row in snapshot["held"]]

    def get_metrics(self) -> dict[str, int]:
        return {
            "late_rows": self._late_row_count,
            "outlying_rows": self._outlier_row_count,
            "held_rows": sum(len(timestamps) for _, timestamps in self._pending_batches),
        }

    def _classify_rows(
        self,
        batches: list[_PreparedBatch],
        *,
        confirmed_timestamp: int = NO_TIMESTAMP,
        is_end_of_input: bool = False,
    ) -> Iterator[Batch]:
        """Classifies `batches` as one sequence of rows, and yields the accepted rows of each batch.

        A jump to at most `sql.max_time_jump_ms` after `confirmed_timestamp` needs no confirming rows. If
        `is_end_of_input` is true, unconfirmed jumps are accepted instead of buffered.
        """
        if not batches:
            return
        all_timestamps = (
            batches[0][1] if len(batches) == 1 else np.concatenate([timestamps for _, timestamps in batches])
        )
        row_classes = np.empty(len(all_timestamps), np.uint8)
        reference_timestamps = np.empty(len(all_timestamps), np.int64)
        self._max_timestamp, unaccepted_count = classify_timestamps(
            all_timestamps,
            self._max_timestamp,
            confirmed_timestamp,
            self._max_time_jump,
            self._confirmation_row_count,
            is_end_of_input,
            self._window.size,
            self._window.slide,
            self._allowed_lateness,
            row_classes,
            reference_timestamps,
        )
        self._pending_batches, start = [], 0
        for batch, timestamps in batches:
            row_range = slice(start, start := start + len(timestamps))
            if unaccepted_count:
                yield self._route_rows(
                    batch, timestamps, row_classes[row_range], reference_timestamps[row_range]
                )
            else:
                yield batch

    def _route_rows(
        self,
        batch: Batch,
        timestamps: Timestamps,
        row_classes: NDArray[np.uint8],
        reference_timestamps: Timestamps,
    ) -> Batch:
        """Returns the rows of `batch` that are `ACCEPTED` in `row_classes`, and buffers the `PENDING` rows.

        `LATE` and `OUTLIER` rows are counted, and written as dead letters that cite `reference_timestamps`.
        """
        unaccepted = np.flatnonzero(row_classes != ACCEPTED)
        late, outliers, pending = (
            unaccepted[row_classes[unaccepted] == row_class] for row_class in (LATE, OUTLIER, PENDING)
        )
        self._late_row_count += len(late)
        self._outlier_row_count += len(outliers)
        if len(pending):
            pending_batch = batch if len(pending) == len(timestamps) else SelectedBatch(batch, pending)
            self._pending_batches.append((pending_batch, timestamps[pending]))
        if self._write_dead_letters:
            for reason, indices in ("late", late), ("outlying", outliers):
                if len(indices):
                    origins = get_record_origins(batch, indices)
                    details = map(
                        _describe_rejection,
                        timestamps[indices].tolist(),
                        reference_timestamps[indices].tolist(),
                    )
                    self._write_dead_letters(
                        DeadLetter(reason, origin, detail)
                        for origin, detail in zip(origins, details, strict=True)
                    )
        return SelectedBatch(batch, np.flatnonzero(row_classes == ACCEPTED))


def _describe_rejection(timestamp: int, max_timestamp: int) -> str:
    """Returns the dead-letter detail for a rejected row with `timestamp`.

    `max_timestamp` is the greatest timestamp accepted before the row, or negative if there is none.
    """
    if max_timestamp < 0:
        return f"its time {timestamp} is far ahead of the rows that follow"
    distance = abs(timestamp - max_timestamp)
    direction = "behind" if timestamp < max_timestamp else "ahead of"
    return f"its time {timestamp} is {distance} ms {direction} its source's, {max_timestamp}"
