"""Rewrites source and sink options, so that tests need not specify result files or workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nes_core.connectors.file import FileSource, find_input_files
from nes_core.connectors.formats import OUTPUT_PREFIX
from nes_core.connectors.registry import find_source_class, parse_sink_options, parse_source_options
from nes_core.plan import ConnectorConfig, Plan, Sink, Source
from nes_core.types import DataType, Field, Schema

RESULT_PATH_OPTION = "SINK.FILE_PATH"
_FORMAT_OPTION = "SINK.OUTPUT_FORMAT"
# Planning requires a path. The actual path depends on the sink's worker, and differs for each run.
_PLACEHOLDER_RESULT_OPTIONS = {RESULT_PATH_OPTION: "result.csv"}
_CHECKSUM_SCHEMA = Schema.from_fields(
    Field(name, DataType.UINT64, nullable=False) for name in ("COUNT", "CHECKSUM")
)


def rewrite_input_paths(config: ConnectorConfig, rewrite_path: Callable[[str], str]) -> ConnectorConfig:
    """Returns the source `config` with each input path replaced by `rewrite_path(path)`."""
    return replace(config, options=find_source_class(config.connector).relocate(config.options, rewrite_path))


def expand_file_pattern(config: ConnectorConfig) -> list[ConnectorConfig]:
    """Returns one copy of `config` per file matching its path pattern, or `[config]` if not a File source."""
    options = parse_source_options(config)
    if not isinstance(options, FileSource):
        return [config]
    paths = ({"SOURCE.FILE_PATH": path} for path in find_input_files(options.file_path))
    return [replace(config, options={**config.options, **path}) for path in paths]


def resolve_input_paths(config: ConnectorConfig, data_dir: Path) -> ConnectorConfig:
    return rewrite_input_paths(config, lambda path: str(data_dir / path))


def reset_named_sink_options(config: ConnectorConfig) -> ConnectorConfig:
    """Returns `config` with its options replaced by a placeholder path, for a File or Checksum sink.

    `config.host` is preserved. Returns `config` unchanged for any other sink.
    """
    return replace(config, options=_PLACEHOLDER_RESULT_OPTIONS) if has_result_file(config) else config


def has_result_file(config: ConnectorConfig | None) -> bool:
    return config is not None and config.connector in ("FILE", "CHECKSUM")


def configure_query_connectors(query: Sink, data_dir: Path) -> Sink:
    """Returns `query` with its inline sources reading from `data_dir` and its sink writing a result file."""

    def resolve_source_paths(node: Plan) -> Plan:
        if isinstance(node, Source) and node.name is None:
            return replace(
                node,
                configs=tuple(resolve_input_paths(source_config, data_dir) for source_config in node.configs),
            )
        return node

    config = _redirect_to_result_file(query.config or ConnectorConfig("FILE"))
    if query.name is None:
        config = replace(config, host=None)
    return replace(query, input=query.input.transform_up(resolve_source_paths), config=config)


def read_result(sink: Sink, content: bytes) -> tuple[Schema, tuple[str, ...]]:
    """Returns the schema and the lines of `content`, the result file that `sink` wrote."""
    text = content.decode(errors="surrogateescape")
    lines = tuple(text.removesuffix("\n").split("\n")) if text else ()
    if sink.config and sink.config.connector == "CHECKSUM":
        return _CHECKSUM_SCHEMA, lines[1:]
    return sink.schema, lines


def _redirect_to_result_file(config: ConnectorConfig) -> ConnectorConfig:
    if config.connector == "PRINT":
        # The driver cannot read a worker's standard output, so a File sink with the same format replaces it.
        parse_sink_options(config)
        format_options = {
            key: text
            for key, text in config.options.items()
            if key.startswith((_FORMAT_OPTION, OUTPUT_PREFIX))
        }
        config = replace(config, connector="FILE", options=format_options)
    if not has_result_file(config):
        return config
    defaults = {OUTPUT_PREFIX + "HEADER": "NONE"} if config.connector == "FILE" else {}
    return replace(config, options={**defaults, **config.options, **_PLACEHOLDER_RESULT_OPTIONS})
