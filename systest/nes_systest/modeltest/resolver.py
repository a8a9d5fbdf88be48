"""Validates a parsed test, classifies its CTEs, and finds the unmocked models that its targets need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from nes_coordinator.project.graph import Project
from nes_coordinator.project.references import find_references
from nes_coordinator.project.text import TokenKind
from nes_core.errors import Code, NesError, find_closest_name, format_suggestion
from nes_systest.modeltest.definitions import Assertion, Case, Cte, Expectation, MacroComparison, ModelTest
from nes_systest.modeltest.parser import (
    ASSERT_PREFIX,
    EXPECTED_PREFIX,
    MACRO_ACTUAL,
    MACRO_EXPECTED,
    REF_PREFIX,
    SOURCE_PREFIX,
    ParsedTest,
    make_invalid_test_error,
)

_MODEL_ROLES = (SOURCE_PREFIX, REF_PREFIX, EXPECTED_PREFIX, ASSERT_PREFIX)
_MACRO_ROLES = (MACRO_ACTUAL, MACRO_EXPECTED)
_UNSUPPORTED_PREFIXES = ("__seed__", "__dbt_ref__", "__macro__", "__udf_", "__table_fn_")
_RESERVED_NAMES = ("__actual", "__actual__projected", "__missing__", "__unexpected__")


def resolve_test(parsed_test: ParsedTest, project: Project) -> ModelTest:
    if parsed_test.error:
        raise parsed_test.error
    for cte in parsed_test.ctes:
        _validate_cte(cte, parsed_test.is_macro)
    shared_ctes = [
        cte
        for cte in parsed_test.ctes
        if not cte.name.startswith((EXPECTED_PREFIX, ASSERT_PREFIX, *_MACRO_ROLES))
    ]
    unused_helpers = _find_unused_helpers(parsed_test)
    for cte in unused_helpers:
        _reject_misspelled_role(cte, project)
    warnings = [f"nothing reads the helper {cte.name}" for cte in unused_helpers]
    if parsed_test.is_macro:
        return ModelTest(
            parsed_test.name,
            parsed_test.location,
            shared_ctes,
            {},
            [],
            [_build_macro_comparison(parsed_test)],
            warnings,
        )
    mocks = _collect_mocks(parsed_test, project)
    expected = _collect_expectations(parsed_test, project, mocks)
    assertions = _filter_by_role(parsed_test.ctes, ASSERT_PREFIX)
    if not mocks:
        raise make_invalid_test_error(
            f"a test needs a mock: {SOURCE_PREFIX}<name> or {REF_PREFIX}<name>", parsed_test.location
        )
    if not expected and not assertions:
        raise make_invalid_test_error(
            f"a test needs {EXPECTED_PREFIX}<model> or {ASSERT_PREFIX}<label>", parsed_test.location
        )
    for cte in assertions.values():
        for reference in find_references(cte.sql):
            project.validate_reference(reference, cte.sql)
    reachable_names = project.find_dependencies(parsed_test.targets or (), stop_at=mocks)
    unmocked_names = [name for name in reachable_names if name not in mocks]
    if source := next((name for name in unmocked_names if name in project.sources), None):
        raise make_invalid_test_error(
            f'the test reaches the source "{source}"; mock it as {SOURCE_PREFIX}{source}',
            parsed_test.location,
        )
    cases: list[Case] = [
        Expectation(name, project.models[name], expected[name]) for name in unmocked_names if name in expected
    ]
    cases += [Assertion(f"assert {label}", cte) for label, cte in assertions.items()]
    warnings += [
        f"nothing reaches the mock {cte.name}" for name, cte in mocks.items() if name not in reachable_names
    ]
    if not unmocked_names:
        warnings.append("no model runs, since the assertions read only mocks and helpers")
    models = [project.models[name] for name in unmocked_names]
    return ModelTest(parsed_test.name, parsed_test.location, shared_ctes, mocks, models, cases, warnings)


def _validate_cte(cte: Cte, is_macro: bool) -> None:
    name = cte.name
    if name.startswith(_UNSUPPORTED_PREFIXES):
        message = f"{name} is not supported: there are no tests of seeds, dbt refs, UDFs or table functions"
        raise NesError(Code.UnsupportedQuery, message, cte.location)
    if name in _RESERVED_NAMES or name.startswith("__model__"):
        raise make_invalid_test_error(f"the name {name} is reserved", cte.location)
    if name in _MODEL_ROLES:
        raise make_invalid_test_error(f"{name} must be followed by a name", cte.location)
    if name.startswith(_MODEL_ROLES if is_macro else _MACRO_ROLES):
        raise make_invalid_test_error(
            f"{name} is allowed only in a test of mode {'model' if is_macro else 'macro'}", cte.location
        )
    if not name.startswith(ASSERT_PREFIX) and (references := find_references(cte.sql)):
        message = "only models and assertions may call __ref() or __source(); read a mock by its CTE's name"
        raise cte.sql.make_error(message, references[0].start, Code.InvalidStatement)


def _find_unused_helpers(parsed_test: ParsedTest) -> list[Cte]:
    helpers = [cte for cte in parsed_test.ctes if not cte.name.startswith((*_MODEL_ROLES, *_MACRO_ROLES))]
    if not helpers:
        return []
    identifiers_by_cte = {
        cte.name: {
            token.name.casefold()
            for token in cte.sql.scan_tokens()
            if token.kind in (TokenKind.WORD, TokenKind.QUOTED_IDENTIFIER)
        }
        for cte in parsed_test.ctes
    }
    return [
        cte
        for cte in helpers
        if not any(
            cte.name.casefold() in identifiers
            for cte_name, identifiers in identifiers_by_cte.items()
            if cte_name != cte.name
        )
    ]


def _reject_misspelled_role(helper: Cte, project: Project) -> None:
    """Raises `NesError` if the name of the unused CTE `helper` resembles a role prefix like `__assert__`.

    `__asert__x` would otherwise be ignored. Only a name that starts with `_`, contains `__` or ends in a
    relation of `project` is rejected.
    """
    prefix, _, suffix = helper.name.lstrip("_").partition("_")
    suffix = suffix.lstrip("_")
    similar_roles = get_close_matches(
        prefix.lower(), [role.strip("_") for role in _MODEL_ROLES], n=1, cutoff=0.7
    )
    is_relation_name = suffix in project.models or suffix in project.sources
    if similar_roles and (is_relation_name or helper.name.startswith("_") or "__" in helper.name):
        message = (
            f'{helper.name} has no role, and nothing reads it; did you mean "__{similar_roles[0]}__{suffix}"?'
        )
        raise make_invalid_test_error(message, helper.location)


def _filter_by_role(ctes: Sequence[Cte], prefix: str) -> dict[str, Cte]:
    return {cte.name.removeprefix(prefix): cte for cte in ctes if cte.name.startswith(prefix)}


def _build_macro_comparison(parsed_test: ParsedTest) -> MacroComparison:
    ctes = {cte.name: cte for cte in parsed_test.ctes}
    if missing_names := [name for name in _MACRO_ROLES if name not in ctes]:
        raise make_invalid_test_error(
            f"a macro test needs {' and '.join(missing_names)}", parsed_test.location
        )
    return MacroComparison(f"macro {parsed_test.name}", ctes[MACRO_ACTUAL], ctes[MACRO_EXPECTED])


def _collect_mocks(parsed_test: ParsedTest, project: Project) -> dict[str, Cte]:
    mocks: dict[str, Cte] = {}
    for prefix, known_names in (SOURCE_PREFIX, project.sources), (REF_PREFIX, project.models):
        for name, cte in _filter_by_role(parsed_test.ctes, prefix).items():
            if name not in known_names and not _is_referenced(project, name, prefix == SOURCE_PREFIX):
                raise _make_unknown_mock_error(cte, name, project)
            if mocks.setdefault(name, cte) is not cte:
                raise make_invalid_test_error(f'"{name}" is mocked twice', cte.location)
    return mocks


def _is_referenced(project: Project, name: str, is_source: bool) -> bool:
    """Returns whether a model of `project` calls `__source(name)` if `is_source`, or else `__ref(name)`.

    A model may read a source through `__ref()`, and the source's mock may then use the `__ref__` prefix.
    """
    references = (reference for model in project.models.values() for reference in model.references)
    return any((reference.name, reference.is_source) == (name, is_source) for reference in references)


def _make_unknown_mock_error(cte: Cte, name: str, project: Project) -> NesError:
    message = f"{cte.name} mocks no {'source' if cte.name.startswith(SOURCE_PREFIX) else 'model'}"
    if closest_name := find_closest_name(name, [*project.sources, *project.models]):
        prefix = SOURCE_PREFIX if closest_name in project.sources else REF_PREFIX
        message += f'; did you mean "{prefix}{closest_name}"?'
    return NesError(Code.UnknownSourceName, message, cte.location)


def _collect_expectations(
    parsed_test: ParsedTest, project: Project, mocks: Mapping[str, Cte]
) -> dict[str, Cte]:
    expected = _filter_by_role(parsed_test.ctes, EXPECTED_PREFIX)
    for name, cte in expected.items():
        if name not in project.models:
            message = f'unknown model "{name}"{format_suggestion(name, project.models)}'
            raise NesError(Code.UnknownSourceName, message, cte.location)
        if name in mocks:
            raise make_invalid_test_error(
                f'"{name}" is both mocked and expected, so its SQL would not be tested', cte.location
            )
    return expected
