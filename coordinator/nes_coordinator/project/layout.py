"""Reads the files of a project directory: TOML configuration, and the models under `pipelines/`."""

from __future__ import annotations

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nes_coordinator.project.graph import Model
from nes_coordinator.project.header import read_header
from nes_coordinator.project.macros import MacroRegistry
from nes_coordinator.project.references import find_references
from nes_coordinator.project.text import SqlText, format_path, read_text, split_nodes
from nes_coordinator.sql.tokenizer import BaseTokenizer
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion

NESTREAM_FILE = "nestream.toml"


def read_toml(path: Path, allowed_keys: Collection[str] | None) -> dict[str, Any]:
    try:
        return validate_table(tomllib.loads(read_text(path)), "the file", path, allowed_keys)
    except tomllib.TOMLDecodeError as error:
        raise make_config_error(f"invalid TOML: {error}", path) from None


def validate_table(
    value: Any, description: str, path: Path, allowed_keys: Collection[str] | None = None
) -> dict[str, Any]:
    """Returns `value` if it is a TOML table with only `allowed_keys`, or with any keys if that is None.

    Otherwise raises an error that names the table as `description` in the file `path`.
    """
    if not isinstance(value, dict):
        raise make_config_error(f"{description} must be a table of keys and values", path)
    for key in value:
        if allowed_keys is not None and key not in allowed_keys:
            raise make_config_error(
                f'unknown key "{key}" in {description}{format_suggestion(str(key), allowed_keys)}', path
            )
    return value


def make_config_error(message: str, path: Path) -> NesError:
    return NesError(Code.CannotLoadConfig, message, SourceLocation(format_path(path)))


def find_sql_files(directory: Path) -> list[Path]:
    """Returns the SQL files below `directory`, except hidden paths, which editors and archivers create."""
    return sorted(
        path
        for path in directory.rglob("*.[sS][qQ][lL]")
        if path.is_file()
        and not any(component.startswith(".") for component in path.relative_to(directory).parts)
    )


def load_models(
    root: Path, tokenizer_class: type[BaseTokenizer], macros: MacroRegistry, header_keys: Collection[str]
) -> dict[str, Model]:
    """Returns the models in `root/pipelines/` by name. Their headers may contain only `header_keys`."""
    models: dict[str, Model] = {}
    for path in find_sql_files(root / "pipelines"):
        pipeline, *inner_path = path.relative_to(root / "pipelines").parts
        if not inner_path:
            raise make_config_error(
                "a model must be in a pipeline, which is a subdirectory of pipelines/", path
            )
        if other := models.get(path.stem):
            raise make_config_error(f'the model "{path.stem}" is also defined in {other.location.file}', path)
        header, body = read_header(SqlText.read(path, tokenizer_class), "MODEL", header_keys)
        sql = _get_single_statement(macros.expand_calls(body))
        location = SourceLocation(sql.file, 1)
        models[path.stem] = Model(path.stem, pipeline, location, header, sql, find_references(sql))
    return models


def _get_single_statement(body: SqlText) -> SqlText:
    statements = split_nodes(body.nodes, ";")
    if len(statements) != 1:
        raise body.make_error(
            f"a model must be exactly one query; found {len(statements)} statements",
            statements[1][0].start if statements else 0,
        )
    return body.extract_range(statements[0][0].start, statements[0][-1].end)
