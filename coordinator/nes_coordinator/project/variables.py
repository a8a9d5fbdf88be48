"""Project variables, and the placeholders `${name}` and `${ENV:NAME}` in configuration."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from nes_core.errors import Code, NesError, format_suggestion

_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")


class Variables(Mapping[str, Any]):
    """A mapping of project variables that resolves placeholders lazily.

    An unset environment variable is therefore an error only when a variable that uses it is read.
    """

    def __init__(self, *layers: Mapping[str, Any]) -> None:
        """Merges the variables in `layers`. Later layers override earlier layers."""
        self._raw_values = {name: value for layer in layers for name, value in layer.items()}

    def __getitem__(self, name: str) -> Any:
        return self.interpolate_placeholders(self._raw_values[name], (name,))

    def __contains__(self, name: object) -> bool:
        return name in self._raw_values

    def __iter__(self) -> Iterator[str]:
        return iter(self._raw_values)

    def __len__(self) -> int:
        return len(self._raw_values)

    def interpolate_placeholders(self, value: Any, resolution_path: tuple[str, ...] = ()) -> Any:
        """Returns `value` with the placeholders in all nested strings replaced.

        A string that is exactly one placeholder becomes the variable's value, with its type.
        `resolution_path` lists the variables being resolved, for cycle detection.
        """
        if isinstance(value, dict):
            return {key: self.interpolate_placeholders(item, resolution_path) for key, item in value.items()}
        if isinstance(value, list):
            return [self.interpolate_placeholders(item, resolution_path) for item in value]
        if not isinstance(value, str):
            return value
        if full_match := _PLACEHOLDER.fullmatch(value):
            return self._resolve_variable(full_match[1], resolution_path)
        return _PLACEHOLDER.sub(
            lambda match: self._resolve_variable_as_string(match[1], resolution_path), value
        )

    def validate_placeholders(self, value: Any) -> None:
        """Raises for an invalid placeholder in `value`, ignoring unset environment variables."""
        _VariablesWithoutEnvironment(self._raw_values).interpolate_placeholders(value)

    def _resolve_variable_as_string(self, name: str, resolution_path: tuple[str, ...]) -> str:
        value = self._resolve_variable(name, resolution_path)
        if isinstance(value, list | dict):
            raise _make_error(f'the variable "{name}" is a list or table, and cannot be embedded in a string')
        return str(value).lower() if isinstance(value, bool) else str(value)

    def _resolve_variable(self, name: str, resolution_path: tuple[str, ...]) -> Any:
        if name.startswith("ENV:"):
            if (value := os.environ.get(name.removeprefix("ENV:"))) is None:
                raise _make_error(f"the environment variable {name.removeprefix('ENV:')} is not set")
            return value
        if name in resolution_path:
            raise _make_error(
                f"variables refer to each other in a cycle: {' -> '.join((*resolution_path, name))}"
            )
        if name not in self._raw_values:
            raise _make_error(f'unknown variable "{name}"{format_suggestion(name, self._raw_values)}')
        return self.interpolate_placeholders(self._raw_values[name], (*resolution_path, name))


class _VariablesWithoutEnvironment(Variables):
    def _resolve_variable(self, name: str, resolution_path: tuple[str, ...]) -> Any:
        return "" if name.startswith("ENV:") else super()._resolve_variable(name, resolution_path)


def _make_error(message: str) -> NesError:
    return NesError(Code.InvalidConfigParameter, message)
