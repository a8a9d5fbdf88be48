"""The TCP sink: a client that writes rows, and blocks while its server is slow or unavailable.

A successful `send` has only reached the local kernel. Rows are therefore buffered until the server's kernel
has acknowledged them, and a new connection starts with the first row that is not fully acknowledged.
"""

from __future__ import annotations

import fcntl
import logging
import select
import socket
import struct
import sys
import termios
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nes_core.connectors.formats import OutputFormat
from nes_core.connectors.protocols import Context
from nes_core.connectors.tcp import TcpSink
from nes_core.errors import Code, NesError
from nes_core.system.backoff import Backoff
from nes_worker.connectors.tcp.connection import TcpClient
from nes_worker.formats.text_encoder import TextEncoder

_log = logging.getLogger(__name__)

_INITIAL_ACK_POLL_SECONDS = 0.001
_MAX_ACK_POLL_SECONDS = 0.1
"""The maximum backoff between checks for a TCP acknowledgement, which no poll event signals."""


@dataclass(frozen=True)
class _EncodedBatch:
    data: memoryview
    row_offsets: NDArray[np.int64]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class _SendBuffer:
    """The batches that are not yet acknowledged. Offsets count bytes from the start of the sink's output."""

    def __init__(self) -> None:
        self.sent_offset = self.end_offset = 0
        self._batches: deque[tuple[int, _EncodedBatch]] = deque()

    def __bool__(self) -> bool:
        return bool(self._batches)

    def append_batch(self, batch: _EncodedBatch) -> None:
        self._batches.append((self.end_offset, batch))
        self.end_offset += batch.nbytes

    def get_unsent_bytes(self) -> memoryview:
        start, batch = next(entry for entry in reversed(self._batches) if entry[0] <= self.sent_offset)
        return batch.data[self.sent_offset - start :]

    def release_batches(self, offset: int) -> None:
        """Drops the batches that end at or before `offset`."""
        while self._batches and self._batches[0][0] + self._batches[0][1].nbytes <= offset:
            self._batches.popleft()

    def rewind_to_row(self, offset: int) -> None:
        """Sets `sent_offset` to the start of the row that contains `offset`."""
        self.release_batches(offset)
        if self._batches:
            start, batch = self._batches[0]
            row_index = np.searchsorted(batch.row_offsets, offset - start, "right") - 1
            self.sent_offset = start + int(batch.row_offsets[row_index])


class TcpWriter:
    def __init__(self, options: TcpSink, context: Context) -> None:
        self._encoder = TextEncoder(context.schema, options.format, context.output_format or OutputFormat())
        self._client = TcpClient(options, context, Code.CannotOpenSink)
        self._send_buffer = _SendBuffer()
        self._connection: socket.socket | None = None
        self._has_server_closed = False
        self._is_stopped = False
        self._wakeup_read_end, self._wakeup_write_end = socket.socketpair()

    def encode(self, batch: pa.RecordBatch) -> _EncodedBatch:
        text, row_offsets = self._encoder.encode_with_offsets(batch)
        return _EncodedBatch(memoryview(text), row_offsets)

    def write(self, encoded: _EncodedBatch) -> None:
        if encoded.nbytes and not self._is_stopped:
            self._send_buffer.append_batch(encoded)
            self._send_with_reconnect(wait_for_ack=False)

    def flush(self) -> None:
        if self._send_buffer and not self._is_stopped:
            self._send_with_reconnect(wait_for_ack=True)

    def interrupt(self) -> None:
        self._client.interrupt()
        self._wakeup_write_end.close()

    def close(self) -> None:
        try:
            self.flush()
            if not self._send_buffer.end_offset and not self._is_stopped:
                self._connection = self._client.connect(single_attempt=True)
        finally:
            self._is_stopped = True
            self._close_connection()
            self._client.close()
            self._wakeup_write_end.close()
            self._wakeup_read_end.close()

    def _send_with_reconnect(self, *, wait_for_ack: bool) -> None:
        """Blocks until all buffered bytes are sent or `interrupt` is called, reconnecting as needed.

        If `wait_for_ack` is true, also waits until the server has acknowledged the bytes.
        """
        try:
            self._connection = self._connection or self._client.connect()
            while self._connection:
                try:
                    self._send_buffered_bytes(self._connection, wait_for_ack)
                    break
                except OSError as error:
                    self._send_buffer.rewind_to_row(
                        self._send_buffer.sent_offset - _count_unacknowledged_bytes(self._connection)
                    )
                    self._close_connection()
                    if not self._send_buffer:
                        return
                    cause = f"lost the connection to {self._client.server_address}: {error.strerror}"
                    self._connection = self._client.reconnect(cause)
        except NesError:
            self._is_stopped = True
            raise
        if unsent_byte_count := self._send_buffer.end_offset - self._send_buffer.sent_offset:
            _log.warning(
                "stopped with %d bytes not sent to %s", unsent_byte_count, self._client.server_address
            )
        self._is_stopped = bool(unsent_byte_count) or not self._connection

    def _send_buffered_bytes(self, connection: socket.socket, wait_for_ack: bool) -> None:
        send_buffer = self._send_buffer
        self._discard_input(connection)
        while send_buffer.sent_offset < send_buffer.end_offset:
            try:
                send_buffer.sent_offset += connection.send(send_buffer.get_unsent_bytes())
            except BlockingIOError:
                if not self._poll_connection(connection, select.POLLOUT, None):
                    return
        # After a FIN, the server has either exited or half-closed. It replies with a RST or an ACK.
        if wait_for_ack or self._has_server_closed:
            backoff = Backoff(_INITIAL_ACK_POLL_SECONDS, _MAX_ACK_POLL_SECONDS)
            while _count_unacknowledged_bytes(connection):
                if not self._poll_connection(connection, 0, backoff.take_delay() * 1000):
                    return
        send_buffer.release_batches(send_buffer.sent_offset - _count_unacknowledged_bytes(connection))

    def _poll_connection(self, connection: socket.socket, events: int, timeout_ms: float | None) -> bool:
        """Waits up to `timeout_ms` for the poll `events` on `connection`. None waits indefinitely.

        Returns False after `interrupt`, and otherwise True. Raises `OSError` if the socket has failed.
        """
        poll = select.poll()
        poll.register(connection, events | (0 if self._has_server_closed else select.POLLIN))
        poll.register(self._wakeup_read_end, select.POLLIN)
        ready = dict(poll.poll(timeout_ms))
        if ready.get(connection.fileno(), 0) & (select.POLLERR | select.POLLHUP):
            # An empty `send` raises the socket's pending error.
            connection.send(b"")
        self._discard_input(connection)
        return self._wakeup_read_end.fileno() not in ready

    def _discard_input(self, connection: socket.socket) -> None:
        """Reads and discards pending input from `connection`, and records whether the server has closed it.

        Unread input would block the server, and cause `close` to send a RST.
        """
        with suppress(BlockingIOError):
            self._has_server_closed = not connection.recv(1 << 16)

    def _close_connection(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with connection, suppress(OSError):
                if self._send_buffer.sent_offset < self._send_buffer.end_offset:
                    # Sends a RST, because after a FIN the server would accept the partial row as complete.
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self._discard_input(connection)
        self._has_server_closed = False


def _count_unacknowledged_bytes(connection: socket.socket) -> int:
    """Returns the number of bytes sent on `connection` that the peer has not acknowledged.

    Linux reports this count even after a reset. On other platforms, returns 0.
    """
    if sys.platform != "linux":
        return 0
    return int.from_bytes(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
