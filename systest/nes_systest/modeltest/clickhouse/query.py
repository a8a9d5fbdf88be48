"""Compiles a test to one ClickHouse query, which returns one row per difference and none if the test passes.

ClickHouse analyses a CTE again at each reference, which dominates a test's run time, so each side of a
comparison is referenced once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import assert_never

from nes_coordinator.project.references import Reference, find_references
from nes_coordinator.project.text import SqlText, TextEdit
from nes_core.errors import Code, NesError, format_suggestion
from nes_systest.modeltest.clickhouse.casts import build_cast, build_lossy_cast_condition
from nes_systest.modeltest.clickhouse.select_list import Scope, get_output_names
from nes_systest.modeltest.clickhouse.streambuild import StreamBuildProject
from nes_systest.modeltest.definitions import Assertion, Case, Expectation, MacroComparison, ModelTest

_TABLE_REFERENCE_TERMINATORS = (",", "JOIN", "WHERE", "ON")


@dataclass(frozen=True)
class ComparisonQuery:
    sql: str
    columns: Sequence[Sequence[str]]
    """The compared columns of each case."""


def build_comparison_query(test: ModelTest, project: StreamBuildProject) -> ComparisonQuery:
    ctes = [(cte.name, cte.sql.text) for cte in test.ctes]
    ctes += [
        (_get_relation_name(model.name, test), _rewrite_references(model.sql, model.references, test))
        for model in test.models
    ]
    scope: dict[str, SqlText | Sequence[str]] = {cte.name: cte.sql for cte in test.ctes}
    for call in "__ref", "__source":
        scope |= {f"{call}({name})": cte.sql for name, cte in test.mocks.items()}
        scope |= {f"{call}({model.name})": list(project.types[model.name]) for model in test.models}
    columns, case_queries = zip(
        *(_build_case_query(case, test, project, scope) for case in test.cases), strict=True
    )
    cases = "\nUNION ALL\n".join(
        f"SELECT {index} AS _case_index, if(__surplus < 0, 'missing', 'unexpected') AS _diff_type,\n"
        "  CAST(__values AS Array(Nullable(String))) AS _row_values, abs(__surplus) AS _multiplicity,\n"
        f"  __types AS _column_types\nFROM (\n{case_query}\n) WHERE __surplus != 0"
        for index, case_query in enumerate(case_queries)
    )
    with_clause = (
        "WITH\n" + ",\n".join(f"{name} AS (\n{text}\n)" for name, text in ctes) + "\n" if ctes else ""
    )
    return ComparisonQuery(f"{with_clause}SELECT * FROM (\n{cases}\n)\nFORMAT JSONCompactEachRow\n", columns)


def quote_text(text: str, quote: str = "`") -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, f"\\{quote}") + quote


def _get_relation_name(name: str, test: ModelTest) -> str:
    if name in test.mocks:
        return test.mocks[name].name
    return f"__model__{name}" if name.isascii() and name.isidentifier() else quote_text(f"__model__{name}")


def _rewrite_references(sql: SqlText, references: Sequence[Reference], test: ModelTest) -> str:
    def generate_edits() -> Iterator[TextEdit]:
        for reference in references:
            yield reference.start, reference.end, _get_relation_name(reference.name, test)
            # Remove FINAL: ClickHouse rejects it on a CTE, which has no data parts to merge.
            keywords = [node.keyword for node in reference.following_nodes]
            for index in range(2, 3) if keywords[:1] == ["AS"] else range(2):
                if (
                    keywords[index : index + 1] == ["FINAL"]
                    and keywords[0] not in _TABLE_REFERENCE_TERMINATORS
                ):
                    yield reference.following_nodes[index].start, reference.following_nodes[index].end, ""

    return sql.apply_edits(generate_edits()).text


def _build_case_query(
    case: Case, test: ModelTest, project: StreamBuildProject, scope: Scope
) -> tuple[list[str], str]:
    """Returns the compared column names of `case`, and a query with one row per distinct compared row.

    The query's columns are `__values`, `__types` and `__surplus`, the actual minus the expected count. `test`
    supplies the mocks, `project` the column types, and `scope` the relations for expanding `*`.
    """
    match case:
        case Expectation():
            names = get_output_names(case.expected.sql, scope)
            return names, _build_expectation_query(
                case, names, _get_relation_name(case.model.name, test), project
            )
        case Assertion():
            sql = case.query.sql
            names = get_output_names(sql, scope)
            rows = _rewrite_references(sql, find_references(sql), test)
            values = _join_with_commas(f"toString({quote_text(name)})" for name in names)
            return names, (
                f"SELECT [{values}] AS __values, CAST([] AS Array(String)) AS __types,\n"
                f"  toInt64(count()) AS __surplus\nFROM (\n{rows}\n) GROUP BY __values"
            )
        case MacroComparison():
            names, expected = (
                get_output_names(case.actual.sql, scope),
                get_output_names(case.expected.sql, scope),
            )
            if names != expected:
                message = (
                    f"the expected columns are ({_join_with_commas(expected)}), "
                    f"and the actual columns are ({_join_with_commas(names)})"
                )
                raise NesError(Code.CannotInferSchema, message, case.expected.location)
            return names, _build_macro_query(case, names)
        case _:
            assert_never(case)


def _build_expectation_query(
    case: Expectation, names: Sequence[str], relation: str, project: StreamBuildProject
) -> str:
    types = project.types[case.model.name]
    actual, expected, keys, values = [], [], [], []
    for index, name in enumerate(names):
        if name not in types:
            message = f'the model "{case.model.name}" has no column "{name}"{format_suggestion(name, types)}'
            raise NesError(Code.FieldNotFound, message, case.expected.location)
        column, key, original_text = quote_text(name), f"__value{index}", f"__as_written{index}"
        actual.append(f"{column} AS {key}")
        expected.append(f"{build_cast(column, types[name])} AS {key}")
        keys.append(key)
        values.append(f"toString({key})")
        if loss_condition := build_lossy_cast_condition(column, key, types[name]):
            # If the cast is lossy, the original text becomes part of the key, so that no actual row matches.
            actual.append(f"NULL AS {original_text}")
            expected.append(f"if({loss_condition}, toString({column}), NULL) AS {original_text}")
            keys.append(original_text)
            values[-1] = f"ifNull({original_text}, {values[-1]})"
    type_names = _join_with_commas(quote_text(types[name], "'") for name in names)
    return (
        f"SELECT [{_join_with_commas(values)}] AS __values, [{type_names}] AS __types, "
        "sum(__sign) AS __surplus\n"
        f"FROM (\nSELECT 1 AS __sign, {_join_with_commas(actual)} FROM {relation}\nUNION ALL\n"
        "SELECT -1 AS __sign,\n  " + ",\n  ".join(expected) + f"\nFROM (\n{case.expected.sql.text}\n)\n"
        f") GROUP BY {_join_with_commas(keys)}"
    )


def _build_macro_query(case: MacroComparison, names: Sequence[str]) -> str:
    """Returns a query that compares `case.actual` with `case.expected` by a full join on the columns `names`.

    A union would coerce a number and a string to one type, and report a difference instead of a type error.
    """

    def build_side_query(sql: SqlText, alias: str) -> str:
        columns = _join_with_commas(
            f"materialize({quote_text(name)}) AS __{alias}{i}" for i, name in enumerate(names)
        )
        keys = [f"__{alias}{i}" for i in range(len(names))]
        return (
            f"(SELECT {columns}, toInt64(count()) AS __{alias}_copies,\n"
            f"  [{_join_with_commas(f'toString({key})' for key in keys)}] AS __{alias}_values\n"
            f"FROM (\n{sql.text}\n) GROUP BY {_join_with_commas(keys)}) AS __{alias}_rows"
        )

    indices = range(len(names))
    types = _join_with_commas(f"concat(toTypeName(__actual{i}), toTypeName(__expected{i}))" for i in indices)
    join_condition = " AND ".join(f"isNotDistinctFrom(__actual{i}, __expected{i})" for i in indices)
    return (
        f"SELECT if(__actual_copies > 0, __actual_values, __expected_values) AS __values,\n"
        f"  [{types}] AS __types,\n"
        "  ifNull(__actual_copies, 0) - ifNull(__expected_copies, 0) AS __surplus\n"
        f"FROM {build_side_query(case.actual.sql, 'actual')}\n"
        f"FULL JOIN {build_side_query(case.expected.sql, 'expected')}\nON {join_condition}"
    )


def _join_with_commas(items: Iterator[str] | Sequence[str]) -> str:
    return ", ".join(items)
