"""Runs tests on ClickHouse: embedded through chdb, or on a server."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from nes_core.errors import Code, NesError
from nes_systest.modeltest.backend import ModelTestBackend
from nes_systest.modeltest.clickhouse.query import ComparisonQuery, build_comparison_query, quote_text
from nes_systest.modeltest.clickhouse.streambuild import StreamBuildProject
from nes_systest.modeltest.definitions import ModelTest
from nes_systest.modeltest.tolerance import remove_rows_within_tolerance
from nes_systest.reporting.diff import Row, RowDiff

ExecuteQuery = Callable[[str], bytes]

_EMBEDDED_SETTINGS = {
    # Starting threads takes longer than processing the few rows of a test.
    "max_threads": 1,
    # One query contains a test's data and all its models, so it can exceed the default limits.
    "max_query_size": 1 << 26,
    "max_ast_elements": 10_000_000,
    "max_expanded_ast_elements": 10_000_000,
    "max_subquery_depth": 2000,
}


@contextmanager
def open_clickhouse_backend(
    project: StreamBuildProject, server_flags: Mapping[str, Any] | None, tolerance: float
) -> Iterator[ModelTestBackend]:
    """Yields a backend that runs the tests of `project` with the relative float `tolerance`.

    `server_flags` are the connection options of a ClickHouse server, or None for embedded ClickHouse.
    """
    settings = project.variables.interpolate_placeholders(project.connection.get("settings", {}))
    with (
        _open_embedded_connection(settings)
        if server_flags is None
        else _open_server_connection(_resolve_connection_options(project, server_flags), settings) as execute
    ):
        yield _ClickHouseBackend(project, execute, tolerance)


@dataclass(frozen=True)
class _ClickHouseBackend:
    project: StreamBuildProject
    execute: ExecuteQuery
    tolerance: float

    def prepare_test(self, test: ModelTest) -> _ClickHouseTest:
        return _ClickHouseTest(self, build_comparison_query(test, self.project))


@dataclass(frozen=True)
class _ClickHouseTest:
    backend: _ClickHouseBackend
    query: ComparisonQuery

    @property
    def sql(self) -> str:
        return self.query.sql

    def run_cases(self) -> Sequence[RowDiff]:
        rows_by_case: list[dict[str, list[Row]]] = [
            {"missing": [], "unexpected": []} for _ in self.query.columns
        ]
        float_indices: list[set[int]] = [set() for _ in rows_by_case]
        for line in sorted(self.backend.execute(self.sql).splitlines()):
            case_index, diff_type, values, multiplicity, types = json.loads(
                line.decode(errors="surrogateescape")
            )
            rows_by_case[case_index][diff_type] += [tuple(map(_format_value, values))] * int(multiplicity)
            float_indices[case_index] = {
                index for index, name in enumerate(types) if re.search(r"\bB?Float\d", name)
            }
        return [
            remove_rows_within_tolerance(RowDiff(columns, **rows), indices, self.backend.tolerance)
            for columns, rows, indices in zip(self.query.columns, rows_by_case, float_indices, strict=True)
        ]


def _format_value(value: str | None) -> str:
    if value is None:
        return "NULL"
    return f"'{value}'" if value.strip("'") == "NULL" else value


@contextmanager
def _open_embedded_connection(settings: Mapping[str, Any]) -> Iterator[ExecuteQuery]:
    with _require_package("chdb"):
        import chdb

    def execute(sql: str) -> bytes:
        with _translate_errors(RuntimeError, chdb.ChdbError):
            return bytes(connection.query(sql, "JSONCompactEachRow").bytes())

    with closing(chdb.connect(":memory:")) as connection:
        values = {name: str(value) for name, value in {**_EMBEDDED_SETTINGS, **settings}.items()}
        execute(
            "SET "
            + ", ".join(f"{quote_text(name)} = " + quote_text(value, "'") for name, value in values.items())
        )
        yield execute


def _resolve_connection_options(project: StreamBuildProject, flags: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(flags)
    for key in "host", "port", "username", "password":
        if key not in values:
            value = os.environ.get(f"STREAMBUILD_CLICKHOUSE_{key.upper()}")
            if (
                value := value or project.variables.interpolate_placeholders(project.connection.get(key))
            ) is not None:
                values[key] = str(value)
    if not str(values.setdefault("port", 8123)).isdecimal():
        raise NesError(Code.InvalidConfigParameter, f'the port must be a number, got "{values["port"]}"')
    return {**values, "port": int(values["port"])}


@contextmanager
def _open_server_connection(
    connection: Mapping[str, Any], settings: dict[str, Any]
) -> Iterator[ExecuteQuery]:
    with _require_package("clickhouse-connect"):
        import clickhouse_connect.common
        from clickhouse_connect.driver.exceptions import ClickHouseError

    # By default, each request reports the local user name and the versions of other installed libraries.
    for setting in "send_os_user", "send_integration_tags":
        clickhouse_connect.common.set_setting(setting, False)

    def execute(sql: str) -> bytes:
        with _translate_errors(ClickHouseError):
            return bytes(client.raw_query(sql))

    with _translate_errors(ClickHouseError, context="cannot connect to ClickHouse: "):
        client = clickhouse_connect.get_client(**connection, settings=settings)
    with closing(client):
        yield execute


@contextmanager
def _translate_errors(*exception_types: type[Exception], context: str = "") -> Iterator[None]:
    try:
        yield
    except exception_types as error:
        raise NesError(Code.TestException, f"{context}{error}".strip()) from None


@contextmanager
def _require_package(package: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        message = f"{package} is missing; run: pip install 'nestream[clickhouse]'"
        raise NesError(Code.TestException, message) from None
