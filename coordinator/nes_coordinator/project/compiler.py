"""Compiles the models of a Nestream project into queries, for both deployment and tests.

Each source and model becomes one CTE. Its text is parsed once and separately, so that its syntax tree and its
errors keep the source locations of its own file.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nes_coordinator.binder import bind_with_inputs
from nes_coordinator.project.graph import Model
from nes_coordinator.project.loader import NestreamProject, get_sink_name
from nes_coordinator.project.references import replace_references
from nes_coordinator.project.text import SqlText
from nes_coordinator.sql import ast, parse_statement
from nes_coordinator.sql.statements import Query, Statement
from nes_core.config.settings import Settings
from nes_core.connectors.registry import parse_sink_options
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.plan import Plan, Source
from nes_core.types import Schema


def get_cte_name(name: str) -> str:
    """Returns the name of the CTE for the source or model `name`, whether it is mocked or not."""
    return f"__model__{name}"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@dataclass(frozen=True)
class ParsedQuery:
    """A query without a sink: its text and its syntax tree."""

    text: str
    tree: ast.Relation

    @staticmethod
    def parse(sql: SqlText) -> ParsedQuery:
        sql = replace_references(sql, lambda reference: quote_identifier(get_cte_name(reference.name)))
        return ParsedQuery(
            sql.text, _get_query_body(parse_statement(sql.text, sql.get_location(), sql.get_location))
        )

    @staticmethod
    def parse_generated_sql(text: str, location: SourceLocation) -> ParsedQuery:
        """Parses the generated SQL `text`, and attributes all its nodes to `location`."""
        return ParsedQuery(text, _get_query_body(parse_statement(text, location, lambda _: location)))

    def add_ctes(self, ctes: Mapping[str, ParsedQuery]) -> ParsedQuery:
        """Returns this query with a WITH clause that defines `ctes`. Each CTE can read the preceding ones."""
        if not ctes:
            return self
        # The closing parenthesis starts a new line, since a query may end in a line comment.
        text = ",\n".join(
            f"{quote_identifier(name)} AS (\n{query.text.strip()}\n)" for name, query in ctes.items()
        )
        body = self.text.strip()
        aliased_queries = (
            ast.Aliased(query.tree.location, query.tree, ast.Identifier(name, quoted=True), ())
            for name, query in ctes.items()
        )
        return ParsedQuery(
            f"WITH {text}\n" + (f"(\n{body}\n)" if isinstance(self.tree, ast.With) else body),
            ast.With(self.tree.location, tuple(aliased_queries), self.tree),
        )


def _get_query_body(statement: Statement) -> ast.Relation:
    if not isinstance(statement, Query) or statement.tree.sink or statement.id:
        message = "expected a query without INTO or SET; a model names its sink as MODEL (sink name);"
        raise NesError(Code.InvalidStatement, message, statement.location)
    return statement.tree.body


class ProjectCompiler:
    """Parses and binds the models of `project` lazily, and caches the results."""

    def __init__(self, project: NestreamProject, settings: Settings) -> None:
        self._project = project
        self._settings = settings
        self._parsed_queries: dict[str, ParsedQuery] = {}
        self._plans: dict[str, Plan] = {}

    def collect_ctes(self, names: Iterable[str], mocks: Mapping[str, ParsedQuery]) -> dict[str, ParsedQuery]:
        """Returns the CTEs for `names` and their dependencies by CTE name, in topological order.

        A name in `mocks` uses its mock query, and its dependencies are not traversed.
        """
        required_names = self._project.find_dependencies(names, mocks)
        return {get_cte_name(name): mocks.get(name) or self._parse_relation(name) for name in required_names}

    def get_schema(self, name: str) -> Schema:
        source = self._project.sources.get(name)
        return source.schema if source else self.bind_model(name).schema

    def bind_model(self, name: str) -> Plan:
        """Returns the plan of the model `name`, with each input as a leaf node named by `get_cte_name`."""
        for upstream_name in self._project.find_dependencies([name], self._plans):
            if upstream_name not in self._plans and (model := self._project.models.get(upstream_name)):
                inputs = {
                    get_cte_name(input_name): self.get_schema(input_name) for input_name in model.inputs
                }
                self._plans[upstream_name] = self.bind_query(
                    self._parse_relation(upstream_name), inputs, get_sink_name(model)
                )
        return self._plans[name]

    def bind_query(
        self, query: ParsedQuery, inputs: Mapping[str, Schema], sink: ast.Identifier | None = None
    ) -> Plan:
        """Returns the plan of `query` over the schemas `inputs`, validated against the optional `sink`.

        Raises if `query` reads a source that is not in `inputs`, since a test could not mock that source.
        """
        plan = bind_with_inputs(
            ast.QueryWithSink(query.tree, sink), inputs, self._project.catalog, self._settings
        )
        for node in plan.iter_nodes():
            if isinstance(node, Source) and node.configs:
                description = f'the source "{node.name}"' if node.name else "a file or a connector"
                message = (
                    f'{description} is read directly: a model reads __source("name"), and a test mocks that'
                )
                location = query.tree.location if node.name else node.configs[0].location
                raise NesError(Code.UnsupportedQuery, message, location or query.tree.location)
        return plan

    def compile_sink_queries(self) -> list[Query]:
        """Returns one query for each model whose header names a sink."""
        models = [model for model in self._project.models.values() if get_sink_name(model)]
        if not models:
            message = "nothing to run: no model's header names a sink, as in MODEL (sink alerts);"
            raise NesError(Code.InvalidStatement, message, SourceLocation(str(self._project.root)))
        self._require_distinct_output_files(models)
        return [self._compile_sink_query(model) for model in models]

    def _compile_sink_query(self, model: Model) -> Query:
        self.bind_model(model.name)
        select_all = ParsedQuery.parse_generated_sql(
            f"SELECT * FROM {quote_identifier(get_cte_name(model.name))}", model.location
        )
        body = select_all.add_ctes(self.collect_ctes([model.name], {}))
        return Query(ast.QueryWithSink(body.tree, get_sink_name(model)), body.text, location=model.location)

    def _require_distinct_output_files(self, models: Sequence[Model]) -> None:
        writers: dict[tuple[str | None, str], Model] = {}
        for model in models:
            endpoint = (sink := get_sink_name(model)) and self._project.catalog.resolve_sink(sink).config
            if endpoint and (path := parse_sink_options(endpoint).path):
                first_writer = writers.setdefault(
                    (endpoint.host, os.path.normpath(self._project.root / path)), model
                )
                if first_writer is not model:
                    message = (
                        f'the model "{first_writer.name}" also writes "{path}"; UNION the two in one model'
                    )
                    raise NesError(Code.InvalidStatement, message, model.location)

    def _parse_relation(self, name: str) -> ParsedQuery:
        if name not in self._parsed_queries:
            if source := self._project.sources.get(name):
                location = source.location or SourceLocation(name)
                self._parsed_queries[name] = ParsedQuery.parse_generated_sql(
                    f"SELECT * FROM {quote_identifier(source.name)}", location
                )
            else:
                self._parsed_queries[name] = ParsedQuery.parse(self._project.models[name].sql)
        return self._parsed_queries[name]
