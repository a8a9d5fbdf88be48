"""Defines the parsed statement types. Their unquoted names are already in upper case."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from nes_coordinator.sql.ast import QueryWithSink
from nes_core.errors import SourceLocation
from nes_core.plan import ConnectorConfig
from nes_core.types import Schema

EXPLAIN_STAGES = ("LOGICAL", "OPTIMIZED", "DISTRIBUTED")
EXPLAIN_FORMATS = ("TEXT", "VERBOSE", "VISUAL")


class ObjectType(Enum):
    """The type of object that a statement creates, lists or drops. The value is its SQL name."""

    LOGICAL_SOURCE = "LOGICAL SOURCE"
    PHYSICAL_SOURCE = "PHYSICAL SOURCE"
    SINK = "SINK"
    MODEL = "MODEL"
    QUERY = "QUERY"
    WORKER = "WORKER"
    VERSION = "VERSION"


@dataclass(frozen=True)
class _LocatedStatement:
    location: SourceLocation | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class CreateLogicalSource(_LocatedStatement):
    name: str
    schema: Schema


@dataclass(frozen=True)
class CreatePhysicalSource(_LocatedStatement):
    source: str
    config: ConnectorConfig


@dataclass(frozen=True)
class CreateSink(_LocatedStatement):
    name: str
    schema: Schema
    config: ConnectorConfig


@dataclass(frozen=True)
class CreateModel(_LocatedStatement):
    name: str
    path: str
    inputs: Schema
    outputs: Schema


@dataclass(frozen=True)
class CreateWorker(_LocatedStatement):
    host: str
    options: tuple[tuple[str, str], ...]
    """Pairs of an upper-case key and its value, in order. The key DOWNSTREAM may repeat."""


@dataclass(frozen=True)
class Show(_LocatedStatement):
    object_type: ObjectType
    name: str | None = None
    """The value of the NAME filter, or, for physical sources, the logical source after FOR."""
    id: str | None = None
    format: str = "TEXT"
    """The output format: TEXT or JSON."""


@dataclass(frozen=True)
class Drop(_LocatedStatement):
    object_type: ObjectType
    name: str | None = None
    id: str | None = None
    """The id of the physical source or query to drop. None for other objects, which `name` identifies."""


@dataclass(frozen=True)
class Query(_LocatedStatement):
    tree: QueryWithSink
    text: str = field(repr=False, compare=False)
    id: str | None = None


@dataclass(frozen=True)
class Explain(_LocatedStatement):
    query: Query
    stages: tuple[str, ...] = EXPLAIN_STAGES
    format: str = "VISUAL"


Statement: TypeAlias = (
    CreateLogicalSource
    | CreatePhysicalSource
    | CreateSink
    | CreateModel
    | CreateWorker
    | Show
    | Drop
    | Query
    | Explain
)


def format_statement_type(statement: Statement) -> str:
    """Returns the keywords that name the type of `statement` in an error, such as CREATE WORKER."""
    keywords = " ".join(re.findall("[A-Z][a-z]*", type(statement).__name__)).upper()
    return f"{keywords} {statement.object_type.value}" if isinstance(statement, Drop) else keywords
