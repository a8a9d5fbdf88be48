"""The Kafka sink: an idempotent producer that retries for as long as the query runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import pyarrow as pa

from nes_core.connectors.kafka import KafkaSink
from nes_core.connectors.protocols import Context
from nes_core.errors import Code
from nes_core.options import make_option_error
from nes_worker.connectors.kafka.client import POLL_TIMEOUT_SECONDS, KafkaCluster, confluent_kafka
from nes_worker.connectors.kafka.metadata import METADATA_INTERVAL_SECONDS, TopicMetadata
from nes_worker.formats.message_encoder import MessageEncoder
from nes_worker.formats.text_encoder import format_as_text

_log = logging.getLogger("nes_worker")

_CLOSE_TIMEOUT_SECONDS = 1.0
_METADATA_TIMEOUT_SECONDS = 1.0
_PROPAGATION_TIMEOUT_KEY = "topic.metadata.propagation.max.ms"
_PRODUCER_CONFIG: dict[str, Any] = {
    # librdkafka drops all queued messages as soon as one broker reports the topic as missing, except for this
    # long after it first saw the topic. The sink therefore replaces its producer before that period ends.
    # A much larger value overflows librdkafka's 32-bit count of microseconds.
    _PROPAGATION_TIMEOUT_KEY: 2_000_000,
    "enable.idempotence": True,
    "message.timeout.ms": 0,
    "delivery.report.only.error": True,
    "queue.buffering.max.kbytes": 16 << 10,
    "linger.ms": 2,
    # Maps each key to the same partition as the Java client.
    "partitioner": "murmur2_random",
}


@dataclass(frozen=True)
class _EncodedBatch:
    values: list[bytes]
    keys: Iterable[bytes | None]
    nbytes: int


class KafkaWriter:
    def __init__(self, options: KafkaSink, context: Context) -> None:
        self._topic = options.topic
        self._key_field = None
        if key_column := options.key_column:
            names = context.schema.names
            if (name := key_column if key_column in names else key_column.upper()) not in names:
                raise make_option_error(
                    f'KEY_COLUMN "{key_column}" is not one of the columns {", ".join(names)}'
                )
            self._key_field = context.schema[name]
        self._encoder = MessageEncoder(context, options.format, options.rows_per_message)
        self._cluster = cluster = KafkaCluster(options, context, Code.CannotOpenSink)
        self._metadata = TopicMetadata(cluster, options.topic, is_expected=True)
        self._metadata_time = time.monotonic()
        self._create_producer = partial(
            cluster.create_client,
            confluent_kafka.Producer,
            {
                **_PRODUCER_CONFIG,
                "compression.type": options.compression.name.lower(),
                "on_delivery": lambda error, _: cluster.record_error(error.str()) if error else None,
            },
        )
        self._producer, self._producer_start_time = self._create_producer(), time.monotonic()
        self._is_interrupted = False

    def encode(self, batch: pa.RecordBatch) -> _EncodedBatch:
        values, key = self._encoder.encode(batch), self._key_field
        keys = format_as_text(batch.column(key.name), key.type).to_pylist() if key else repeat(None)
        return _EncodedBatch(values, keys, values.nbytes)

    def write(self, encoded: _EncodedBatch) -> None:
        self._replace_old_producer()
        self._check_topic()
        produce, topic = self._producer.produce, self._topic
        try:
            for value, key in zip(encoded.values, encoded.keys, strict=False):
                try:
                    produce(topic, value, key)
                except BufferError:
                    if not self._produce_with_backpressure(value, key):
                        return
        except confluent_kafka.KafkaException as error:
            self._cluster.record_error(error.args[0].str())
        self._producer.poll(0)
        self._cluster.raise_if_failed()

    def flush(self) -> None:
        self._cluster.raise_if_failed()
        while not self._is_interrupted and self._producer.flush(POLL_TIMEOUT_SECONDS):
            self._check_topic()
            self._cluster.raise_if_failed()
        self._cluster.raise_if_failed()

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        if self._producer is None:
            return
        try:
            self.flush()
            if unacknowledged_count := self._producer.flush(_CLOSE_TIMEOUT_SECONDS):
                _log.warning(
                    "stopped before %s had acknowledged the last %d messages",
                    self._cluster.name,
                    unacknowledged_count,
                )
        finally:
            producer, self._producer = self._producer, None
            producer.purge()
            producer.flush(0)

    def _replace_old_producer(self) -> None:
        producer_age_ms = (time.monotonic() - self._producer_start_time) * 1000
        if producer_age_ms >= _PRODUCER_CONFIG[_PROPAGATION_TIMEOUT_KEY] / 2:
            # Flushing first keeps the messages of the two producers in order.
            self.flush()
            if not self._is_interrupted:
                self._producer, self._producer_start_time = self._create_producer(), time.monotonic()

    def _check_topic(self) -> None:
        """Refreshes the topic metadata periodically while messages are unacknowledged."""
        if not len(self._producer):
            self._metadata.reset_timeout()
            self._metadata_time = time.monotonic()
        elif time.monotonic() - self._metadata_time >= METADATA_INTERVAL_SECONDS:
            self._metadata.refresh_topic(self._producer, _METADATA_TIMEOUT_SECONDS)
            self._metadata_time = time.monotonic()

    def _produce_with_backpressure(self, value: bytes, key: bytes | None) -> bool:
        while not self._is_interrupted:
            # Only failed deliveries are reported, so no event signals free queue capacity.
            self._producer.poll(POLL_TIMEOUT_SECONDS / 20)
            self._check_topic()
            self._cluster.raise_if_failed()
            try:
                self._producer.produce(self._topic, value, key)
            except BufferError:
                continue
            return True
        return False
