"""Increases Python's recursion limit while a query is parsed, planned or run, and then restores it."""

from __future__ import annotations

import sys
import threading
from contextlib import ContextDecorator

from nes_core.limits import MAX_SQL_DEPTH

_RECURSION_LIMIT = 64 * MAX_SQL_DEPTH
"""The increased recursion limit.

The parser uses about 30 frames per nesting level, so `MAX_SQL_DEPTH` levels exceed the default of 1000.
"""


class _RaisedRecursionLimit(ContextDecorator):
    """A reentrant context manager that increases the recursion limit to at least `_RECURSION_LIMIT`.

    All threads share the limit, so the last caller to exit restores the previous value.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caller_count = 0
        self._previous_limit = 0

    def __enter__(self) -> None:
        with self._lock:
            current_limit = sys.getrecursionlimit()
            # The application may have lowered the limit since the first caller entered.
            if not self._caller_count or current_limit < _RECURSION_LIMIT:
                self._previous_limit = current_limit
                sys.setrecursionlimit(max(current_limit, _RECURSION_LIMIT))
            self._caller_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._caller_count -= 1
            # A limit that the application has set since `__enter__` is not overwritten.
            if not self._caller_count and sys.getrecursionlimit() == _RECURSION_LIMIT:
                sys.setrecursionlimit(self._previous_limit)


raised_recursion_limit = _RaisedRecursionLimit()
"""A context manager and decorator that increases the recursion limit.

It is for code that recurses once per nesting level of a query.
"""
