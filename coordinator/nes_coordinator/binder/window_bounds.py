"""Rejects START and END where they could refer to a window bound or to a column of the window's input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nes_coordinator.binder.expressions import is_aggregate
from nes_coordinator.binder.scope import Scope, ScopeColumn
from nes_coordinator.sql import ast
from nes_core.errors import Code, NesError
from nes_core.plan import WINDOW_END, WINDOW_START, Aggregate, Filter, Join, Limit, Plan, Project
from nes_core.windows import Window

WINDOW_BOUND_NAMES = frozenset((WINDOW_START.name, WINDOW_END.name))


def check_join_bounds(scope: Scope, clause: Iterable[ast.Expression | None]) -> None:
    """Raises if START or END in `clause` is ambiguous between a join bound and a column of `scope`."""
    _require_unambiguous_bounds(scope, [each for each in scope if each.conflicts_with_join_bound], clause)


def check_aggregate_bounds(
    scope: Scope, keys: Iterable[ScopeColumn], aggregate: Aggregate, clause: Iterable[ast.Expression | None]
) -> None:
    """Raises if START or END in `clause` is ambiguous between a bound of `aggregate` and one of `keys`."""
    shadowed_keys = [
        key
        for key in keys
        if key.name.upper() in WINDOW_BOUND_NAMES and not _equals_window_bound(key, aggregate)
    ]
    _require_unambiguous_bounds(scope, shadowed_keys, clause)


def find_aggregate_arguments(clause: Iterable[ast.Expression | None]) -> Iterator[ast.Expression]:
    for call in filter(is_aggregate, _iter_unaggregated_nodes(clause)):
        yield from call.arguments


def _iter_unaggregated_nodes(clause: Iterable[ast.Expression | None]) -> Iterator[object]:
    for expression in clause:
        yield from ast.iter_nodes([expression], is_leaf=is_aggregate)


def _require_unambiguous_bounds(
    scope: Scope, shadowed_columns: list[ScopeColumn], clause: Iterable[ast.Expression | None]
) -> None:
    """Raises if an unqualified START or END in `clause` could refer to one of `shadowed_columns`.

    The name is unambiguous if `clause` also references the shadowed column by a qualified or quoted name.
    """
    if not shadowed_columns:
        return
    references = [node for node in _iter_unaggregated_nodes(clause) if isinstance(node, ast.ColumnReference)]
    referenced_columns = [
        column
        for reference in references
        if not _is_bound_reference(reference)
        for column in scope.find_columns(reference.name, reference.qualifier)
    ]
    for name in (reference.name for reference in references if _is_bound_reference(reference)):
        for column in shadowed_columns:
            if column.name.upper() == name.text and column not in referenced_columns:
                hint = f"write {column} for that column, or " if column.qualifier else ""
                message = (
                    f'the column "{name.text}" is ambiguous: it names both a window bound and an input '
                    f"column; {hint}rename the input column in a subquery"
                )
                raise NesError(Code.CannotInferSchema, message, name.location)


def _equals_window_bound(key: ScopeColumn, aggregate: Aggregate) -> bool:
    """Returns whether `key` is a bound of an upstream tumbling window equal to `aggregate.window`."""
    window = Window(aggregate.window.size, aggregate.window.slide)
    return (
        window.size == window.slide
        and _trace_window_bound(aggregate.input, aggregate.time_column) == (WINDOW_START.name, window)
        and _trace_window_bound(aggregate.input, key.column.name) == (key.name.upper(), window)
    )


def _trace_window_bound(plan: Plan, name: str) -> tuple[str, Window] | None:
    """Returns the window bound (START or END) that the column `name` of `plan` copies, and its window.

    The window has no watermark delay. Returns None if the column is not a copy of a window bound.
    """
    if isinstance(plan, Aggregate | Join) and name in WINDOW_BOUND_NAMES:
        return name, Window(plan.window.size, plan.window.slide)
    if isinstance(plan, Filter | Limit):
        return _trace_window_bound(plan.input, name)
    if isinstance(plan, Project) and (column := plan.passthrough_columns.get(name)):
        return _trace_window_bound(plan.input, column.name)
    return None


def _is_bound_reference(reference: ast.ColumnReference) -> bool:
    return not reference.qualifier and reference.name.text in WINDOW_BOUND_NAMES
