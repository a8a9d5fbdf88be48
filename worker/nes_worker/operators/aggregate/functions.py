"""Implements every aggregate function. `nes_coordinator.functions.aggregates` derives the result types.

To add an aggregate, add a case to `resolve_aggregate`.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, assert_never, cast

import numpy as np
import pyarrow as pa

from nes_core.config.settings import IntegerOverflow, Settings
from nes_core.errors import Code, NesError
from nes_core.plan import AggregateCall, AggregateFunction
from nes_core.types import DataType, Field
from nes_worker.arrow import NUMPY_TYPES, NumpyArray, get_validity, get_values, to_arrow
from nes_worker.batch import Batch
from nes_worker.kernels.jit import Int64Array, Int64Matrix, UInt32Array
from nes_worker.kernels.quickselect import find_middle_values
from nes_worker.operators.aggregate.accumulators import (
    SORT_KEY_MASKS,
    AccumulatorKind,
    Accumulators,
    CountAggregate,
    DecomposableAggregate,
)
from nes_worker.operators.aggregate.sort_keys import decode_sort_keys, take_sort_keys
from nes_worker.operators.base import EMPTY_BATCH
from nes_worker.operators.grouping import sort_rows_by_group
from nes_worker.operators.window_assignment import WindowedBatch
from nes_worker.state.hash_table import GroupHashTable

_HolisticComputation: TypeAlias = Generator[Batch, None, pa.Array]
"""A generator that yields `EMPTY_BATCH` between steps, and returns one result per group."""


class HolisticAggregate(NamedTuple):
    """An aggregate that `compute` evaluates from the rows, their group ids and the group count."""

    call: AggregateCall
    compute: Callable[[WindowedBatch, UInt32Array, int], _HolisticComputation]


ResolvedAggregate: TypeAlias = CountAggregate | DecomposableAggregate | HolisticAggregate


def resolve_aggregate(call: AggregateCall, settings: Settings) -> ResolvedAggregate:
    """Returns the implementation of `call`."""
    function, argument, result_type = call.function, call.argument, call.result.type
    if function is AggregateFunction.COUNT:
        return CountAggregate(call)
    if argument is None:
        raise ValueError(f"the aggregate {function.name} has no argument")
    sum_kind = AccumulatorKind.FLOAT_SUM if argument.type.is_float else AccumulatorKind.INTEGER_SUM
    match function:
        case AggregateFunction.SUM if result_type.is_integer:
            wraps_on_overflow = settings.integer_overflow is IntegerOverflow.WRAP
            return DecomposableAggregate(
                call, sum_kind, partial(_finalize_integer_sum, result_type, wraps_on_overflow)
            )
        case AggregateFunction.SUM:
            return DecomposableAggregate(call, sum_kind, partial(_finalize_float_sum, sum_kind))
        case AggregateFunction.AVG:
            return DecomposableAggregate(call, sum_kind, partial(_finalize_average, sum_kind))
        case AggregateFunction.MIN:
            return _define_extremum(call, AccumulatorKind.MIN)
        case AggregateFunction.MAX:
            return _define_extremum(call, AccumulatorKind.MAX)
        case AggregateFunction.VARIANCE:
            return _define_dispersion(call, _finalize_variance, ddof=1)
        case AggregateFunction.VAR_POP:
            return _define_dispersion(call, _finalize_variance, ddof=0)
        case AggregateFunction.STDDEV:
            return _define_dispersion(call, _finalize_standard_deviation, ddof=1)
        case AggregateFunction.STDDEV_POP:
            return _define_dispersion(call, _finalize_standard_deviation, ddof=0)
        case AggregateFunction.MEDIAN:
            return HolisticAggregate(call, partial(_compute_medians, argument))
        case AggregateFunction.COUNT_DISTINCT:
            return HolisticAggregate(call, partial(_count_distinct_values, argument))
        case _:
            assert_never(function)


def resolve_aggregates(
    calls: Sequence[AggregateCall], settings: Settings
) -> tuple[Accumulators, list[HolisticAggregate]]:
    """Returns the `Accumulators` of the decomposable `calls`, and a list of the holistic aggregates."""
    aggregates = [resolve_aggregate(call, settings) for call in calls]
    return (
        Accumulators([aggregate for aggregate in aggregates if not isinstance(aggregate, HolisticAggregate)]),
        [aggregate for aggregate in aggregates if isinstance(aggregate, HolisticAggregate)],
    )


def _finalize_integer_sum(
    result_type: DataType, wraps_on_overflow: bool, states: Int64Matrix, value_counts: Int64Array
) -> NumpyArray:
    """Returns the 128-bit sums in `states` as `result_type`.

    Raises `NesError` on overflow, unless `wraps_on_overflow` is true.
    """
    low, high = states[0], states[1]
    sums: NumpyArray = low.astype(NUMPY_TYPES[result_type], copy=False)
    if not wraps_on_overflow:
        in_range = high == (low < 0) if result_type is DataType.UINT64 else (high == 0) & (sums == low)
        if not in_range.all():
            group_index = in_range.argmin()
            exact_sum = (int(high[group_index]) << 64) + int(low[group_index])
            raise NesError(
                Code.ArithmeticalError,
                f"a SUM of {exact_sum} does not fit {result_type}; cast its argument to FLOAT64",
            )
    return sums


def _finalize_float_sum(kind: AccumulatorKind, states: Int64Matrix, value_counts: Int64Array) -> NumpyArray:
    sums = (
        states[0].view(np.float64) if kind is AccumulatorKind.FLOAT_SUM else states[0] + states[1] * 2.0**64
    )
    return cast(NumpyArray, sums)


def _finalize_average(kind: AccumulatorKind, states: Int64Matrix, value_counts: Int64Array) -> NumpyArray:
    return _finalize_float_sum(kind, states, value_counts) / value_counts


def _define_extremum(call: AggregateCall, kind: AccumulatorKind) -> DecomposableAggregate:
    xor_mask, result_type = SORT_KEY_MASKS[kind], call.result.type
    return DecomposableAggregate(
        call, kind, lambda states, _: decode_sort_keys(states[0] ^ xor_mask, result_type)
    )


def _define_dispersion(
    call: AggregateCall, finalize: Callable[[int, Int64Matrix, Int64Array], NumpyArray], *, ddof: int
) -> DecomposableAggregate:
    """Returns the aggregate that computes `call` by applying `finalize` to a `MOMENTS` accumulator.

    `ddof` is the delta degrees of freedom: 1 for a sample, 0 for a population.
    """
    return DecomposableAggregate(
        call, AccumulatorKind.MOMENTS, partial(finalize, ddof), min_value_count=ddof + 1
    )


def _finalize_variance(ddof: int, states: Int64Matrix, value_counts: Int64Array) -> NumpyArray:
    return cast(NumpyArray, states[2].view(np.float64) / (value_counts - ddof))


def _finalize_standard_deviation(ddof: int, states: Int64Matrix, value_counts: Int64Array) -> NumpyArray:
    return np.sqrt(_finalize_variance(ddof, states, value_counts))


def _compute_medians(
    argument: Field, windowed: WindowedBatch, group_ids: UInt32Array, group_count: int
) -> _HolisticComputation:
    group_ids, values = _drop_nulls(group_ids, windowed.batch.column(argument.name))
    group_offsets, row_indices = yield from sort_rows_by_group(group_ids, group_count)
    sort_keys = take_sort_keys(get_values(values), row_indices)
    middle_keys = np.zeros((2, group_count), np.int64)
    yield EMPTY_BATCH
    find_middle_values(sort_keys, group_offsets, middle_keys[0], middle_keys[1])
    lower, upper = decode_sort_keys(middle_keys, argument.type).astype(np.float64)
    with np.errstate(invalid="ignore"):
        medians = np.where(lower == upper, lower, lower / 2 + upper / 2)
    return to_arrow(medians, np.diff(group_offsets[:-1]) > 0)


def _count_distinct_values(
    argument: Field, windowed: WindowedBatch, group_ids: UInt32Array, group_count: int
) -> _HolisticComputation:
    # The group id is passed as the window start, which gives one entry per group and distinct value.
    distinct_pairs = GroupHashTable([argument.type], expected_group_count=len(group_ids) // 4)
    for row_range, step in windowed.split_into_steps([argument.name]):
        step_group_ids, values = _drop_nulls(group_ids[row_range], step.batch.column(argument.name))
        distinct_pairs.get_or_insert_ids(step_group_ids.astype(np.int64), [values])
        yield EMPTY_BATCH
    return to_arrow(np.bincount(distinct_pairs.window_starts, minlength=group_count).astype(np.uint64))


def _drop_nulls(group_ids: UInt32Array, values: pa.Array) -> tuple[UInt32Array, pa.Array]:
    valid = get_validity(values)
    return (group_ids, values) if valid is None else (group_ids[valid], values.drop_null())
