"""The process that runs the script of a detached job, and periodically writes its status report."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from nes_coordinator.diagnosis import OperatorGraph, why_no_output
from nes_coordinator.script_runner import run_script
from nes_coordinator.sql.statements import Statement
from nes_core.errors import NesError
from nestream.cli.detached.status_file import JobStatusFile
from nestream.cli.printing import ResultPrinter
from nestream.session import Session

if TYPE_CHECKING:
    from nes_coordinator.jobs.handle import QueryHandle

ScriptContext: TypeAlias = AbstractContextManager[tuple[Session, Sequence[Statement]]]

_REPORT_INTERVAL_SECONDS = 0.5
_STOP_POLL_SECONDS = 0.1
_SIGNAL_RETRY_SECONDS = 5
_SINK_OPEN_TIMEOUT_SECONDS, _SINK_OPEN_POLL_SECONDS = 10, 0.005


class Supervisor:
    def __init__(self, status_file: JobStatusFile) -> None:
        self._status_file = status_file
        self._report = status_file.create_initial_report() | {"pid": os.getpid()}
        self._session: Session | None = None
        self._lock = threading.Lock()
        self._is_shutting_down = False

    def supervise_script(self, script: ScriptContext) -> None:
        signal.signal(signal.SIGTERM, self._handle_signal)
        signal.signal(signal.SIGINT, self._handle_signal)
        state, error = "FINISHED", None
        try:
            self._publish_report()
            for target in (self._watch_for_stop_request, self._publish_reports_periodically):
                threading.Thread(target=target, name="nes-supervisor", daemon=True).start()
            self._run_script(script)
        except SystemExit:
            state = "STOPPED"
        except Exception as failure:
            error = NesError.from_exception(failure)
        self._is_shutting_down = True
        # A sink may fail to flush as it is stopped.
        error = error or next(filter(None, (query.status().error for query in self._list_queries())), None)
        self._publish_report(state="FAILED" if error else state, error=error and str(error), pid=None)

    def _run_script(self, script: ScriptContext) -> None:
        with (
            script as (session, statements),
            ResultPrinter(None, session.settings, local_files=False) as printer,
        ):
            self._session = session
            try:
                run_script(session, statements, printer.print_result, self._publish_running_state)
            finally:
                self._is_shutting_down = True

    def _publish_running_state(self) -> None:
        """Publishes the state RUNNING once all sinks are open, or after `_SINK_OPEN_TIMEOUT_SECONDS`.

        A sink opens after its query has started, and may fail to open. Opening a named pipe blocks until the
        pipe has a reader.
        """
        deadline = time.monotonic() + _SINK_OPEN_TIMEOUT_SECONDS
        for query in self._list_queries():
            # `wait` raises a query's failure.
            while not (
                query.wait(_SINK_OPEN_POLL_SECONDS) or _is_sink_open(query) or time.monotonic() > deadline
            ):
                pass
        self._publish_report(state="RUNNING")

    def _handle_signal(self, *_: object) -> None:
        """Raises `SystemExit`, unless a shutdown is in progress and the sinks may be flushing."""
        if not self._is_shutting_down:
            sys.exit()

    def _watch_for_stop_request(self) -> None:
        while not self._status_file.is_stop_requested():
            time.sleep(_STOP_POLL_SECONDS)
        # The signal is repeated, because Python ignores a SystemExit that is raised inside a finalizer.
        while not self._is_shutting_down:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(_SIGNAL_RETRY_SECONDS)

    def _publish_reports_periodically(self) -> None:
        while not self._is_shutting_down:
            self._publish_report()
            time.sleep(_REPORT_INTERVAL_SECONDS)

    def _publish_report(self, **changes: Any) -> None:
        # Failing to write the report, for example on a full disk, must not fail a query.
        with self._lock, suppress(OSError):
            self._report |= changes | {"queries": [_describe_query(query) for query in self._list_queries()]}
            self._status_file.write_report(self._report)

    def _list_queries(self) -> list[QueryHandle]:
        return self._session.job_manager.list_jobs() if self._session else []


def _is_sink_open(query: QueryHandle) -> bool:
    sink = OperatorGraph(query.status()).sink
    return bool(sink and sink["opened"])


def _describe_query(query: QueryHandle) -> dict[str, Any]:
    status = query.status()
    graph = OperatorGraph(status)
    return {
        "id": query.id,
        "state": status.state.name,
        "rows_in": sum(source["rows_out"] for source in graph.sources),
        "rows_out": graph.sink["rows_in"] if graph.sink else 0,
        "checkpoint": status.checkpoint,
        "recoveries": status.recoveries,
        "obstacles": why_no_output(status),
        "operators": [
            {"worker": each.host, "operator": each.metrics.operator, **each.metrics.counters}
            for each in graph.operators
        ],
    }
