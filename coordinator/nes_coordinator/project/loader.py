"""Loads a Nestream project: a directory with a `nestream.toml`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nes_coordinator.catalog import Catalog
from nes_coordinator.project.graph import Model, Project
from nes_coordinator.project.layout import (
    NESTREAM_FILE,
    find_sql_files,
    load_models,
    make_config_error,
    read_toml,
    validate_table,
)
from nes_coordinator.project.macros import MacroContext, MacroRegistry
from nes_coordinator.project.text import SqlText, format_path, split_nodes
from nes_coordinator.project.variables import Variables
from nes_coordinator.sql import parse_statement
from nes_coordinator.sql.ast import Identifier
from nes_coordinator.sql.statements import CreateLogicalSource, CreateModel, CreatePhysicalSource, CreateSink
from nes_coordinator.sql.tokenizer import BaseTokenizer
from nes_core.config.settings import Settings, merge_settings
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion, locate_errors

_LAYERED_TABLES = ("vars", "settings")
"""The TOML tables that can be defined for the project and overridden per target."""
_DECLARATION_DIRECTORIES = ("sources", "sinks")
_HEADER_KEYS = ("sink", "description")


@dataclass(frozen=True)
class NestreamProject(Project):
    sources: Mapping[str, CreateLogicalSource]
    """The logical sources by name, in the declared letter case, which models and mocks must match."""
    catalog: Catalog
    settings: Mapping[str, str]


def load_nestream_project(root: Path, variables: Mapping[str, Any], target: str | None) -> NestreamProject:
    """Loads the project at `root` for `target`, or for its `default_target` if `target` is None.

    `variables` override the variables in `nestream.toml`.
    """
    file = root / NESTREAM_FILE
    document = read_toml(file, ("name", "default_target", "targets", *_LAYERED_TABLES))
    target = target or document.get("default_target")
    layers = [document, _get_target_table(document, target, file)]
    tables = {
        key: [validate_table(layer.get(key, {}), f"[{key}]", file) for layer in layers]
        for key in _LAYERED_TABLES
    }
    project_variables = Variables(*tables["vars"], variables)
    with locate_errors(SourceLocation(format_path(file))):
        settings = merge_settings(
            *(
                dict(_flatten_table(project_variables.interpolate_placeholders(table)))
                for table in tables["settings"]
            )
        )
        Settings.parse(settings)
    macros = MacroRegistry(root / "macros", MacroContext(project_variables, target))
    catalog, sources = _load_declarations(root, macros)
    models = load_models(root, BaseTokenizer, macros, _HEADER_KEYS)
    for model in models.values():
        if sink := get_sink_name(model):
            catalog.resolve_sink(sink)
    return NestreamProject(root, BaseTokenizer, macros, sources, models, catalog, settings)


def get_sink_name(model: Model) -> Identifier | None:
    """Returns the case-insensitive name of the sink in the header of `model`, or None."""
    if (sink := model.header.get("sink")) is None:
        return None
    if not isinstance(sink, str):
        raise NesError(
            Code.InvalidQuerySyntax,
            f"expected a name after sink, as in sink alerts; got {sink!r}",
            model.location,
        )
    return Identifier(sink, location=model.location)


def _get_target_table(document: Mapping[str, Any], name: object, file: Path) -> dict[str, Any]:
    targets = validate_table(document.get("targets", {}), "[targets]", file)
    if name is None:
        return {}
    if not isinstance(name, str) or name not in targets:
        raise make_config_error(f'unknown target "{name}"{format_suggestion(str(name), targets)}', file)
    return validate_table(targets[name], f"[targets.{name}]", file, _LAYERED_TABLES)


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields the entries of the nested TOML `table` as dotted keys after `prefix`, with string values."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _load_declarations(root: Path, macros: MacroRegistry) -> tuple[Catalog, dict[str, CreateLogicalSource]]:
    catalog, sources, physical_sources = Catalog(), {}, []
    for path in (path for directory in _DECLARATION_DIRECTORIES for path in find_sql_files(root / directory)):
        script = macros.expand_calls(SqlText.read(path, BaseTokenizer))
        for nodes in split_nodes(script.nodes, ";"):
            sql = script.extract_range(nodes[0].start, nodes[-1].end)
            match statement := parse_statement(sql.text, sql.get_location(), sql.get_location):
                case CreateLogicalSource():
                    catalog.apply_statement(statement)
                    sources[nodes[3].token.name] = statement
                case CreatePhysicalSource():
                    physical_sources.append(statement)
                case CreateSink():
                    catalog.apply_statement(statement)
                case CreateModel(path=model_path):
                    catalog.apply_statement(replace(statement, path=str(root / model_path)))
                case _:
                    message = "only CREATE of a source, a sink or an ONNX model is allowed here"
                    raise sql.make_error(message, code=Code.InvalidStatement)
    # Physical sources are applied last, so that the order of the files does not matter.
    for physical_source in physical_sources:
        catalog.apply_statement(physical_source)
    return catalog, sources
