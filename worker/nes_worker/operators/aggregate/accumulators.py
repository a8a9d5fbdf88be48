"""Lays out the state of decomposable aggregates as int64 state columns. See `kernels.accumulators`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias, assert_never

import numpy as np
import pyarrow as pa

from nes_core.plan import AggregateCall
from nes_core.types import Field
from nes_worker.arrow import NUMPY_TYPES, Mask, NumpyArray, get_validity, get_values, to_arrow
from nes_worker.batch import Batch
from nes_worker.kernels.accumulators import (
    ADD,
    ADD_FLOAT,
    ADD_WITH_CARRY,
    INCREMENT,
    MAGNITUDE_MASK,
    MAX_UNSIGNED,
    MERGE_MOMENTS,
    clear_null_states,
)
from nes_worker.kernels.jit import Int64Array, Int64Matrix
from nes_worker.operators.aggregate.sort_keys import SIGN_BIT, convert_to_sort_keys, to_int64_bits


class AccumulatorKind(Enum):
    """A mergeable summary of a group's rows, which occupies one or more consecutive state columns."""

    ROW_COUNT = auto()
    NULL_COUNT = auto()
    INTEGER_SUM = auto()
    """A 128-bit sum in two signed state columns, `low` and `high`, with the value `high * 2^64 + low`."""
    FLOAT_SUM = auto()
    MIN = auto()
    MAX = auto()
    MOMENTS = auto()
    """The value count, the mean and the sum of squared deviations from the mean, in three state columns."""


_MERGE_OPERATIONS = {
    AccumulatorKind.ROW_COUNT: (ADD,),
    AccumulatorKind.NULL_COUNT: (ADD,),
    AccumulatorKind.INTEGER_SUM: (ADD_WITH_CARRY, ADD),
    AccumulatorKind.FLOAT_SUM: (ADD_FLOAT,),
    AccumulatorKind.MIN: (MAX_UNSIGNED,),
    AccumulatorKind.MAX: (MAX_UNSIGNED,),
    AccumulatorKind.MOMENTS: (MERGE_MOMENTS, None, None),
}
"""The operation that merges each state column. None marks a column that the preceding operation updates."""

SORT_KEY_MASKS = {AccumulatorKind.MAX: SIGN_BIT, AccumulatorKind.MIN: MAGNITUDE_MASK}
"""The XOR mask that converts a sort key to a `MIN` or `MAX` state.

Each mask maps the extremum to the greatest unsigned integer.
"""

Finalizer: TypeAlias = Callable[[Int64Matrix, Int64Array], NumpyArray]
"""Computes each group's result from the accumulator's state columns and the count of non-NULL values."""


class DecomposableAggregate(NamedTuple):
    """An aggregate whose result `finalize` computes from one accumulator of `kind`."""

    call: AggregateCall
    kind: AccumulatorKind
    finalize: Finalizer
    min_value_count: int = 1
    """The minimum number of non-NULL values that a group needs for a non-NULL result."""


class CountAggregate(NamedTuple):
    """An aggregate whose result is the count of non-NULL values, which `Accumulators` always maintains."""

    call: AggregateCall


class Accumulators:
    """The state column layout of a list of aggregates. Accumulators of equal kind and argument are shared.

    If there is any aggregate, column 0 counts rows. For a nullable argument, NULLs are counted instead of
    values, so a batch without NULLs needs no extra work. The column order is part of the checkpoint format.
    """

    def __init__(self, aggregates: Sequence[DecomposableAggregate | CountAggregate]) -> None:
        self._aggregates = {aggregate.call.result.name: aggregate for aggregate in aggregates}
        self._first_columns: dict[tuple[AccumulatorKind, Field | None], int] = {}
        operations: list[int | None] = []
        for aggregate in aggregates:
            for kind, argument in _list_required_accumulators(aggregate):
                if (kind, argument) not in self._first_columns:
                    self._first_columns[kind, argument] = len(operations)
                    operations += _MERGE_OPERATIONS[kind]
        self.state_column_count = len(operations)
        self.merge_steps = _to_step_matrix(
            [
                (operation, column, column)
                for column, operation in enumerate(operations)
                if operation is not None
            ]
        )
        """The accumulator steps that merge complete states."""

    def prepare_inputs(self, batch: Batch) -> tuple[Int64Matrix, Int64Matrix]:
        """Returns the accumulator steps and the input states with which to accumulate the rows of `batch`."""
        steps: list[tuple[int, int, int]] = []
        input_columns: list[NumpyArray] = []
        # The accumulators whose input columns need sort key encoding or NULL handling after they are copied.
        unfinished: list[tuple[AccumulatorKind, np.dtype[Any], Mask | None, slice]] = []
        for (kind, argument), first_column in self._first_columns.items():
            if argument is None:
                steps.append((INCREMENT, first_column, 0))
                continue
            valid = get_validity(array := batch.column(argument.name))
            if kind is AccumulatorKind.NULL_COUNT:
                row_states = [] if valid is None else [~valid]
            else:
                row_states = _make_row_states(kind, values := get_values(array))
                if valid is not None or kind in SORT_KEY_MASKS:
                    column_range = slice(len(input_columns), len(input_columns) + len(row_states))
                    unfinished.append((kind, values.dtype, valid, column_range))
            for offset, (operation, column) in enumerate(
                zip(_MERGE_OPERATIONS[kind], row_states, strict=False)
            ):
                if operation is not None:
                    steps.append((operation, first_column + offset, len(input_columns)))
                input_columns.append(column)
        if len(input_columns) == 1 and input_columns[0].dtype == np.int64 and not unfinished:
            return _to_step_matrix(steps), input_columns[0][np.newaxis]
        input_states = np.array(input_columns, np.int64).reshape(len(input_columns), batch.num_rows)
        for kind, dtype, valid, column_range in unfinished:
            if kind in SORT_KEY_MASKS:
                convert_to_sort_keys(input_states[column_range.start], dtype, SORT_KEY_MASKS[kind])
            if valid is not None:
                clear_null_states(valid, input_states[column_range])
        return _to_step_matrix(steps), input_states

    def compute_result(self, result_name: str, states: Int64Matrix) -> pa.Array:
        """Returns the result column `result_name` for the groups whose complete states are `states`."""
        aggregate = self._aggregates[result_name]
        argument = aggregate.call.argument
        value_counts = states[0]
        if (null_column := self._first_columns.get((AccumulatorKind.NULL_COUNT, argument))) is not None:
            value_counts = value_counts - states[null_column]
        if isinstance(aggregate, CountAggregate):
            return to_arrow(value_counts.view(np.uint64))
        valid = value_counts >= aggregate.min_value_count
        with np.errstate(all="ignore"):
            values = aggregate.finalize(states[self._first_columns[aggregate.kind, argument] :], value_counts)
            values = values.astype(NUMPY_TYPES[aggregate.call.result.type], copy=False)
        return to_arrow(values, None if valid.all() else valid)


def _list_required_accumulators(
    aggregate: DecomposableAggregate | CountAggregate,
) -> list[tuple[AccumulatorKind, Field | None]]:
    argument = aggregate.call.argument
    accumulators: list[tuple[AccumulatorKind, Field | None]] = [(AccumulatorKind.ROW_COUNT, None)]
    if argument and argument.nullable:
        accumulators.append((AccumulatorKind.NULL_COUNT, argument))
    if isinstance(aggregate, DecomposableAggregate):
        accumulators.append((aggregate.kind, argument))
    return accumulators


def _to_step_matrix(steps: Sequence[tuple[int, int, int]]) -> Int64Matrix:
    return np.array(steps, np.int64).reshape(len(steps), 3)


def _make_row_states(kind: AccumulatorKind, values: NumpyArray) -> list[NumpyArray]:
    """Returns the state columns of `kind` that treat each element of `values` as a one-row group.

    Trailing columns of zeros may be omitted. The caller encodes sort keys and clears the states of NULLs.
    """
    match kind:
        case AccumulatorKind.INTEGER_SUM:
            bits = to_int64_bits(values)
            # A uint64 of 2^63 or more is negative as an int64, so it carries one into the high column.
            return [bits, bits < 0] if values.dtype == np.uint64 and bits.min() < 0 else [bits]
        case AccumulatorKind.FLOAT_SUM | AccumulatorKind.MIN | AccumulatorKind.MAX:
            return [to_int64_bits(values)]
        case AccumulatorKind.MOMENTS:
            ones, zeros = (np.broadcast_to(constant, len(values)) for constant in (1, 0))
            return [ones, to_int64_bits(values.astype(np.float64, copy=False)), zeros]
        case AccumulatorKind.ROW_COUNT | AccumulatorKind.NULL_COUNT:
            raise ValueError(f"the accumulator {kind.name} reads no values")
        case _:
            assert_never(kind)
