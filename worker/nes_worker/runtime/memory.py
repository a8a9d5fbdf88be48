"""Accounts for the state of one fragment's operators against the query's memory limit."""

from __future__ import annotations

import threading

from nes_core.errors import Code, NesError


class MemoryAccount:
    """A thread-safe count of used bytes, which `check_limit` compares with `limit_bytes`."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._used_bytes = 0
        self._lock = threading.Lock()

    def add_bytes(self, difference: int) -> None:
        """Adds `difference` bytes to the usage. A negative `difference` releases bytes."""
        with self._lock:
            self._used_bytes += difference

    def check_limit(self) -> None:
        if (used_bytes := self._used_bytes) > self._limit_bytes:
            raise NesError(
                Code.CannotAllocateBuffer,
                f"the query's open windows hold {used_bytes:,} bytes, and worker.query_memory_limit_in_bytes "
                f"is {self._limit_bytes:,}; raise it, shorten the windows, or look for a source whose "
                "watermark lags",
            )
