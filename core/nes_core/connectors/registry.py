"""Looks up connectors by name, parses their options and opens their runtimes.

A plugin registers its options class in the entry-point group `nestream.sources` or `nestream.sinks`. Reading
entry points is slow, so it happens only for a name that is not built in.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar, overload

from nes_core.connectors import memory
from nes_core.connectors.config import ConnectorConfig
from nes_core.connectors.debug_sinks import ChecksumSink, PrintSink, VoidSink
from nes_core.connectors.file import FileSink, FileSource
from nes_core.connectors.formats import InputFormat, OutputFormat
from nes_core.connectors.generator import GeneratorSource
from nes_core.connectors.kafka import KafkaSink, KafkaSource
from nes_core.connectors.mqtt import MqttSink, MqttSource
from nes_core.connectors.protocols import Context, SinkOptions, SourceOptions, SplitReaders, Writer
from nes_core.connectors.tcp import TcpSink, TcpSource
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.options import get_secret_keys, make_option_error, parse_options
from nes_core.system.secrets import SecretRedactor, find_secret_values

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

SOURCE_PREFIX = "SOURCE."
SINK_PREFIX = "SINK."

Options = TypeVar("Options", SourceOptions, SinkOptions)


@dataclass(frozen=True)
class _ConnectorRegistry(Generic[Options]):
    role: str
    base_class: type[Options]
    built_in_classes: Mapping[str, type[Options]]
    unknown_name_code: Code

    def find_options_class(self, name: str) -> type[Options]:
        return self.built_in_classes.get(name.upper()) or self._load_plugin(name)

    def _load_plugin(self, name: str) -> type[Options]:
        entry_points: dict[str, EntryPoint] = _read_entry_points(f"nestream.{self.role}s")
        if name.upper() not in entry_points:
            known_names = [*self.built_in_classes, *entry_points]
            hint = format_suggestion(name, known_names) or f"; expected one of {', '.join(known_names)}"
            raise NesError(self.unknown_name_code, f'unknown {self.role} type "{name}"{hint}')
        entry_point = entry_points[name.upper()]
        description = f"the {self.role} type {name} ({entry_point.value})"
        try:
            options_class = entry_point.load()
        except Exception as error:
            raise make_option_error(f"cannot load {description}: {error}") from error
        if not (isinstance(options_class, type) and issubclass(options_class, self.base_class)):
            raise make_option_error(f"{description} is not a subclass of {self.base_class.__name__}")
        return options_class


def _read_entry_points(group: str) -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {entry.name.upper(): entry for entry in entry_points(group=group)}


_SOURCES = _ConnectorRegistry[SourceOptions](
    "source",
    SourceOptions,
    {
        "FILE": FileSource,
        "GENERATOR": GeneratorSource,
        "KAFKA": KafkaSource,
        "MQTT": MqttSource,
        "TCP": TcpSource,
    },
    Code.UnknownSourceType,
)
_SINKS = _ConnectorRegistry[SinkOptions](
    "sink",
    SinkOptions,
    {
        "FILE": FileSink,
        "CHECKSUM": ChecksumSink,
        "KAFKA": KafkaSink,
        "MQTT": MqttSink,
        "PRINT": PrintSink,
        "TCP": TcpSink,
        "VOID": VoidSink,
    },
    Code.InvalidConfigParameter,
)
BUILT_IN_SOURCES = frozenset(_SOURCES.built_in_classes)
BUILT_IN_SINKS = frozenset(_SINKS.built_in_classes)


def find_source_class(name: str) -> type[SourceOptions]:
    return memory.MemorySource if name == memory.CONNECTOR_NAME else _SOURCES.find_options_class(name)


def find_sink_class(name: str) -> type[SinkOptions]:
    return _SINKS.find_options_class(name)


def parse_source_options(config: ConnectorConfig) -> SourceOptions:
    """Parses the SOURCE.* options of `config`, and validates its INPUT_FORMATTER.* options."""
    with _redact_errors(config, SOURCE_PREFIX):
        options = parse_options(find_source_class(config.connector), config.options, SOURCE_PREFIX)
        InputFormat.parse(config.options, {}, options.path)
    return options


def parse_sink_options(config: ConnectorConfig) -> SinkOptions:
    """Parses the SINK.* options of `config`, and validates its OUTPUT_FORMATTER.* options."""
    with _redact_errors(config, SINK_PREFIX):
        options = parse_options(find_sink_class(config.connector), config.options, SINK_PREFIX)
        OutputFormat.parse(config.options, {})
    return options


def get_declared_secret_keys(config: ConnectorConfig, prefix: str) -> set[str]:
    """Returns the option keys that the connector of `config` declares secret, or none if it cannot be loaded.

    `prefix` is `SOURCE_PREFIX` for a source, and `SINK_PREFIX` for a sink.
    """
    find_class = find_source_class if prefix == SOURCE_PREFIX else find_sink_class
    try:
        return get_secret_keys(find_class(config.connector), prefix)
    except NesError:
        # A connector that cannot be loaded never receives its options.
        return set()


def find_config_secrets(config: ConnectorConfig, prefix: str) -> list[str]:
    return find_secret_values(config.options, get_declared_secret_keys(config, prefix))


@contextmanager
def _redact_errors(config: ConnectorConfig, prefix: str) -> Iterator[None]:
    """Re-raises an error from the `with` block with the secrets of `config` masked and its location added.

    `prefix` is `SOURCE_PREFIX` for a source, and `SINK_PREFIX` for a sink.
    """
    try:
        yield
    except Exception as error:
        redactor = SecretRedactor(find_config_secrets(config, prefix))
        raise redactor.redact_error(error).with_position(config.location) from None


@overload
def open_connector(options: SourceOptions, context: Context) -> SplitReaders: ...
@overload
def open_connector(options: SinkOptions, context: Context) -> Writer: ...
def open_connector(options: SourceOptions | SinkOptions, context: Context) -> SplitReaders | Writer:
    """Imports and calls `options.runtime`, and returns the readers of a source or the writer of a sink."""
    connector: SplitReaders | Writer = pkgutil.resolve_name(options.runtime)(options, context)
    return connector
