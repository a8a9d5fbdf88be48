"""Compares the MQTT and Kafka connectors with paho and confluent-kafka at equal delivery guarantees."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from confluent_kafka import Consumer, Producer, TopicPartition
from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from benchmarks.comparison import Comparison, make_sink_timer, time_call, time_source
from benchmarks.run import BenchmarkRun
from nes_systest.brokers import MockKafka, Mosquitto, find_mosquitto, publish_messages
from nes_systest.connectors import batch, lines
from nes_worker.connectors.mqtt.source import RECEIVE_MAXIMUM

_MQTT_MESSAGE_COUNT = 10_000
_KAFKA_MESSAGE_COUNT = 600_000
_PARTITION_COUNT = 4
"""The partitions per topic. Several are needed, because the mock cluster retains 5 MiB for each."""
_BATCH_ROWS = 10_000


def iter_broker_comparisons(bench: BenchmarkRun) -> Iterator[Comparison]:
    if find_mosquitto():
        with Mosquitto(bench.scratch_directory) as broker:
            yield from _iter_mqtt_comparisons(broker, min(bench.row_count, _MQTT_MESSAGE_COUNT))
    else:
        print("Mosquitto is not installed, so MQTT is skipped.", file=sys.stderr)
    with MockKafka() as cluster:
        yield from _iter_kafka_comparisons(cluster, min(bench.row_count, _KAFKA_MESSAGE_COUNT))


def _make_payloads(message_count: int) -> list[bytes]:
    return [line.rstrip() for line in lines(range(message_count))]


def _make_batched_write_timer(
    connector: str, options: dict[str, str], message_count: int
) -> Callable[[], float]:
    batches = [
        batch(range(message_count)[first : first + _BATCH_ROWS])
        for first in range(0, message_count, _BATCH_ROWS)
    ]
    return make_sink_timer(connector, options, batches)


def _iter_mqtt_comparisons(broker: Mosquitto, message_count: int) -> Iterator[Comparison]:
    payloads, session_ids = _make_payloads(message_count), itertools.count()

    def connect_client(name: str, event_count: int, event: str) -> Client:
        """Returns a client that disconnects after `event_count` calls of the callback named `event`."""
        client, event_counter = Client(CallbackAPIVersion.VERSION2, name, protocol=MQTTv5), itertools.count(1)
        setattr(client, event, lambda *_: next(event_counter) == event_count and client.disconnect())
        session = Properties(PacketTypes.CONNECT)
        session.SessionExpiryInterval, session.ReceiveMaximum = 600, RECEIVE_MAXIMUM
        client.connect("127.0.0.1", broker.port, clean_start=False, properties=session)
        return client

    def create_backlog() -> str:
        name = f"reader{next(session_ids)}"
        client = connect_client(name, 1, "on_subscribe")
        client.subscribe(name, 1)
        client.loop_forever()
        publish_messages(broker, name, payloads)
        return name

    def read_with_connector() -> float:
        name = create_backlog()
        options = {"SERVER_URI": broker.address, "TOPIC": name, "CLIENT_ID": name}
        return time_source("MQTT", options, sum(map(len, payloads)))

    def read_with_library() -> float:
        name = create_backlog()
        return time_call(lambda: connect_client(name, message_count, "on_message").loop_forever())

    def write_with_library() -> None:
        client = connect_client("writer", message_count, "on_publish")
        for payload in payloads:
            client.publish("out", payload, 1)
        client.loop_forever()

    yield Comparison("MQTT source", "paho-mqtt", message_count, read_with_connector, read_with_library)
    write_with_connector = _make_batched_write_timer(
        "MQTT", {"SERVER_URI": broker.address, "TOPIC": "out"}, message_count
    )
    yield Comparison(
        "MQTT sink", "paho-mqtt", message_count, write_with_connector, partial(time_call, write_with_library)
    )


def _iter_kafka_comparisons(cluster: MockKafka, message_count: int) -> Iterator[Comparison]:
    payloads = _make_payloads(message_count)
    servers = {"bootstrap.servers": cluster.address, "enable.metrics.push": False}
    for topic in "in", "out":
        cluster.create_topic(topic, _PARTITION_COUNT)

    def write_with_library(topic: str) -> float:
        # As in the sink, delivery reports are requested only for failed messages.
        settings = {"enable.idempotence": True, "compression.type": "lz4", "delivery.report.only.error": True}
        producer = Producer({**servers, **settings})
        start = time.perf_counter()
        _produce_messages(producer, topic, payloads)
        return time.perf_counter() - start

    def read_with_library() -> float:
        start, remaining_count = time.perf_counter(), message_count
        # By default librdkafka pauses for a second whenever its queue has been full.
        fetch_settings = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
        consumer = Consumer({**servers, **fetch_settings, "group.id": "bare", "enable.auto.commit": False})
        consumer.assign([TopicPartition("in", partition, 0) for partition in range(_PARTITION_COUNT)])
        while remaining_count:
            remaining_count -= len(
                [message.value() for message in consumer.consume(min(remaining_count, _BATCH_ROWS), 1)]
            )
        seconds = time.perf_counter() - start
        consumer.close()
        return seconds

    write_with_library("in")
    options = {"BOOTSTRAP_SERVERS": cluster.address, "TOPIC": "in"}
    read_with_connector = partial(time_source, "KAFKA", options, sum(map(len, payloads)))
    yield Comparison("Kafka source", "confluent-kafka", message_count, read_with_connector, read_with_library)
    write_with_connector = _make_batched_write_timer("KAFKA", {**options, "TOPIC": "out"}, message_count)
    yield Comparison(
        "Kafka sink",
        "confluent-kafka",
        message_count,
        write_with_connector,
        partial(write_with_library, "out"),
    )


def _produce_messages(producer: Any, topic: str, payloads: Sequence[bytes]) -> None:
    for payload in payloads:
        while True:
            try:
                producer.produce(topic, payload)
                break
            except BufferError:
                producer.poll(0.005)
    producer.flush()
