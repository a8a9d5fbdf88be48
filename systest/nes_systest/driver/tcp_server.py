"""Serves the data that a test attaches to a TCP source."""

from __future__ import annotations

import socket
from contextlib import suppress
from threading import Thread

from nes_core.errors import Code, NesError


class TcpDataServer:
    """Sends `data` to each client and closes the connection, so that many queries can share one source."""

    def __init__(self, host: str, data: bytes) -> None:
        try:
            self._listener = socket.create_server((host, 0))
        except OSError as error:
            raise NesError(Code.TestException, f"cannot serve TCP data on {host}: {error.strerror}") from None
        self.port: int = self._listener.getsockname()[1]
        self._data = data
        self._is_closing = False
        self._accept_thread = Thread(
            target=self._accept_clients, name=f"systest-tcp-{self.port}", daemon=True
        )
        self._accept_thread.start()

    def close(self) -> None:
        self._is_closing = True
        # Closing a socket does not interrupt accept() in another thread, so connect once to unblock it.
        with self._listener, socket.create_connection(self._listener.getsockname()):
            self._accept_thread.join()

    def _accept_clients(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._is_closing:
                client.close()
                return
            Thread(target=self._send_data, args=(client,), daemon=True).start()

    def _send_data(self, client: socket.socket) -> None:
        # A query that fails or reaches its LIMIT disconnects early.
        with client, suppress(ConnectionError):
            client.sendall(self._data)
