"""Binds the sink of a query, and matches the query's columns to the sink's schema."""

from __future__ import annotations

from collections.abc import Iterator

from nes_coordinator.binder.column_matching import describe_mismatches, match_columns, summarize_mismatches
from nes_coordinator.binder.scope import BoundRelation, NameOrigin, ScopeColumn
from nes_coordinator.catalog import Catalog
from nes_coordinator.sql.ast import Identifier, InlineConnector
from nes_core.errors import Code, NesError
from nes_core.plan import NamedExpression, Plan, Project, Sink
from nes_core.types import Field, Schema


def bind_sink(query: BoundRelation, sink: Identifier | InlineConnector | None, catalog: Catalog) -> Sink:
    query = query.project_visible_columns()
    if isinstance(sink, Identifier):
        return _bind_named_sink(query, sink, catalog)
    if sink is None or sink.schema is None:
        return Sink(query.plan, query.plan.schema, None, sink.config if sink else None)
    return _bind_inline_sink(query, sink, sink.schema)


def _bind_named_sink(query: BoundRelation, name: Identifier, catalog: Catalog) -> Sink:
    sink = catalog.resolve_sink(name)
    matched = match_columns(sink.schema.names, query.scope, set(NameOrigin))
    if mismatches := [
        *describe_mismatches(sink.schema.names, query.scope, matched),
        *_describe_type_mismatches(sink.schema, matched),
    ]:
        message = f'the query does not fit the sink "{sink.name}": {summarize_mismatches(mismatches)}'
        raise NesError(Code.CannotInferSchema, message, name.location)
    return Sink(_rename_columns(query.plan, matched), sink.schema, sink.name, sink.config)


def _bind_inline_sink(query: BoundRelation, sink: InlineConnector, schema: Schema) -> Sink:
    """Binds `sink`, selecting and ordering the columns of `query` by `schema` without changing types."""
    matched = match_columns(schema.names, query.scope, set(NameOrigin))
    if len(matched) < len(schema):
        mismatches = describe_mismatches(schema.names, query.scope, matched)
        message = f"the query does not fit the sink's SCHEMA: {summarize_mismatches(mismatches)}"
        raise NesError(Code.CannotInferSchema, message, sink.location)
    plan = _rename_columns(query.plan, matched)
    return Sink(plan, Schema.from_fields(plan.schema[name] for name in schema.names), None, sink.config)


def _describe_type_mismatches(schema: Schema, matched: dict[str, ScopeColumn]) -> Iterator[str]:
    for name, each in matched.items():
        expected, actual = schema[name], Field(name, each.column.type, each.column.nullable)
        if actual.type is not expected.type:
            yield f'"{name}" is {actual.type}, not {expected.type} (CAST it, or declare {actual} in the sink)'
        elif actual.nullable and not expected.nullable:
            yield f'"{name}" may be NULL (COALESCE it, or declare {actual} in the sink, without NOT NULL)'
        elif actual != expected:
            yield f'"{name}" is never NULL (declare {actual} in the sink)'


def _rename_columns(plan: Plan, matched: dict[str, ScopeColumn]) -> Plan:
    if all(name == each.name for name, each in matched.items()):
        return plan
    return Project(plan, tuple(NamedExpression(name, each.column) for name, each in matched.items()))
