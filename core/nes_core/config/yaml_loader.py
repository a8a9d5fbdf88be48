"""Loads YAML files so that every error names the file, line and column."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion, locate_errors

ADDRESS_KEYS = ("grpc", "data_address")
"""The keys of the addresses in a worker's configuration. They are not parsed as settings."""

_SHIPPED_DIRECTORY = Path(__file__).parent.parent / "configs"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NULL_TAG = "tag:yaml.org,2002:null"
_MAX_KEY_DEPTH = 8


@dataclass(frozen=True)
class YamlNode:
    """A YAML node with its location. Scalars remain strings, so `NULL` and `no` are not converted."""

    node: yaml.Node
    file: str
    code: Code
    """The error code that is raised if this node has an unexpected structure."""
    name: str = "the file"
    """The description of this node in error messages."""

    @property
    def location(self) -> SourceLocation:
        return SourceLocation(self.file, self.node.start_mark.line + 1, self.node.start_mark.column + 1)

    def make_error(self, message: str) -> NesError:
        return NesError(self.code, message, self.location)

    def get_text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.make_error(f"{self.name} must be a single value")
        return str(self.node.value)

    def get_items(self) -> list[YamlNode]:
        """Returns the items of a sequence node. An empty scalar is an empty sequence."""
        if not (isinstance(self.node, yaml.SequenceNode) or self.node.value == ""):
            raise self.make_error(f'{self.name} must be a list, with "- " before each item')
        return [replace(self, node=item, name=f"an item of {self.name}") for item in self.node.value]

    def get_entries(self) -> list[tuple[YamlNode, YamlNode]]:
        """Returns the key-value pairs of a mapping node. An empty scalar is an empty mapping."""
        if not (isinstance(self.node, yaml.MappingNode) or self.node.value == ""):
            raise self.make_error(f'{self.name} must consist of "key: value" lines')
        keys = [replace(self, node=key, name="a key") for key, _ in self.node.value]
        return [
            (key, replace(self, node=value, name=key.get_text()))
            for key, (_, value) in zip(keys, self.node.value, strict=True)
        ]

    def get_fields(self, required: Collection[str], optional: Collection[str] = ()) -> dict[str, YamlNode]:
        """Returns the values of this mapping node, by key.

        Raises `NesError` if a key in `required` is missing, or a key is in neither `required` nor `optional`.
        """
        allowed_keys = [*required, *optional]
        values = {}
        for key, value in self.get_entries():
            if value.name not in allowed_keys:
                hint = (
                    format_suggestion(value.name, allowed_keys)
                    or f"; expected one of {', '.join(allowed_keys)}"
                )
                raise key.make_error(f'unknown key "{value.name}"{hint}')
            values[value.name] = value
        for name in required:
            if name not in values:
                raise self.make_error(f'{self.name} lacks the key "{name}"')
        return values


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that resolves `<<` merge keys and rejects duplicate keys, which PyYAML accepts."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE_TAG:
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(
                        None, None, f'the key "{key.value}" is repeated', key.start_mark
                    )
                seen_keys.add(key.value)
        self.flatten_mapping(node)
        # A mapping's own keys follow the merged keys, and override them.
        last_entries = {
            key.value if isinstance(key, yaml.ScalarNode) else key: (key, value) for key, value in node.value
        }
        node.value = list(last_entries.values())
        return node


def load_yaml_file(path: str | Path, code: Code = Code.CannotLoadConfig) -> YamlNode:
    """Parses the YAML file `path` and returns its root node. Raises error 1001 if that fails.

    `code` is the error code that the returned nodes raise for an unexpected structure.
    """
    file = str(path)
    try:
        node = yaml.compose(Path(path).read_text(encoding="utf-8-sig"), _StrictLoader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise _make_load_error(error, file) from None
    start = yaml.Mark(file, 0, 0, 0, None, 0)
    return YamlNode(node or yaml.ScalarNode(_NULL_TAG, "", start), file, code)


def _make_load_error(error: Exception, file: str) -> NesError:
    location = SourceLocation(file)
    match error:
        case yaml.MarkedYAMLError(problem=problem, problem_mark=yaml.Mark() as mark):
            location = SourceLocation(file, mark.line + 1, mark.column + 1)
            is_tab = "'\\t'" in str(problem)
            reason = f"invalid YAML: {'a tab cannot stand here; use spaces' if is_tab else problem}"
            if (space_offset := (mark.buffer or "").rfind("\xa0", 0, mark.pointer)) >= 0:
                line = (mark.buffer or "").count("\n", 0, space_offset) + 1
                reason += f"; line {line} has a no-break space, which YAML does not take for a space"
        case OSError():
            reason = f"cannot read the file: {error.strerror}"
        case UnicodeDecodeError() | yaml.reader.ReaderError():
            reason = "the file is not UTF-8 text; save it as UTF-8"
        case RecursionError():
            reason = "the file is nested too deeply"
        case _:
            reason = f"invalid YAML: {error}"
    return NesError(Code.CannotLoadConfig, reason, location)


def read_settings(node: YamlNode, prefix: str = "") -> dict[str, str]:
    """Returns the settings in the nested mapping `node` by dotted key, with `prefix` added where missing.

    Raises error 1000 for an unknown key or an invalid value.
    """
    settings: dict[str, str] = {}
    for name, text, key_node in _flatten_settings(node, ""):
        key = prefix + name.removeprefix(prefix)
        if key in settings:
            raise key_node.make_error(f'the setting "{key}" is repeated')
        settings[key] = text
        with locate_errors(key_node.location):
            Settings.parse({name: value for name, value in settings.items() if name not in ADDRESS_KEYS})
    return settings


def _flatten_settings(node: YamlNode, prefix: str) -> Iterator[tuple[str, str, YamlNode]]:
    if prefix.count(".") > _MAX_KEY_DEPTH:
        raise node.make_error(f'unknown setting "{prefix}..."')
    for key, value in node.get_entries():
        name = prefix + value.name
        if isinstance(value.node, yaml.SequenceNode):
            yield name, ",".join(item.get_text() for item in value.get_items()), key
        elif isinstance(value.node, yaml.MappingNode):
            yield from _flatten_settings(value, f"{name}.")
        elif value.get_text() or value.node.tag != _NULL_TAG:  # A bare `key:` is an empty section.
            yield name, value.get_text(), key


def load_settings_file(path: str | Path, prefix: str = "") -> dict[str, str]:
    """Returns the validated settings in the YAML file `path`, with `prefix` added to keys that lack it.

    The result may also contain `ADDRESS_KEYS`.
    """
    return read_settings(load_yaml_file(path), prefix)


def find_config_file(name_or_path: str | Path, subdirectory: str) -> Path:
    """Returns `name_or_path` if it has a directory component or is an existing file.

    Otherwise returns the path of the shipped file of that name in `configs/<subdirectory>`.
    """
    path = Path(name_or_path)
    if str(name_or_path) != path.name or path.is_file():
        return path
    return get_shipped_file(path.name, subdirectory)


def get_shipped_file(name: str, subdirectory: str) -> Path:
    """Returns the path of the shipped YAML file `name` in `configs/<subdirectory>`.

    Raises error 1001 if there is no such file. The working directory is not searched.
    """
    shipped = {file.stem: file for file in sorted((_SHIPPED_DIRECTORY / subdirectory).glob("*.yaml"))}
    if (stem := name.removesuffix(".yaml")) not in shipped:
        message = f"there is no such file, and the shipped {subdirectory} are {', '.join(shipped)}"
        raise NesError(Code.CannotLoadConfig, message, SourceLocation(name))
    return shipped[stem]
