"""The operators that do not depend on event time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Self

from nes_core.caching import cached_property
from nes_core.expression_formatting import format_expression
from nes_core.expressions import Column, Expr, collect_column_names, substitute_columns
from nes_core.plan.base import LabelStyle, Plan, UnaryNode
from nes_core.plan.properties import Partitioning, Statefulness
from nes_core.plan.validation import require_well_formed, validate_columns, validate_predicate_type
from nes_core.types import Field, Schema

__all__ = ["Filter", "Infer", "Limit", "Model", "NamedExpression", "Project", "Union"]


@dataclass(frozen=True, eq=False)
class Filter(UnaryNode):
    """Emits the input rows for which `predicate` is true, and drops rows for which it is false or NULL."""

    predicate: Expr

    statefulness = Statefulness.STATELESS
    is_row_wise = True

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.predicate,)

    def estimate_output_size(self, input_size: int) -> int:
        return math.ceil(input_size / 2)

    def format_label(self, style: LabelStyle) -> str:
        return f"SELECTION({style.format_expression(self.predicate)})"

    def _validate_fields(self) -> None:
        validate_predicate_type(self.predicate)


@dataclass(frozen=True)
class NamedExpression:
    name: str
    expr: Expr


@dataclass(frozen=True, eq=False)
class Project(UnaryNode):
    """Computes one output column per element of `items` from each input row. `items` is not empty."""

    items: tuple[NamedExpression, ...]
    star_item_count: int = field(default=0, compare=False)
    """The number of leading items that were written as `*`, for EXPLAIN."""

    statefulness = Statefulness.STATELESS
    is_row_wise = True
    preserves_rows = True

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_fields(Field(item.name, item.expr.type, item.expr.nullable) for item in self.items)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(item.expr for item in self.items)

    @cached_property
    def passthrough_columns(self) -> Mapping[str, Column]:
        return {item.name: item.expr for item in self.items if isinstance(item.expr, Column)}

    def get_required_columns(self, output_columns: Set[str]) -> Set[str]:
        return collect_column_names(*(item.expr for item in self.items if item.name in output_columns))

    def prune_outputs(self, output_columns: Set[str]) -> Self:
        if output_columns >= set(self.schema.names):
            return self
        keeps_star = all(item.name in output_columns for item in self.items[: self.star_item_count])
        return replace(
            self,
            items=tuple(item for item in self.items if item.name in output_columns),
            star_item_count=self.star_item_count if keeps_star else 0,
        )

    def rewrite_predicate(self, predicate: Expr) -> Expr:
        return substitute_columns(predicate, self.passthrough_columns)

    def estimate_output_size(self, input_size: int) -> int:
        return min(input_size, math.ceil(input_size * self.schema.byte_width / self.input.schema.byte_width))

    def format_label(self, style: LabelStyle) -> str:
        item_labels = ["*"] if self.star_item_count else []
        for item in self.items[self.star_item_count :]:
            alias = "" if item.name == format_expression(item.expr) else f" as {item.name}"
            item_labels.append(style.format_expression(item.expr) + alias)
        return f"PROJECTION(fields: [{', '.join(item_labels)}])"


@dataclass(frozen=True, eq=False)
class Union(Plan):
    """Emits all rows of all `branches`, including duplicates.

    Columns are matched by name, and have the order of the first branch.
    """

    branches: tuple[Plan, ...]

    statefulness = Statefulness.STATELESS

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_fields(
            replace(column, nullable=any(branch.schema[column.name].nullable for branch in self.branches))
            for column in self.branches[0].schema
        )

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.branches

    def with_inputs(self, inputs: Sequence[Plan]) -> Self:
        return replace(self, branches=tuple(inputs))

    @cached_property
    def partitioning(self) -> Partitioning:
        return Partitioning.BY_BRANCH

    @cached_property
    def has_partial_aggregates(self) -> bool:
        return any(branch.has_partial_aggregates for branch in self.branches)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    @property
    def passthrough_columns(self) -> Mapping[str, Column]:
        return {column.name: Column.from_field(column) for column in self.schema}

    def format_label(self, style: LabelStyle) -> str:
        return "UnionWith"

    def _validate_fields(self) -> None:
        require_well_formed(self.branches, "a union has no branches")
        for branch in self.branches[1:]:
            validate_columns(self.branches[0].schema, branch.schema)


@dataclass(frozen=True, eq=False)
class Limit(UnaryNode):
    """Emits the first `row_count` rows to arrive, and then ends the stream."""

    row_count: int

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def estimate_output_size(self, input_size: int) -> int:
        return math.ceil(input_size / 100)

    def format_label(self, style: LabelStyle) -> str:
        return f"LIMIT({self.row_count})"


@dataclass(frozen=True)
class Model:
    """An ONNX model. The plan contains the model file, because placement may choose any worker for it."""

    name: str
    onnx_bytes: bytes = field(repr=False)
    inputs: Schema
    outputs: Schema


@dataclass(frozen=True, eq=False)
class Infer(UnaryNode):
    """Appends the outputs of `model` to each row."""

    model: Model

    statefulness = Statefulness.STATELESS
    is_row_wise = True
    preserves_rows = True

    @cached_property
    def schema(self) -> Schema:
        return Schema((*self.input.schema, *self.model.outputs))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(map(Column.from_field, self.model.inputs))

    def format_label(self, style: LabelStyle) -> str:
        if style.is_logical:
            return f"INFER_MODEL_NAME(model: {self.model.name})"
        return f"INFER_MODEL(inputFields: [{', '.join(self.model.inputs.names)}])"
