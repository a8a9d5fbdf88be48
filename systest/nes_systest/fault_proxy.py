"""A TCP proxy on the loopback interface that injects network faults.

The proxy never alters or reorders bytes, and propagates a graceful close. One event loop on a dedicated
thread owns all state. Any other thread may inject a fault, which is in effect once the call returns.
"""

from __future__ import annotations

import asyncio
import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Self, TypeAlias

Toward = Enum("Toward", ["CLIENT", "SERVER"])

_HOST = "127.0.0.1"
_READ_BYTES = 1 << 16
_MAX_READS_IN_FLIGHT = 16
# Without a pause between the sends of `split`, the receiver would read them coalesced.
_SPLIT_PAUSE_SECONDS = 0.001

_ReadQueue: TypeAlias = "asyncio.Queue[tuple[float, bytes | OSError]]"


@dataclass
class _PendingFault:
    """A fault whose `inject` is called after `remaining_bytes` are forwarded in the direction `toward`.

    If `toward` is None, bytes in both directions count.
    """

    remaining_bytes: int
    toward: Toward | None
    inject: Callable[[], None]


class FaultProxy:
    """Accepts connections at `address`, and forwards them to `target`. Both are `host:port`."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.connections = 0
        """The total number of connections established to `target`."""
        self.forwarded: Counter[Toward] = Counter()
        """The number of bytes forwarded in each direction."""
        self._connection_tasks: dict[asyncio.Task[None], asyncio.Event] = {}
        """Maps the task of each connection to an event that is cleared while the connection is stalled."""
        self._pending_faults: list[_PendingFault] = []
        self._is_partitioned = False
        self._delay_seconds = 0.0
        self._max_send_bytes: int | None = None
        self._listener: socket.socket | None = None
        # A bound socket reserves the port while there is no listener.
        self._port_reservation = socket.socket()
        self._port_reservation.bind((_HOST, 0))
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        self.host, self.port = _HOST, int(self._port_reservation.getsockname()[1])
        self.address = f"{self.host}:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fault-proxy", daemon=True)
        self._thread.start()
        self.heal()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def has_pending_fault(self) -> bool:
        """Whether a scheduled `cut` or `stall` has not yet reached its byte count `after`."""
        return bool(self._pending_faults)

    def cut(self, after: int = 0, toward: Toward | None = None) -> None:
        """Resets the open connections after `after` more bytes are forwarded in the direction `toward`.

        If `toward` is None, bytes in both directions count.
        """
        self._schedule_fault(_PendingFault(after, toward, self._reset_connections))

    def stall(self, after: int = 0, toward: Toward | None = None) -> None:
        """Suspends forwarding on the open connections after `after` more bytes in the direction `toward`.

        If `toward` is None, bytes in both directions count. Stalled connections stay open and buffer their
        bytes. New connections are unaffected.
        """
        self._schedule_fault(_PendingFault(after, toward, self._stall_connections))

    def partition(self) -> None:
        """Stalls both open and new connections."""
        self._is_partitioned = True
        self.stall()

    def refuse(self) -> None:
        """Refuses new connections. Open connections are unaffected."""
        self._run_in_loop(self._stop_listening)

    def delay(self, seconds: float) -> None:
        """Adds `seconds` of latency in each direction."""
        self._delay_seconds = seconds

    def split(self, piece_bytes: int) -> None:
        """Forwards at most `piece_bytes` per send, with about a millisecond between sends."""
        if piece_bytes < 1:
            raise ValueError(f"piece_bytes must be at least 1, not {piece_bytes}")
        self._max_send_bytes = piece_bytes

    def heal(self) -> None:
        """Clears all active and pending faults. Stalled connections then deliver their buffered bytes."""
        self._run_in_loop(self._clear_faults)

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.refuse()
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._port_reservation.close()

    def _run_in_loop(self, action: Callable[[], None]) -> None:
        async def run_action() -> None:
            action()
            if cancelled_tasks := [task for task in self._connection_tasks if task.cancelling()]:
                await asyncio.wait(cancelled_tasks)

        asyncio.run_coroutine_threadsafe(run_action(), self._loop).result()

    def _schedule_fault(self, fault: _PendingFault) -> None:
        self._run_in_loop(
            fault.inject if fault.remaining_bytes <= 0 else lambda: self._pending_faults.append(fault)
        )

    def _reset_connections(self) -> None:
        self._stall_connections()
        for task in self._connection_tasks:
            task.cancel()

    def _stall_connections(self) -> None:
        for can_forward in self._connection_tasks.values():
            can_forward.clear()

    def _clear_faults(self) -> None:
        self._is_partitioned, self._delay_seconds, self._max_send_bytes = False, 0.0, None
        self._pending_faults.clear()
        for can_forward in self._connection_tasks.values():
            can_forward.set()
        if not self._listener:
            self._listener = socket.create_server((self.host, self.port))
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept_connection, self._listener)

    def _stop_listening(self) -> None:
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _accept_connection(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError, ConnectionError):
            client, server, can_forward = (
                _configure_socket(listener.accept()[0]),
                _configure_socket(socket.socket()),
                asyncio.Event(),
            )
            if not self._is_partitioned:
                can_forward.set()

            def close_sockets(task: asyncio.Task[None]) -> None:
                del self._connection_tasks[task]
                for endpoint in client, server:
                    if task.cancelled() or task.exception():
                        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    endpoint.close()

            task = self._loop.create_task(self._forward_connection(client, server, can_forward))
            task.add_done_callback(close_sockets)
            self._connection_tasks[task] = can_forward

    async def _forward_connection(
        self, client: socket.socket, server: socket.socket, can_forward: asyncio.Event
    ) -> None:
        await can_forward.wait()
        host, _, port = self.target.rpartition(":")
        await self._loop.sock_connect(server, (host, int(port)))
        self.connections += 1
        async with asyncio.TaskGroup() as tasks:
            for source, destination, toward in (
                (client, server, Toward.SERVER),
                (server, client, Toward.CLIENT),
            ):
                read_queue: _ReadQueue = asyncio.Queue(_MAX_READS_IN_FLIGHT)
                tasks.create_task(self._receive_into_queue(source, read_queue))
                tasks.create_task(self._send_from_queue(read_queue, destination, toward, can_forward))

    async def _receive_into_queue(self, source: socket.socket, read_queue: _ReadQueue) -> None:
        """Puts each chunk received from `source` into `read_queue`, with the time at which to forward it.

        EOF is queued as empty bytes and a reset as an `OSError`, after the preceding chunks.
        """
        while True:
            received: bytes | OSError
            try:
                received = await self._loop.sock_recv(source, _READ_BYTES)
            except OSError as error:
                received = error
            await read_queue.put((self._loop.time() + self._delay_seconds, received))
            if not received or isinstance(received, OSError):
                return

    async def _send_from_queue(
        self, read_queue: _ReadQueue, destination: socket.socket, toward: Toward, can_forward: asyncio.Event
    ) -> None:
        while True:
            due_time, received = await read_queue.get()
            await asyncio.sleep(due_time - self._loop.time())
            await can_forward.wait()
            if isinstance(received, OSError):
                raise received
            if not received:
                destination.shutdown(socket.SHUT_WR)
                return
            unsent = memoryview(received)
            while unsent:
                await self._wait_until_writable(destination)
                if can_forward.is_set():
                    unsent = unsent[self._send_chunk(destination, unsent, toward) :]
                if self._max_send_bytes:
                    await asyncio.sleep(_SPLIT_PAUSE_SECONDS)
                await can_forward.wait()

    async def _wait_until_writable(self, destination: socket.socket) -> None:
        ready = asyncio.Event()
        self._loop.add_writer(destination, ready.set)
        try:
            await ready.wait()
        finally:
            self._loop.remove_writer(destination)

    def _send_chunk(self, destination: socket.socket, data: memoryview, toward: Toward) -> int:
        """Sends a prefix of `data` to `destination`, and returns the number of bytes sent.

        Counts those bytes in the direction `toward`, and injects the faults that are due. It does not yield
        to the event loop, so both steps are atomic.
        """
        faults = [
            pending_fault for pending_fault in self._pending_faults if pending_fault.toward in (None, toward)
        ]
        max_bytes = min(
            [self._max_send_bytes or len(data), *(pending_fault.remaining_bytes for pending_fault in faults)]
        )
        try:
            sent_bytes = destination.send(data[:max_bytes])
        except BlockingIOError:
            return 0
        self.forwarded[toward] += sent_bytes
        for fault in faults:
            fault.remaining_bytes -= sent_bytes
            if not fault.remaining_bytes:
                fault.inject()
                self._pending_faults.remove(fault)
        return sent_bytes


def _configure_socket(endpoint: socket.socket) -> socket.socket:
    endpoint.setblocking(False)
    endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return endpoint
