"""Runs connector calls on daemon threads, so that a hung call fails its test instead of blocking it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class ConnectorFault(AssertionError):
    """Raised when a connector violates the connector contract or a delivery guarantee of its `Rig`."""


def assert_condition(condition: object, message: str) -> None:
    if not condition:
        raise ConnectorFault(message)


class SerialExecutor:
    """Runs submitted functions in order on one daemon thread.

    Unlike `ThreadPoolExecutor`, it does not block interpreter exit if a function hangs.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._run_calls, name="connector-test", daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((function, future))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _run_calls(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)


def run_in_thread(function: Callable[[], T]) -> Future[T]:
    executor = SerialExecutor()
    future = executor.submit(function)
    executor.close()
    return future


def wait_for_result(future: Future[T], operation: str, timeout_seconds: float) -> T:
    assert_condition(
        wait([future], timeout_seconds).done,
        f"{operation} hangs: it has not returned after {timeout_seconds:g} s",
    )
    return future.result()
