"""The catalog of the sources, sinks and models that statements have declared."""

from __future__ import annotations

import logging
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, assert_never

from nes_coordinator.model_loader import load_model
from nes_coordinator.sql.ast import Identifier
from nes_coordinator.sql.statements import (
    CreateLogicalSource,
    CreateModel,
    CreatePhysicalSource,
    CreateSink,
    Drop,
    ObjectType,
    Show,
    Statement,
    format_statement_type,
)
from nes_core.connectors.generator import GeneratorSource
from nes_core.connectors.registry import (
    SINK_PREFIX,
    SOURCE_PREFIX,
    get_declared_secret_keys,
    parse_sink_options,
    parse_source_options,
)
from nes_core.errors import Code, NesError, format_suggestion, locate_errors
from nes_core.plan import ConnectorConfig, Model, Source
from nes_core.system.secrets import mask_options
from nes_core.types import Schema

T = TypeVar("T")

_log = logging.getLogger(__name__)


@dataclass
class _Namespace(Generic[T]):
    """The catalog objects of one type, by name."""

    object_name: str
    unknown_name_code: Code
    entries: dict[str, T] = field(default_factory=dict)

    def resolve_name(self, name: Identifier) -> str:
        candidates = name.resolve_candidates(self.entries)
        if len(candidates) != 1:
            message = f'unknown {self.object_name} "{name.text}"{format_suggestion(name.text, self.entries)}'
            raise NesError(self.unknown_name_code, message, name.location)
        return candidates[0]

    def __getitem__(self, name: Identifier) -> T:
        return self.entries[self.resolve_name(name)]

    def require_unused_name(self, name: str, code: Code) -> None:
        if name in self.entries:
            raise NesError(code, f'the {self.object_name} "{name}" already exists')

    def remove_entry(self, name: Identifier) -> str:
        resolved_name = self.resolve_name(name)
        del self.entries[resolved_name]
        return resolved_name

    def filter_entries(self, text: str | None) -> dict[str, T]:
        names = self.entries if text is None else _parse_name_filter(text).resolve_candidates(self.entries)
        return {name: self.entries[name] for name in names}

    def copy(self) -> _Namespace[T]:
        return replace(self, entries=dict(self.entries))


class Catalog:
    def __init__(self) -> None:
        self._schemas = _Namespace[Schema]("source", Code.UnknownSourceName)
        self._sinks = _Namespace[CreateSink]("sink", Code.UnknownSinkName)
        self._models = _Namespace[Model]("model", Code.UnknownModelName)
        self._physical_sources: dict[str, CreatePhysicalSource] = {}
        self._last_source_id = 0

    def copy(self) -> Catalog:
        catalog = Catalog()
        catalog._schemas, catalog._sinks, catalog._models = (
            self._schemas.copy(),
            self._sinks.copy(),
            self._models.copy(),
        )
        catalog._physical_sources, catalog._last_source_id = (
            dict(self._physical_sources),
            self._last_source_id,
        )
        return catalog

    def resolve_source(self, name: Identifier) -> Source:
        """Returns a new plan node that reads all physical sources of the logical source `name`."""
        resolved_name = self._schemas.resolve_name(name)
        configs = tuple(
            entry.config for entry in self._physical_sources.values() if entry.source == resolved_name
        )
        if not configs:
            message = f'the source "{resolved_name}" has no input yet: CREATE PHYSICAL SOURCE FOR it'
            raise NesError(Code.UnknownSourceName, message, name.location)
        return Source(self._schemas[name], resolved_name, configs)

    def register_source(
        self,
        name: str,
        schema: Schema,
        config: ConnectorConfig,
        replaceable_configs: Container[ConnectorConfig],
    ) -> None:
        """Declares the logical source `name` with `schema`, and `config` as its only physical source.

        An existing source `name` is replaced if all its connector configurations are in
        `replaceable_configs`.
        """
        for existing_name in [
            existing_name for existing_name in self._schemas.entries if existing_name.upper() == name.upper()
        ]:
            inputs = [
                entry.config for entry in self._physical_sources.values() if entry.source == existing_name
            ]
            if not (inputs and all(each in replaceable_configs for each in inputs)):
                self._schemas.require_unused_name(existing_name, Code.SourceAlreadyExists)
            self._dispatch_statement(Drop(ObjectType.LOGICAL_SOURCE, f'"{existing_name}"'))
        self._schemas.entries[name] = schema
        self._last_source_id += 1
        self._physical_sources[str(self._last_source_id)] = CreatePhysicalSource(name, config)

    def get_source_connectors(self) -> set[ConnectorConfig]:
        """Returns the connector configurations of all physical sources."""
        return {entry.config for entry in self._physical_sources.values()}

    def resolve_sink(self, name: Identifier) -> CreateSink:
        return self._sinks[name]

    def resolve_model(self, name: Identifier) -> Model:
        return self._models[name]

    def apply_statement(self, statement: Statement, *, allow_duplicate: bool = False) -> None:
        """Creates or drops a source, sink or model. If `statement` fails, the catalog is unchanged.

        With `allow_duplicate`, a physical source may repeat the declaration of another.
        """
        with locate_errors(statement.location):
            if isinstance(statement, CreatePhysicalSource) and not allow_duplicate:
                self._reject_duplicate_physical_source(statement)
            self._dispatch_statement(statement)

    def _dispatch_statement(self, statement: Statement) -> None:
        match statement:
            case CreateLogicalSource(name, schema):
                self._schemas.require_unused_name(name, Code.SourceAlreadyExists)
                self._schemas.entries[name] = schema
            case CreatePhysicalSource(source, config):
                resolved_name = self._schemas.resolve_name(Identifier(source))
                parse_source_options(config)
                self._last_source_id += 1
                self._physical_sources[str(self._last_source_id)] = replace(statement, source=resolved_name)
            case CreateSink():
                self._create_sink(statement)
            case CreateModel(name, path, inputs, outputs):
                self._models.require_unused_name(name, Code.ModelAlreadyExists)
                self._models.entries[name] = load_model(name, path, inputs, outputs)
            case Drop(ObjectType.LOGICAL_SOURCE, str(name)):
                dropped = self._schemas.remove_entry(_parse_name_filter(name))
                self._physical_sources = {
                    key: entry for key, entry in self._physical_sources.items() if entry.source != dropped
                }
            case Drop(ObjectType.PHYSICAL_SOURCE, id=str(key)):
                if not self._physical_sources.pop(key, None):
                    raise NesError(Code.UnknownSourceName, f"no physical source has the id {key}")
            case Drop(ObjectType.SINK, str(name)):
                self._sinks.remove_entry(_parse_name_filter(name))
            case Drop(ObjectType.MODEL, str(name)):
                self._models.remove_entry(_parse_name_filter(name))
            case _:
                message = (
                    f"{format_statement_type(statement)} is not a catalog statement; "
                    "expected CREATE or DROP of a source, sink or model"
                )
                raise NesError(Code.InvalidStatement, message)

    def _reject_duplicate_physical_source(self, statement: CreatePhysicalSource) -> None:
        """Raises if `statement` duplicates a physical source, since a query would read each row twice."""
        source, config = self._schemas.resolve_name(Identifier(statement.source)), statement.config
        options = parse_source_options(config)
        if isinstance(options, GeneratorSource) and options.seed is not None:
            return  # Tests repeat a seeded generator to get each row several times.
        declaration = config.connector, config.host, config.options
        for key, entry in self._physical_sources.items():
            other = entry.config
            if entry.source == source and (other.connector, other.host, other.options) == declaration:
                raise NesError(
                    Code.SourceAlreadyExists,
                    f'the source "{source}" already has this input, and would read each row twice; '
                    f"to replace it, first run DROP PHYSICAL SOURCE WHERE ID = {key}",
                )

    def _create_sink(self, sink: CreateSink) -> None:
        parse_sink_options(sink.config)
        existing_sink = self._sinks.entries.setdefault(sink.name, sink)
        # NebulaStream's test files declare sinks twice, so this cannot be an error.
        if _describe_sink(existing_sink) != _describe_sink(sink):
            _log.warning('%s: the sink "%s" exists, and keeps its first definition', sink.location, sink.name)

    def list_objects(self, statement: Show) -> list[dict[str, Any]]:
        """Returns one record for each object that `statement` selects, with secrets masked."""
        name = statement.name
        match statement.object_type:
            case ObjectType.LOGICAL_SOURCE:
                return [
                    {"name": key, "schema": str(schema)}
                    for key, schema in self._schemas.filter_entries(name).items()
                ]
            case ObjectType.PHYSICAL_SOURCE:
                source = name and self._schemas.resolve_name(Identifier(name, location=statement.location))
                return [
                    {
                        "id": int(key),
                        "source": entry.source,
                        **_describe_connector(entry.config, SOURCE_PREFIX),
                    }
                    for key, entry in self._physical_sources.items()
                    if source in (None, entry.source) and statement.id in (None, key)
                ]
            case ObjectType.SINK:
                return [_describe_sink(sink) for sink in self._sinks.filter_entries(name).values()]
            case ObjectType.MODEL:
                return [
                    {"name": model.name, "inputs": str(model.inputs), "outputs": str(model.outputs)}
                    for model in self._models.filter_entries(name).values()
                ]
            case ObjectType.QUERY | ObjectType.WORKER | ObjectType.VERSION:
                message = (
                    f"{statement.object_type.value} is not a catalog object; expected a source, sink or model"
                )
                raise NesError(Code.InvalidStatement, message, statement.location)
        assert_never(statement.object_type)


def _parse_name_filter(text: str) -> Identifier:
    """Parses the `text` of `WHERE NAME = '...'` as an identifier, which may be in double quotes."""
    quoted = len(text) > 1 and text[0] == text[-1] == '"'
    return Identifier(text[1:-1] if quoted else text, quoted)


def _describe_sink(sink: CreateSink) -> dict[str, Any]:
    return {"name": sink.name, "schema": str(sink.schema), **_describe_connector(sink.config, SINK_PREFIX)}


def _describe_connector(config: ConnectorConfig, prefix: str) -> dict[str, Any]:
    options = mask_options(config.options, get_declared_secret_keys(config, prefix))
    return {"type": config.connector, "host": config.host, "options": options}
