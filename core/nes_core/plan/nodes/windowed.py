"""The window operators: aggregation and join."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

from nes_core.caching import cached_property
from nes_core.expressions import Column, Expr, collect_column_names
from nes_core.plan.base import LabelStyle, Plan, UnaryNode
from nes_core.plan.validation import (
    require_well_formed,
    validate_expressions,
    validate_key_count,
    validate_predicate_type,
    validate_window,
)
from nes_core.types import DataType, Field, Schema
from nes_core.windows import Window

__all__ = [
    "WINDOW_END",
    "WINDOW_START",
    "Aggregate",
    "AggregateCall",
    "AggregateFunction",
    "AggregateMode",
    "Join",
    "JoinKind",
]

WINDOW_START = Field("START", DataType.UINT64, nullable=False)
WINDOW_END = Field("END", DataType.UINT64, nullable=False)


class AggregateFunction(Enum):
    COUNT = "COUNT"
    COUNT_DISTINCT = "COUNT_DISTINCT"
    SUM = "SUM"
    MIN = "MIN"
    MAX = "MAX"
    AVG = "AVG"
    MEDIAN = "MEDIAN"
    STDDEV = "STDDEV"
    STDDEV_POP = "STDDEV_POP"
    VARIANCE = "VARIANCE"
    VAR_POP = "VAR_POP"

    @property
    def is_holistic(self) -> bool:
        """Whether the function needs all values of a group, so that it has no partial aggregate."""
        return self in (AggregateFunction.MEDIAN, AggregateFunction.COUNT_DISTINCT)


@dataclass(frozen=True)
class AggregateCall:
    """A call of `function` on the input column `argument`, which is None for COUNT(*).

    `result` is the output column. The value of a SUM must fit its type.
    """

    function: AggregateFunction
    argument: Field | None
    result: Field


class AggregateMode(Enum):
    """The phase of an `Aggregate` in one-phase or two-phase aggregation. EXPLAIN and metrics show `value`."""

    SINGLE = "COMPLETE"
    """Aggregates input rows to final results."""
    PARTIAL = "PARTIAL"
    """Reduces input rows to one partial aggregate per pane and key, to save network traffic."""
    FINAL = "MERGE"
    """Merges the output of PARTIAL nodes that differ from this node only in their input."""


_ESTIMATED_REDUCTION_FACTORS = {AggregateMode.SINGLE: 20, AggregateMode.PARTIAL: 10, AggregateMode.FINAL: 2}


@dataclass(frozen=True, eq=False)
class Aggregate(UnaryNode):
    """Emits one row per non-empty window and distinct value of `keys`. NULL keys form one group."""

    window: Window
    time_column: str
    keys: tuple[str, ...]
    calls: tuple[AggregateCall, ...]
    mode: AggregateMode = AggregateMode.SINGLE

    @cached_property
    def schema(self) -> Schema:
        keys = [self.input.schema[key] for key in self.keys]
        if self.mode is AggregateMode.PARTIAL:
            # The batches also have accumulator columns, whose layout only the workers know.
            return Schema.from_fields(dict.fromkeys([self.input.schema[self.time_column], *keys]))
        return Schema((WINDOW_START, WINDOW_END, *keys, *(call.result for call in self.calls)))

    @property
    def is_holistic(self) -> bool:
        return any(call.function.is_holistic for call in self.calls)

    @property
    def can_be_shared(self) -> bool:
        return True

    @cached_property
    def event_time_column(self) -> str | None:
        return self.time_column if self.mode is AggregateMode.PARTIAL else WINDOW_START.name

    @cached_property
    def has_window_watermarks(self) -> bool:
        return True

    @cached_property
    def has_partial_aggregates(self) -> bool:
        return self.mode is AggregateMode.PARTIAL

    @property
    def expressions(self) -> tuple[Expr, ...]:
        columns = [self.input.schema[name] for name in (self.time_column, *self.keys)]
        if self.mode is not AggregateMode.FINAL:
            columns += [call.argument for call in self.calls if call.argument]
        return tuple(map(Column.from_field, columns))

    @property
    def passthrough_columns(self) -> Mapping[str, Column]:
        return {key: Column.from_field(self.input.schema[key]) for key in self.keys}

    def get_required_columns(self, output_columns: Set[str]) -> Set[str]:
        return collect_column_names(*self.prune_outputs(output_columns).expressions)

    def prune_outputs(self, output_columns: Set[str]) -> Self:
        if self.mode is not AggregateMode.SINGLE:
            # Both phases must have the same calls, which determine the accumulator columns.
            return self
        return replace(self, calls=tuple(call for call in self.calls if call.result.name in output_columns))

    def get_filterable_columns(self, input_index: int) -> Collection[str]:
        return self.keys

    def estimate_output_size(self, input_size: int) -> int:
        return math.ceil(input_size / _ESTIMATED_REDUCTION_FACTORS[self.mode])

    def format_label(self, style: LabelStyle) -> str:
        calls = (
            f"{call.result.name} as {call.function.name.title().replace('_', '')}()" for call in self.calls
        )
        prefix = "" if self.mode is AggregateMode.SINGLE else f"{self.mode.value} "
        return f"{prefix}WINDOW AGG({', '.join(calls)})"

    def format_details(self, style: LabelStyle) -> list[str]:
        arguments = (call.argument.name if call.argument else "*" for call in self.calls)
        return [
            _format_window(self.window, self.time_column),
            f"keys: ({', '.join(self.keys)})",
            f"of: ({', '.join(arguments)})",
        ]

    def _validate_fields(self) -> None:
        validate_window(self.window, self.time_column, self.input.schema)
        validate_key_count(len(self.keys), "an aggregation")
        for key in self.keys:
            require_well_formed(key in self.input.schema, f'the grouping key "{key}" is not an input column')
        for call in self.calls:
            function = call.function
            require_well_formed(
                call.argument or function is AggregateFunction.COUNT, f"{function.name} has no argument"
            )
            require_well_formed(
                self.mode is AggregateMode.SINGLE or not function.is_holistic,
                f"{function.name} is holistic, and cannot run in the mode {self.mode.name}",
            )


class JoinKind(Enum):
    INNER = "INNER"
    LEFT = "LEFT"
    RIGHT = "RIGHT"
    FULL = "FULL"

    @property
    def is_left_preserved(self) -> bool:
        """Whether the join emits a left row that has no match, padded with NULLs."""
        return self in (JoinKind.LEFT, JoinKind.FULL)

    @property
    def is_right_preserved(self) -> bool:
        """Whether the join emits a right row that has no match, padded with NULLs."""
        return self in (JoinKind.RIGHT, JoinKind.FULL)


@dataclass(frozen=True, eq=False)
class Join(Plan):
    """Emits, per window, the pairs of `left` and `right` rows for which `predicate` is true.

    An outer `kind` also emits unmatched rows, padded with NULLs. The inputs must have no column name in
    common.
    """

    left: Plan
    right: Plan
    kind: JoinKind
    predicate: Expr
    window: Window
    left_time_column: str
    right_time_column: str
    keys: tuple[tuple[Expr, Expr], ...] = ()
    """The hash keys: (left, right) operands of `=` conjuncts of `predicate`. Empty for a nested-loop join."""

    @cached_property
    def schema(self) -> Schema:
        return Schema((*self._get_output_fields(0), *self._get_output_fields(1), WINDOW_END, WINDOW_START))

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.left, self.right

    def with_inputs(self, inputs: Sequence[Plan]) -> Self:
        return replace(self, left=inputs[0], right=inputs[1])

    @property
    def can_be_shared(self) -> bool:
        return True

    @cached_property
    def event_time_column(self) -> str | None:
        return WINDOW_START.name

    @cached_property
    def has_window_watermarks(self) -> bool:
        return True

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (
            self.predicate,
            Column.from_field(self.left.schema[self.left_time_column]),
            Column.from_field(self.right.schema[self.right_time_column]),
            *(operand for key in self.keys for operand in key),
        )

    def get_filterable_columns(self, input_index: int) -> Collection[str]:
        # A filter below a NULL-padded input would produce more padded rows instead of fewer rows.
        return () if self._is_null_padded(input_index) else self.inputs[input_index].schema.names

    def format_label(self, style: LabelStyle) -> str:
        kind = "INNER" if self.kind is JoinKind.INNER else f"OUTER_{self.kind.name}"
        return f"Join({kind}_JOIN, {style.format_expression(self.predicate)})"

    def format_details(self, style: LabelStyle) -> list[str]:
        window = _format_window(self.window, f"{self.left_time_column}, {self.right_time_column}")
        keys = ", ".join(" = ".join(map(style.format_expression, key)) for key in self.keys)
        algorithm = f"HASH_JOIN on {keys}" if self.keys else "NESTED_LOOP_JOIN"
        return [window] if style.is_logical else [window, f"algorithm: {algorithm}"]

    def _validate_fields(self) -> None:
        left_schema, right_schema = self.left.schema, self.right.schema
        for name in left_schema.names:
            require_well_formed(name not in right_schema, f'the inputs of a join share a column, "{name}"')
        validate_window(self.window, self.left_time_column, left_schema)
        validate_window(self.window, self.right_time_column, right_schema)
        validate_predicate_type(self.predicate)
        validate_key_count(len(self.keys), "a join")
        validate_expressions((left_key for left_key, _ in self.keys), left_schema)
        validate_expressions((right_key for _, right_key in self.keys), right_schema)

    def _is_null_padded(self, input_index: int) -> bool:
        return self.kind.is_left_preserved if input_index else self.kind.is_right_preserved

    def _get_output_fields(self, input_index: int) -> list[Field]:
        is_padded = self._is_null_padded(input_index)
        schema = self.inputs[input_index].schema
        return [replace(column, nullable=True) if is_padded else column for column in schema]


def _format_window(window: Window, time_columns: str) -> str:
    if window.size == window.slide:
        return f"window: TUMBLING({time_columns}, SIZE {window.size} MS)"
    return f"window: SLIDING({time_columns}, SIZE {window.size} MS, ADVANCE BY {window.slide} MS)"
