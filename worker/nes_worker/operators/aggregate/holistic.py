"""Windowed aggregation for holistic aggregates, such as MEDIAN, which need all values of a group."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nes_core.plan import Aggregate
from nes_worker.batch import Batch
from nes_worker.operators.aggregate.functions import resolve_aggregates
from nes_worker.operators.aggregate.panes import PaneTable, PartialAggregates
from nes_worker.operators.aggregate.result_batch import AggregateResultBatch
from nes_worker.operators.base import EMPTY_BATCH, Operator, OperatorContext
from nes_worker.operators.window_assignment import WindowedBatch, iter_window_groups
from nes_worker.operators.window_trigger import WindowTrigger
from nes_worker.state import StateSnapshot
from nes_worker.state.row_buffer import RowBuffer, TimestampedBatch


class HolisticAggregateOperator(Operator):
    """Buffers the input rows, and computes all aggregates of a window when that window fires."""

    def __init__(self, node: Aggregate, context: OperatorContext) -> None:
        self._node = node
        self._key_types = [node.input.schema[key].type for key in node.keys]
        self._column_names = sorted(
            {*node.keys, *(call.argument.name for call in node.calls if call.argument)}
        )
        self._accumulators, self._holistic_aggregates = resolve_aggregates(node.calls, context.settings)
        self._trigger = WindowTrigger(node.window)
        self._buffer = RowBuffer()

    def prepare_batch(self, batch: Batch, input_index: int) -> TimestampedBatch | None:
        return TimestampedBatch.from_batch(
            batch, self._node.time_column, self._column_names, self._node.window
        )

    def on_batch(self, prepared: TimestampedBatch | None, input_index: int) -> tuple[()]:
        if prepared:
            self._trigger.register_batch(prepared.min_timestamp, prepared.max_timestamp)
            self._buffer.append_batch(prepared)
        return ()

    def on_watermark(self, watermark: int) -> Iterator[Batch]:
        window = self._node.window
        if fired_windows := self._trigger.advance_watermark(watermark):
            batches = self._buffer.release_windows(window, fired_windows)
            for (windowed,) in iter_window_groups([batches], window, fired_windows):
                if windowed:
                    yield from self._aggregate_windows(windowed)

    def get_output_watermark(self, input_watermark: int) -> int:
        return self._trigger.output_watermark

    def snapshot_state(self) -> StateSnapshot:
        return {"progress": self._trigger.snapshot_state(), "rows": self._buffer.snapshot_state()}

    def restore_state(self, snapshot: StateSnapshot) -> None:
        self._trigger.restore_state(snapshot["progress"])
        self._buffer.restore_state(snapshot["rows"])

    @property
    def state_bytes(self) -> int:
        return self._buffer.nbytes

    def get_metrics(self) -> dict[str, int]:
        return self._trigger.get_metrics()

    def _aggregate_windows(self, windowed: WindowedBatch) -> Iterator[Batch]:
        table = PaneTable(self._key_types, self._accumulators, expected_group_count=1024)
        group_ids = np.empty(len(windowed.window_starts), np.uint32)
        for row_range, step in windowed.split_into_steps(self._column_names):
            accumulator_steps, states = self._accumulators.prepare_inputs(step.batch)
            key_columns = [step.batch.column(key) for key in self._node.keys]
            partials = PartialAggregates(step.window_starts, key_columns, states, accumulator_steps)
            group_ids[row_range] = table.merge_partials(partials)
            yield EMPTY_BATCH
        holistic_results = {}
        for call, compute in self._holistic_aggregates:
            holistic_results[call.result.name] = yield from compute(windowed, group_ids, len(table))
        offset = 0
        for windows in table.read_batches(np.arange(len(table))):
            columns = {name: values.slice(offset, len(windows)) for name, values in holistic_results.items()}
            offset += len(windows)
            yield AggregateResultBatch(self._node, self._accumulators, windows, columns)
