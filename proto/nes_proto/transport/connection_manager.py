"""Maintains a connection to each worker that this process has channels to.

A Flight server in Python cannot cancel its own read, so the client side does all recovery: it cancels a call
that has failed or stalled, and reconnects. Each call also has a deadline, which frees the server's thread
even if the cancellation is lost. The channels treat an expired deadline like any other lost connection.
"""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from pyarrow import flight

from nes_core.control import WorkerUnreachableError
from nes_core.errors import NesError
from nes_core.system.backoff import RETRY_INTERVAL_SECONDS
from nes_proto import worker_pb2 as pb
from nes_proto.credentials import Credentials
from nes_proto.transport.channel import ChannelEndpoint
from nes_proto.transport.connection import MultiplexedConnection
from nes_proto.transport.flight_calls import (
    TRANSPORT_ERRORS,
    build_call_options,
    create_client,
    decode_flight_error,
)

log = logging.getLogger(__name__)

_MAX_HEARTBEAT_INTERVAL_SECONDS = 0.5
_MAX_MISSED_HEARTBEATS = 4
_CALL_TIMEOUT_SECONDS = 600
_CANCEL_TIMEOUT_SECONDS = 0.5
_LINGER_SECONDS = 5
"""The time for which a connection without channels remains open, so that the next query can reuse it."""


class ConnectionManager:
    """Connects channel endpoints to remote workers. Channels to the same worker share a connection."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._lock = threading.Lock()
        self._peers: dict[tuple[str, float], _Peer] = {}
        """The peers by address and heartbeat timeout.

        The timeout is part of the key, so that a short timeout cannot disconnect other queries.
        """

    def connect_channel(
        self, endpoint: ChannelEndpoint, address: str, query_id: str, channel_id: int
    ) -> Callable[[], None]:
        """Connects `endpoint` to the channel `channel_id` of `query_id` on the worker at `address`.

        Reconnects automatically. Returns a function that disconnects `endpoint`.
        """
        peer_key = address, endpoint.heartbeat_timeout
        request = pb.Packet.Open(query_id=query_id, channel=channel_id)
        with self._lock:
            self._peers = {key: peer for key, peer in self._peers.items() if peer.thread.is_alive()}
            if (peer := self._peers.get(peer_key)) and (disconnect := peer.add_channel(endpoint, request)):
                return disconnect
            peer = self._peers[peer_key] = _Peer(address, endpoint.heartbeat_timeout, self._credentials)
            disconnect = peer.add_channel(endpoint, request)
            assert disconnect
            peer.thread.start()
            return disconnect

    def close(self) -> None:
        """Closes all connections and joins their threads.

        A thread that is still in a Flight call at interpreter exit may abort the process.
        """
        with self._lock:
            peers, self._peers = self._peers.values(), {}
        for peer in peers:
            peer.shut_down()
        for peer in peers:
            peer.thread.join()


class _Peer:
    """The channels to one worker, and the thread that reconnects them whenever their connection ends."""

    def __init__(self, address: str, heartbeat_timeout: float, credentials: Credentials) -> None:
        self.thread = threading.Thread(target=self._run_reconnect_loop, name="nes-connection", daemon=True)
        self._address = address
        self._heartbeat_timeout = heartbeat_timeout
        self._credentials = credentials
        self._heartbeat_interval = min(
            _MAX_HEARTBEAT_INTERVAL_SECONDS, heartbeat_timeout / (4 * _MAX_MISSED_HEARTBEATS)
        )
        self._stall_timeout = _MAX_MISSED_HEARTBEATS * self._heartbeat_interval
        self._lock = threading.Lock()
        self._stream_ids = itertools.count()
        self._channels: dict[int, tuple[ChannelEndpoint, pb.Packet.Open]] = {}
        self._connection: MultiplexedConnection | None = None
        self._last_use_time = time.monotonic()
        self._is_shut_down = False
        self._call_ended = threading.Event()

    def add_channel(self, endpoint: ChannelEndpoint, request: pb.Packet.Open) -> Callable[[], None] | None:
        """Adds `endpoint`, whose stream is opened with `request` on the current and every later connection.

        Returns a function that removes `endpoint`, or None if this peer has shut down.
        """
        with self._lock:
            if self._is_shut_down:
                return None
            stream_id = next(self._stream_ids)
            self._channels[stream_id] = endpoint, request
            if self._connection:
                self._connection.open_stream(stream_id, endpoint, request)
        return partial(self._remove_channel, stream_id)

    def shut_down(self) -> None:
        with self._lock:
            self._is_shut_down = True
        self._call_ended.set()

    def _remove_channel(self, stream_id: int) -> None:
        with self._lock:
            self._channels.pop(stream_id, None)
            self._last_use_time = time.monotonic()
            if self._connection:
                self._connection.close_stream(stream_id)

    def _shut_down_if_unused(self, linger_seconds: float = 0) -> bool:
        """Shuts this peer down if it has had no channels for `linger_seconds`.

        Returns whether this peer is shut down.
        """
        with self._lock:
            if not self._channels and time.monotonic() - self._last_use_time >= linger_seconds:
                self._is_shut_down = True
            return self._is_shut_down

    def _run_reconnect_loop(self) -> None:
        last_error_message = ""
        try:
            while not self._shut_down_if_unused():
                error_message = self._run_call()
                if self._shut_down_if_unused():
                    return
                if error_message != last_error_message:
                    last_error_message = error_message
                    for query_id in {request.query_id for _, request in self._channels.copy().values()}:
                        log.info("query %s: %s; reconnecting", query_id, error_message)
                for endpoint, _ in self._channels.copy().values():
                    endpoint.record_transport_error(error_message)
                time.sleep(RETRY_INTERVAL_SECONDS)
        except Exception as error:
            self.shut_down()
            for endpoint, _ in self._channels.copy().values():
                endpoint.fail_permanently(NesError.from_exception(error))

    def _run_call(self) -> str:
        """Runs one DoExchange call, and returns a message with the cause of its end.

        Raises the error instead if it is not retryable.
        """
        request = pb.ConnectionRequest(heartbeat_seconds=self._heartbeat_interval)
        descriptor = flight.FlightDescriptor.for_command(request.SerializeToString())
        options = build_call_options(self._credentials, _CALL_TIMEOUT_SECONDS)
        try:
            with ExitStack() as resources:
                client = resources.enter_context(create_client(self._address, self._credentials))
                writer, reader = client.do_exchange(descriptor, options)
                self._run_connection(reader, writer, resources.pop_all())
        except TRANSPORT_ERRORS as error:
            cause = decode_flight_error(error, self._address)
            if isinstance(cause, WorkerUnreachableError):
                return cause.message
            raise cause from None
        return f"{self._address} stopped responding"

    def _run_connection(self, reader: Any, writer: Any, resources: ExitStack) -> None:
        """Runs all channels over the `reader` and `writer` of one Flight call, until it ends or stalls.

        The reader thread closes `resources` when it exits.
        """
        with self._lock:
            connection = self._connection = MultiplexedConnection(self._heartbeat_interval)
            for stream_id, (endpoint, request) in self._channels.items():
                connection.open_stream(stream_id, endpoint, request)
        call_ended = self._call_ended = threading.Event()
        call_cancelled = threading.Event()
        errors: list[Exception] = []

        def read_packets() -> None:
            with resources:
                try:
                    connection.exchange_packets(reader, writer)
                except Exception as error:
                    errors.append(error)
                call_ended.set()
                call_cancelled.wait()
                with suppress(*TRANSPORT_ERRORS):
                    writer.close()

        reader_thread = threading.Thread(target=read_packets, name="nes-connection-read", daemon=True)
        reader_thread.start()
        has_stalled = self._monitor_connection(connection, call_ended)
        with self._lock:
            self._connection = None
        reader.cancel()
        call_cancelled.set()
        # Cancellation does not interrupt a write that is blocked on a full socket buffer. Such a call is
        # abandoned until its TCP connection fails, and its channels continue on the next call.
        reader_thread.join(_CANCEL_TIMEOUT_SECONDS if has_stalled else None)
        if errors and not (has_stalled and isinstance(errors[0], TRANSPORT_ERRORS)):
            raise errors[0]

    def _monitor_connection(self, connection: MultiplexedConnection, call_ended: threading.Event) -> bool:
        """Blocks until `call_ended` is set, this peer shuts down, or `connection` stalls.

        Returns whether `connection` has stalled, which means that it received no packet within the stall
        timeout.
        """
        while not (self._shut_down_if_unused(_LINGER_SECONDS) or call_ended.wait(self._heartbeat_interval)):
            if time.monotonic() - connection.last_packet_time > self._stall_timeout:
                # The network may only be slow, so that one frame takes longer than the stall timeout.
                self._stall_timeout = min(1.5 * self._stall_timeout, self._heartbeat_timeout / 2)
                return True
        return False
