"""Runs the statements of a script until all of its queries have ended.

Statements run in order, and a query ends before the next statement begins. The exception is a query from an
unbounded source into a sink: it may never end, so it runs in the background. It is awaited only by a query
that uses its output file, and at the end of the script. The first failure of any query ends the script.
"""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterable

from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.session import SqlSession, StatementResult
from nes_coordinator.sql.statements import Query, Statement
from nes_core.connectors.protocols import SinkOptions, SourceOptions
from nes_core.connectors.registry import parse_sink_options, parse_source_options
from nes_core.errors import locate_errors
from nes_core.plan import Sink, Source


def run_script(
    session: SqlSession,
    statements: Iterable[Statement],
    handle_result: Callable[[StatementResult], None],
    on_wait: Callable[[], None] = lambda: None,
) -> None:
    """Executes `statements` in `session`, and passes the result of each to `handle_result`.

    For a query, `handle_result` runs on a separate thread and must consume the result batches. `on_wait` is
    called whenever the script is about to block until a query ends.
    """
    queries = _ActiveQueries(handle_result, on_wait)
    for statement in statements:
        queries.raise_query_error()
        if not isinstance(statement, Query):
            handle_result(session.execute(statement))
            continue
        with locate_errors(statement.location):
            planned = session.plan_query(statement)
            sinks = [parse_sink_options(planned.logical.config)] if planned.logical.config else []
            queries.wait_for_writers(_get_real_paths([*get_source_options(planned.logical), *sinks]))
            query = session.submit_query(planned, statement.id)
        queries.add_query(query, statement, _get_real_paths(sinks))
        if not is_background_query(planned.logical):
            queries.wait_for_query(query)
    queries.wait_for_all_queries()


def get_source_options(plan: Sink) -> list[SourceOptions]:
    nodes = (node for node in plan.iter_nodes() if isinstance(node, Source))
    return [parse_source_options(connector) for node in nodes for connector in node.configs]


def is_background_query(plan: Sink) -> bool:
    return plan.config is not None and any(source.live for source in get_source_options(plan))


def _get_real_paths(connectors: Iterable[SourceOptions | SinkOptions]) -> set[str]:
    return {os.path.realpath(connector.path) for connector in connectors if connector.path}


class _ActiveQueries:
    """Tracks the running queries of a script. Every wait method raises the error of any failed query."""

    def __init__(self, handle_result: Callable[[StatementResult], None], on_wait: Callable[[], None]) -> None:
        self._handle_result = handle_result
        self._on_wait = on_wait
        self._output_paths: dict[QueryHandle, set[str]] = {}
        self._completions: queue.SimpleQueue[QueryHandle | Exception] = queue.SimpleQueue()

    def add_query(self, query: QueryHandle, statement: Query, output_paths: set[str]) -> None:
        self._output_paths[query] = output_paths
        threading.Thread(
            target=self._consume_query, args=(query, statement), name="nes-query", daemon=True
        ).start()

    def raise_query_error(self) -> None:
        self._wait_while(lambda: False)

    def wait_for_query(self, query: QueryHandle) -> None:
        self._wait_while(lambda: query in self._output_paths)

    def wait_for_writers(self, paths: set[str]) -> None:
        self._wait_while(lambda: any(paths & output_paths for output_paths in self._output_paths.values()))

    def wait_for_all_queries(self) -> None:
        self._wait_while(lambda: bool(self._output_paths))

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition() or not self._completions.empty():
            if self._completions.empty():
                self._on_wait()
            if isinstance(completion := self._completions.get(), Exception):
                raise completion
            del self._output_paths[completion]

    def _consume_query(self, query: QueryHandle, statement: Query) -> None:
        try:
            with locate_errors(statement.location):
                self._handle_result(query)
                query.wait()
        except Exception as error:
            self._completions.put(error)
        else:
            self._completions.put(query)
