"""Test harnesses for the TCP source and sink: a TCP server behind a fault proxy."""

import queue
import socket
import threading
from contextlib import suppress

from nes_systest.connectors import SinkRig, SourceRig, lines
from nes_systest.fault_proxy import FaultProxy


class _TcpHarness:
    connector = "TCP"
    may_lose = True
    invalid_options = (
        {"SOCKET_HOST": None},
        {"SOCKET_HOST": ""},
        {"SOCKET_HOST": "localhost:80"},
        {"SOCKET_HOST": "a..b"},
        {"SOCKET_PORT": 65536},
        {"RECONNECT_TIMEOUT_SECONDS": -1},
    )

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.proxy = FaultProxy(f"127.0.0.1:{self._listener.getsockname()[1]}")
        self._connections = []
        self._acceptor = threading.Thread(target=self._accept_connections, daemon=True)
        self._acceptor.start()

    def options(self):
        return {"SOCKET_HOST": self.proxy.host, "SOCKET_PORT": self.proxy.port}

    def close(self):
        self.proxy.close()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        for open_socket in self._listener, *self._connections:
            open_socket.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                self._connections.append(self._listener.accept()[0])
                self._handle_connection(self._connections[-1])


class TcpSourceHarness(_TcpHarness, SourceRig):
    """A TCP server that sends each record once, to the most recently connected client."""

    def __init__(self):
        self._connected = threading.Event()
        super().__init__()

    def ready(self):
        assert self._connected.wait(self.patience_seconds)

    def send(self, numbers):
        with suppress(OSError):
            self._connections[-1].sendall(b"".join(lines(numbers)))

    def end(self):
        self._connections[-1].shutdown(socket.SHUT_WR)

    def _handle_connection(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._connected.set()


class TcpSinkHarness(_TcpHarness, SinkRig):
    """A TCP server that collects the lines that the sink sends.

    An incomplete last line is delivered after an orderly close, and discarded after a connection reset.
    """

    # The proxy may forward bytes and then reset the connection before its kernel sends their delayed ACK.
    may_repeat = True

    def __init__(self):
        self._lines = queue.SimpleQueue()
        super().__init__()

    def received(self):
        return [self._lines.get() for _ in range(self._lines.qsize())]

    def _handle_connection(self, connection):
        threading.Thread(target=self._receive_lines, args=(connection,), daemon=True).start()

    def _receive_lines(self, connection):
        unfinished = b""
        with suppress(OSError):
            while data := connection.recv(1 << 16):
                complete_lines, _, unfinished = (unfinished + data).rpartition(b"\n")
                self._lines.put(complete_lines)
            self._lines.put(unfinished)
