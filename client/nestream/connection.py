"""The entry point of the Python API: `connect` and `Connection`."""

from __future__ import annotations

import _thread
import atexit
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

import pyarrow as pa

from nes_coordinator.explain import explain_query
from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.planner import PlannedQuery
from nes_coordinator.session import ShowResult
from nes_coordinator.sql import parse_script
from nes_coordinator.sql.statements import Explain, Query, Statement
from nes_core.config.profiles import load_profile
from nes_core.config.settings import merge_settings
from nes_core.errors import Code, NesError, SourceLocation, format_value_for_error, locate_errors
from nes_core.plan import ConnectorConfig
from nes_core.system.recursion import raised_recursion_limit
from nes_core.topology import load_topology
from nestream.result import Result
from nestream.session import Session
from nestream.tables import BoundedTable, InMemorySource, create_in_memory_source, is_stream
from nestream.tables_in_plans import create_planning_options, derive_result_schema, find_input_tables
from nestream.uploaded_tables import UploadedTables

_open_sessions: dict[Session, threading.RLock] = {}


def connect(
    topology: str | os.PathLike[str] | None = None,
    *,
    remote: bool = False,
    settings: Mapping[str, str | int | float] | None = None,
    profile: str | os.PathLike[str] | None = None,
) -> Connection:
    """Returns a `Connection` to the workers of `topology`, or to one worker if `topology` is None.

    `topology` and `profile` are each a file path or the name of a built-in one. If `remote` is true, the
    workers are running `nes-worker` processes; otherwise they are embedded in this process. `settings`
    override the settings of `profile`.
    """
    profile_settings = [load_profile(os.fspath(profile))] if profile else []
    overrides = merge_settings(
        *profile_settings, {key: str(value) for key, value in (settings or {}).items()}
    )
    loaded_topology = load_topology(os.fspath(topology)) if topology else None
    return Connection(Session(loaded_topology, remote=remote, overrides=overrides), remote)


class Connection:
    """A thread-safe SQL session with a catalog and running queries. A `with` block closes it on exit."""

    def __init__(self, session: Session, remote: bool) -> None:
        self._session = session
        self._remote = remote
        self._tables: dict[ConnectorConfig, InMemorySource] = {}
        self._uploads = UploadedTables(session)
        self._lock = _open_sessions[session] = threading.RLock()
        _register_finalizer(self, _close_session, session)

    def register(self, name: str, data: object, *, schema: pa.Schema | None = None) -> None:
        """Registers `data` as the source `name`, replacing any data that was registered under that name.

        A table (Arrow, pandas, Polars, a dict of columns) can be read any number of times. A stream (an
        iterator of tables, or a reader with `__arrow_c_stream__`) can be read once, and may be unbounded.
        Without `schema`, this call blocks until an iterator yields its first item.
        """
        if not isinstance(name, str):
            raise TypeError(
                f"register expects a str as its first argument, the name; got {type(name).__name__}"
            )
        if not name or "." in name:
            message = (
                f"invalid source name {format_value_for_error(name)}: it cannot be empty or contain a dot"
            )
            raise NesError(Code.InvalidIdentifier, message)
        if self._remote and is_stream(data):
            message = (
                f'remote workers cannot read the iterator "{name}"; register a table, or use a TCP source'
            )
            raise NesError(Code.UnsupportedQuery, message)
        table = create_in_memory_source(name, data, schema)
        with self._lock:
            self._require_open_session()
            # A query that has ended since the last call may have been the last reader of an upload.
            self._release_dropped_tables()
            config = table.config
            if self._remote and isinstance(table, BoundedTable):
                config = self._uploads.upload_table(table)
            try:
                self._session.catalog.register_source(name, table.schema, config, self._tables)
                self._tables[config] = table
            finally:
                self._release_dropped_tables()

    def sql(self, text: str) -> Result:
        """Executes the statements in `text`, and returns the `Result` of the last statement.

        Only the last statement may be a query, which runs asynchronously. SHOW and EXPLAIN return their
        output as rows. A query with INTO returns no rows, and continues to run even if its `Result` is
        discarded.
        """
        statements = parse_script(text, SourceLocation("<sql>", 1, 1))
        if not statements:
            raise NesError(Code.InvalidQuerySyntax, "expected a statement")
        if non_final_queries := [statement for statement in statements[:-1] if isinstance(statement, Query)]:
            message = "only the last statement can be a query; pass each query to sql() by itself"
            raise NesError(Code.InvalidStatement, message, non_final_queries[0].location)
        with self._lock, raised_recursion_limit:
            self._require_open_session()
            try:
                return [self._execute_statement(statement) for statement in statements][-1]
            except KeyboardInterrupt:
                self._stop_queries()
                raise

    def close(self) -> None:
        """Stops all queries, and releases the workers and the registered data. Idempotent."""
        with self._lock:
            _close_session(self._session)
            self._tables = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _execute_statement(self, statement: Statement) -> Result:
        with locate_errors(statement.location):
            if isinstance(statement, Query):
                return self._submit_query(statement)
            if isinstance(statement, Explain):
                planned = self._plan_query(statement.query)
                rows = [{"plan": explain_query(planned, statement.stages, statement.format)}]
            else:
                result = self._session.execute(statement)
                rows = result.records if isinstance(result, ShowResult) else []
                self._release_dropped_tables()
        table = pa.Table.from_pylist(rows)
        return Result(table.schema, table, self._stop_queries)

    def _plan_query(self, query: Query) -> PlannedQuery:
        options = create_planning_options(query.tree, self._tables, self._session.settings)
        return self._session.plan_query(query, options)

    def _submit_query(self, statement: Query) -> Result:
        planned = self._plan_query(statement)
        schema = derive_result_schema(statement.tree, planned.bound, self._tables)
        query = self._session.submit_query(planned, statement.id)
        result = Result(schema, query, self._stop_queries, find_input_tables(planned.logical, self._tables))
        if query.has_results:
            _register_finalizer(
                result, _discard_query, self._session, self._lock, query, statement.id is None
            )
        return result

    def _release_dropped_tables(self) -> None:
        declared_connectors = self._session.catalog.get_source_connectors()
        self._tables = {
            config: table for config, table in self._tables.items() if config in declared_connectors
        }
        self._uploads.release_unused_files(declared_connectors)

    def _stop_queries(self) -> None:
        with self._lock:
            for query in self._session.job_manager.list_jobs():
                self._session.job_manager.stop_job(query.id)

    def _require_open_session(self) -> None:
        if self._session not in _open_sessions:
            raise NesError(Code.InvalidStatement, "the connection is closed")


def _register_finalizer(owner: object, action: Callable[..., None], *args: object) -> None:
    """Calls `action(*args)` on a new thread when `owner` is garbage-collected.

    The garbage collector may run on any thread and under any lock, so `action` must not run inline.
    """
    weakref.finalize(owner, _thread.start_new_thread, action, args).atexit = False


def _discard_query(
    session: Session, lock: threading.RLock, query: QueryHandle, has_generated_id: bool
) -> None:
    """Stops `query`, whose `Result` was garbage-collected, and removes its job if `has_generated_id`.

    An id that the user chose may already belong to another job.
    """
    with lock, suppress(NesError):
        query.stop()
        if has_generated_id:
            session.job_manager.stop_job(query.id)


def _close_session(session: Session) -> None:
    if lock := _open_sessions.get(session):
        with lock:
            session.close()
            _open_sessions.pop(session, None)


@atexit.register
def _close_all_sessions() -> None:
    for session in list(_open_sessions):
        _close_session(session)
