"""Loads a StreamBuild project, whose models are ClickHouse SQL."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nes_coordinator.project.graph import Model, Project
from nes_coordinator.project.layout import load_models, make_config_error, read_toml, validate_table
from nes_coordinator.project.macros import MacroContext, MacroRegistry
from nes_coordinator.project.text import format_path, read_text
from nes_coordinator.project.variables import Variables
from nes_core.errors import SourceLocation, format_suggestion, locate_errors
from nes_systest.modeltest.clickhouse.dialect import ClickHouseTokenizer
from nes_systest.modeltest.clickhouse.select_list import get_declared_types
from nes_systest.modeltest.clickhouse.streambuild_rules import MODEL_KEYS, check_graph, check_model
from nes_systest.modeltest.project_files import STREAMBUILD_FILE

_LOCAL_FILE = "streambuild_local.toml"
_SHARED_KEYS = ("adapter", "connection", "vars", "targets", "defaults")
_PROJECT_KEYS = (
    "name",
    "default_target",
    "naming",
    "audit_scheduler",
    "sensors",
    "build",
    "ui",
    "dependencies",
)
_TARGET_KEYS = (
    "database",
    "vars",
    "connection",
    "production",
    "destruction",
    "audit_scheduler",
    "sensors",
    "build",
)
_CONNECTION_KEYS = ("host", "port", "username", "password", "settings")
_SOURCE_KINDS = ("kafka", "stream_table", "postgres")


@dataclass(frozen=True)
class StreamBuildProject(Project):
    types: Mapping[str, Mapping[str, str]]
    """Maps each model name to a mapping from column name to ClickHouse type."""
    variables: Variables
    connection: Mapping[str, Any]
    """The connection options before interpolation, so that a placeholder is resolved only when it is used."""


@dataclass(frozen=True)
class _TomlTable:
    """A TOML table, with the `path` of its file for error messages."""

    values: Mapping[str, Any]
    path: Path

    def get_table(self, key: str, allowed_keys: Collection[str] | None = None) -> _TomlTable:
        return _TomlTable(
            validate_table(self.values.get(key, {}), f"[{key}]", self.path, allowed_keys), self.path
        )


def load_streambuild_project(
    root: Path, overrides: Mapping[str, Any], target: str | None, database: str | None = None
) -> StreamBuildProject:
    shared = _read_optional_toml(root / STREAMBUILD_FILE, (*_SHARED_KEYS, *_PROJECT_KEYS))
    local = _read_optional_toml(root / _LOCAL_FILE, (*_SHARED_KEYS, "target"))
    with locate_errors(SourceLocation(format_path(shared.path))):
        return _build_project(root, shared, local, overrides, target, database)


def _build_project(
    root: Path,
    shared: _TomlTable,
    local: _TomlTable,
    overrides: Mapping[str, Any],
    target: str | None,
    database: str | None,
) -> StreamBuildProject:
    target = target or local.values.get("target") or shared.values.get("default_target")
    target = Variables(
        shared.get_table("vars").values, local.get_table("vars").values, overrides
    ).interpolate_placeholders(target)
    layers = [shared, *_get_target_tables(shared, local, target), local]
    variables = Variables(*(layer.get_table("vars").values for layer in layers), overrides)
    variables.validate_placeholders(
        [{name: f"${{{name}}}" for name in variables}, _merge_tables(layers, "connection")]
    )
    settings = {key: value for layer in layers for key, value in layer.values.items()}
    if (adapter := variables.interpolate_placeholders(settings.get("adapter", "clickhouse"))) != "clickhouse":
        raise make_config_error(f'unsupported adapter "{adapter}"; expected "clickhouse"', shared.path)
    database = database or variables.interpolate_placeholders(settings.get("database"))
    pipelines = sorted(path for path in root.glob("pipelines/*/") if path.is_dir() and path.name[0] != ".")
    default_mode = _merge_tables(layers, "defaults").get("pipeline_mode")
    modes = {
        directory.name: _read_optional_toml(directory / "pipeline.toml", None).values.get(
            "mode", default_mode
        )
        for directory in pipelines
    }
    context = MacroContext(
        variables,
        target,
        database,
        adapter_name="clickhouse",
        dialect="clickhouse",
        virtual_environments="virtual" in modes.values(),
    )
    macros = MacroRegistry(root / "macros", context)
    naming_macro = (
        shared.get_table("defaults").get_table("sources").get_table("kafka").values.get("naming_macro")
    )
    sources = _load_source_names(root, variables, macros, variables.interpolate_placeholders(naming_macro))
    models = load_models(root, ClickHouseTokenizer, macros, MODEL_KEYS)
    prefix = variables.interpolate_placeholders(
        shared.get_table("naming").values.get("pipeline_prefix", "pl__")
    )
    _check_pipelines(pipelines, str(prefix), models, sources)
    types = {name: get_declared_types(model.sql) for name, model in models.items()}
    connection = _merge_tables(layers, "connection", _CONNECTION_KEYS)
    project = StreamBuildProject(
        root, ClickHouseTokenizer, macros, sources, models, types, variables, connection
    )
    for name, model in models.items():
        check_model(model, types[name])
    check_graph(project, modes, _get_allowed_pipeline_references(shared.get_table("dependencies")))
    return project


def _read_optional_toml(path: Path, allowed_keys: Collection[str] | None) -> _TomlTable:
    return _TomlTable(read_toml(path, allowed_keys) if path.exists() else {}, path)


def _merge_tables(
    layers: list[_TomlTable], key: str, allowed_keys: Collection[str] | None = None
) -> dict[str, Any]:
    return {
        name: value for layer in layers for name, value in layer.get_table(key, allowed_keys).values.items()
    }


def _get_target_tables(shared: _TomlTable, local: _TomlTable, name: object) -> list[_TomlTable]:
    known_targets = _merge_tables([shared, local], "targets")
    if name is not None and str(name) not in known_targets:
        raise make_config_error(
            f'unknown target "{name}"{format_suggestion(str(name), known_targets)}', shared.path
        )
    return [file.get_table("targets").get_table(str(name), _TARGET_KEYS) for file in (shared, local)]


def _get_allowed_pipeline_references(dependencies: _TomlTable) -> set[tuple[str, str]] | None:
    if dependencies.values.get("model_reference_scope") != "pipeline":
        return None
    key = "allowed_cross_pipeline_references"
    pairs = [
        validate_table(entry, f"each of {key}", dependencies.path)
        for entry in dependencies.values.get(key, [])
    ]
    return {(pair.get("upstream_pipeline", ""), pair.get("downstream_pipeline", "")) for pair in pairs}


def _check_pipelines(
    directories: list[Path], prefix: str, models: Mapping[str, Model], sources: set[str]
) -> None:
    non_empty_pipelines = {model.pipeline for model in models.values()}
    for directory in directories:
        if not directory.name.startswith(prefix):
            raise make_config_error(f'the name of a pipeline must begin with "{prefix}"', directory)
        if directory.name not in non_empty_pipelines:
            raise make_config_error("a pipeline needs at least one model", directory)
        if directory.name in models or directory.name in sources:
            raise make_config_error(
                f'"{directory.name}" names both a pipeline and a model or source', directory
            )


def _load_source_names(
    root: Path, variables: Variables, macros: MacroRegistry, naming_macro: str | None
) -> set[str]:
    names = set()
    for path in sorted(root.glob("sources/[!.]*.yml")):
        with locate_errors(SourceLocation(format_path(path))):
            for source in _read_source_declarations(path):
                variables.validate_placeholders(source)
                if (kind := variables.interpolate_placeholders(source.get("kind"))) not in _SOURCE_KINDS:
                    raise make_config_error(
                        f"the kind of a source must be one of {', '.join(_SOURCE_KINDS)}; got {kind!r}", path
                    )
                name = variables.interpolate_placeholders(source.get("name"))
                if not name and kind == "kafka" and naming_macro:
                    name = macros.call_macro(
                        naming_macro, variables.interpolate_placeholders(source.get("topic"))
                    )
                if not name or not isinstance(name, str):
                    raise make_config_error(
                        f"the name of a source must be a non-empty string, got {name!r}", path
                    )
                if name in names:
                    raise make_config_error(f'the source "{name}" is declared twice', path)
                names.add(name)
    return names


def _read_source_declarations(path: Path) -> Iterator[dict[str, Any]]:
    try:
        document = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise make_config_error(f"invalid YAML: {' '.join(str(error).split())}", path) from None
    sources = validate_table(document, "the file", path, ["sources"]).get("sources")
    if not isinstance(sources, list):
        raise make_config_error('"sources" must be a list', path)
    return (validate_table(source, "a source", path) for source in sources)
