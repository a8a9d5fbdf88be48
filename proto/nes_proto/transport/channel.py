"""The channel protocol, independent of the transport that carries it.

An `OutputChannel` assigns each message a sequence number and buffers it until the `InputChannel`
acknowledges it. The receiver acknowledges a message when it is consumed, and the sender's buffer is bounded
in bytes, so a slow consumer applies backpressure. After the end-of-stream message nothing more can
accumulate, so the receiver then acknowledges all frames at once.

A transport delivers packets in order, over a sequence of connections. It may lose any suffix of a
connection, and an old connection may overlap a new one. On each new connection the sender retransmits from
the last acknowledged sequence number, and the receiver drops duplicates.

Only a message ends the stream; a lost connection does not. An endpoint fails if it receives no packet, not
even a heartbeat, within its heartbeat timeout. A closed receiver reports that in its acknowledgements.
A sender that is closed early sends nothing, because its query is being stopped anyway.
"""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from nes_core.errors import Code, NesError
from nes_core.watermarks import NO_WATERMARK
from nes_proto.transport.messages import Ack, ChannelMessage, Frame, Heartbeat, Packet

_FRAME_OVERHEAD_BYTES = 512
"""The size that is added to each frame, so that the number of buffered messages without rows is bounded."""


def _ignore_event() -> None:
    pass


class ChannelEndpoint(ABC):
    """The interface that a transport uses on both endpoints of a channel."""

    def __init__(self, description: str, heartbeat_timeout: float) -> None:
        """Creates an unconnected endpoint with a `heartbeat_timeout` in seconds.

        `description` names the channel in errors, as in "the channel to sink-node:8080".
        """
        self.heartbeat_timeout = heartbeat_timeout
        """The seconds without any packet after which a blocked `send` or `receive` fails."""
        self._description = description
        self._last_transport_error = ""
        self._on_packet_ready: Callable[[], None] = _ignore_event
        self._condition = threading.Condition()
        self._connection_id = 0
        self._last_packet_time: float | None = None
        self._error: NesError | None = None
        self._is_closed = False

    def connect(self, on_packet_ready: Callable[[], None] = _ignore_event) -> int:
        """Replaces the current connection, and returns the id of the new connection.

        `on_packet_ready` is called, without the lock held, when `take_packet` has a new result, and when the
        new connection is itself replaced.
        """
        with self._condition:
            connection_id = self._connection_id = self._connection_id + 1
            notify_replaced, self._on_packet_ready = self._on_packet_ready, on_packet_ready
            self._reset_transmission()
        notify_replaced()
        return connection_id

    def disconnect(self, connection_id: int) -> None:
        """Ends the connection `connection_id`, unless it has been replaced already."""
        with self._condition:
            if connection_id == self._connection_id:
                self._on_packet_ready = _ignore_event
                self.connect()

    def disable_heartbeat_timeout(self) -> None:
        """Sets `heartbeat_timeout` to infinity, for a transport that cannot fail and sends no heartbeats."""
        self.heartbeat_timeout = math.inf

    def take_packet(self, connection_id: int) -> Packet | None:
        """Returns the next packet to send on `connection_id`, or a `Heartbeat` if no packet is pending.

        Returns None if that connection has been replaced.
        """
        with self._condition:
            if connection_id != self._connection_id:
                return None
            return self._take_pending_packet() if self._has_pending_packet() else Heartbeat()

    def handle_packet(self, packet: Packet) -> None:
        with self._condition:
            self._last_packet_time = time.monotonic()
            if not isinstance(packet, Heartbeat):
                self._apply_packet(packet)
                self._condition.notify_all()
        if isinstance(packet, Frame) and packet.message.is_end:
            self._on_packet_ready()

    def record_transport_error(self, error_message: str) -> None:
        """Stores `error_message`, the cause of a lost connection, for a later heartbeat timeout error."""
        self._last_transport_error = error_message

    def fail_permanently(self, cause: NesError) -> None:
        self._set_error(f"{self._description} failed: {cause.message}")

    def _wait_until(self, predicate: Callable[[], object]) -> None:
        """Blocks until `predicate()` is true or this endpoint is closed. The caller must hold the lock.

        Raises error 2303 if the channel fails or the heartbeat timeout expires.
        """
        while not (self._is_closed or predicate()):
            if self._error:
                raise self._error
            self._last_packet_time = self._last_packet_time or time.monotonic()
            remaining_seconds = self._last_packet_time + self.heartbeat_timeout - time.monotonic()
            if remaining_seconds > 0:
                self._condition.wait(None if remaining_seconds == math.inf else remaining_seconds)
            else:
                cause = f": {self._last_transport_error}" if self._last_transport_error else ""
                self._set_error(
                    f"{self._description} timed out after {self.heartbeat_timeout:g} s without a heartbeat "
                    f"(worker.network.patience_ms){cause}"
                )

    def _set_protocol_error(self, expected: str, received: object) -> None:
        self._set_error(f"protocol error on {self._description}: expected {expected}, received {received}")

    def _set_error(self, error_message: str) -> None:
        with self._condition:
            self._error = self._error or NesError(Code.DistributedFailure, error_message)
            self._condition.notify_all()

    @abstractmethod
    def _reset_transmission(self) -> None:
        """Marks every packet that the previous connection may have lost as pending again."""

    @abstractmethod
    def _has_pending_packet(self) -> bool: ...

    @abstractmethod
    def _take_pending_packet(self) -> Packet: ...

    @abstractmethod
    def _apply_packet(self, packet: Frame | Ack) -> None: ...


class OutputChannel(ChannelEndpoint):
    """The sending endpoint of a channel. All of its batches must have the same Arrow schema."""

    def __init__(self, description: str, heartbeat_timeout: float, capacity_bytes: int) -> None:
        """Creates a sender that buffers up to `capacity_bytes` of unacknowledged frames.

        A single frame may exceed that limit. `description` and `heartbeat_timeout` are as in
        `ChannelEndpoint`.
        """
        super().__init__(description, heartbeat_timeout)
        self.idle_watermark = NO_WATERMARK
        """The greatest idle watermark that the receiver has set."""
        self._on_idle_watermark: Callable[[], None] = _ignore_event
        self._capacity_bytes = capacity_bytes
        self._unacknowledged_frames: dict[int, tuple[Frame, int]] = {}
        """Each frame and its size in bytes, by sequence number."""
        self._unacknowledged_bytes = 0
        # Sequence numbers, with _last_acknowledged <= _last_transmitted <= _last_assigned.
        self._last_acknowledged = self._last_transmitted = self._last_assigned = 0

    def subscribe_to_idle_watermark(self, listener: Callable[[], None]) -> None:
        """Registers `listener`, which must not block, to be called whenever `idle_watermark` increases."""
        self._on_idle_watermark = listener

    def send(self, message: ChannelMessage) -> bool:
        """Waits for credit and queues `message`. If `message.is_end`, also waits for its acknowledgement.

        Returns True on success, and False if either endpoint has been closed. Raises error 2303 if the
        channel has failed.
        """
        frame_bytes = _FRAME_OVERHEAD_BYTES + (0 if message.batch is None else message.batch.nbytes)
        max_buffered_bytes = max(self._capacity_bytes - frame_bytes, 0)
        with self._condition:
            self._wait_until(lambda: not self._error and self._unacknowledged_bytes <= max_buffered_bytes)
            if self._is_closed:
                return False
            sequence = self._last_assigned = self._last_assigned + 1
            self._unacknowledged_frames[sequence] = Frame(sequence, message), frame_bytes
            self._unacknowledged_bytes += frame_bytes
        self._on_packet_ready()
        if not message.is_end:
            return True
        with self._condition:
            self._wait_until(lambda: self._last_acknowledged == self._last_assigned)
            return self._last_acknowledged == self._last_assigned

    def close(self) -> None:
        """Discards unacknowledged frames and unblocks `send`, without sending an end of stream.

        Thread-safe and idempotent.
        """
        with self._condition:
            self._is_closed = True
            self._unacknowledged_frames.clear()
            self._condition.notify_all()

    def _reset_transmission(self) -> None:
        self._last_transmitted = self._last_acknowledged

    def _has_pending_packet(self) -> bool:
        return self._last_transmitted + 1 in self._unacknowledged_frames

    def _take_pending_packet(self) -> Packet:
        self._last_transmitted += 1
        return self._unacknowledged_frames[self._last_transmitted][0]

    def _apply_packet(self, packet: Frame | Ack) -> None:
        if not isinstance(packet, Ack):
            self._set_protocol_error("an acknowledgement", "a frame")
        elif packet.sequence > self._last_assigned:
            self._set_protocol_error(f"a sequence number of at most {self._last_assigned}", packet.sequence)
        elif not self._is_closed:
            while self._last_acknowledged < packet.sequence:
                self._last_acknowledged += 1
                self._unacknowledged_bytes -= self._unacknowledged_frames.pop(self._last_acknowledged)[1]
            self._last_transmitted = max(self._last_transmitted, self._last_acknowledged)
            if packet.idle_watermark > self.idle_watermark:
                self.idle_watermark = packet.idle_watermark
                self._on_idle_watermark()
            if packet.is_closed:
                self.close()


class InputChannel(ChannelEndpoint):
    """The receiving endpoint of a channel. Messages that arrived before a failure are still delivered."""

    def __init__(self, description: str, heartbeat_timeout: float) -> None:
        super().__init__(description, heartbeat_timeout)
        self._messages: deque[ChannelMessage] = deque()
        self._last_received = 0
        self._has_ended = False
        self._idle_watermark = NO_WATERMARK
        self._last_ack: Ack | None = None

    def receive(self) -> ChannelMessage | None:
        """Blocks for the next message and returns it. Returns None after the end of the stream or `close`.

        Raises error 2303 if the channel has failed.
        """
        with self._condition:
            self._wait_until(lambda: self._messages or self._has_ended)
            if not self._messages:
                return None
            message = self._messages.popleft()
        self._on_packet_ready()
        return message

    def set_idle_watermark(self, watermark: int) -> None:
        """Requests that the sender's idle sources advance to `watermark`. Thread-safe."""
        with self._condition:
            self._idle_watermark = max(self._idle_watermark, watermark)
        self._on_packet_ready()

    def close(self) -> None:
        """Discards the buffered messages and signals the sender to stop. Thread-safe and idempotent."""
        with self._condition:
            self._is_closed = True
            self._messages.clear()
            self._condition.notify_all()
        self._on_packet_ready()

    def abort(self) -> None:
        """Ignores all further frames: `receive` returns the buffered messages, and then None."""
        with self._condition:
            self._has_ended = True
            self._condition.notify_all()

    def _build_ack(self) -> Ack:
        unconsumed_count = 0 if self._has_ended else len(self._messages)
        return Ack(self._last_received - unconsumed_count, self._is_closed, self._idle_watermark)

    def _reset_transmission(self) -> None:
        self._last_ack = None

    def _has_pending_packet(self) -> bool:
        return self._build_ack() != self._last_ack

    def _take_pending_packet(self) -> Packet:
        self._last_ack = self._build_ack()
        return self._last_ack

    def _apply_packet(self, packet: Frame | Ack) -> None:
        if self._is_closed or self._has_ended:
            return
        if not isinstance(packet, Frame):
            self._set_protocol_error("a frame", "an acknowledgement")
        elif packet.sequence > self._last_received + 1:
            self._set_protocol_error(f"sequence number {self._last_received + 1}", packet.sequence)
        elif not self._is_duplicate(packet):
            self._last_received = packet.sequence
            self._has_ended = packet.message.is_end
            self._messages.append(packet.message)

    def _is_duplicate(self, frame: Frame) -> bool:
        return frame.sequence <= self._last_received
