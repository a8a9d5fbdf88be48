"""Windowed aggregation over panes, for decomposable aggregates.

Each thread pre-aggregates its batches where that is effective, and the operator merges the results. In
PARTIAL mode the operator pre-aggregates for a whole worker: it emits closed panes instead of windows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from nes_core.plan import Aggregate, AggregateMode
from nes_worker.arrow import NUMPY_TYPES, get_values, to_arrow
from nes_worker.batch import Batch
from nes_worker.event_time import Timestamps, read_timestamps
from nes_worker.kernels.window_assignment import NO_PANE, assign_panes
from nes_worker.operators.aggregate.functions import resolve_aggregates
from nes_worker.operators.aggregate.panes import PaneTable, PartialAggregates
from nes_worker.operators.aggregate.perfect_hash import PerfectHashPreAggregator
from nes_worker.operators.aggregate.pre_aggregation import HashPreAggregator
from nes_worker.operators.aggregate.result_batch import AggregateResultBatch
from nes_worker.operators.aggregate.two_stacks import TwoStacksAggregator
from nes_worker.operators.base import Operator, OperatorContext
from nes_worker.operators.window_trigger import WindowTrigger
from nes_worker.state import StateSnapshot

_PreparedBatch: TypeAlias = tuple[PartialAggregates, int, int]
"""The partial aggregates of a batch, its minimum timestamp and its maximum timestamp."""


class WindowAggregateOperator(Operator):
    """Stores one aggregate state per pane and key, and merges the panes of a window when the window fires."""

    def __init__(self, node: Aggregate, context: OperatorContext) -> None:
        self._node = node
        self._key_types = [node.input.schema[key].type for key in node.keys]
        self._accumulators, _ = resolve_aggregates(node.calls, context.settings)
        # The columns in which a PARTIAL node sends its states to a FINAL node.
        self._state_column_names = [
            f"NES.STATE.{index}" for index in range(self._accumulators.state_column_count)
        ]
        self._trigger = WindowTrigger(node.window)
        self._pane_table = PaneTable(self._key_types, self._accumulators)
        has_overlap = node.window.slide < node.window.size and node.mode is not AggregateMode.PARTIAL
        self._two_stacks = (
            TwoStacksAggregator(node.window, self._key_types, self._accumulators) if has_overlap else None
        )
        self._hash_pre_aggregator = HashPreAggregator(self._key_types, self._accumulators)
        self._perfect_hash_pre_aggregator = PerfectHashPreAggregator(node, self._accumulators)

    def prepare_batch(self, batch: Batch, input_index: int) -> _PreparedBatch | None:
        """Returns the partial aggregates of `batch` by pane and key, and its timestamp range.

        Returns None if every row is in a gap between windows.
        """
        timestamps, min_timestamp, max_timestamp = read_timestamps(batch, self._node.time_column)
        if partials := self._perfect_hash_pre_aggregator.pre_aggregate(
            batch, timestamps, min_timestamp, max_timestamp
        ):
            return partials, min_timestamp, max_timestamp
        partials = self._convert_to_partials(batch, timestamps)
        if self._node.window.slide > self._node.window.size:
            indices = np.flatnonzero(partials.pane_starts != NO_PANE)
            if not len(indices):
                return None
            partials, min_timestamp = partials.take_rows(indices), int(timestamps[indices].min())
        return self._hash_pre_aggregator.pre_aggregate(partials), min_timestamp, max_timestamp

    def on_batch(self, prepared: _PreparedBatch | None, input_index: int) -> tuple[()]:
        if prepared:
            partials, min_timestamp, max_timestamp = prepared
            self._trigger.register_batch(min_timestamp, max_timestamp)
            self._pane_table.merge_partials(partials)
        return ()

    def on_watermark(self, watermark: int) -> Iterator[Batch]:
        fired_windows = self._trigger.advance_watermark(watermark)
        if not fired_windows:
            return
        results = self._pane_table.remove_panes_before(self._trigger.last_fired_end)
        if self._two_stacks:
            results = self._two_stacks.fire_windows(results, fired_windows.stop)
        for partials in results:
            if self._node.mode is AggregateMode.PARTIAL:
                yield self._encode_partials(partials)
            else:
                yield AggregateResultBatch(self._node, self._accumulators, partials)

    def get_output_watermark(self, input_watermark: int) -> int:
        return input_watermark if self._node.mode is AggregateMode.PARTIAL else self._trigger.output_watermark

    def snapshot_state(self) -> StateSnapshot:
        return {
            "progress": self._trigger.snapshot_state(),
            "panes": self._pane_table.read_all_groups().to_snapshot(),
            "slider": self._two_stacks and self._two_stacks.snapshot_state(),
        }

    def restore_state(self, snapshot: StateSnapshot) -> None:
        self._trigger.restore_state(snapshot["progress"])
        partials = PartialAggregates.from_snapshot(snapshot["panes"], self._key_types, self._accumulators)
        self._pane_table.merge_partials(partials)
        if self._two_stacks:
            self._two_stacks.restore_state(snapshot["slider"])

    @property
    def state_bytes(self) -> int:
        return self._pane_table.nbytes + (self._two_stacks.nbytes if self._two_stacks else 0)

    def get_metrics(self) -> dict[str, int]:
        return {"open_groups": len(self._pane_table), **self._trigger.get_metrics()}

    def _encode_partials(self, partials: PartialAggregates) -> pa.RecordBatch:
        """Returns `partials` as an input batch of the FINAL node, with the pane start as the timestamp."""
        node = self._node
        time_dtype = NUMPY_TYPES[node.input.schema[node.time_column].type]
        columns = dict(zip(self._state_column_names, map(to_arrow, partials.states), strict=True))
        columns[node.time_column] = to_arrow(partials.pane_starts.astype(time_dtype))
        columns.update(zip(node.keys, partials.key_columns, strict=True))
        return pa.record_batch(columns)

    def _convert_to_partials(self, batch: Batch, timestamps: Timestamps) -> PartialAggregates:
        """Returns one partial aggregate for each row of `batch`."""
        window = self._node.window
        pane_starts = np.empty(len(timestamps), np.int64)
        assign_panes(timestamps, window.size, window.slide, pane_starts)
        key_columns = [batch.column(key) for key in self._node.keys]
        if self._node.mode is AggregateMode.FINAL:
            state_columns = [get_values(batch.column(name)) for name in self._state_column_names]
            states = np.array(state_columns, np.int64).reshape(len(state_columns), len(timestamps))
            return PartialAggregates(pane_starts, key_columns, states, self._accumulators.merge_steps)
        accumulator_steps, states = self._accumulators.prepare_inputs(batch)
        return PartialAggregates(pane_starts, key_columns, states, accumulator_steps)
