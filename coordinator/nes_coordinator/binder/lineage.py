"""Traces an output column of a plan back to the source columns that it copies."""

from __future__ import annotations

from typing import NamedTuple

from nes_core.expressions import Column, Expr, Literal
from nes_core.plan import (
    WINDOW_END,
    WINDOW_START,
    Aggregate,
    AggregateFunction,
    Join,
    Plan,
    Project,
    Source,
)


class ColumnOrigin(NamedTuple):
    source: Source
    column: str
    is_windowed: bool
    """Whether the output column contains window bounds over `column` instead of its values."""


def find_column_origins(node: Plan, name: str, is_windowed: bool = False) -> list[ColumnOrigin] | None:
    """Returns the source columns from which the column `name` of `node` is copied or windowed.

    The result is None for a computed column, and empty for a NULL literal. `is_windowed` is true if the
    traversal has already passed a window bound.
    """
    if isinstance(node, Source):
        return [ColumnOrigin(node, name, is_windowed)]
    if (
        isinstance(node, Project)
        and isinstance(expr := _get_item_expression(node, name), Literal)
        and expr.value is None
    ):
        return []
    is_window_bound = isinstance(node, Aggregate | Join) and name in (WINDOW_START.name, WINDOW_END.name)
    input_columns = _get_input_columns(node, name, is_window_bound)
    input_origins = [
        find_column_origins(child, column, is_windowed or is_window_bound) for child, column in input_columns
    ]
    return (
        [origin for each in input_origins for origin in each or ()]
        if input_origins and None not in input_origins
        else None
    )


def _get_item_expression(node: Project, name: str) -> Expr:
    return next(item.expr for item in node.items if item.name == name)


def _get_input_columns(node: Plan, name: str, is_window_bound: bool) -> list[tuple[Plan, str]]:
    match node:
        case Project():
            expr = _get_item_expression(node, name)
            return [(node.input, expr.name)] if isinstance(expr, Column) else []
        case Aggregate() if is_window_bound:
            return [(node.input, node.time_column)]
        case Aggregate() if name not in node.keys:
            call = next(call for call in node.calls if call.result.name == name)
            returns_input_value = call.function in (AggregateFunction.MIN, AggregateFunction.MAX)
            return [(node.input, call.argument.name)] if returns_input_value and call.argument else []
        case Join() if is_window_bound:
            return [(node.left, node.left_time_column), (node.right, node.right_time_column)]
    return [(child, name) for child in node.inputs if name in child.schema]
