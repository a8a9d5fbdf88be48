"""Compares the window operators, called directly, with reference implementations in plain Python."""

import statistics
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Column, build_conjunction
from nes_core.plan import (
    Aggregate,
    AggregateCall,
    AggregateFunction,
    AggregateMode,
    AssignWatermark,
    Join,
    JoinKind,
    Values,
)
from nes_core.types import DataType, Field, Schema
from nes_core.watermarks import MAX_WATERMARK
from nes_core.windows import Window
from nes_worker import row_sizes
from nes_worker.arrow import to_arrow_schema
from nes_worker.event_time import compute_watermark, read_timestamps
from nes_worker.operators import grouping, window_assignment
from nes_worker.operators.aggregate import create_aggregate_operator, panes, pre_aggregation, two_stacks
from nes_worker.operators.aggregate.functions import HolisticAggregate, resolve_aggregate, resolve_aggregates
from nes_worker.operators.aggregate.operator import WindowAggregateOperator
from nes_worker.operators.aggregate.perfect_hash import PerfectHashPreAggregator
from nes_worker.operators.base import OperatorContext
from nes_worker.operators.join import joined_batch, window_join
from nes_worker.operators.join.window_join import WindowJoinOperator
from nes_worker.operators.watermarks import WatermarkGenerator
from nes_worker.state import row_buffer
from nes_worker.state.snapshot_file import read_snapshot_file, write_snapshot_file

T, K, S, V = FIELDS = (
    Field("T", DataType.INT64),
    Field("K", DataType.INT32),
    Field("S", DataType.VARSIZED),
    Field("V", DataType.INT64),
)
INPUT = Values(Schema(FIELDS), ())
CONTEXT = OperatorContext(Settings())
REFERENCE_AGGREGATES = {
    "COUNT": (DataType.UINT64, len),
    "SUM": (DataType.INT64, lambda values: sum(values) if values else None),
    "MIN": (DataType.INT64, lambda values: min(values, default=None)),
    "MAX": (DataType.INT64, lambda values: max(values, default=None)),
    "AVG": (DataType.FLOAT64, lambda values: statistics.fmean(values) if values else None),
    "STDDEV": (DataType.FLOAT64, lambda values: statistics.stdev(values) if len(values) > 1 else None),
    "MEDIAN": (DataType.FLOAT64, lambda values: statistics.median(values) if values else None),
    "COUNT_DISTINCT": (DataType.UINT64, lambda values: len(set(values))),
}
"""The result type and reference implementation of each aggregate function."""


@pytest.fixture(autouse=True, scope="module")
def lowered_thresholds():
    """Lowers the operators' size thresholds, so that small inputs exercise the large-input code paths."""
    with pytest.MonkeyPatch.context() as patch:
        for module in panes, two_stacks, window_join, joined_batch:
            patch.setattr(module, "MAX_OUTPUT_ROWS", 5)
        patch.setattr(pre_aggregation, "_MIN_BATCH_ROWS", 2)
        patch.setattr(pre_aggregation, "_MAX_BACKOFF_BATCHES", 1)
        patch.setattr(pre_aggregation, "_MIN_REDUCTION_FACTOR", 1)
        patch.setattr(two_stacks, "_KEY_EVICTION_MARGIN", -100)
        patch.setattr(window_assignment, "_MAX_GROUP_ROWS", 7)
        patch.setattr(window_assignment, "_MAX_GROUP_BYTES", 500)
        patch.setattr(row_buffer, "_SMALL_BATCH_ROWS", 3)
        for module in grouping, window_assignment:
            patch.setattr(module, "MAX_STEP_ROWS", 4)
        patch.setattr(row_sizes, "MAX_BATCH_BYTES", 200)
        yield


windows = st.builds(Window, st.integers(1, 30), st.integers(1, 12), st.integers(0, 20))
row_values = st.tuples(
    st.none() | st.integers(-2, 2),
    st.sampled_from([None, b"", b"a", b"longer than a word", b"longer than a word!"]),
    st.none() | st.integers(-50, 50),
)


@st.composite
def generate_stream(draw):
    """Generates a list of batches, each a list of rows. Timestamps are ordered only across batches."""
    batches, max_timestamp = [], 0
    for rows in draw(st.lists(st.lists(st.tuples(st.integers(0, 25), row_values), min_size=1), max_size=12)):
        max_timestamp += draw(st.sampled_from([0, 0, 0, 100]))
        batches.append([(max_timestamp + offset, *values) for offset, values in rows])
        max_timestamp = max(row[0] for row in batches[-1])
    return batches


def make_batch(rows, schema=INPUT.schema):
    return pa.RecordBatch.from_arrays(list(zip(*rows, strict=True)), schema=to_arrow_schema(schema))


def run_operator(operator, batches):
    """Passes each of `batches` and its watermark to input 0 of `operator`, followed by `MAX_WATERMARK`.

    Returns the list of output batches.
    """
    output = []
    for batch in batches:
        output += operator.on_batch(operator.prepare_batch(batch, 0), 0)
        output += operator.on_watermark(compute_watermark(batch.column("T")))
    return [*output, *operator.on_watermark(MAX_WATERMARK)]


class RestartingOperator:
    """An operator proxy that snapshots and restores the wrapped operator after each watermark.

    Each restore reads a snapshot file into a new instance, created by `factory(node, context)`.
    """

    def __init__(self, factory, node, context):
        self._create_operator = partial(factory, node, context)
        self._operator = self._create_operator()

    def __getattr__(self, name):
        return getattr(self._operator, name)

    def on_watermark(self, watermark):
        output = list(self._operator.on_watermark(watermark))
        with tempfile.TemporaryDirectory() as snapshot_directory:
            path = Path(snapshot_directory, "state")
            write_snapshot_file(path, self._operator.snapshot_state())
            self._operator = self._create_operator()
            self._operator.restore_state(read_snapshot_file(path))
        return output


operator_builders = st.sampled_from(
    [lambda factory, node, context: factory(node, context), RestartingOperator]
)


def collect_rows(batches, column_names):
    return [
        row
        for batch in batches
        if batch.num_rows
        for row in zip(*(batch.column(name).to_pylist() for name in column_names), strict=True)
    ]


def list_window_starts(timestamp, window):
    return [start for start in range(0, timestamp + 1, window.slide) if timestamp < start + window.size]


def make_aggregate(window, keys, function_names):
    calls = [
        AggregateCall(AggregateFunction[name], V, Field(name, REFERENCE_AGGREGATES[name][0]))
        for name in function_names
    ]
    return Aggregate(INPUT, window, "T", tuple(keys), tuple(calls))


@given(
    generate_stream(),
    windows,
    st.lists(st.sampled_from("KS"), unique=True),
    st.lists(st.sampled_from(list(REFERENCE_AGGREGATES)), unique=True, max_size=4),
    st.booleans(),
    operator_builders,
)
def test_aggregates_match_reference(stream, window, keys, function_names, is_two_phase, build_operator):
    groups = defaultdict(list)
    for timestamp, integer_key, string_key, value in (row for rows in stream for row in rows):
        for start in list_window_starts(timestamp, window):
            key = tuple({"K": integer_key, "S": string_key}[name] for name in keys)
            groups[start, start + window.size, *key] += [value] * (value is not None)

    def run_aggregate(mode, batches):
        return run_operator(
            build_operator(create_aggregate_operator, replace(node, mode=mode), CONTEXT), batches
        )

    node, batches = make_aggregate(window, keys, function_names), list(map(make_batch, stream))
    if is_two_phase and not node.is_holistic:
        partials = run_aggregate(AggregateMode.PARTIAL, batches)
        output = run_aggregate(AggregateMode.FINAL, [pa.concat_batches(partials)] if partials else [])
    else:
        output = run_aggregate(AggregateMode.SINGLE, batches)

    rows, key_width = collect_rows(output, node.schema.names), 2 + len(keys)
    assert Counter(row[:key_width] for row in rows) == Counter(groups.keys())
    for row in rows:
        expected = [REFERENCE_AGGREGATES[name][1](groups[row[:key_width]]) for name in function_names]
        assert row[key_width:] == pytest.approx(expected)


@pytest.mark.parametrize("function", AggregateFunction)
def test_aggregate_implementation_matches_is_holistic(function):
    aggregate = resolve_aggregate(AggregateCall(function, V, Field("R", DataType.FLOAT64)), Settings())
    assert isinstance(aggregate, HolisticAggregate) == function.is_holistic


def test_perfect_hash_distinguishes_null_from_zero_and_empty_string():
    keys = list(product([None, 0, 1], [None, b"", b"longer than two words", b"longer tHan two words"]))
    rows = [(timestamp, *key, 1) for row_count, key in enumerate(keys, 9) for timestamp in range(row_count)]
    node, batch = make_aggregate(Window(100, 100, 0), "KS", ["COUNT"]), make_batch(rows)
    accumulators, _ = resolve_aggregates(node.calls, Settings())
    partials = PerfectHashPreAggregator(node, accumulators).pre_aggregate(batch, *read_timestamps(batch, "T"))
    actual_keys = zip(*(column.to_pylist() for column in partials.key_columns), strict=True)
    assert dict(zip(actual_keys, partials.states[0], strict=True)) == Counter(row[1:3] for row in rows)


@given(
    generate_stream(),
    generate_stream(),
    windows,
    st.sampled_from(JoinKind),
    st.booleans(),
    st.booleans(),
    operator_builders,
)
def test_joins_match_reference(left, right, window, join_kind, has_hash_keys, has_inequality, build_operator):
    right_input = Values(Schema.from_fields(replace(field, name=field.name + "2") for field in FIELDS), ())
    column_pairs = [
        (Column.from_field(field), Column.from_field(right_input.schema[field.name + "2"]))
        for field in (K, S, V)
    ]
    conjuncts = [
        Call(name, pair, DataType.BOOLEAN, True) for name, pair in zip("==<", column_pairs, strict=True)
    ]
    predicate = build_conjunction(conjuncts[: 2 + has_inequality])
    node = Join(
        INPUT, right_input, join_kind, predicate, window, "T", "T2", tuple(column_pairs[: 2 * has_hash_keys])
    )

    def is_match(left_row, right_row):
        is_less = None not in (left_row[3], right_row[3]) and left_row[3] < right_row[3]
        return (
            None not in left_row[1:3] and left_row[1:3] == right_row[1:3] and (is_less or not has_inequality)
        )

    rows_by_window, expected, nulls = defaultdict(lambda: ([], [])), [], (None,) * 4
    for input_index, stream in enumerate((left, right)):
        for row in (row for rows in stream for row in rows):
            for start in list_window_starts(row[0], window):
                rows_by_window[start][input_index].append(row)
    for start, (left_rows, right_rows) in rows_by_window.items():
        rows = [row + other for row in left_rows for other in right_rows if is_match(row, other)]
        if join_kind.is_left_preserved:
            rows += [
                row + nulls for row in left_rows if not any(is_match(row, other) for other in right_rows)
            ]
        if join_kind.is_right_preserved:
            rows += [
                nulls + row for row in right_rows if not any(is_match(other, row) for other in left_rows)
            ]
        expected += [(*row, start + window.size, start) for row in rows]

    operator = build_operator(WindowJoinOperator, node, CONTEXT)
    for rows in right:
        operator.on_batch(operator.prepare_batch(make_batch(rows, right_input.schema), 1), 1)
    output = run_operator(operator, map(make_batch, left))
    assert Counter(collect_rows(output, node.schema.names)) == Counter(expected)
    assert operator.state_bytes == 0


def split_timestamps(timestamps, batch_size):
    column = pa.array(timestamps, pa.int64())
    return [
        pa.record_batch({"T": column[start : start + batch_size]})
        for start in range(0, len(column), batch_size)
    ]


@given(st.lists(st.integers(0, 60), min_size=1), windows, st.integers(1, 9))
def test_late_row_dropping_is_independent_of_batch_size(timestamps, window, batch_size):
    context = OperatorContext(Settings.parse({"sql.late_rows": "DROP"}))
    operator = WatermarkGenerator(AssignWatermark(INPUT, "T", window), context)
    expected = [
        (timestamp,)
        for index, timestamp in enumerate(timestamps)
        if window.get_end(window.find_first_ending_after(timestamp))
        >= max(timestamps[:index], default=0) - window.watermark_delay
    ]
    assert collect_rows(run_operator(operator, split_timestamps(timestamps, batch_size)), ["T"]) == expected
    assert operator.get_metrics()["late_rows"] == len(timestamps) - len(expected)


@given(
    st.lists(st.none() | st.integers(0, 60), min_size=1),
    st.integers(1, 20),
    st.integers(1, 4),
    st.integers(1, 9),
    operator_builders,
)
def test_outlier_detection_is_independent_of_batch_size(
    timestamps, max_jump, confirmation_row_count, batch_size, build_operator
):
    context = OperatorContext(Settings(max_time_jump_ms=max_jump, time_jump_rows=confirmation_row_count))
    node = AssignWatermark(Values(Schema.from_fields([T]), ()), "T", Window(5, 5))
    operator = build_operator(WatermarkGenerator, node, context)
    valid_timestamps, expected = [timestamp for timestamp in timestamps if timestamp is not None], []
    for next_index, timestamp in enumerate(valid_timestamps, 1):
        max_timestamp = max(expected, default=-1)
        following = valid_timestamps[next_index : next_index + confirmation_row_count]
        is_contradicted = any(max_timestamp - max_jump <= later < timestamp - max_jump for later in following)
        if timestamp - max_timestamp <= max_jump or not is_contradicted:
            expected.append(timestamp)
    output = run_operator(operator, split_timestamps(timestamps, batch_size))
    actual = [timestamp for (timestamp,) in collect_rows(output, ["T"])]
    assert [timestamp for timestamp in actual if timestamp is not None] == expected
    assert actual.count(None) == timestamps.count(None)
    outlier_count = len(valid_timestamps) - len(expected)
    assert operator.get_metrics() == {"late_rows": 0, "outlying_rows": outlier_count, "held_rows": 0}


@given(generate_stream(), st.integers(1, 4), st.integers(2, 40), st.integers(0, 11))
def test_sliding_window_resumes_from_snapshot(stream, slide, size, snapshot_index):
    node, batches = make_aggregate(Window(size, slide), "KS", ["SUM", "MAX"]), list(map(make_batch, stream))
    original, restored = WindowAggregateOperator(node, CONTEXT), WindowAggregateOperator(node, CONTEXT)
    for batch in batches[:snapshot_index]:
        original.on_batch(original.prepare_batch(batch, 0), 0)
        list(original.on_watermark(compute_watermark(batch.column("T"))))
    snapshot = original.snapshot_state()
    expected = collect_rows(run_operator(original, batches[snapshot_index:]), node.schema.names)
    restored.restore_state(snapshot)
    actual = collect_rows(run_operator(restored, batches[snapshot_index:]), node.schema.names)
    assert Counter(actual) == Counter(expected)


@given(
    st.lists(st.binary(max_size=18), min_size=1, max_size=4),
    st.integers(-100, 100),
    st.sampled_from([Window(10, 10), Window(30, 10)]),
    st.randoms(use_true_random=True),
)
def test_aggregate_matches_reference_for_low_cardinality_keys(string_keys, min_key, window, random):
    rows = [
        (random.randrange(5, 45), min_key + random.randrange(3), random.choice(string_keys), value)
        for value in range(200)
    ]
    expected = Counter()
    for timestamp, integer_key, string_key, value in rows:
        for start in list_window_starts(timestamp, window):
            expected[start, integer_key, string_key] += value
    operator = WindowAggregateOperator(make_aggregate(window, "KS", ["SUM"]), CONTEXT)
    actual = collect_rows(run_operator(operator, [make_batch(rows)]), ["START", "K", "S", "SUM"])
    assert sorted(actual) == sorted((*key, total) for key, total in expected.items())


def test_late_row_is_rejected_after_restore():
    operator = RestartingOperator(
        WindowAggregateOperator, make_aggregate(Window(1000, 1000), [], ["COUNT"]), CONTEXT
    )
    with pytest.raises(NesError, match="time 500 arrived 1000 ms late"):
        run_operator(operator, [make_batch([(timestamp, 1, b"", 1)]) for timestamp in (100, 1500, 500)])


def test_late_row_error_reports_minimum_watermark_delay():
    def run_aggregate_with_delay(watermark_delay):
        operator = WindowAggregateOperator(
            make_aggregate(Window(10, 10, watermark_delay), [], ["SUM"]), CONTEXT
        )
        batches = [make_batch([(timestamp, 0, b"", 1)]) for timestamp in (5, 25, 9)]
        return collect_rows(run_operator(operator, batches), ["SUM"])

    with pytest.raises(NesError, match=r"16 ms late.*\[0, 10\).*16 MS") as exc_info:
        run_aggregate_with_delay(0)
    assert exc_info.value.code is Code.WindowingError
    assert run_aggregate_with_delay(16) == [(2,), (1,)]


def test_sum_checks_overflow_only_in_final_result():
    def compute_sum(values):
        operator = WindowAggregateOperator(make_aggregate(Window(10, 10), [], ["SUM"]), CONTEXT)
        return collect_rows(
            run_operator(operator, [make_batch([(0, 0, b"", value)]) for value in values]), ["SUM"]
        )

    maximum = 2**63 - 1
    assert compute_sum([maximum, maximum, -maximum, -maximum, -maximum, -1]) == [(-(2**63),)]
    with pytest.raises(NesError, match=f"{maximum + 1} does not fit INT64"):
        compute_sum([maximum, 1])


@pytest.mark.parametrize("slide", [1000, 250])
def test_state_size_is_bounded_under_key_churn(slide):
    operator = WindowAggregateOperator(make_aggregate(Window(1000, slide), ["K", "S"], ["COUNT"]), CONTEXT)
    state_sizes = []
    for batch_index in range(60):
        keys = range(batch_index * 500, batch_index * 500 + 500)
        batch = make_batch([(key, key, b"%d" % key, 1) for key in keys])
        operator.on_batch(operator.prepare_batch(batch, 0), 0)
        list(operator.on_watermark(keys[-1]))
        state_sizes.append(operator.state_bytes)
    assert max(state_sizes[30:]) <= 1.1 * max(state_sizes[:15])
