"""Reads from a socket or a pipe, which may be idle indefinitely."""

from __future__ import annotations

import math
import os
import select
import threading
import time

from nes_core.errors import Code, NesError


class DescriptorReader:
    """A `Reader` that owns and reads the socket or pipe `descriptor`.

    A read returns when its buffer is full, or `flush_interval_ms` after its first byte. Only an orderly close
    by the peer ends the stream. `name` identifies the input in error messages.
    """

    live = True

    def __init__(self, descriptor: int, name: str, flush_interval_ms: float) -> None:
        self._descriptor = descriptor
        self._name = name
        self._flush_interval_seconds = flush_interval_ms / 1000
        self._error: OSError | None = None
        self._is_at_eof = False
        self._is_closed = False
        self._read_lock = threading.Lock()
        self._close_lock = threading.Lock()
        # Closing a descriptor does not wake a thread that polls it, but closing the pipe's write end does.
        self._wakeup_read_end, self._wakeup_write_end = os.pipe()
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._poll.register(self._wakeup_read_end, select.POLLIN)
        os.set_blocking(descriptor, False)

    def read_into(self, buffer: memoryview) -> int:
        byte_count, deadline = 0, math.inf
        with self._read_lock:
            while byte_count < len(buffer) and self._wait_until_readable(deadline):
                byte_count += self._read_available_bytes(buffer[byte_count:])
                if byte_count:
                    deadline = min(deadline, time.monotonic() + self._flush_interval_seconds)
        # Bytes that were read before an error are returned first, and the next call raises it.
        if self._error and not byte_count and not self._is_closed:
            raise NesError(Code.CannotOpenSource, f"lost {self._name}: {self._error.strerror}")
        return byte_count

    def close(self) -> None:
        with self._close_lock:
            if self._is_closed:
                return
            self._is_closed = True
            os.close(self._wakeup_write_end)
            with self._read_lock:
                os.close(self._wakeup_read_end)
                os.close(self._descriptor)

    def _wait_until_readable(self, deadline: float) -> bool:
        """Returns whether the descriptor becomes readable before the monotonic time `deadline`."""
        timeout_seconds = deadline - time.monotonic()
        if self._is_closed or self._is_at_eof or timeout_seconds < 0:
            return False
        timeout_ms = None if timeout_seconds == math.inf else timeout_seconds * 1000
        return bool(self._poll.poll(timeout_ms)) and not self._is_closed

    def _read_available_bytes(self, buffer: memoryview) -> int:
        try:
            count = os.readv(self._descriptor, [buffer])
        except BlockingIOError:
            return 0
        except OSError as error:
            self._error, count = error, 0
        self._is_at_eof = count == 0
        return count
