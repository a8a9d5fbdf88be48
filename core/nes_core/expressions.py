"""Typed scalar expressions. An operator such as `+` or `AND` is represented as a function call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from nes_core.traversal import iter_postorder, iter_preorder
from nes_core.types import DataType, Field

Value: TypeAlias = bool | int | float | bytes | None


@dataclass(frozen=True)
class Column:
    """A reference to the input column `name`."""

    name: str
    type: DataType
    nullable: bool

    @staticmethod
    def from_field(source: Field) -> Column:
        return Column(source.name, source.type, source.nullable)


@dataclass(frozen=True)
class Literal:
    """A constant `value` that is representable in `type`. CHAR and VARSIZED values are bytes."""

    value: Value
    type: DataType
    sql_text: str = field(default="", compare=False)
    """The literal as it appears in the query, for EXPLAIN."""
    is_untyped: bool = field(default=False, compare=False)
    """Whether the literal has no explicit type, so that the binder may coerce it to another operand's."""

    @property
    def nullable(self) -> bool:
        return self.value is None


@dataclass(frozen=True)
class Call:
    """A call of `function`, which is an upper-case name or an operator symbol. `CAST` converts to `type`."""

    function: str
    args: tuple[Expr, ...]
    type: DataType
    nullable: bool


Expr: TypeAlias = Column | Literal | Call


def get_arguments(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Call) else ()


def iter_subexpressions(expr: Expr) -> Iterator[Expr]:
    """Yields `expr` and all its subexpressions in pre-order, including repeated occurrences."""
    return iter_preorder(expr, get_arguments, distinct=False)


def transform_expression(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Returns `expr` with each subexpression replaced by `rule(subexpression)`, arguments first."""
    # Keyed by identity, because hashing an expression takes time linear in its size.
    replacements: dict[int, Expr] = {}
    for node in iter_postorder(expr, get_arguments, distinct=True):
        if isinstance(node, Call):
            replacements[id(node)] = rule(
                replace(node, args=tuple(replacements[id(arg)] for arg in node.args))
            )
        else:
            replacements[id(node)] = rule(node)
    return replacements[id(expr)]


def iter_columns(*exprs: Expr) -> Iterator[Column]:
    """Yields the column references in `exprs`, from left to right."""
    for expr in exprs:
        # Most expressions of a plan are plain columns, for which the traversal is skipped.
        for node in iter_subexpressions(expr) if isinstance(expr, Call) else (expr,):
            if isinstance(node, Column):
                yield node


def collect_column_names(*exprs: Expr) -> set[str]:
    return {column.name for column in iter_columns(*exprs)}


def substitute_columns(expr: Expr, replacements: Mapping[str, Expr]) -> Expr:
    """Returns `expr` with each column replaced by `replacements[column.name]`, if that key exists."""
    return transform_expression(
        expr, lambda node: replacements.get(node.name, node) if isinstance(node, Column) else node
    )


def split_conjuncts(predicate: Expr) -> list[Expr]:
    """Returns the operands of the nested ANDs at the root of `predicate`, from left to right."""
    if isinstance(predicate, Call) and predicate.function == "AND":
        return [conjunct for arg in predicate.args for conjunct in split_conjuncts(arg)]
    return [predicate]


def build_conjunction(predicates: Iterable[Expr]) -> Expr | None:
    """Returns the AND of `predicates`, or None if `predicates` is empty."""
    args = tuple(predicates)
    if len(args) < 2:
        return args[0] if args else None
    return Call("AND", args, DataType.BOOLEAN, any(arg.nullable for arg in args))
