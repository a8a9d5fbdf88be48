"""The immutable syntax tree of a query, which the binder reads. It does not depend on sqlglot."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from nes_core.errors import SourceLocation
from nes_core.plan import ConnectorConfig, JoinKind
from nes_core.types import DataType, Schema


@dataclass(frozen=True)
class Identifier:
    """A SQL identifier. `text` is in upper case unless `quoted` is true."""

    text: str
    quoted: bool = False
    location: SourceLocation | None = None
    original_text: str = field(default="", compare=False, repr=False)
    """The name in the letter case of the query, or "" if the name does not come from a query."""

    def resolve_candidates(self, known_names: Iterable[str]) -> list[str]:
        """Returns the names in `known_names` that match this identifier.

        An exact match takes precedence. Without one, an unquoted identifier matches case-insensitively.
        """
        matches = [name for name in dict.fromkeys(known_names) if name.upper() == self.text.upper()]
        if self.text in matches:
            return [self.text]
        return [] if self.quoted else matches


@dataclass(frozen=True, eq=False)
class Node:
    location: SourceLocation


@dataclass(frozen=True, eq=False)
class ColumnReference(Node):
    name: Identifier
    qualifier: Identifier | None


@dataclass(frozen=True, eq=False)
class Star(Node):
    """`*` or `qualifier.*` in a select list, or `*` as the argument of a function."""

    qualifier: Identifier | None


@dataclass(frozen=True, eq=False)
class Number(Node):
    """An unsigned numeric literal. `text` is as written, and may be malformed, such as `1e`."""

    text: str


@dataclass(frozen=True, eq=False)
class Constant(Node):
    """A string literal, TRUE, FALSE or NULL."""

    value: str | bool | None


@dataclass(frozen=True, eq=False)
class Call(Node):
    """A function, aggregate, operator or typed literal. `name` is in upper case, or an operator's symbol."""

    name: str
    arguments: tuple[Expression, ...]
    is_distinct: bool = False


@dataclass(frozen=True, eq=False)
class Cast(Node):
    operand: Expression
    data_type: DataType


@dataclass(frozen=True, eq=False)
class Case(Node):
    subject: Expression | None
    branches: tuple[tuple[Expression, Expression], ...]
    """The (WHEN expression, THEN expression) pairs, in source order."""
    default: Expression


Expression: TypeAlias = ColumnReference | Star | Number | Constant | Call | Cast | Case


@dataclass(frozen=True, eq=False)
class Watermark(Node):
    time: Expression
    delay_ms: int


@dataclass(frozen=True, eq=False)
class WindowClause(Node):
    times: tuple[Expression, ...]
    """The event time of each input, or empty for ingestion time."""
    size_ms: int
    slide_ms: int
    watermarks: tuple[Watermark, ...] = ()


@dataclass(frozen=True, eq=False)
class Table(Node):
    """A reference to a logical source or a WITH query."""

    name: Identifier


@dataclass(frozen=True, eq=False)
class File(Node):
    """A file source, written as `FROM 'path'`."""

    path: str


@dataclass(frozen=True, eq=False)
class InlineConnector(Node):
    """An anonymous source or sink, written as `Type(options)`."""

    config: ConnectorConfig
    schema: Schema | None


@dataclass(frozen=True, eq=False)
class ModelInference(Node):
    model: Identifier
    input: Relation


@dataclass(frozen=True, eq=False)
class Aliased(Node):
    input: Relation
    name: Identifier
    columns: tuple[Identifier, ...]
    """The aliases for the columns of `input`, or empty if the columns are not renamed."""


@dataclass(frozen=True, eq=False)
class JoinStep(Node):
    kind: JoinKind
    right: Relation
    predicate: Expression
    window: WindowClause


@dataclass(frozen=True, eq=False)
class JoinChain(Node):
    """A left-associative sequence of joins."""

    first: Relation
    steps: tuple[JoinStep, ...]


@dataclass(frozen=True, eq=False)
class SelectItem:
    expr: Expression
    alias: Identifier | None


@dataclass(frozen=True, eq=False)
class Select(Node):
    items: tuple[SelectItem, ...]
    input: Relation | None
    where: Expression | None
    keys: tuple[Expression, ...]
    window: WindowClause | None
    having: Expression | None


@dataclass(frozen=True, eq=False)
class Values(Node):
    rows: tuple[tuple[Expression, ...], ...]


@dataclass(frozen=True, eq=False)
class Union(Node):
    branches: tuple[Relation, ...]


@dataclass(frozen=True, eq=False)
class Limit(Node):
    input: Relation
    count: int


@dataclass(frozen=True, eq=False)
class With(Node):
    definitions: tuple[Aliased, ...]
    body: Relation


Relation: TypeAlias = (
    Table
    | File
    | InlineConnector
    | ModelInference
    | Aliased
    | JoinChain
    | Select
    | Values
    | Union
    | Limit
    | With
)


@dataclass(frozen=True, eq=False)
class QueryWithSink:
    """A query and the target of its INTO clause. If `sink` is None, the client receives the rows."""

    body: Relation
    sink: Identifier | InlineConnector | None


def iter_nodes(
    roots: Iterable[Node | None], is_leaf: Callable[[Node], bool] = lambda _: False
) -> Iterator[Node | SelectItem]:
    """Yields `roots` and their descendants breadth-first, not descending where `is_leaf` returns true."""
    queue: list[object] = list(roots)
    for item in queue:
        if isinstance(item, tuple):
            queue.extend(item)
        elif isinstance(item, Node | SelectItem):
            yield item
            if isinstance(item, SelectItem) or not is_leaf(item):
                queue.extend(vars(item).values())
