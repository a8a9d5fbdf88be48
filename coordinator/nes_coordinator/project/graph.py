"""A loaded project: its models and their dependency graph."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from nes_coordinator.project.macros import MacroRegistry
from nes_coordinator.project.references import Reference
from nes_coordinator.project.text import SqlText
from nes_coordinator.sql.tokenizer import BaseTokenizer
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion
from nes_core.traversal import iter_postorder


@dataclass(frozen=True)
class Model:
    name: str
    pipeline: str
    location: SourceLocation
    header: Mapping[str, Any]
    sql: SqlText
    """The query, with its macros expanded and without a final semicolon or comment."""
    references: Sequence[Reference]

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(reference.name for reference in self.references))


@dataclass(frozen=True)
class Project:
    """A validated project: every reference resolves, and the dependency graph is acyclic."""

    root: Path
    tokenizer_class: type[BaseTokenizer]
    macros: MacroRegistry
    sources: Collection[str]
    models: Mapping[str, Model]

    def __post_init__(self) -> None:
        for model in self.models.values():
            if model.name in self.sources:
                message = f'"{model.name}" names both a source and a model'
                raise NesError(Code.SourceAlreadyExists, message, model.location)
            for reference in model.references:
                self.validate_reference(reference, model.sql)
        try:
            TopologicalSorter({name: self._get_inputs(name) for name in self.models}).prepare()
        except CycleError as error:
            message = f"models depend on each other in a cycle: {' -> '.join(error.args[1])}"
            raise NesError(Code.InvalidStatement, message, self.models[error.args[1][0]].location) from None

    def validate_reference(self, reference: Reference, sql: SqlText) -> None:
        if (name := reference.name) not in self.models and name not in self.sources:
            kind, known_names = ("source", self.sources) if reference.is_source else ("model", self.models)
            message = f'unknown {kind} "{name}"{format_suggestion(name, known_names)}'
            raise sql.make_error(message, reference.start, Code.UnknownSourceName)

    def find_dependencies(self, names: Iterable[str], stop_at: Collection[str] = ()) -> list[str]:
        """Returns `names` and their transitive inputs in topological order, not traversing `stop_at`."""
        return _find_reachable_names(names, lambda name: () if name in stop_at else self._get_inputs(name))

    def find_dependents(self, names: Iterable[str]) -> list[str]:
        """Returns `names` and the names of all models that transitively depend on `names`."""
        return _find_reachable_names(names, lambda name: self._dependents.get(name, ()))

    def _get_inputs(self, name: str) -> Sequence[str]:
        return self.models[name].inputs if name in self.models else ()

    @cached_property
    def _dependents(self) -> Mapping[str, Sequence[str]]:
        dependents = defaultdict(list)
        for model in self.models.values():
            for name in model.inputs:
                dependents[name].append(model.name)
        return dependents


def _find_reachable_names(roots: Iterable[str], get_neighbors: Callable[[str], Iterable[str]]) -> list[str]:
    """Returns the names that are reachable from `roots` through `get_neighbors`, in post-order."""

    def get_children(name: str | None) -> list[str | None]:
        # None is the parent of `roots`. Names are interned, because the traversal compares by identity.
        return [sys.intern(child) for child in (roots if name is None else get_neighbors(name))]

    return [name for name in iter_postorder(None, get_children, distinct=True) if name is not None]
