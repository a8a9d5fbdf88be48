"""Binds UNION and VALUES, and unifies the schemas of their branches or rows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from nes_coordinator import functions
from nes_coordinator.binder.column_matching import describe_mismatches, match_columns, summarize_mismatches
from nes_coordinator.binder.context import BindContext
from nes_coordinator.binder.expressions import ExpressionBinder
from nes_coordinator.binder.scope import BoundRelation, NameOrigin, Scope, ScopeColumn
from nes_coordinator.functions.literals import is_untyped_literal
from nes_coordinator.sql import ast
from nes_core.errors import Code, NesError, locate_errors
from nes_core.expressions import Call, Column, Expr, Literal
from nes_core.plan import NamedExpression, Plan, Project, Union, Values
from nes_core.types import DataType, Field, Schema

_MISMATCH_MESSAGE = "this branch of the UNION does not fit the first"


def make_single_row() -> Values:
    """Returns a one-row `Values` node, which is the input of a SELECT without FROM."""
    schema = Schema((Field("NES.ROW", DataType.BOOLEAN, nullable=False),))
    return Values(schema, ((Literal(True, DataType.BOOLEAN),),))


def bind_values(values: ast.Values, context: BindContext) -> BoundRelation:
    binder = ExpressionBinder(Scope(()), context, "VALUES")
    for row in values.rows:
        if len(row) != len(values.rows[0]):
            message = f"this row has {len(row)} values, but the first has {len(values.rows[0])}"
            raise NesError(Code.CannotInferSchema, message, row[0].location)
    columns = [
        functions.unify_types([binder.bind(node) for node in nodes])
        for nodes in zip(*values.rows, strict=True)
    ]
    schema = Schema.from_fields(
        Field(f"COL{index}", exprs[0].type, any(expr.nullable for expr in exprs))
        for index, exprs in enumerate(columns)
    )
    relation = BoundRelation.from_plan(_plan_rows(schema, list(zip(*columns, strict=True)), context))
    scope = Scope(replace(column, name_origin=NameOrigin.EXPRESSION_TEXT) for column in relation.scope)
    return replace(relation, scope=scope)


def _plan_rows(schema: Schema, rows: Sequence[tuple[Expr, ...]], context: BindContext) -> Plan:
    """Returns the union of one `Values` for all literal `rows` and one `Project` per other row."""
    literal_rows, branches = [], list[Plan]()
    for row in rows:
        literals = tuple(expr for expr in row if isinstance(expr, Literal))
        if len(literals) == len(row):
            literal_rows.append(literals)
        else:
            context.add_plan_size(relation_count=1)
            branches.append(Project(make_single_row(), tuple(map(NamedExpression, schema.names, row))))
    if literal_rows:
        branches.insert(0, Values(schema, tuple(literal_rows)))
    return branches[0] if len(branches) == 1 else Union(tuple(branches))


def bind_union(union: ast.Union, branches: Sequence[BoundRelation], context: BindContext) -> BoundRelation:
    branches = [branch.project_visible_columns() for branch in branches]
    first_scope = branches[0].scope
    matches = []
    for node, branch in zip(union.branches, branches, strict=True):
        with locate_errors(node.location):
            matches.append(_match_branch(branch.scope, first_scope))
    outputs = [
        _get_branch_expressions(branch.plan, matched)
        for branch, matched in zip(branches, matches, strict=True)
    ]
    columns = {each.name: _unify_column(each.name, outputs, union) for each in first_scope}
    plans = []
    for index, (branch, matched) in enumerate(zip(branches, matches, strict=True)):
        items = tuple(NamedExpression(name, exprs[index]) for name, exprs in columns.items())
        has_union_schema = all(
            (matched[item.name].name, matched[item.name].column.type) == (item.name, item.expr.type)
            for item in items
        )
        plans.append(branch.plan if has_union_schema else Project(branch.plan, items))
    plan = Union(tuple(plans))
    scope = Scope(
        ScopeColumn(each.name, Column.from_field(plan.schema[each.name]), name_origin=each.name_origin)
        for each in first_scope
    )
    return BoundRelation(plan, scope, max(branch.depth for branch in branches))


def _match_branch(scope: Scope, first_scope: Scope) -> dict[str, ScopeColumn]:
    """Maps each column name in `first_scope`, the first UNION branch, to its column in `scope`."""
    names = [column.name for column in first_scope]
    matched = match_columns(names, scope, (NameOrigin.EXPLICIT, NameOrigin.AGGREGATE))
    # The unnamed columns of the first branch match the remaining columns by position.
    matched_names = {column.name for column in matched.values()}
    unnamed = [
        column.name
        for column in first_scope
        if column.name_origin is NameOrigin.EXPRESSION_TEXT and column.name not in matched
    ]
    matched |= zip(unnamed, (column for column in scope if column.name not in matched_names), strict=False)
    if mismatches := describe_mismatches(names, scope, matched):
        message = f"{_MISMATCH_MESSAGE}, as columns match by name: {summarize_mismatches(mismatches)}"
        raise NesError(Code.CannotInferSchema, message)
    return matched


def _get_branch_expressions(plan: Plan, matched: dict[str, ScopeColumn]) -> dict[str, Expr]:
    """Returns the `matched` columns of `plan`, with untyped literals inlined so that they can change type."""
    items = plan.items if isinstance(plan, Project) else ()
    literals = {item.name: item.expr for item in items if is_untyped_literal(item.expr)}
    return {name: literals.get(each.name, each.column) for name, each in matched.items()}


def _unify_column(name: str, branch_outputs: Sequence[dict[str, Expr]], union: ast.Union) -> list[Expr]:
    """Returns the column `name` from each of `branch_outputs`, converted to a common type.

    Only untyped literals are converted. Any other type mismatch raises.
    """
    exprs = [outputs[name] for outputs in branch_outputs]
    index = next((index for index, expr in enumerate(exprs) if expr.type is not exprs[0].type), None)
    if index is None:
        return exprs
    with suppress(NesError):
        unified = functions.unify_types(exprs)
        if not any(isinstance(expr, Call) for expr in unified):
            return unified
    message = f'{_MISMATCH_MESSAGE}: "{name}" is {exprs[index].type}, not {exprs[0].type} (CAST one of them)'
    raise NesError(Code.CannotInferSchema, message, union.branches[index].location)
