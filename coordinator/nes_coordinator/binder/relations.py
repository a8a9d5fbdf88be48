"""Binds the relations of a query, bottom-up."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import TypeAlias, assert_never

from nes_coordinator.binder.context import BindContext, make_limit_error
from nes_coordinator.binder.file_source import bind_file
from nes_coordinator.binder.joins import bind_join
from nes_coordinator.binder.scope import BoundRelation, Scope, ScopeColumn, require_distinct_names
from nes_coordinator.binder.select import bind_select
from nes_coordinator.binder.unions import bind_union, bind_values, make_single_row
from nes_coordinator.sql import ast
from nes_core.errors import Code, NesError, locate_errors
from nes_core.expressions import Column
from nes_core.limits import MAX_SQL_DEPTH
from nes_core.plan import Infer, Limit, Model, Source
from nes_core.types import Schema


@dataclass
class _Definition:
    """A bound WITH query, and the size that each reference to it adds to the plan."""

    relation: BoundRelation
    relation_count: int
    term_count: int
    is_referenced: bool = False


Definitions: TypeAlias = Mapping[str, _Definition]


def make_placeholder_definitions(schemas: Mapping[str, Schema]) -> Definitions:
    """Returns a definition for each name in `schemas`, as a `Source` without connectors."""
    return {
        name: _Definition(BoundRelation.from_plan(Source(schema, name, ()), name), 1, 0)
        for name, schema in schemas.items()
    }


def bind_relation(node: ast.Relation, context: BindContext, definitions: Definitions) -> BoundRelation:
    """Binds `node`, in which the WITH queries in `definitions` are visible."""
    with locate_errors(node.location):
        return _bind_node(node, context, definitions)


def _bind_node(node: ast.Relation, context: BindContext, definitions: Definitions) -> BoundRelation:
    def bind_child(child: ast.Relation) -> BoundRelation:
        return bind_relation(child, context, definitions)

    match node:
        case ast.Table() | ast.File() | ast.InlineConnector():
            context.add_plan_size(relation_count=1)
            return _bind_source(node, context, definitions)
        case ast.Values():
            return bind_values(node, context)
        case ast.Aliased():
            return _apply_alias(bind_child(node.input), node)
        case ast.With():
            return bind_relation(node.body, context, _bind_definitions(node, context, definitions))
        case ast.Select():
            source = bind_child(node.input) if node.input else BoundRelation(make_single_row(), Scope(()))
            return _increment_depth(bind_select(node, source, context), context)
        case ast.JoinChain():
            left = bind_child(node.first)
            for step in node.steps:
                with locate_errors(step.location):
                    left = _increment_depth(bind_join(left, bind_child(step.right), step, context), context)
            return left
        case ast.Union():
            branches = [bind_child(branch) for branch in node.branches]
            return _increment_depth(bind_union(node, branches, context), context)
        case ast.Limit():
            source = bind_child(node.input)
            return _increment_depth(replace(source, plan=Limit(source.plan, node.count)), context)
        case ast.ModelInference():
            source = bind_child(node.input).project_visible_columns()
            return _increment_depth(
                _bind_inference(source, context.catalog.resolve_model(node.model)), context
            )
    assert_never(node)


def _increment_depth(relation: BoundRelation, context: BindContext) -> BoundRelation:
    """Returns `relation` with its depth incremented, and adds one relation to the plan size.

    Raises above `MAX_SQL_DEPTH`, because WITH and join chains deepen a plan without nesting the SQL text.
    """
    context.add_plan_size(relation_count=1)
    if relation.depth > MAX_SQL_DEPTH:
        raise make_limit_error("SELECTs and joins on top of each other", MAX_SQL_DEPTH)
    return replace(relation, depth=relation.depth + 1)


def _bind_source(
    node: ast.Table | ast.File | ast.InlineConnector, context: BindContext, definitions: Definitions
) -> BoundRelation:
    if isinstance(node, ast.File):
        return bind_file(node, context.base_dir)
    if isinstance(node, ast.InlineConnector):
        if node.schema is None:
            message = "an anonymous source needs its columns, as in SCHEMA(id INT64) AS SOURCE.SCHEMA"
            raise NesError(Code.InvalidConfigParameter, message)
        return BoundRelation.from_plan(Source(node.schema, None, (node.config,)))
    if candidates := node.name.resolve_candidates(definitions):
        definition = definitions[candidates[0]]
        if not definition.is_referenced:
            # Binding the definition has already counted its first use.
            context.exempt_from_limits(definition.relation_count, definition.term_count)
            definition.is_referenced = True
        context.add_plan_size(definition.relation_count, definition.term_count)
        # The logical plan is a tree, so each reference gets a copy of the nodes.
        return replace(definition.relation, plan=definition.relation.plan.transform_up(copy))
    source = context.catalog.resolve_source(node.name)
    return BoundRelation.from_plan(source, source.name)


def _bind_definitions(node: ast.With, context: BindContext, outer_definitions: Definitions) -> Definitions:
    """Returns `outer_definitions` extended by all WITH queries of `node`, including unused ones.

    Each WITH query can refer to the preceding ones.
    """
    definitions: dict[str, _Definition] = {}
    for aliased in node.definitions:
        name = aliased.name.text
        if name in definitions:
            raise NesError(Code.InvalidQuerySyntax, f'WITH defines "{name}" twice', aliased.location)
        relation_count, term_count = context.relation_count, context.term_count
        relation = bind_relation(aliased, context, {**outer_definitions, **definitions})
        definitions[name] = _Definition(
            relation, context.relation_count - relation_count, context.term_count - term_count
        )
    return {**outer_definitions, **definitions}


def _apply_alias(relation: BoundRelation, node: ast.Aliased) -> BoundRelation:
    columns = [replace(column, qualifier=node.name.text) for column in relation.scope]
    if not node.columns:
        return replace(relation, scope=Scope(columns))
    if len(node.columns) != len(columns):
        message = f'"{node.name.text}" has {len(columns)} columns, but {len(node.columns)} names'
        raise NesError(Code.CannotInferSchema, message, node.name.location)
    require_distinct_names(name.text for name in node.columns)
    scope = Scope(
        ScopeColumn(name.text, each.column, each.qualifier, inference_hint=each.inference_hint)
        for name, each in zip(node.columns, columns, strict=True)
    )
    return replace(relation, scope=scope).project_visible_columns()


def _bind_inference(source: BoundRelation, model: Model) -> BoundRelation:
    inputs = []
    for expected in model.inputs:
        column = source.scope.resolve_column(ast.Identifier(expected.name)).column
        if column.type is not expected.type or column.nullable:
            actual = source.plan.schema[column.name]
            raise NesError(Code.CannotInferSchema, f'the model "{model.name}" needs {expected}, not {actual}')
        inputs.append(replace(expected, name=column.name))
    for output in model.outputs:
        if output.name in source.plan.schema:
            message = (
                f'the output "{output.name}" of the model "{model.name}" is already a column of its input'
            )
            raise NesError(Code.CannotInferSchema, message)
    plan = Infer(source.plan, replace(model, inputs=Schema.from_fields(inputs)))
    outputs = [ScopeColumn(output.name, Column.from_field(output)) for output in model.outputs]
    return BoundRelation(plan, Scope([*source.scope, *outputs]), source.depth)
