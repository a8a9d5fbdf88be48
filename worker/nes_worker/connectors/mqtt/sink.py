"""The MQTT sink. paho buffers each message until it is acknowledged, and resends it after a reconnect."""

from __future__ import annotations

import logging
import time
from collections import deque
from typing import Any

import pyarrow as pa

from nes_core.connectors.mqtt import MqttSink
from nes_core.connectors.protocols import Context
from nes_core.errors import Code
from nes_worker.connectors.extras import require_extra
from nes_worker.connectors.mqtt.connection import QUOTA_EXCEEDED, MqttConnection, create_backoff
from nes_worker.formats.message_encoder import MessageEncoder

with require_extra("paho-mqtt", "mqtt"):
    from paho.mqtt.client import Client
    from paho.mqtt.properties import Properties
    from paho.mqtt.reasoncodes import ReasonCode

_log = logging.getLogger("nes_worker")

_DEFAULT_WINDOW_SIZE, _MAX_WINDOW_SIZE = 20, 1000
_MAX_PACKET_BYTES = 268_435_455
_QUEUE_LOW_WATER_MARK = 100
_CLOSE_TIMEOUT_SECONDS = 1.0


class MqttWriter(MqttConnection):
    error_code = Code.CannotOpenSink

    def __init__(self, options: MqttSink, context: Context) -> None:
        self._encoder = MessageEncoder(context, options.format, options.rows_per_message)
        super().__init__(options, context, persistent=False)
        self._sink_options = options
        self._queue: deque[bytes] = deque()
        self._written_count = self._sent_count = self._acknowledged_count = 0
        self._window_size = self._max_window_size = _DEFAULT_WINDOW_SIZE
        self._inflight_payloads: dict[int, bytes] = {}
        self._has_puback = False
        self._rejected_payloads: list[bytes] = []
        self._retry_backoff = create_backoff()
        self._retry_time = 0.0
        self._has_logged_rejection = False
        self._max_payload_bytes = _MAX_PACKET_BYTES
        self._is_interrupted = self._is_closed = False
        # This class enforces the in-flight window, because paho ignores the broker's Receive Maximum.
        self._client.max_inflight_messages_set(0)
        self._client.on_publish = self._on_publish
        self._thread.start()

    def encode(self, batch: pa.RecordBatch) -> list[bytes]:
        return self._encoder.encode(batch)

    def write(self, encoded: list[bytes]) -> None:
        with self._condition:
            self._condition.wait_for(lambda: len(self._queue) < _QUEUE_LOW_WATER_MARK or self._is_stopping())
            self._raise_if_failed()
            self._written_count += len(encoded)
            self._queue.extend(encoded)
        self._wake_thread()

    def flush(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._is_fully_acknowledged() or self._is_stopping())
        self._raise_if_failed()

    def interrupt(self) -> None:
        with self._condition:
            self._is_interrupted = True
            self._condition.notify_all()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self.flush()
            with self._condition:
                self._condition.wait_for(self._is_fully_acknowledged, _CLOSE_TIMEOUT_SECONDS)
        finally:
            self._stop_thread()
        if unacknowledged_count := self._written_count - self._acknowledged_count:
            _log.warning(
                "stopped before %s had acknowledged the last %d messages",
                self._broker_name,
                unacknowledged_count,
            )

    def _is_fully_acknowledged(self) -> bool:
        return self._acknowledged_count == self._written_count

    def _is_stopping(self) -> bool:
        return self._is_interrupted or self._closing.is_set()

    def _handle_connack(self, session_present: bool, properties: Properties) -> None:
        receive_maximum = getattr(properties, "ReceiveMaximum", _DEFAULT_WINDOW_SIZE)
        self._window_size = self._max_window_size = min(receive_maximum, _MAX_WINDOW_SIZE)
        self._has_puback = self._has_logged_rejection = False
        overhead = len(self._sink_options.topic.encode()) + 10
        self._max_payload_bytes = getattr(properties, "MaximumPacketSize", _MAX_PACKET_BYTES) - overhead
        if not self._sink_options.qos:
            self._acknowledged_count = self._sent_count

    def _is_reset_by_broker(self) -> bool:
        # An oversized message is resent first on each connection, and is never acknowledged.
        return bool(self._inflight_payloads) and not self._has_puback

    def _get_poll_timeout(self) -> float:
        timeout = super()._get_poll_timeout()
        if self._is_retry_scheduled():
            return min(timeout, max(0, self._retry_time - time.monotonic()))
        return timeout

    def _is_retry_scheduled(self) -> bool:
        """Returns whether rejected messages await a retry and no message is in flight.

        A retry starts only after all PUBACKs have arrived, to preserve the message order.
        """
        return bool(self._rejected_payloads) and not self._inflight_payloads

    def _process_io(self, is_readable: bool) -> None:
        client, options, queue = self._client, self._sink_options, self._queue
        if is_readable:
            client.loop_read()
        client.loop_write()
        if self._is_retry_scheduled() and time.monotonic() >= self._retry_time:
            queue.extendleft(reversed(self._rejected_payloads))
            self._rejected_payloads.clear()
        while queue and self._sent_count - self._acknowledged_count < self._window_size and self._can_send():
            payload = queue.popleft()
            if len(payload) > self._max_payload_bytes:
                limit = f"{self._broker_name} accepts at most {self._max_payload_bytes:,}"
                self._record_error(f"a message has {len(payload):,} bytes, and {limit}")
                return
            self._sent_count += 1
            packet_id = client.publish(options.topic, payload, options.qos, options.retain).mid
            if options.qos:
                self._inflight_payloads[packet_id] = payload
        if len(queue) < _QUEUE_LOW_WATER_MARK:
            with self._condition:
                self._condition.notify_all()

    def _can_send(self) -> bool:
        return self._client.is_connected() and not self._closing.is_set() and not self._rejected_payloads

    def _on_publish(self, client: Client, _: Any, mid: int, reason: ReasonCode, __: Properties) -> None:
        payload = self._inflight_payloads.pop(mid, b"")
        self._has_puback = True
        if not reason.is_failure:
            self._acknowledged_count += 1
            self._connection_state.has_progress = True
            if self._window_size < self._max_window_size:
                self._window_size += 1
            self._retry_backoff.reset()
        elif str(reason) == QUOTA_EXCEEDED:
            self._schedule_retry(payload)
        else:
            self._record_error(
                f'{self._broker_name} refused a message for "{self._sink_options.topic}": {reason}'
            )

    def _schedule_retry(self, payload: bytes) -> None:
        """Queues the rejected `payload` for resending after the backoff.

        Reduces the in-flight window to 1. Each accepted message then increases the window by 1.
        """
        if not self._rejected_payloads:
            self._retry_time = time.monotonic() + self._retry_backoff.take_delay()
        self._rejected_payloads.append(payload)
        self._sent_count -= 1
        self._window_size = 1
        if not self._has_logged_rejection:
            self._has_logged_rejection = True
            _log.warning(
                '%s rejected a message for "%s": %s; retrying',
                self._broker_name,
                self._sink_options.topic,
                QUOTA_EXCEEDED,
            )
