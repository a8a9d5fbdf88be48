"""Parses string options into frozen dataclasses, whose fields define the keys, types and defaults."""

from __future__ import annotations

import dataclasses
import math
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from typing import Any, TypeVar

from nes_core.errors import Code, NesError, format_suggestion

T = TypeVar("T")


def option(
    default: Any = dataclasses.MISSING,
    *,
    key: str | None = None,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    parse: Callable[[str], Any] | None = None,
    secret: bool = False,
) -> Any:
    """Returns a dataclass field that declares an option, which is required if it has no `default`.

    `key` overrides the upper-case field name, and `minimum` and `maximum` are inclusive bounds of a number.
    `parse` converts the option's text, and raises ValueError with the reason if the text is invalid. The
    value of a connector's `secret` option appears in no log, error, listing or `repr`.
    """
    metadata = {"key": key, "range": (minimum, maximum), "parse": parse, "secret": secret}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def make_option_error(message: str) -> NesError:
    return NesError(Code.InvalidConfigParameter, message)


def parse_options(cls: Callable[..., T], values: Mapping[str, str], prefix: str = "") -> T:
    """Constructs `cls` from the `values` whose key starts with `prefix`. Keys are case-insensitive.

    Raises error 1000 for an unknown key, a missing key or an invalid value.
    """
    declared = _get_declared_options(cls, prefix)
    arguments = {}
    for key, text in values.items():
        if not key.upper().startswith(prefix):
            continue
        if key.upper() not in declared:
            hint = format_suggestion(key, (declared_key for declared_key, _, _ in declared.values()))
            raise make_option_error(f'unknown option "{key}"{hint}')
        _, field, type_hint = declared[key.upper()]
        arguments[field.name] = parse_option_value(key, text, type_hint, field.metadata)
    for declared_key, field, _ in declared.values():
        if field.name not in arguments and field.default is dataclasses.MISSING:
            raise make_option_error(f"the option {declared_key} is required")
    return cls(**arguments)


def parse_option_value(
    key: str, text: str, value_type: Any, metadata: Mapping[str, Any] | None = None
) -> Any:
    """Parses `text` as `value_type`, which is str, int, float, bool or an Enum, and may be optional.

    `metadata` is the field metadata from `option`, with a range or a parser. Raises error 1000, naming `key`,
    if `text` is invalid.
    """
    try:
        return _convert_text(text, value_type, metadata or {})
    except ValueError as error:
        raise make_option_error(f"{key} cannot be {text!r}: {error}") from None


def get_option_keys(cls: type, prefix: str = "") -> list[str]:
    """Returns the option keys of the dataclass `cls`, each with `prefix` prepended."""
    return [declared_key for declared_key, _, _ in _get_declared_options(cls, prefix).values()]


def get_secret_keys(cls: type, prefix: str = "") -> set[str]:
    """Returns the upper-case keys of the secret options of the dataclass `cls`, with `prefix` prepended."""
    return {
        key
        for key, (_, field, _) in _get_declared_options(cls, prefix).items()
        if field.metadata.get("secret")
    }


@cache
def _get_declared_options(cls: Any, prefix: str) -> dict[str, tuple[str, dataclasses.Field[Any], Any]]:
    """Returns the key with `prefix`, the field and the type of each option of `cls`, by upper-case key."""
    hints = typing.get_type_hints(cls)
    declared = {}
    for field in dataclasses.fields(cls):
        if not field.metadata.get("derived"):
            declared_key = prefix + (field.metadata.get("key") or field.name.upper())
            declared[declared_key.upper()] = (declared_key, field, hints[field.name])
    return declared


def _convert_text(text: str, type_hint: Any, metadata: Mapping[str, Any]) -> Any:
    if parse := metadata.get("parse"):
        return parse(text)
    value_type = next((arg for arg in typing.get_args(type_hint) if arg is not type(None)), type_hint)
    if value_type is str:
        return text
    if value_type is bool or issubclass(value_type, Enum):
        choices = {"TRUE": True, "FALSE": False} if value_type is bool else value_type.__members__
        if text.strip().upper() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choices[text.strip().upper()]
    try:
        number = value_type(text)
    except ValueError:
        raise ValueError("expected a whole number" if value_type is int else "expected a number") from None
    minimum, maximum = metadata.get("range", (-math.inf, math.inf))
    if not number >= minimum:
        raise ValueError(f"expected at least {minimum}")
    if number > maximum:
        raise ValueError(f"expected at most {maximum}")
    return number
