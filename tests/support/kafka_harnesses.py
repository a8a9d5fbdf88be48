"""Test harnesses for the Kafka connectors, on the mock cluster or on the broker in NES_TEST_KAFKA."""

import os
import uuid
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from nes_core.connectors.protocols import RestoreContext
from nes_core.connectors.registry import open_connector
from nes_systest.brokers import MockKafka
from nes_systest.connectors import SinkRig, SourceRig, lines
from nes_systest.connectors.drivers import create_context, make_source_options
from nes_systest.fault_proxy import FaultProxy

REAL_BROKER = os.environ.get("NES_TEST_KAFKA")
needs_mock = pytest.mark.skipif(bool(REAL_BROKER), reason="it depends on how the mock cluster is set up")

# Request types of Kafka's protocol.
PRODUCE, FETCH, LIST_OFFSETS, METADATA, OFFSET_COMMIT, FIND_COORDINATOR = 0, 1, 2, 3, 8, 10
_CLIENT_CONFIG = {"enable.metrics.push": False, "reconnect.backoff.max.ms": 100, "log_level": 0}


class KafkaTopic:
    """A temporary Kafka topic with a producer and a consumer, on `REAL_BROKER` or a mock cluster.

    The mock cluster advertises the address of `proxy`, so injected faults also affect this producer and
    consumer.
    """

    def __init__(self, partition_count=3, broker_count=1):
        self.name = f"nes-test-{uuid.uuid4().hex}"
        self._stack = ExitStack()
        self.proxy = None
        if REAL_BROKER:
            self.address = REAL_BROKER
            admin = AdminClient(_CLIENT_CONFIG | {"bootstrap.servers": REAL_BROKER})
            admin.create_topics([NewTopic(self.name, partition_count)])[self.name].result()
            self._stack.callback(lambda: admin.delete_topics([self.name])[self.name].result())
        else:
            self.mock = mock = self._stack.enter_context(MockKafka(broker_count))
            mock.create_topic(self.name, partition_count)
            self.proxy = self._stack.enter_context(FaultProxy(mock.address.split(",")[0]))
            mock.set_advertised_address(self.proxy.host, self.proxy.port)
            self.address = self.proxy.address
        self._config = config = _CLIENT_CONFIG | {"bootstrap.servers": self.address}
        self._create_producer()
        consumer_config = {"group.id": "harness", "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        self._consumer = Consumer(config | consumer_config | {"fetch.error.backoff.ms": 10})
        self._stack.callback(self._consumer.close)
        self._partition_count = partition_count

    def _create_producer(self):
        # The mock cluster deduplicates batches only within a transaction, and serves uncommitted messages.
        deduplication_config = (
            {"enable.idempotence": True} if REAL_BROKER else {"transactional.id": uuid.uuid4().hex}
        )
        self._producer = Producer(
            self._config | deduplication_config | {"linger.ms": 1, "retry.backoff.ms": 10}
        )
        if not REAL_BROKER:
            self._producer.init_transactions(60)
            self._producer.begin_transaction()

    def get_options(self):
        return {"BOOTSTRAP_SERVERS": self.address, "TOPIC": self.name}

    def produce_messages(self, values, partition=None, get_timestamp=lambda value: 0):
        """Produces `values` to `partition`, or round-robin to all partitions if `partition` is None.

        `get_timestamp` maps a value to its message timestamp in ms, where 0 means the current time.
        """
        for index, value in enumerate(values):
            target_partition = index % self._partition_count if partition is None else partition
            self._producer.produce(
                self.name, value, partition=target_partition, timestamp=get_timestamp(value)
            )
        assert not self._producer.flush(60)

    def write_transaction_markers(self):
        self._producer.commit_transaction(60)
        self._producer.begin_transaction()

    def recreate_topic(self, partition_count, group_id=None):
        """Replaces the topic with an empty topic of `partition_count` partitions.

        This simulates adding partitions, which the mock cluster does not support. The committed offsets of
        `group_id`, if given, are preserved.
        """
        committed = self._fetch_committed_partitions(group_id) if group_id else []
        self.mock.delete_topic(self.name)
        self.mock.create_topic(self.name, partition_count)
        if offsets := [partition for partition in committed if partition.offset >= 0]:
            with closing(Consumer(self._config | {"group.id": group_id})) as consumer:
                consumer.commit(offsets=offsets, asynchronous=False)
        self._partition_count = partition_count
        self._create_producer()

    def get_committed_offsets(self, group_id):
        return [partition.offset for partition in self._fetch_committed_partitions(group_id)]

    def _fetch_committed_partitions(self, group_id):
        with closing(Consumer(self._config | {"group.id": group_id})) as consumer:
            return consumer.committed(
                [TopicPartition(self.name, n) for n in range(self._partition_count)], 60
            )

    @contextmanager
    def open_readers(self, checkpoint=None, count=lambda counter, amount: None, **options):
        """Opens a Kafka source on this topic with `options`, and yields the list of its split readers.

        `checkpoint` lists the position to restore for each split. An empty list enables checkpoints without
        restoring, and None disables checkpoints. `count` receives the source's counter increments.
        """
        parsed = make_source_options("Kafka", self.get_options() | options)
        positions = {f"{self.name}[{n}]": position for n, position in enumerate(checkpoint or [])}
        restore_context = None if checkpoint is None else RestoreContext("job", positions or None)
        context = replace(create_context(parsed, restore_context), count=count)
        with ExitStack() as stack:
            yield [
                stack.enter_context(closing(reader)) for reader in open_connector(parsed, context).values()
            ]

    def consume_messages(self, count=10_000, timeout_seconds=0):
        if not self._consumer.assignment():
            self._consumer.assign([TopicPartition(self.name, n, 0) for n in range(self._partition_count)])
        return [
            message for message in self._consumer.consume(count, timeout_seconds) if message.error() is None
        ]

    def close(self):
        self._producer = None
        self._stack.close()


def override_consumer_config(monkeypatch, overrides):
    """Adds `overrides` to the configuration of the consumers that Kafka sources create."""
    monkeypatch.setattr("confluent_kafka.Consumer", lambda config: Consumer(config | overrides))


def read_values(reader, count):
    """Reads from `reader` until at least `count` non-empty messages have arrived, and returns them all."""
    values = []
    while len(values) < count:
        messages = reader.read_messages(1 << 20)
        assert messages, f"the stream ended after {len(values)} of {count} messages"
        values += filter(None, messages)
    return values


def read_remaining_messages(reader):
    """Returns all non-empty messages of `reader`.

    Commits the position after each read, as the engine does when checkpoints are disabled.
    """
    values = []
    while messages := reader.read_messages(1 << 20):
        values += filter(None, messages)
        reader.commit(reader.position())
    return values


class _KafkaHarness:
    connector = "Kafka"
    invalid_options = (
        {"BOOTSTRAP_SERVERS": None},
        {"BOOTSTRAP_SERVERS": "ssl://127.0.0.1"},
        {"BOOTSTRAP_SERVERS": "127.0.0.1:0"},
        {"TOPIC": None},
        {"TOPIC": "^.*"},
        {"SASL_MECHANISM": "GSSAPI"},
        {"USERNAME": "without a password"},
        {"plugin.library.paths": "x.so"},
    )

    def __init__(self):
        self.topic = KafkaTopic()
        self.proxy, self.close = self.topic.proxy, self.topic.close

    def options(self):
        return self.topic.get_options()


class KafkaSourceHarness(_KafkaHarness, SourceRig):
    ends = False

    def send(self, numbers):
        self.topic.produce_messages(lines(numbers))


class BoundedKafkaSourceHarness(KafkaSourceHarness):
    ends, live = True, False

    def options(self):
        return {**super().options(), "STOP_AT_END": True}


class KafkaSinkHarness(_KafkaHarness, SinkRig):
    may_repeat = True

    def received(self):
        return [b"\n".join(message.value() for message in self.topic.consume_messages())]
