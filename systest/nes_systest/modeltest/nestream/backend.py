"""Runs tests on the Nestream engine.

The dialect has no EXCEPT and no join without a window, so each side of a comparison is a separate query, and
the rows are compared in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias, assert_never

from nes_compose.records import ClusterRecord as ClusterRecord
from nes_coordinator.planner import plan_query
from nes_coordinator.project.compiler import ParsedQuery, ProjectCompiler, get_cte_name, quote_identifier
from nes_coordinator.project.graph import Project
from nes_coordinator.project.loader import NestreamProject
from nes_coordinator.project.references import find_references
from nes_core.config.settings import Settings, merge_settings
from nes_core.errors import Code, NesError, SourceLocation, locate_errors
from nes_core.plan import Plan, Sink, find_source_columns
from nes_core.topology import load_topology
from nes_core.types import Field
from nes_systest.defaults import DEFAULT_TOPOLOGY
from nes_systest.modeltest.backend import ModelTestBackend
from nes_systest.modeltest.definitions import Assertion, Cte, Expectation, MacroComparison, ModelTest
from nes_systest.modeltest.nestream.mocks import Mock, match_columns
from nes_systest.modeltest.nestream.rows import RowValues, compute_row_diff, evaluate_literal_plan, format_row
from nes_systest.reporting.diff import RowDiff
from nestream.cluster import Cluster

# A mock's rows arrive in one batch, and only the DROP policy classifies rows within a batch as late.
_TEST_SETTINGS = {"sql.late_rows": "FAIL", "sql.dead_letter_file": ""}

ExecutePlan: TypeAlias = Callable[[Plan], list[RowValues]]


@contextmanager
def open_nestream_backend(
    project: Project, *, topology: str | None, remote: bool, tolerance: float
) -> Iterator[ModelTestBackend]:
    assert isinstance(project, NestreamProject)
    topology = topology or (DEFAULT_TOPOLOGY if remote else "single-node.yaml")
    workers = load_topology(topology)
    overrides = workers.resolve_overrides(merge_settings(project.settings, _TEST_SETTINGS))
    settings = Settings.parse(overrides)
    addresses = ClusterRecord.load_for_topology(topology).addresses if remote else None
    with Cluster(workers, remote, addresses=addresses) as cluster:

        def execute_plan(plan: Plan) -> list[RowValues]:
            query = cluster.submit(
                plan_query(Sink(plan, plan.schema, None, None), workers, settings), overrides
            )
            return [row for batch in query.iter_batches() for row in batch.to_pylist()]

        yield _NestreamBackend(project, ProjectCompiler(project, settings), execute_plan, tolerance)


@dataclass(frozen=True)
class _NestreamBackend:
    project: NestreamProject
    compiler: ProjectCompiler
    execute: ExecutePlan
    tolerance: float

    def prepare_test(self, test: ModelTest) -> _NestreamTest:
        return _NestreamTest(self, test)


@dataclass(frozen=True)
class _BoundQuery:
    label: str
    text: str
    plan: Plan
    location: SourceLocation


class _NestreamTest:
    def __init__(self, backend: _NestreamBackend, test: ModelTest) -> None:
        self._backend = backend
        self._compiler = backend.compiler
        self._models = test.models
        self._ctes = {cte.name: ParsedQuery.parse(cte.sql) for cte in test.ctes}
        self._queries: list[_BoundQuery] = []
        self._mocks: dict[str, Mock] = {}
        self._computed_mocks: list[tuple[Mock, _BoundQuery]] = []
        for name, cte in test.mocks.items():
            self._add_mock(name, cte)
        self._typed_mocks = {name: mock.build_typed_query() for name, mock in self._mocks.items()}
        self._cases: list[Callable[[], RowDiff]] = []
        for case in test.cases:
            match case:
                case Expectation():
                    self._add_expectation(case)
                case Assertion():
                    self._add_assertion(case)
                case MacroComparison():
                    self._add_macro_comparison(case)
                case _:
                    assert_never(case)

    @property
    def sql(self) -> str:
        return "\n".join(f"-- {query.label}\n{query.text}\n;\n" for query in self._queries)

    def run_cases(self) -> Sequence[RowDiff]:
        for mock, query in self._computed_mocks:
            mock.validate_rows(self._fetch_rows(query))
        return [case() for case in self._cases]

    def _add_mock(self, name: str, cte: Cte) -> None:
        query = self._bind_query(
            cte.name,
            ParsedQuery.parse_generated_sql(f"SELECT * FROM {quote_identifier(cte.name)}", cte.location),
            cte,
        )
        mock = self._mocks[name] = Mock.from_cte(
            cte, query.plan.schema, name, self._compiler.get_schema(name)
        )
        if (rows := evaluate_literal_plan(query.plan)) is None:
            self._computed_mocks.append((mock, query))
            self._queries.append(query)
        else:
            mock.validate_rows(rows)

    def _add_expectation(self, case: Expectation) -> None:
        name, cte = case.model.name, case.expected
        expected = self._bind_query(cte.name, ParsedQuery.parse(cte.sql), cte)
        columns = match_columns(cte, expected.plan.schema, name, self._compiler.get_schema(name))
        names = [column.name for _, column in columns]
        self._require_columns({get_cte_name(name): set(names)})
        select = (
            f"SELECT {', '.join(map(quote_identifier, names))} FROM {quote_identifier(get_cte_name(name))}"
        )
        actual = self._bind_query(
            get_cte_name(name), ParsedQuery.parse_generated_sql(select, cte.location), cte, [name]
        )
        self._add_comparison(columns, expected, actual)

    def _add_assertion(self, case: Assertion) -> None:
        cte, parsed_query = case.query, ParsedQuery.parse(case.query.sql)
        names = [reference.name for reference in find_references(cte.sql)]
        inputs = {get_cte_name(name): self._compiler.get_schema(name) for name in names}
        required_by_relation: dict[str, set[str]] = {}
        # An assertion checks only the row count, so none of its output columns is required.
        self._record_required_columns(
            self._compiler.bind_query(parsed_query.add_ctes(self._ctes), inputs),
            set(),
            cte.name,
            required_by_relation,
        )
        self._require_columns(required_by_relation)
        query = self._bind_query(cte.name, parsed_query, cte, names)
        schema = query.plan.schema
        self._queries.append(query)
        self._cases.append(
            lambda: RowDiff(schema.names, [], [format_row(row, schema) for row in self._fetch_rows(query)])
        )

    def _add_macro_comparison(self, case: MacroComparison) -> None:
        expected, actual = (
            self._bind_query(cte.name, ParsedQuery.parse(cte.sql), cte)
            for cte in (case.expected, case.actual)
        )
        expected_schema, actual_schema = expected.plan.schema, actual.plan.schema
        if expected_schema.names != actual_schema.names:
            message = (
                f"the expected columns are ({', '.join(expected_schema.names)}), "
                f"and the actual columns are ({', '.join(actual_schema.names)})"
            )
            raise NesError(Code.CannotInferSchema, message, expected.location)
        columns = list(zip(expected_schema, actual_schema, strict=True))

        def compare_results() -> RowDiff:
            results = self._fetch_rows(expected), self._fetch_rows(actual)
            _validate_comparable_types(columns, *results, expected.location)
            return compute_row_diff(columns, *results, self._backend.tolerance)

        self._queries += [expected, actual]
        self._cases.append(compare_results)

    def _add_comparison(
        self, columns: Sequence[tuple[Field, Field]], expected: _BoundQuery, actual: _BoundQuery
    ) -> None:
        tolerance = self._backend.tolerance
        self._queries += [expected, actual]
        self._cases.append(
            lambda: compute_row_diff(columns, self._fetch_rows(expected), self._fetch_rows(actual), tolerance)
        )

    def _require_columns(self, required_by_relation: dict[str, set[str]]) -> None:
        """Propagates the required columns in `required_by_relation` upstream through the models, in place.

        The keys are CTE names. Raises `NesError` if a mock lacks a required column.
        """
        for model in reversed(self._models):
            if (output_columns := required_by_relation.get(get_cte_name(model.name))) is not None:
                self._record_required_columns(
                    self._compiler.bind_model(model.name),
                    output_columns,
                    f'the model "{model.name}"',
                    required_by_relation,
                )

    def _record_required_columns(
        self, plan: Plan, output_columns: Set[str], consumer: str, required_by_relation: dict[str, set[str]]
    ) -> None:
        mocks = {get_cte_name(name): mock for name, mock in self._mocks.items()}
        for source, columns in find_source_columns(plan, output_columns):
            required_by_relation.setdefault(name := source.name or "", set()).update(columns)
            if name in mocks:
                mocks[name].require_columns(columns, consumer)

    def _bind_query(
        self, label: str, body: ParsedQuery, cte: Cte, relations: Sequence[str] = ()
    ) -> _BoundQuery:
        models = self._compiler.collect_ctes(relations, self._typed_mocks) if relations else {}
        full_query = body.add_ctes(self._ctes | models)
        return _BoundQuery(label, full_query.text, self._compiler.bind_query(full_query, {}), cte.location)

    def _fetch_rows(self, query: _BoundQuery) -> list[RowValues]:
        with locate_errors(query.location):
            return evaluate_literal_plan(query.plan) or self._backend.execute(query.plan)


def _validate_comparable_types(
    columns: Sequence[tuple[Field, Field]],
    expected: Sequence[Mapping[str, object]],
    actual: Sequence[Mapping[str, object]],
    location: SourceLocation,
) -> None:
    """Raises `NesError` at `location` if `columns` pairs a string column with a non-string column.

    Macro mode does not cast. A column with only NULL in the rows `expected` or `actual` is comparable with
    any type.
    """
    for expected_column, actual_column in columns:
        has_values = all(
            any(row[actual_column.name] is not None for row in rows) for rows in (expected, actual)
        )
        if has_values and expected_column.type.is_string != actual_column.type.is_string:
            message = (
                f'"{actual_column.name}" is {actual_column.type}, '
                f"and cannot be compared with {expected_column.type}"
            )
            raise NesError(Code.CannotInferStamp, message, location)
