"""Connects to a TCP server, and reconnects with exponential backoff until it is interrupted."""

from __future__ import annotations

import errno
import logging
import math
import os
import random
import socket
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from nes_core.connectors.protocols import Context
from nes_core.connectors.tcp import TcpOptions
from nes_core.errors import Code, NesError
from nes_core.system.backoff import Backoff

_log = logging.getLogger(__name__)

# An unreachable server sends no FIN or RST. Keepalive probes detect it within a minute.
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_INITIAL_RETRY_DELAY_SECONDS = 0.02
_MAX_RETRY_DELAY_SECONDS = 5.0
_STABLE_CONNECTION_SECONDS = 1.0
"""The minimum duration of a connection that resets the reconnect backoff.

A server that closes each connection right after `accept` therefore does not reset the backoff.
"""


class TcpClient:
    def __init__(self, options: TcpOptions, context: Context, error_code: Code) -> None:
        self.server_address = f"{options.socket_host}:{options.socket_port}"
        self._options = options
        self._increment_counter = context.count
        self._error_code = error_code
        self._interrupted: Future[None] = Future()
        self._lock = threading.Lock()
        self._backoff = Backoff(_INITIAL_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS)
        self._connect_time = math.inf
        self._attempt: Future[socket.socket] | None = self._start_attempt()
        if not options.wait_for_server and (error := self._attempt.exception()):
            raise NesError(error_code, self._format_connect_error(error))

    def connect(self, *, single_attempt: bool = False) -> socket.socket | None:
        """Waits for the initial connection and returns its socket, or None after `interrupt`.

        If `single_attempt` is true, a failed attempt returns None instead of being retried.
        """
        try:
            return self._wait_for_attempt()
        except OSError as error:
            return None if single_attempt else self.reconnect(self._format_connect_error(error))

    def reconnect(self, cause: str) -> socket.socket | None:
        """Logs the disconnect `cause`, reconnects with backoff, and returns the new socket.

        Returns None after `interrupt`. Raises `NesError` after RECONNECT_TIMEOUT_SECONDS.
        """
        timeout_seconds = self._options.reconnect_timeout_seconds
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        if time.monotonic() - self._connect_time > _STABLE_CONNECTION_SECONDS:
            self._backoff.reset()
        if timeout_seconds != 0 and not self._interrupted.done():
            _log.warning("%s; retrying", cause)
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            # The jitter prevents all clients of a restarted server from reconnecting simultaneously.
            delay_seconds = self._backoff.take_delay() * random.uniform(0.5, 1)
            if wait([self._interrupted], min(delay_seconds, remaining_seconds)).done:
                return None
            self._increment_counter("reconnects", 1)
            try:
                return self._wait_for_attempt()
            except OSError as error:
                cause = f"{self._format_connect_error(error)}, after trying for {timeout_seconds} s"
        raise NesError(self._error_code, cause)

    def interrupt(self) -> None:
        """Unblocks pending and future calls of `connect` and `reconnect`. Thread-safe."""
        with self._lock:
            if not self._interrupted.done():
                self._interrupted.set_result(None)

    def close(self) -> None:
        """Interrupts the client, and closes the first connection if `connect` has not returned it."""
        self.interrupt()
        with self._lock:
            attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.add_done_callback(_close_unused_connection)

    def _wait_for_attempt(self) -> socket.socket | None:
        with self._lock:
            attempt, self._attempt = self._attempt, None
        if not attempt and self._interrupted.done():
            return None
        attempt = attempt or self._start_attempt()
        futures: list[Future[Any]] = [attempt, self._interrupted]
        wait(futures, return_when=FIRST_COMPLETED)
        if not attempt.done():
            attempt.add_done_callback(_close_unused_connection)
            return None
        connection = attempt.result()
        self._connect_time = time.monotonic()
        return connection

    def _start_attempt(self) -> Future[socket.socket]:
        """Starts a connection attempt on a daemon thread, because name resolution cannot be interrupted."""
        attempt: Future[socket.socket] = Future()

        def run_attempt() -> None:
            try:
                attempt.set_result(_open_connection(self._options))
            except Exception as error:
                attempt.set_exception(error)

        threading.Thread(target=run_attempt, name="tcp-connect", daemon=True).start()
        return attempt

    def _format_connect_error(self, error: BaseException) -> str:
        return f"cannot connect to {self.server_address}: {getattr(error, 'strerror', None) or error}"


def _close_unused_connection(attempt: Future[socket.socket]) -> None:
    if not attempt.exception():
        attempt.result().close()


def _open_connection(options: TcpOptions) -> socket.socket:
    host = options.socket_host
    if options.socket_domain:
        family = socket.AddressFamily[options.socket_domain.name]
        host = str(socket.getaddrinfo(host, options.socket_port, family, socket.SOCK_STREAM)[0][4][0])
    connection = socket.create_connection((host, options.socket_port), options.connect_timeout_seconds)
    # Retries to an unused local port eventually get that port as their ephemeral port: a TCP self-connection.
    local_address = connection.getsockname()
    if local_address[1] == options.socket_port and local_address == connection.getpeername():
        connection.close()
        raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
