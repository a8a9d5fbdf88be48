"""A connection to an MQTT broker that reconnects automatically.

One thread makes every call to paho and polls its socket. paho's own network loop sleeps uninterruptibly,
retries a rejected password or certificate indefinitely, and cannot pause reading.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import select
import socket
import ssl
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from nes_core.connectors.mqtt import MqttOptions
from nes_core.connectors.protocols import Context
from nes_core.errors import Code, NesError
from nes_core.system.backoff import Backoff
from nes_worker.connectors.client_names import ClientNameReservation
from nes_worker.connectors.extras import require_extra
from nes_worker.connectors.mqtt.client import FastClient

with require_extra("paho-mqtt", "mqtt"):
    from paho.mqtt.client import Client, ConnectFlags, DisconnectFlags, MQTTv5, MQTTv311
    from paho.mqtt.enums import CallbackAPIVersion
    from paho.mqtt.properties import Properties
    from paho.mqtt.reasoncodes import ReasonCode

_log = logging.getLogger("nes_worker")

_INITIAL_RETRY_DELAY_SECONDS = 0.05
_MAX_RETRY_DELAY_SECONDS = 2.0
_STABLE_CONNECTION_SECONDS = 5
"""The duration after which a connection counts as stable.

It exceeds `_MAX_RETRY_DELAY_SECONDS`, which is how long a connection lasts if two clients share a CLIENT_ID.
"""
_MAX_IMMEDIATE_DISCONNECTS = 8
QUOTA_EXCEEDED = "Quota exceeded"
_UNSPECIFIED_ERROR = "Unspecified error"
HANDSHAKE_TIMEOUT_SECONDS = 2.0
"""The maximum wait for the broker when a connector is opened or closed."""
_TRANSIENT_REASONS = {
    _UNSPECIFIED_ERROR,
    "Server unavailable",
    "Server busy",
    "Server shutting down",
    "Keep alive timeout",
    "Message rate too high",
    QUOTA_EXCEEDED,
    "Administrative action",
    "Connection rate exceeded",
    "Maximum connect time",
}
_HINTS_BY_REASON = {
    "Bad user name or password": "; check USERNAME and PASSWORD",
    "Not authorized": "; check USERNAME and PASSWORD",
    "Unsupported protocol version": "; try '3.1.1' as MQTT_VERSION",
    "Session taken over": "; another client has the same CLIENT_ID",
}


def create_backoff() -> Backoff:
    """Returns the backoff for retries of a connection or of a rejected message."""
    return Backoff(_INITIAL_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS)


@dataclass
class _ConnectionState:
    connack_time: float | None = None
    disconnect_reason: str | None = None
    """The reason for the disconnect, or None if neither the client nor the broker has reported one."""
    was_reset: bool = True
    """Whether the TCP connection ended without an orderly close, such as by a RST."""
    has_progress: bool = False
    """Whether a new message was received, or a published one acknowledged."""


class MqttConnection(ABC):
    error_code: ClassVar[Code]

    def __init__(
        self, options: MqttOptions, context: Context, *, persistent: bool, fixed_client_id: str | None = None
    ) -> None:
        """Creates the paho client and the connection thread, which a subclass starts.

        If `persistent` is true, the broker retains the session between connections. `fixed_client_id`, unless
        None, overrides `options.client_id` and gets no suffix, even while an earlier run of the query still
        uses it.
        """
        self._options = options
        self._broker_name = f"the MQTT broker {options.server_uri}"
        self._is_v5 = options.mqtt_version == "5"
        self._is_persistent = persistent
        self._increment_counter = context.count
        self._was_connected = False
        tls = self._create_tls_context(context) if options.server_uri.tls else None
        # MQTT requires every broker to accept client ids of up to 23 alphanumeric characters.
        requested_id = fixed_client_id or options.client_id or f"nes{secrets.token_hex(10)}"
        self._client_id = ClientNameReservation(self if fixed_client_id else options.server_uri, requested_id)
        self._client = client = FastClient(
            CallbackAPIVersion.VERSION2,
            self._client_id.name,
            clean_session=None if self._is_v5 else not persistent,
            protocol=MQTTv5 if self._is_v5 else MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        if tls:
            client.tls_set_context(tls)
        client.username_pw_set(options.username, options.password)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_socket_close = self._on_socket_close
        self._condition = threading.Condition()
        """The condition that guards the state shared with the connection thread. Each change notifies it."""
        self._error: NesError | None = None
        self._first_attempt_done = threading.Event()
        self._closing = threading.Event()
        self._reconnect_backoff = create_backoff()
        self._connection_state = _ConnectionState()
        self._immediate_disconnect_count = 0
        self._wakeup_read_end, self._wakeup_write_end = socket.socketpair()
        self._wakeup_write_end.setblocking(False)
        self._thread = threading.Thread(target=self._run_reconnect_loop, name="nes-mqtt", daemon=True)

    @abstractmethod
    def _handle_connack(self, session_present: bool, properties: Properties) -> None:
        """Handles a successful CONNACK with its `session_present` flag and `properties`."""

    @abstractmethod
    def _process_io(self, is_readable: bool) -> None:
        """Reads packets if `is_readable` is true, and sends pending and partly written packets."""

    def _can_receive(self) -> bool:
        return True

    def _is_reset_by_broker(self) -> bool:
        """Returns whether the last connection was probably reset by the broker rather than by the network."""
        return False

    def _get_poll_timeout(self) -> float:
        """Returns the maximum number of seconds until the next call of `_process_io`."""
        return self._options.keep_alive_seconds / 4

    def _make_session_properties(self, *, is_disconnect: bool) -> Properties | None:
        return None

    def _stop_thread(self) -> None:
        self._closing.set()
        self._wake_thread()
        with self._condition:
            self._condition.notify_all()
        self._thread.join(HANDSHAKE_TIMEOUT_SECONDS)

    def _wake_thread(self) -> None:
        # If the socket buffer is full, a wakeup is already pending. If it is closed, the thread has ended.
        with self._condition, contextlib.suppress(OSError):
            self._wakeup_write_end.send(b".")

    def _record_error(self, cause: str | NesError) -> None:
        with self._condition:
            self._error = self._error or (
                cause if isinstance(cause, NesError) else NesError(self.error_code, cause)
            )
            self._closing.set()
            self._condition.notify_all()

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _run_reconnect_loop(self) -> None:
        try:
            while not self._closing.is_set():
                self._connection_state = _ConnectionState()
                cause = self._run_connection()
                self._first_attempt_done.set()
                if self._closing.is_set():
                    break
                self._record_disconnect()
                if self._reconnect_backoff.is_first_retry:
                    _log.warning("waiting for %s: %s", self._broker_name, cause)
                self._closing.wait(self._reconnect_backoff.take_delay())
        except Exception as error:
            self._record_error(f"cannot communicate with {self._broker_name}: {error}")
        finally:
            self._client_id.release()
            with self._condition:
                self._wakeup_write_end.close()
            self._wakeup_read_end.close()
            self._first_attempt_done.set()

    def _record_disconnect(self) -> None:
        """Updates the reconnect backoff and the count of immediate disconnects after a connection has ended.

        Records an error if the broker closes `_MAX_IMMEDIATE_DISCONNECTS` accepted connections without a
        reason. MQTT 3.1.1 brokers and some MQTT 5 brokers respond that way to a duplicate CLIENT_ID or an
        oversized message. An outage or a reset of a working connection is never an error.
        """
        state = self._connection_state
        if state.connack_time is None:
            self._immediate_disconnect_count = 0
        elif time.monotonic() - state.connack_time >= _STABLE_CONNECTION_SECONDS or (
            # No other client has a generated id, so only the network can end a working connection.
            state.has_progress and not self._options.client_id and not state.disconnect_reason
        ):
            self._immediate_disconnect_count = 0
            self._reconnect_backoff.reset()
        elif state.disconnect_reason:
            return
        elif not state.was_reset or self._is_reset_by_broker():
            self._immediate_disconnect_count += 1
        elif not self._immediate_disconnect_count:
            self._reconnect_backoff.reset()
        if self._immediate_disconnect_count == _MAX_IMMEDIATE_DISCONNECTS:
            self._record_error(
                f"{self._broker_name} closed {_MAX_IMMEDIATE_DISCONNECTS} connections, each within "
                f"{_STABLE_CONNECTION_SECONDS} s of accepting it; check that no other client uses the "
                f'CLIENT_ID "{self._client_id.name}", and that no message exceeds the maximum packet size'
            )

    def _restart_connection(self, reason: str) -> None:
        """Disconnects for `reason`, preserving the session. The thread reconnects after the backoff."""
        self._connection_state.disconnect_reason = reason
        self._client.disconnect()

    def _run_connection(self) -> str:
        """Connects, runs the I/O loop until the connection ends, and returns the cause of the disconnect."""
        server, client = self._options.server_uri, self._client
        session: dict[str, Any] = {}
        if self._is_v5:
            properties = self._make_session_properties(is_disconnect=False)
            session = {"clean_start": not self._is_persistent, "properties": properties}
        client.on_log = self._on_handshake_log
        try:
            client.connect(server.host, server.port, self._options.keep_alive_seconds, **session)
            if isinstance(connection := client.socket(), socket.socket):
                with connection:
                    self._run_io_loop(connection)
        except OSError as error:
            if type(error) in (ssl.SSLError, ssl.SSLCertVerificationError):
                self._record_error(f"TLS with {self._broker_name} failed: {error}")
            return str(error.strerror or error)
        return self._connection_state.disconnect_reason or "it closed the connection"

    def _run_io_loop(self, connection: socket.socket) -> None:
        client = self._client
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        poll, descriptor = select.poll(), connection.fileno()
        poll.register(self._wakeup_read_end, select.POLLIN)
        while client.socket() and not self._closing.is_set():
            can_read = self._can_receive() or not client.is_connected()
            poll.register(descriptor, select.POLLIN * can_read | select.POLLOUT * client.want_write())
            has_decrypted_bytes = (
                can_read and isinstance(connection, ssl.SSLSocket) and connection.pending() > 0
            )
            events = dict(poll.poll(0 if has_decrypted_bytes else self._get_poll_timeout() * 1000))
            if self._wakeup_read_end.fileno() in events:
                self._wakeup_read_end.recv(4096)
            self._process_io(has_decrypted_bytes or bool(events.get(descriptor, 0) & ~select.POLLOUT))
            client.loop_misc()
        if client.socket() and client.is_connected():
            self._process_io(False)
            self._disconnect_gracefully(connection)

    def _disconnect_gracefully(self, connection: socket.socket) -> None:
        # paho closes its socket immediately. With unread bytes that sends a RST, and the broker may then
        # discard the last PUBACKs. So a duplicate descriptor stays open until the broker closes its side.
        with socket.fromfd(connection.fileno(), connection.family, connection.type) as duplicate_socket:
            self._client.disconnect(
                properties=self._make_session_properties(is_disconnect=True) if self._is_v5 else None
            )
            duplicate_socket.settimeout(HANDSHAKE_TIMEOUT_SECONDS / 2)
            while duplicate_socket.recv(1 << 16):
                pass

    def _on_handshake_log(self, client: Client, _: Any, level: int, text: str) -> None:
        """Records an error if the log line `text` reports a TLS alert.

        TLS 1.3 rejects a client certificate after the handshake, which paho only logs.
        """
        if text.startswith("failed to") and "_ALERT_" in text:
            self._record_error(f"TLS with {self._broker_name} failed: {text}; check TLS_CERT_FILE")

    def _on_connect(
        self, client: Client, _: Any, flags: ConnectFlags, reason: ReasonCode, properties: Properties | None
    ) -> None:
        client.on_log = None
        if reason.is_failure:
            self._handle_failure_reason("refused the connection", reason)
        elif properties is not None:
            self._connection_state.connack_time = time.monotonic()
            if self._was_connected:
                self._increment_counter("reconnects", 1)
            self._was_connected = True
            self._handle_connack(flags.session_present, properties)

    def _on_disconnect(
        self, client: Client, _: Any, flags: DisconnectFlags, reason: ReasonCode, __: Properties | None
    ) -> None:
        if reason.is_failure:
            self._handle_failure_reason("ended the connection", reason)

    def _on_socket_close(self, client: Client, _: Any, connection: Any) -> None:
        # paho reports a reset and an end of stream alike, but only a reset leaves the socket without a peer.
        with contextlib.suppress(OSError):
            connection.getpeername()
            self._connection_state.was_reset = False

    def _handle_failure_reason(self, event: str, reason: ReasonCode) -> None:
        if str(reason) != _UNSPECIFIED_ERROR:
            self._connection_state.disconnect_reason = str(reason)
        if str(reason) not in _TRANSIENT_REASONS:
            self._record_error(
                f"{self._broker_name} {event}: {reason}{_HINTS_BY_REASON.get(str(reason), '')}"
            )

    def _create_tls_context(self, context: Context) -> ssl.SSLContext:
        options = self._options
        try:
            ca_file = context.resolve_path(options.tls_ca_file) if options.tls_ca_file else None
            tls = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise NesError(
                self.error_code, f"cannot load TLS_CA_FILE {options.tls_ca_file}: {error}"
            ) from None
        if ca_file:
            # Python 3.13 sets this flag, which rejects a private CA without a key usage extension.
            tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if options.tls_cert_file and options.tls_key_file:
            cert, key = map(context.resolve_path, (options.tls_cert_file, options.tls_key_file))
            try:
                # Without a password, OpenSSL would ask for one on the worker's terminal.
                tls.load_cert_chain(cert, key, options.tls_key_password or "")
            except OSError as error:
                raise NesError(
                    self.error_code,
                    f"cannot load TLS_CERT_FILE {options.tls_cert_file} with TLS_KEY_FILE: {error}",
                ) from None
        return tls
