"""The window join: buffers both inputs until a window fires, and then runs a hash join.

The hash key includes the window start, so one table serves all windows that fire together. A join without
equality keys runs the same algorithm with one group per window, which is a nested-loop join.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Iterator
from typing import NamedTuple

import numpy as np

from nes_core.expressions import Call, Expr, collect_column_names, split_conjuncts
from nes_core.plan import Join
from nes_core.types import DataType, Schema, get_common_type
from nes_worker.arrow import get_validity
from nes_worker.batch import Batch, ExtendedBatch, find_true_indices
from nes_worker.expressions import compile_expression, convert_numbers
from nes_worker.kernels.grouping import emit_join_pairs
from nes_worker.kernels.hash_table import NOT_FOUND
from nes_worker.kernels.jit import Int64Array
from nes_worker.operators.base import EMPTY_BATCH, Operator, OperatorContext
from nes_worker.operators.grouping import sort_rows_by_group
from nes_worker.operators.join.joined_batch import InputRowSizes, JoinedBatch, RowSelection
from nes_worker.operators.window_assignment import WindowedBatch, iter_window_groups
from nes_worker.operators.window_trigger import WindowTrigger
from nes_worker.row_sizes import MAX_BATCH_BYTES, MAX_OUTPUT_ROWS
from nes_worker.state import StateSnapshot
from nes_worker.state.hash_table import GroupHashTable
from nes_worker.state.row_buffer import RowBuffer, TimestampedBatch


class _JoinHashTable(NamedTuple):
    """The hash table of a join's build side.

    The rows of group n are `row_indices[group_offsets[n] : group_offsets[n + 1]]`.
    """

    groups: GroupHashTable
    group_offsets: Int64Array
    row_indices: Int64Array


class WindowJoinOperator(Operator):
    """An inner or outer join of the rows that share a window. The smaller input is the build side."""

    def __init__(self, node: Join, context: OperatorContext) -> None:
        settings = context.settings
        self._node = node
        self._key_types = [_get_key_type(*key_pair) for key_pair in node.keys]
        self._key_names = [f"NES.KEY.{index}" for index in range(len(node.keys))]
        self._key_evaluators = [
            [compile_expression(key, settings) for key in key_pair] for key_pair in node.keys
        ]
        residual = [
            conjunct
            for conjunct in split_conjuncts(node.predicate)
            if not _is_implied_by_keys(conjunct, node)
        ]
        self._residual_evaluators = [compile_expression(conjunct, settings) for conjunct in residual]
        self._measured_residual_columns = _select_columns_to_measure(
            node.schema, collect_column_names(*residual)
        )
        self._measured_output_columns = _select_columns_to_measure(node.schema, node.schema.names)
        self._trigger = WindowTrigger(node.window)
        self._buffers = RowBuffer(), RowBuffer()

    def prepare_batch(self, batch: Batch, input_index: int) -> TimestampedBatch | None:
        """Returns the rows of `batch` with their join keys as additional columns."""
        node = self._node
        key_columns = {}
        for name, key_type, key_pair, evaluators in zip(
            self._key_names, self._key_types, node.keys, self._key_evaluators, strict=True
        ):
            column, input_type = evaluators[input_index](batch), key_pair[input_index].type
            needs_conversion = input_type is not key_type and key_type.is_numeric
            key_columns[name] = convert_numbers(column, input_type, key_type) if needs_conversion else column
        time_column = (node.left_time_column, node.right_time_column)[input_index]
        column_names = [*node.inputs[input_index].schema.names, *key_columns]
        return TimestampedBatch.from_batch(
            ExtendedBatch(batch, key_columns), time_column, column_names, node.window
        )

    def on_batch(self, prepared: TimestampedBatch | None, input_index: int) -> tuple[()]:
        if prepared:
            self._trigger.register_batch(prepared.min_timestamp, prepared.max_timestamp)
            self._buffers[input_index].append_batch(prepared)
        return ()

    def on_watermark(self, watermark: int) -> Iterator[Batch]:
        window = self._node.window
        if fired_windows := self._trigger.advance_watermark(watermark):
            inputs = [buffer.release_windows(window, fired_windows) for buffer in self._buffers]
            for left, right in iter_window_groups(inputs, window, fired_windows):
                yield from self._join_windows(left, right)

    def get_output_watermark(self, input_watermark: int) -> int:
        return self._trigger.output_watermark

    def snapshot_state(self) -> StateSnapshot:
        buffers = [buffer.snapshot_state() for buffer in self._buffers]
        return {"progress": self._trigger.snapshot_state(), "sides": buffers}

    def restore_state(self, snapshot: StateSnapshot) -> None:
        self._trigger.restore_state(snapshot["progress"])
        for buffer, batches in zip(self._buffers, snapshot["sides"], strict=True):
            buffer.restore_state(batches)

    @property
    def state_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def get_metrics(self) -> dict[str, int]:
        return self._trigger.get_metrics()

    def _join_windows(self, left: WindowedBatch | None, right: WindowedBatch | None) -> Iterator[Batch]:
        """Yields the matches of `left` and `right`, and then the unmatched rows of each preserved side."""
        yield EMPTY_BATCH
        is_preserved = self._node.kind.is_left_preserved, self._node.kind.is_right_preserved
        unmatched_rows = {
            input_index: (windowed, np.ones(len(windowed.window_starts), np.bool_))
            for input_index, windowed in enumerate((left, right))
            if windowed and is_preserved[input_index]
        }
        output_sizes = self._measure_inputs(left, right, self._measured_output_columns)
        if left and right:
            residual_sizes = self._measure_inputs(left, right, self._measured_residual_columns)
            is_swapped = len(left.window_starts) < len(right.window_starts)
            probe_side, build_side = (right, left) if is_swapped else (left, right)
            table = yield from self._build_table(build_side)
            for candidates in self._probe_table(table, probe_side, build_side, is_swapped):
                for joined in candidates.split_by_size(residual_sizes):
                    matches = self._apply_residual_predicate(joined)
                    for input_index, side in enumerate(matches.sides):
                        if side and input_index in unmatched_rows:
                            unmatched_rows[input_index][1][side.indices] = False
                    yield from matches.split_by_size(output_sizes) if matches.num_rows else [EMPTY_BATCH]
                yield EMPTY_BATCH
        for input_index, (windowed, is_unmatched) in unmatched_rows.items():
            selection = RowSelection(windowed, np.flatnonzero(is_unmatched))
            sides = (None, selection) if input_index else (selection, None)
            yield from JoinedBatch(self._node, *sides).split_by_size(output_sizes)

    def _measure_inputs(
        self, left: WindowedBatch | None, right: WindowedBatch | None, column_names: Collection[str]
    ) -> InputRowSizes:
        if not column_names:
            return []
        return [
            windowed.measure_rows(name for name in column_names if name in input_node.schema)
            if windowed
            else None
            for windowed, input_node in zip((left, right), self._node.inputs, strict=True)
        ]

    def _apply_residual_predicate(self, joined: JoinedBatch) -> JoinedBatch:
        # As in a filter, a conjunct is evaluated only on the rows for which the preceding ones are true.
        for evaluate_conjunct in self._residual_evaluators:
            if joined.num_rows:
                joined = joined.take_rows(find_true_indices(evaluate_conjunct(joined)))
        return joined

    def _build_table(self, build_side: WindowedBatch) -> Generator[Batch, None, _JoinHashTable]:
        row_count = len(build_side.window_starts)
        groups = GroupHashTable(self._key_types, row_count if self._key_types else 0)
        group_ids = np.empty(row_count, np.uint32)
        for row_range, step in build_side.split_into_steps(self._key_names):
            key_columns = list(map(step.batch.column, self._key_names))
            group_ids[row_range] = groups.get_or_insert_ids(step.window_starts, key_columns)
            yield EMPTY_BATCH
        group_offsets, row_indices = yield from sort_rows_by_group(group_ids, groups.group_count)
        return _JoinHashTable(groups, group_offsets, row_indices)

    def _probe_table(
        self, table: _JoinHashTable, probe_side: WindowedBatch, build_side: WindowedBatch, is_swapped: bool
    ) -> Iterator[JoinedBatch]:
        """Probes `table`, and yields the pairs of rows with the same window and equal non-NULL keys.

        `table` indexes `build_side`. `is_swapped` is true if `probe_side` is the right input. A yielded batch
        may be empty.
        """
        for row_range, step in probe_side.split_into_steps(self._key_names):
            key_columns = list(map(step.batch.column, self._key_names))
            group_ids = table.groups.get_or_insert_ids(step.window_starts, key_columns, insert=False)
            for column in key_columns:
                if (valid := get_validity(column)) is not None:
                    group_ids[~valid] = NOT_FOUND
            capacity = min(MAX_OUTPUT_ROWS, len(group_ids) * len(table.row_indices))
            row = emitted_match_count = 0
            while row < len(group_ids):
                probe_indices, build_indices = np.empty((2, capacity), np.int64)
                pair_count, row, emitted_match_count = emit_join_pairs(
                    group_ids,
                    table.group_offsets,
                    table.row_indices,
                    row,
                    emitted_match_count,
                    probe_indices,
                    build_indices,
                )
                if row_range.start:
                    probe_indices[:pair_count] += row_range.start
                sides = (
                    RowSelection(probe_side, probe_indices[:pair_count]),
                    RowSelection(build_side, build_indices[:pair_count]),
                )
                yield JoinedBatch(self._node, *(reversed(sides) if is_swapped else sides))


def _get_key_type(left: Expr, right: Expr) -> DataType:
    """Returns the type in which the keys `left` and `right` are hashed and compared."""
    if left.type.is_numeric and left.type != right.type:
        return get_common_type(left.type, right.type)
    return left.type


def _is_implied_by_keys(conjunct: Expr, node: Join) -> bool:
    """Returns whether equality of the hash keys of `node` implies `conjunct`, which is then redundant.

    Returns False for floats, because of NaN, and for mixed signedness, where conversion can map distinct
    values to the same key.
    """
    if not (isinstance(conjunct, Call) and conjunct.function == "="):
        return False
    left, right = conjunct.args
    is_exact = not (left.type.is_float or right.type.is_float) and left.type.is_signed == right.type.is_signed
    return is_exact and ((left, right) in node.keys or (right, left) in node.keys)


def _select_columns_to_measure(schema: Schema, column_names: Collection[str]) -> Collection[str]:
    """Returns `column_names` if `MAX_OUTPUT_ROWS` rows of these columns may exceed `MAX_BATCH_BYTES`.

    Otherwise returns an empty tuple.
    """
    data_types = [schema[name].type for name in column_names]
    has_strings = any(data_type.is_string for data_type in data_types)
    return column_names if has_strings or 8 * len(data_types) * MAX_OUTPUT_ROWS > MAX_BATCH_BYTES else ()
