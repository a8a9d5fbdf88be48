"""Defines `Scope`, the columns visible to an expression, and `BoundRelation`, a plan with its scope."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto

from nes_coordinator.sql.ast import Identifier
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.expressions import Column, Expr
from nes_core.plan import NamedExpression, Plan, Project


class NameOrigin(Enum):
    """The origin of a column's name. A generated name may be replaced to match a sink or a UNION."""

    EXPLICIT = auto()
    AGGREGATE = auto()
    """Generated from an aggregate call, such as VALUE_SUM."""
    EXPRESSION_TEXT = auto()
    """Generated from the SQL text of the expression."""


@dataclass(frozen=True)
class ScopeColumn:
    """A column's name in SQL, and the plan column that it refers to, whose name may differ."""

    name: str
    column: Column
    qualifier: str | None = None
    name_origin: NameOrigin = NameOrigin.EXPLICIT
    is_shadowed: bool = False
    """Whether the column is accessible only by a qualified name, like the START of a join's input."""
    is_join_bound: bool = False
    conflicts_with_join_bound: bool = False
    """Whether the column is a join input that is named START or END but is not a window bound."""
    inference_hint: str = ""
    """For a mostly numeric column of a file, a description of the value that made its type VARSIZED."""

    def __str__(self) -> str:
        return f"{self.qualifier}.{self.name}" if self.qualifier else self.name


class Scope:
    """The ordered columns of a relation, for lookup by name and qualifier."""

    def __init__(self, columns: Iterable[ScopeColumn]) -> None:
        self._columns = tuple(columns)
        self._by_folded_name: dict[str, list[ScopeColumn]] = {}
        for each in self._columns:
            self._by_folded_name.setdefault(each.name.upper(), []).append(each)
        self._hinted_columns = [each for each in self if each.inference_hint]
        self._qualifiers = [name for name in dict.fromkeys(each.qualifier for each in self) if name]

    def __iter__(self) -> Iterator[ScopeColumn]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def find_columns(self, name: Identifier, qualifier: Identifier | None = None) -> list[ScopeColumn]:
        matches = self._by_folded_name.get(name.text.upper(), [])
        if qualifier:
            qualifiers = self._resolve_qualifier(qualifier)
            matches = [each for each in matches if each.qualifier in qualifiers]
        else:
            matches = [each for each in matches if not each.is_shadowed]
        candidate_names = name.resolve_candidates(each.name for each in matches)
        return [each for each in matches if each.name in candidate_names]

    def resolve_column(self, name: Identifier, qualifier: Identifier | None = None) -> ScopeColumn:
        matches = self.find_columns(name, qualifier)
        if len(matches) == 1:
            return matches[0]
        if matches:
            candidates = list(dict.fromkeys(map(str, matches)))
            hint = f"write {' or '.join(candidates)}" if len(candidates) > 1 else "give each input an alias"
            message = f'the column "{name.text}" is ambiguous: {hint}'
        else:
            known_names = [
                each.name for each in (self.get_qualified_columns(qualifier) if qualifier else self)
            ]
            qualifier_text = f' in "{qualifier.text}"' if qualifier else ""
            hint = format_suggestion(name.text, known_names) or (
                "; strings go in single quotes" if name.quoted else _format_column_list(known_names)
            )
            message = f'unknown column "{name.text}"{qualifier_text}{hint}'
        raise NesError(Code.CannotInferSchema, message, name.location)

    def get_inference_hint(self, *exprs: Expr) -> str:
        return next((each.inference_hint for each in self._hinted_columns if each.column in exprs), "")

    @contextmanager
    def add_inference_hint(self, *operands: Expr) -> Iterator[None]:
        """Replaces the hint of a type error in the `with` block by the inference hint of `operands`.

        The error is unchanged if none of `operands` is a column with an `inference_hint`.
        """
        try:
            yield
        except NesError as error:
            if error.code is Code.CannotInferStamp and (hint := self.get_inference_hint(*operands)):
                raise NesError(error.code, f"{error.message.partition('; ')[0]}; {hint}") from None
            raise

    def get_qualified_columns(self, qualifier: Identifier) -> list[ScopeColumn]:
        qualifiers = self._resolve_qualifier(qualifier)
        return [each for each in self if each.qualifier in qualifiers]

    def _resolve_qualifier(self, qualifier: Identifier) -> list[str]:
        qualifiers = qualifier.resolve_candidates(self._qualifiers)
        if not qualifiers:
            hint = format_suggestion(qualifier.text, self._qualifiers)
            message = f'unknown source or alias "{qualifier.text}"{hint}'
            raise NesError(Code.CannotInferSchema, message, qualifier.location)
        return qualifiers


@dataclass(frozen=True)
class BoundRelation:
    """A plan and the scope of its visible columns. The plan may also have hidden columns."""

    plan: Plan
    scope: Scope
    depth: int = 0
    """The number of SELECTs, joins and similar relations on the longest path to a source."""

    @staticmethod
    def from_plan(plan: Plan, qualifier: str | None = None) -> BoundRelation:
        return BoundRelation(
            plan, Scope(ScopeColumn(field.name, Column.from_field(field), qualifier) for field in plan.schema)
        )

    def project_visible_columns(self) -> BoundRelation:
        """Returns this relation with only the visible columns in its plan, under their SQL names."""
        names = [each.name for each in self.scope]
        if names == [each.column.name for each in self.scope] and set(names) == set(self.plan.schema.names):
            return self
        require_distinct_names(names)
        return self.add_projection(
            [NamedExpression(each.name, each.column) for each in self.scope], self.scope
        )

    def add_projection(
        self, items: Sequence[NamedExpression], columns: Iterable[ScopeColumn]
    ) -> BoundRelation:
        """Returns this relation projected to `items`, with `columns` rebound to `items` by index."""
        plan = Project(self.plan, tuple(items))
        pairs = zip(columns, plan.schema, strict=True)
        return BoundRelation(
            plan, Scope(replace(each, column=Column.from_field(field)) for each, field in pairs), self.depth
        )


def _format_column_list(names: Sequence[str], max_count: int = 8) -> str:
    quoted_names = [f'"{name}"' for name in names[:max_count]] + ["..."] * (len(names) > max_count)
    return f"; the input has {', '.join(quoted_names)}" if names else ""


def require_distinct_names(names: Iterable[str]) -> None:
    seen_names = set()
    for name in names:
        if name in seen_names:
            message = f'two output columns are named "{name}": list the columns, and rename one with AS'
            raise NesError(Code.CannotInferSchema, message)
        seen_names.add(name)


def append_columns(plan: Plan, computed_columns: dict[Expr, str]) -> Plan:
    """Returns `plan` with an additional column for each (expression, name) in `computed_columns`."""
    if not computed_columns:
        return plan
    input_items = [NamedExpression(field.name, Column.from_field(field)) for field in plan.schema]
    return Project(
        plan,
        (*input_items, *(NamedExpression(name, expr) for expr, name in computed_columns.items())),
        star_item_count=len(input_items),
    )
