"""Binds window joins."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from nes_coordinator.binder.context import BindContext, make_numbered_name
from nes_coordinator.binder.event_time import (
    assign_ingestion_time,
    assign_watermarks,
    bind_time,
    bind_time_in_scopes,
    bind_window,
)
from nes_coordinator.binder.expressions import ExpressionBinder
from nes_coordinator.binder.scope import BoundRelation, Scope, ScopeColumn, append_columns
from nes_coordinator.binder.window_bounds import WINDOW_BOUND_NAMES, check_join_bounds
from nes_coordinator.sql import ast
from nes_core.errors import Code, NesError
from nes_core.expressions import Column, Expr, collect_column_names
from nes_core.plan import WINDOW_END, WINDOW_START, Join, JoinKind, NamedExpression, Plan
from nes_core.types import Schema
from nes_core.windows import Window


def bind_join(
    left: BoundRelation, right: BoundRelation, step: ast.JoinStep, context: BindContext
) -> BoundRelation:
    left, right = _rename_colliding_columns(left, right)
    input_scope = Scope([*left.scope, *right.scope])
    for clause in [step.predicate], step.window.times:
        check_join_bounds(input_scope, clause)
    predicate = ExpressionBinder(input_scope, context, "ON").bind_condition(step.predicate)
    if step.kind is not JoinKind.INNER and not collect_column_names(predicate):
        message = "an outer join whose condition reads no column is not supported"
        raise NesError(Code.UnsupportedQuery, message, step.predicate.location)
    times = _bind_input_times(step.window, left.scope, right.scope, context)
    window = bind_window(step.window, times, [left.scope, right.scope], context)
    left_plan, left_time = _assign_input_watermarks(
        left.plan, times[0] if times else None, window, right.plan.schema
    )
    right_plan, right_time = _assign_input_watermarks(
        right.plan, times[1] if times else None, window, left_plan.schema
    )
    join = Join(left_plan, right_plan, step.kind, predicate, window, left_time, right_time)
    scope = _make_output_scope(
        [*_mark_join_bound_conflicts(left), *_mark_join_bound_conflicts(right)], join.schema
    )
    return BoundRelation(join, scope, max(left.depth, right.depth))


def _rename_colliding_columns(
    left: BoundRelation, right: BoundRelation
) -> tuple[BoundRelation, BoundRelation]:
    """Returns `left` and `right`, renaming plan columns that would collide in the join's output."""
    left_names, right_names = set(left.plan.schema.names), set(right.plan.schema.names)
    colliding_names, used_names = (left_names & right_names) | WINDOW_BOUND_NAMES, left_names | right_names

    def rename_column(column: ScopeColumn, side: str) -> NamedExpression:
        name = column.column.name
        if name in colliding_names:
            name = make_numbered_name(f"{column.qualifier or side}.{column.name}", used_names)
            used_names.add(name)
        return NamedExpression(name, column.column)

    def rename_columns(relation: BoundRelation, side: str) -> BoundRelation:
        if colliding_names.isdisjoint(relation.plan.schema.names):
            return relation
        return relation.add_projection([rename_column(each, side) for each in relation.scope], relation.scope)

    return rename_columns(left, "LEFT"), rename_columns(right, "RIGHT")


def _bind_input_times(
    clause: ast.WindowClause, left: Scope, right: Scope, context: BindContext
) -> list[Expr]:
    """Returns the time expressions of `left` and `right`, or an empty list for ingestion time.

    `clause` may list the two expressions in either order.
    """
    if len(clause.times) not in (0, 2):
        message = "a join's window needs a time column of each input, as in (left_ts, right_ts, SIZE 1 MIN)"
        raise NesError(Code.InvalidQuerySyntax, message, clause.location)
    for node in clause.times:
        bind_time_in_scopes(node, [left, right], context)
    for nodes in (clause.times, clause.times[::-1]):
        try:
            return [
                bind_time(node, scope, context) for node, scope in zip(nodes, (left, right), strict=False)
            ]
        except NesError:
            continue
    raise NesError(
        Code.CannotInferSchema, "both time columns belong to one input of the join", clause.location
    )


def _assign_input_watermarks(
    plan: Plan, time: Expr | None, window: Window, other_schema: Schema
) -> tuple[Plan, str]:
    """Returns the join input `plan` with watermarks on `time`, and the name of its time column.

    A `time` of None selects ingestion time. An added column avoids the names in `other_schema`, the schema of
    the other input.
    """
    if time is None:
        assigner = assign_ingestion_time(plan, window, other_schema.names)
        return assigner, assigner.time_column
    if isinstance(time, Column):
        return assign_watermarks(plan, time.name, window), time.name
    name = make_numbered_name("NES.TIME", plan.schema.names, other_schema.names)
    return assign_watermarks(append_columns(plan, {time: name}), name, window), name


def _mark_join_bound_conflicts(relation: BoundRelation) -> list[ScopeColumn]:
    return [
        replace(column, conflicts_with_join_bound=True)
        if column.name.upper() in WINDOW_BOUND_NAMES and not relation.plan.has_window_watermarks
        else column
        for column in relation.scope
    ]


def _make_output_scope(input_columns: Iterable[ScopeColumn], schema: Schema) -> Scope:
    """Returns the output scope of a join with `schema`: `input_columns`, then END and START.

    The two window bounds shadow input columns of the same name, and replace the bounds of an earlier join.
    """
    columns = [
        replace(
            each,
            column=Column.from_field(schema[each.column.name]),
            is_shadowed=each.name in WINDOW_BOUND_NAMES,
        )
        for each in input_columns
        if not each.is_join_bound
    ]
    for field in (WINDOW_END, WINDOW_START):
        columns.append(ScopeColumn(field.name, Column.from_field(field), is_join_bound=True))
    return Scope(columns)
