"""Applies a deadline to blocking calls that have no timeout, such as opening an unresponsive source."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from threading import Lock, Thread
from typing import Any, TypeVar

T = TypeVar("T")


class DeadlineExecutor:
    def __init__(self) -> None:
        self._lock = Lock()
        self._pending_futures: set[Future[Any]] = set()
        self._is_interrupted = False

    def call_with_deadline(
        self, function: Callable[[], T], deadline: float | None, discard: Callable[[T], None] = lambda _: None
    ) -> T:
        """Runs `function` on a daemon thread, and returns its result.

        Raises `TimeoutError` at the monotonic time `deadline` (None for no deadline), or when `interrupt` is
        called. A result that `function` returns after that is passed to `discard`.
        """
        future: Future[T] = Future()
        with self._lock:
            if self._is_interrupted:
                raise TimeoutError
            self._pending_futures.add(future)
        # Not a ThreadPoolExecutor, because the interpreter joins its threads at exit.
        Thread(
            target=_complete_future, args=(future, function, discard), name="systest-call", daemon=True
        ).start()
        try:
            with suppress(TimeoutError, CancelledError):
                future.exception(None if deadline is None else deadline - time.monotonic())
        finally:
            future.cancel()
            with self._lock:
                self._pending_futures.remove(future)
        if future.cancelled():
            raise TimeoutError
        return future.result()

    def interrupt(self) -> None:
        """Makes all pending and future calls raise TimeoutError."""
        with self._lock:
            self._is_interrupted = True
            for future in self._pending_futures:
                future.cancel()


def _complete_future(future: Future[T], function: Callable[[], T], discard: Callable[[T], None]) -> None:
    try:
        result = function()
    except Exception as error:
        if future.set_running_or_notify_cancel():
            future.set_exception(error)
        return
    if future.set_running_or_notify_cancel():
        future.set_result(result)
    else:
        discard(result)
