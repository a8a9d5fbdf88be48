"""The MQTT source. The broker stores each message in a persistent session until `commit` acknowledges it."""

from __future__ import annotations

import hashlib
import logging
import math
from array import array
from collections import deque
from typing import Any, NamedTuple

from nes_core.connectors.mqtt import MqttSource
from nes_core.connectors.protocols import Context
from nes_core.errors import Code
from nes_worker.connectors.extras import require_extra
from nes_worker.connectors.mqtt.connection import HANDSHAKE_TIMEOUT_SECONDS, QUOTA_EXCEEDED, MqttConnection
from nes_worker.connectors.mqtt.subscription import Subscription
from nes_worker.connectors.restore import get_saved_position, make_not_restorable_error, make_restore_error

with require_extra("paho-mqtt", "mqtt"):
    from paho.mqtt.client import Client, MQTTMessage
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties
    from paho.mqtt.reasoncodes import ReasonCode

_log = logging.getLogger("nes_worker")

RECEIVE_MAXIMUM = 10_000
"""The maximum number of unacknowledged messages that an MQTT 5 broker may send."""
_QUEUE_CAPACITY_BYTES = 16 << 20
_MAX_BURST_MESSAGE_COUNT, _MAX_BURST_BYTES = 256, 1 << 16
_DEFAULT_WINDOW_SIZE = 20
"""The assumed in-flight window of a broker, in messages: that of Mosquitto under MQTT 3.1.1.

No broker reports its window, so the window counts as full if the broker is idle while half this many messages
are unacknowledged.
"""
_IDLE_TIMEOUT_SECONDS = 0.01
_PACKET_ID_COUNT = 1 << 16
_MESSAGE_OVERHEAD_BYTES = 64


def open_mqtt_source(options: MqttSource, context: Context) -> MqttReader | ConcatenatingReader:
    delimiter = options.implicit_message_delimiter
    if delimiter is None or delimiter == context.input_format.tuple_delimiter:
        return MqttReader(options, context)
    if context.resumption:
        operation = "concatenate MQTT messages, because a redelivered message would corrupt a record"
        raise make_not_restorable_error(
            operation, "publish complete records, and omit IMPLICIT_MESSAGE_DELIMITER"
        )
    return ConcatenatingReader(MqttReader(options, context), delimiter)


def _get_job_client_id(options: MqttSource, context: Context) -> str | None:
    """Returns the client id that is stable across the runs of a query with checkpoints.

    The id is restored from the checkpoint, or else derived from the job id. Returns None without checkpoints,
    or in a first run that has `options.client_id`.
    """
    if saved_position := get_saved_position(context):
        return str(saved_position["client_id"])
    if context.resumption and not options.client_id:
        return f"nes{hashlib.sha256(context.resumption.job.encode()).hexdigest()[:20]}"
    return None


class _PendingAck(NamedTuple):
    message_index: int
    """The zero-based index of the message in the stream."""
    packet_id: int
    digest: int


class _SkippedPayload(bytes):
    """The empty payload of a skipped message, which produces no row but is acknowledged in stream order."""


class MqttReader(MqttConnection):
    error_code = Code.CannotOpenSource
    live = True

    def __init__(self, options: MqttSource, context: Context) -> None:
        super().__init__(
            options, context, persistent=True, fixed_client_id=_get_job_client_id(options, context)
        )
        self._restore_context = context.resumption
        saved_position = get_saved_position(context)
        self._had_session = bool(saved_position and saved_position["subscribed"])
        self._can_request_checkpoint = False
        self._source_options = options
        self._subscription = Subscription(self._client, options)
        self._is_subscribed = False
        self._is_session_reused = not (saved_position and saved_position.get("retained_pending"))
        """Whether an earlier run has received the retained messages of the session's first SUBSCRIBE."""
        self._first_unretained_index = math.inf
        """The index of the first QoS 1 message without the retain flag, or infinity before it arrives.

        The retained messages precede that index.
        """
        self._kept_retained_topics: set[str] = set()
        self._has_logged_qos0 = False
        self._qos0_count = 0
        self._burst: list[bytes] = []
        self._queue: deque[tuple[list[bytes], int]] = deque()
        self._queue_bytes = 0
        self._received_count = self._delivered_count = self._committed_count = 0
        self._pending_acks: deque[_PendingAck] = deque()
        self._expected_redeliveries: dict[int, _PendingAck] = {}
        self._digests_by_packet_id = array("q", [0]) * _PACKET_ID_COUNT
        self._is_session_shared = False
        self._client.on_message, self._client.on_subscribe = self._on_message, self._on_subscribe
        self._thread.start()
        # Waits for the SUBACK, so that a started query misses no message. A failed connection ends the wait.
        self._first_attempt_done.wait(HANDSHAKE_TIMEOUT_SECONDS)
        self._raise_if_failed()

    def read_messages(self, size: int) -> list[bytes]:
        with self._condition:
            self._wait_for_messages()
        if self._queue_bytes < size:
            self._closing.wait(self._source_options.flush_interval_ms / 1000)
        self._raise_if_failed()
        if self._closing.is_set():
            return []
        with self._condition:
            if not self._can_receive():
                self._wake_thread()
            messages, taken_bytes = [], 0
            while self._queue and taken_bytes < size:
                burst, burst_bytes = self._queue.popleft()
                messages += burst
                taken_bytes += burst_bytes
            self._queue_bytes -= taken_bytes
            self._delivered_count += len(messages)
            self._can_request_checkpoint = True
        return messages

    def position(self) -> dict[str, Any]:
        is_retained_pending = (
            not self._is_session_reused and self._delivered_count <= self._first_unretained_index
        )
        return {
            "delivered": self._delivered_count,
            "client_id": self._client_id.name,
            "subscribed": self._is_subscribed or self._had_session,
            "retained_pending": is_retained_pending,
        }

    def commit(self, position: dict[str, Any]) -> None:
        with self._condition:
            self._committed_count, self._can_request_checkpoint = position["delivered"], True
            if self._restore_context:
                self._condition.notify_all()
        self._wake_thread()

    def close(self) -> None:
        self._stop_thread()

    def _wait_for_messages(self) -> None:
        """Blocks until a message is queued or the reader closes.

        Requests a checkpoint if the broker's in-flight window is full, because the broker then sends nothing
        until messages are acknowledged.
        """

        def is_ready() -> bool:
            return bool(self._queue) or self._closing.is_set()

        while not is_ready():
            uncommitted_count = min(self._delivered_count - self._committed_count, len(self._pending_acks))
            if not (
                self._restore_context
                and self._can_request_checkpoint
                and uncommitted_count >= _DEFAULT_WINDOW_SIZE // 2
            ):
                self._condition.wait()
            elif uncommitted_count >= RECEIVE_MAXIMUM or not self._condition.wait_for(
                is_ready, _IDLE_TIMEOUT_SECONDS
            ):
                self._can_request_checkpoint = False
                self._restore_context.request_checkpoint()

    def _can_receive(self) -> bool:
        return self._queue_bytes < _QUEUE_CAPACITY_BYTES

    def _is_reset_by_broker(self) -> bool:
        return self._is_session_shared

    def _make_session_properties(self, *, is_disconnect: bool) -> Properties:
        properties = Properties(PacketTypes.DISCONNECT if is_disconnect else PacketTypes.CONNECT)
        if not is_disconnect:
            properties.ReceiveMaximum = RECEIVE_MAXIMUM
            properties.SessionExpiryInterval = self._source_options.session_expiry_seconds
        elif not (self._source_options.client_id or self._restore_context):
            # No later run can resume the session of a randomly generated client id.
            properties.SessionExpiryInterval = 0
        return properties

    def _handle_connack(self, session_present: bool, properties: Properties) -> None:
        # The broker now redelivers all unacknowledged messages, with their original packet identifiers.
        self._expected_redeliveries.update(
            (pending_ack.packet_id, pending_ack) for pending_ack in self._pending_acks
        )
        self._pending_acks.clear()
        self._is_session_shared = False
        self._subscription.on_connect()
        is_backlog_lost = False
        if not session_present:
            is_backlog_lost = self._had_session and not self._is_subscribed and self._source_options.qos > 0
            if self._is_subscribed:
                _log.warning(
                    "%s has lost the session and its queued messages; enable persistence on the broker",
                    self._broker_name,
                )
            self._had_session = self._is_subscribed = self._is_session_reused = False
            self._first_unretained_index = math.inf
            self._expected_redeliveries.clear()
        elif self._had_session and not self._is_session_reused and not self._is_v5:
            # The queue may still contain retained messages that no checkpoint covers. Another SUBSCRIBE
            # would add indistinguishable copies of them.
            self._is_subscribed = True
            self._first_attempt_done.set()
        if not self._is_subscribed:
            self._subscription.subscribe(properties, is_session_reused=self._is_session_reused)
        if is_backlog_lost:
            # The SUBSCRIBE is still sent, since the next run finds this session and may rely on it.
            change = "has lost the session and its messages; to continue without them, run the query again"
            self._record_error(make_restore_error(self._broker_name, change))

    def _on_subscribe(self, client: Client, _: Any, mid: int, reasons: list[ReasonCode], __: Any) -> None:
        (reason,) = reasons
        if str(reason) == QUOTA_EXCEEDED:
            self._restart_connection(
                f'it rejected the subscription to "{self._source_options.topic}": {reason}'
            )
            return
        if reason.is_failure:
            self._record_error(
                f'{self._broker_name} refused the subscription to "{self._source_options.topic}": {reason}'
            )
        elif reason.value < self._source_options.qos:
            self._record_error(
                f"{self._broker_name} grants only QoS 0, which may lose messages; to accept it, set QOS 0"
            )
        self._subscription.on_suback()
        self._is_subscribed = True
        self._first_attempt_done.set()

    def _on_message(self, client: Client, _: Any, message: MQTTMessage) -> None:
        payload = bytes(message.payload)
        if message.qos:
            digest = hash(payload)
            expected_ack = self._expected_redeliveries.pop(message.mid, None)
            if expected_ack and message.dup and expected_ack.digest == digest:
                self._pending_acks.append(expected_ack)
                return
            self._pending_acks.append(_PendingAck(self._received_count, message.mid, digest))
            is_redelivery = message.dup and self._digests_by_packet_id[message.mid] == digest
            if self._expected_redeliveries and not is_redelivery:
                # Redeliveries precede new messages, so another client has acknowledged the missing ones.
                self._is_session_shared = True
                self._expected_redeliveries.clear()
            self._digests_by_packet_id[message.mid] = digest
            if self._received_count < self._first_unretained_index and not message.retain:
                self._first_unretained_index = self._received_count
        if (message.retain and self._is_resent(message)) or not self._subscription.accept_message(message):
            payload = _SkippedPayload()
        elif message.qos < self._source_options.qos:
            self._qos0_count += 1
        self._received_count += 1
        self._burst.append(payload)

    def _is_resent(self, retained_message: MQTTMessage) -> bool:
        """Returns whether `retained_message` is a duplicate, which each SUBSCRIBE causes under MQTT 3.1.1.

        A restored checkpoint covers the original messages. Without a checkpoint, a retained message that is
        redelivered or precedes the SUBACK indicates that the previous run stopped before it had received all
        originals. The broker may then still queue originals, so the first message of each topic is accepted.
        """
        if self._is_v5 or not self._is_session_reused:
            return False
        topics = self._kept_retained_topics
        has_backlog = topics or retained_message.dup or not self._is_subscribed
        if self._had_session or not has_backlog or retained_message.topic in topics:
            return True
        topics.add(retained_message.topic)
        return False

    def _process_io(self, is_readable: bool) -> None:
        client, pending_acks = self._client, self._pending_acks
        if is_readable:
            self._read_burst()
        while (
            pending_acks and pending_acks[0].message_index < self._committed_count and client.is_connected()
        ):
            client.ack(pending_acks.popleft().packet_id, 1)
        client.loop_write()

    def _report_qos0_messages(self) -> None:
        self._increment_counter("qos0_messages", self._qos0_count)
        self._qos0_count = 0
        if not self._has_logged_qos0:
            self._has_logged_qos0 = True
            _log.warning(
                '%s delivers messages for "%s" at QoS 0, which may be lost; publish them at QoS 1',
                self._broker_name,
                self._source_options.topic,
            )

    def _read_burst(self) -> None:
        burst, size = self._burst, 0
        for count in range(_MAX_BURST_MESSAGE_COUNT):
            self._client.loop_read()
            if len(burst) == count:
                break
            # Counting the overhead of each `bytes` object also bounds a queue of empty messages.
            size += len(burst[-1]) + _MESSAGE_OVERHEAD_BYTES
            if size > _MAX_BURST_BYTES:
                break
        if self._qos0_count:
            self._report_qos0_messages()
        if burst:
            self._connection_state.has_progress = True
            with self._condition:
                self._queue.append((burst, size))
                self._queue_bytes += size
                self._condition.notify_all()
            self._burst = []


class ConcatenatingReader:
    """Reads the messages of `reader` as one byte stream, with `delimiter` after each message.

    A record may span several messages.
    """

    live = True

    def __init__(self, reader: MqttReader, delimiter: bytes) -> None:
        self._reader = reader
        self._delimiter = delimiter
        self._pending_bytes = memoryview(b"")

    def read_into(self, buffer: memoryview) -> int:
        while not self._pending_bytes:
            # A record may be longer than the broker's window, so this cannot wait until it is processed.
            self._reader.commit(self._reader.position())
            if not (messages := self._reader.read_messages(len(buffer))):
                return 0
            payloads = [message for message in messages if not isinstance(message, _SkippedPayload)]
            self._pending_bytes = memoryview(self._delimiter.join([*payloads, b""]))
        count = min(len(buffer), len(self._pending_bytes))
        buffer[:count], self._pending_bytes = self._pending_bytes[:count], self._pending_bytes[count:]
        return count

    def close(self) -> None:
        self._reader.close()
