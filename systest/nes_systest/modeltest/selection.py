"""Selects tests by path, graph selector and `-k` substring."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from nes_coordinator.project.graph import Project
from nes_core.errors import Code, NesError, format_suggestion
from nes_systest.modeltest.parser import REF_PREFIX, ParsedTest

_SELECTOR = re.compile(r"(\+?)(?:(model|pipeline):)?([^+:]+)(\+?)")


def select_tests(
    parsed_tests: Sequence[ParsedTest],
    project: Project,
    paths: Sequence[Path],
    selectors: Sequence[str],
    names: Sequence[str],
) -> list[ParsedTest]:
    """Returns the `parsed_tests` that match any of `paths` or `selectors`, resolved against `project`.

    The test name must also contain one of `names`, ignoring case. An empty `names` matches all tests, and so
    do `paths` and `selectors` if both are empty.
    """
    resolved_paths = [_resolve_path(path, project.root) for path in paths]
    models = {name for selector in selectors for name in _resolve_selector(selector, project)}

    def is_selected(parsed_test: ParsedTest) -> bool:
        if resolved_paths and any(map(parsed_test.path.resolve().is_relative_to, resolved_paths)):
            return True
        # A test whose targets are unknown after a parse error might match, so every selector includes it.
        return bool(selectors) and (parsed_test.targets is None or not models.isdisjoint(parsed_test.targets))

    selected_tests = [
        parsed_test for parsed_test in parsed_tests if not (paths or selectors) or is_selected(parsed_test)
    ]
    substrings = [name.casefold() for name in names or [""]]
    return [
        parsed_test
        for parsed_test in selected_tests
        if any(substring in parsed_test.name.casefold() for substring in substrings)
    ]


def find_untested_models(parsed_tests: Sequence[ParsedTest], project: Project) -> list[str]:
    """Returns the sorted names of the models in `project` that no test in `parsed_tests` targets unmocked."""
    tested = {
        name
        for parsed_test in parsed_tests
        for name in parsed_test.targets or ()
        if all(cte.name != REF_PREFIX + name for cte in parsed_test.ctes)
    }
    return sorted(set(project.models) - tested)


def _resolve_path(path: Path, root: Path) -> Path:
    for candidate in root / path, path:
        if candidate.exists():
            return candidate.resolve()
    raise _make_error(f'there is no file or directory "{path}" in the project')


def _resolve_selector(selector: str, project: Project) -> list[str]:
    if not (match := _SELECTOR.fullmatch(selector)):
        raise _make_error(f'expected a selector as [+]MODEL[+] or [+]pipeline:NAME[+], got "{selector}"')
    upstream, kind, name, downstream = match.groups()
    if kind != "pipeline" and name in project.models:
        models = [name]
    elif kind == "model" or not (
        models := [model.name for model in project.models.values() if model.pipeline == name]
    ):
        if name in project.sources:
            raise _make_error(f'"{name}" is a source; select a model or a pipeline')
        known_names = {
            model.pipeline if kind == "pipeline" else model.name for model in project.models.values()
        }
        raise _make_error(f'unknown {kind or "model"} "{name}"{format_suggestion(name, known_names)}')
    return [
        *models,
        *project.find_dependencies(models if upstream else ()),
        *project.find_dependents(models if downstream else ()),
    ]


def _make_error(message: str) -> NesError:
    return NesError(Code.TestException, message)
