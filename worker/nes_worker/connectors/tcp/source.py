"""The TCP source: a client that reads until the server closes the connection, and reconnects on errors."""

from __future__ import annotations

import threading

from nes_core.connectors.formats import Format
from nes_core.connectors.protocols import Context, Interrupted
from nes_core.connectors.tcp import OnClose, TcpSource, UnfinishedRecord
from nes_core.errors import Code, NesError
from nes_worker.connectors.descriptor_reader import DescriptorReader
from nes_worker.connectors.tcp.connection import TcpClient


class TcpReader:
    live = True

    def __init__(self, options: TcpSource, context: Context) -> None:
        self._options = options
        self._format = context.input_format
        self._client = TcpClient(options, context, Code.CannotOpenSource)
        self._name = f"the connection to {self._client.server_address}"
        self._disconnect_cause: str | None = None
        """Why the previous connection ended, or None before the first disconnect."""
        self._connection: DescriptorReader | None = None
        self._is_in_record = False
        self._is_closed = False
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview) -> int:
        if not (connection := self._connection or self._open_connection()):
            return 0
        try:
            count = connection.read_into(buffer)
        except NesError as error:
            raise self._handle_disconnect(connection, error.message) from None
        if count:
            self._is_in_record = buffer[count - 1 : count] != self._format.tuple_delimiter
        elif not self._is_closed:
            if self._options.on_close is OnClose.RECONNECT:
                raise self._handle_disconnect(connection, f"the server closed {self._name}")
            self._check_last_record()
        return count

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            connection = self._connection
        self._client.close()
        if connection:
            connection.close()

    def _open_connection(self) -> DescriptorReader | None:
        cause = self._disconnect_cause
        if connection := self._client.connect() if cause is None else self._client.reconnect(cause):
            with self._lock, connection:
                if not self._is_closed:
                    flush_ms = self._options.flush_interval_ms
                    self._connection = DescriptorReader(connection.detach(), self._name, flush_ms)
        return self._connection

    def _handle_disconnect(self, connection: DescriptorReader, cause: str) -> Interrupted:
        connection.close()
        self._connection, self._is_in_record = None, False
        self._disconnect_cause = cause
        return Interrupted()

    def _check_last_record(self) -> None:
        """Applies the UNFINISHED_RECORD policy if the last record of the stream has no delimiter.

        The socket of a crashed server is also closed with a FIN. A truncated JSON object fails to parse, but
        the CSV value 1234 truncated to 12 would be accepted.
        """
        policy = self._options.unfinished_record
        if not self._is_in_record or policy is UnfinishedRecord.KEEP:
            return
        if policy is UnfinishedRecord.DROP:
            self._is_in_record = False
            raise Interrupted
        if self._format.type is Format.CSV:
            raise NesError(
                Code.CannotOpenSource,
                f"the server closed {self._name} before the delimiter of its last record, which may be "
                "truncated; terminate each record, or set SOURCE.UNFINISHED_RECORD to KEEP or DROP",
            )
