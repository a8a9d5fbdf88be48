"""Defines the validated model test and its cases, which are the input of a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nes_coordinator.project.graph import Model
from nes_coordinator.project.text import SqlText
from nes_core.errors import SourceLocation


@dataclass(frozen=True)
class Cte:
    name: str
    sql: SqlText
    """The query inside the parentheses, with its macros expanded."""
    location: SourceLocation


@dataclass(frozen=True)
class Expectation:
    """Requires that `model` returns the rows of `expected`, in the columns that `expected` selects."""

    label: str
    model: Model
    expected: Cte


@dataclass(frozen=True)
class Assertion:
    """Requires that `query`, which may call `__ref()` and `__source()`, returns no rows."""

    label: str
    query: Cte


@dataclass(frozen=True)
class MacroComparison:
    """Requires that `actual` and `expected` return the same columns and rows, without a cast."""

    label: str
    actual: Cte
    expected: Cte


Case = Expectation | Assertion | MacroComparison


@dataclass(frozen=True)
class ModelTest:
    """A validated test: every relation that its cases read is in `mocks` or in `models`."""

    name: str
    location: SourceLocation
    ctes: Sequence[Cte]
    """The helper and mock CTEs in source order. A CTE may read earlier CTEs, and a case may read any CTE."""
    mocks: Mapping[str, Cte]
    """The mocks, keyed by the name of the source or model that they replace."""
    models: Sequence[Model]
    """The unmocked models that the cases depend on, in topological order."""
    cases: Sequence[Case]
    """The expectations in topological order, then the assertions in source order."""
    warnings: Sequence[str] = ()
