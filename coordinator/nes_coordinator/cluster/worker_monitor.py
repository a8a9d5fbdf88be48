"""Monitors all of a client's queries on one worker with one long poll, so idle queries need no calls."""

from __future__ import annotations

import threading
import time

from nes_core.control import WorkerControl

LONG_POLL_SECONDS = 1.0


class WorkerMonitor:
    """Polls `worker` on a thread that exists only while a query is registered."""

    def __init__(self, worker: WorkerControl) -> None:
        self.worker = worker
        self.last_response_time = 0.0
        self._lock = threading.Lock()
        self._events: dict[str, threading.Event] = {}
        self._is_polling = False

    def register_query(self, query_id: str, status_changed: threading.Event) -> None:
        """Sets `status_changed` once, when `query_id` is terminating or the worker does not respond.

        The query is included in the next poll, which starts within `LONG_POLL_SECONDS`.
        """
        with self._lock:
            self._events[query_id] = status_changed
            if not self._is_polling:
                threading.Thread(target=self._poll_worker, name="nes-monitor", daemon=True).start()
                self._is_polling = True

    def _poll_worker(self) -> None:
        while query_ids := self._list_registered_queries():
            try:
                changed_ids = self.worker.wait_for_ending_queries(query_ids, LONG_POLL_SECONDS)
                self.last_response_time = time.monotonic()
            except Exception:
                # Each query's supervisor then polls the worker itself, and applies its own timeout.
                changed_ids = query_ids
            with self._lock:
                for query_id in changed_ids:
                    self._events.pop(query_id).set()

    def _list_registered_queries(self) -> list[str]:
        with self._lock:
            self._is_polling = bool(self._events)
            return list(self._events)
