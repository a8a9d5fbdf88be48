"""Binds one SELECT: its filter, window, select list and HAVING."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nes_coordinator.binder.aggregation import AggregationBinder
from nes_coordinator.binder.context import BindContext, generate_numbered_names
from nes_coordinator.binder.expressions import ExpressionBinder, is_aggregate
from nes_coordinator.binder.scope import BoundRelation, NameOrigin, Scope, ScopeColumn, require_distinct_names
from nes_coordinator.binder.window_bounds import (
    check_aggregate_bounds,
    check_join_bounds,
    find_aggregate_arguments,
)
from nes_coordinator.sql import ast
from nes_core.errors import Code, NesError
from nes_core.expression_formatting import format_expression
from nes_core.expressions import Column, Expr, collect_column_names, substitute_columns
from nes_core.plan import Filter, NamedExpression, Plan, Project


@dataclass(frozen=True)
class _OutputColumn:
    name: str
    expr: Expr
    name_origin: NameOrigin


def bind_select(select: ast.Select, source: BoundRelation, context: BindContext) -> BoundRelation:
    window = select.window
    items = [item.expr for item in select.items]
    arguments = find_aggregate_arguments([*items, select.having])
    for clause in [select.where], select.keys, window.times if window else items, arguments:
        check_join_bounds(source.scope, clause)
    if select.where:
        predicate = ExpressionBinder(source.scope, context, "WHERE").bind_condition(select.where)
        source = replace(source, plan=Filter(source.plan, predicate))
    if not window:
        binder = ExpressionBinder(source.scope, context)
        outputs, star_count = _bind_select_list(select, binder, source.scope, source.scope)
        return _make_relation(_make_projection(source.plan, outputs, star_count), outputs, source, context)
    aggregation = AggregationBinder(source, select, window, context)
    outputs, star_count = _bind_select_list(select, aggregation, source.scope, aggregation.make_star_scope())
    aggregation.expose_select_items({output.name: output.expr for output in outputs})
    having = aggregation.bind_condition(select.having) if select.having else None
    aggregate = aggregation.build_plan()
    keys = aggregation.get_key_inputs()
    check_aggregate_bounds(source.scope, keys, aggregate, items)
    # In HAVING, the name of a select item refers to that item.
    output_names = {output.name.upper() for output in outputs}
    unselected_keys = [key for key in keys if key.name.upper() not in output_names]
    check_aggregate_bounds(source.scope, unselected_keys, aggregate, [select.having])
    projection = _make_projection(aggregate, outputs, star_count)
    return _make_relation(
        _apply_having(projection, having) if having else projection, outputs, source, context
    )


def _bind_select_list(
    select: ast.Select, binder: ExpressionBinder, scope: Scope, star_scope: Scope
) -> tuple[list[_OutputColumn], int]:
    """Returns the output columns of `select`, and the number expanded from an unqualified `*`.

    Those expanded columns always come first. `scope` has the input columns, and `*` expands to `star_scope`.
    """
    star_outputs: list[_OutputColumn] = []
    other_outputs: list[_OutputColumn] = []
    for item in select.items:
        if not isinstance(item.expr, ast.Star):
            other_outputs.append(_make_output_column(item, binder.bind(item.expr), scope))
            continue
        if select.input is None:
            raise NesError(Code.CannotInferSchema, "* needs a FROM", item.expr.location)
        qualifier = item.expr.qualifier
        columns = star_scope.get_qualified_columns(qualifier) if qualifier else star_scope
        outputs = other_outputs if qualifier else star_outputs
        outputs.extend(_OutputColumn(each.name, each.column, each.name_origin) for each in columns)
    return _deduplicate_names([*star_outputs, *other_outputs]), len(star_outputs)


def _make_output_column(item: ast.SelectItem, expr: Expr, scope: Scope) -> _OutputColumn:
    if item.alias:
        return _OutputColumn(item.alias.text, expr, NameOrigin.EXPLICIT)
    if not isinstance(item.expr, ast.ColumnReference):
        name_origin = NameOrigin.AGGREGATE if is_aggregate(item.expr) else NameOrigin.EXPRESSION_TEXT
        return _OutputColumn(format_expression(expr), expr, name_origin)
    # A window's START and END are not in the scope of its input.
    matches = scope.find_columns(item.expr.name, item.expr.qualifier)
    return _OutputColumn(matches[0].name if matches else item.expr.name.text, expr, NameOrigin.EXPLICIT)


def _deduplicate_names(outputs: Sequence[_OutputColumn]) -> list[_OutputColumn]:
    """Returns `outputs` with numeric suffixes on duplicate generated names.

    Raises if an explicit name is duplicated.
    """
    explicit_names = [output.name for output in outputs if output.name_origin is NameOrigin.EXPLICIT]
    require_distinct_names(explicit_names)
    used_names, renamed_outputs = set(explicit_names), []
    generators = {output.name: generate_numbered_names(output.name, used_names) for output in outputs}
    for output in outputs:
        name = output.name if output.name_origin is NameOrigin.EXPLICIT else next(generators[output.name])
        used_names.add(name)
        renamed_outputs.append(replace(output, name=name))
    return renamed_outputs


def _make_projection(plan: Plan, outputs: Sequence[_OutputColumn], star_count: int) -> Project:
    return Project(plan, tuple(NamedExpression(output.name, output.expr) for output in outputs), star_count)


def _apply_having(projection: Project, having: Expr) -> Plan:
    """Returns `projection` with a filter on `having`.

    The filter is above `projection` only if that just renames columns, including all that `having` reads.
    Otherwise it is below, because a computed value could fail on a row that `having` rejects.
    """
    renamed_columns = {
        item.expr.name: replace(item.expr, name=item.name)
        for item in projection.items
        if isinstance(item.expr, Column)
    }
    if (
        len(renamed_columns) == len(projection.items)
        and collect_column_names(having) <= renamed_columns.keys()
    ):
        return Filter(projection, substitute_columns(having, renamed_columns))
    return replace(projection, input=Filter(projection.input, having))


def _make_relation(
    plan: Plan, outputs: Sequence[_OutputColumn], source: BoundRelation, context: BindContext
) -> BoundRelation:
    context.add_plan_size(term_count=len(outputs))
    columns = (
        ScopeColumn(
            output.name,
            Column.from_field(plan.schema[output.name]),
            name_origin=output.name_origin,
            inference_hint=source.scope.get_inference_hint(output.expr),
        )
        for output in outputs
    )
    return BoundRelation(plan, Scope(columns), source.depth)
