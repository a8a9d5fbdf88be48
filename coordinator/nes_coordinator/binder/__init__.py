"""Resolves the names and types in a query's syntax tree, and produces its logical plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nes_coordinator.binder.context import BindContext
from nes_coordinator.binder.relations import bind_relation, make_placeholder_definitions
from nes_coordinator.binder.sinks import bind_sink
from nes_coordinator.catalog import Catalog
from nes_coordinator.sql.ast import QueryWithSink
from nes_coordinator.sql.statements import Query
from nes_core.config.settings import Settings
from nes_core.errors import locate_errors
from nes_core.plan import Plan, Sink
from nes_core.system.recursion import raised_recursion_limit
from nes_core.types import Schema

__all__ = ["bind", "bind_with_inputs"]


@raised_recursion_limit
def bind(query: Query, catalog: Catalog, settings: Settings, base_dir: Path | None = None) -> Sink:
    """Returns the logical plan of `query`. Relative paths in `FROM 'file'` resolve against `base_dir`.

    The planner, and not the binder, validates the options of inline sources and sinks.
    """
    context = BindContext(catalog, settings, base_dir)
    with locate_errors(query.location):
        sink = bind_sink(bind_relation(query.tree.body, context, {}), query.tree.sink, catalog)
    return replace(sink, query_text=query.text)


@raised_recursion_limit
def bind_with_inputs(
    query: QueryWithSink, inputs: Mapping[str, Schema], catalog: Catalog, settings: Settings
) -> Plan:
    """Binds `query` with each of `inputs` as a `Source` that has a schema but no connector.

    The query's columns must match its sink, but the returned plan does not include the sink.
    """
    context = BindContext(catalog, settings, None)
    with locate_errors(query.body.location):
        relation = bind_relation(query.body, context, make_placeholder_definitions(inputs))
        relation = relation.project_visible_columns()
        bind_sink(relation, query.sink, catalog)
    return relation.plan
