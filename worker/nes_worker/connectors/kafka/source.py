"""The Kafka source: one split per partition, all served by one consumer.

Partitions are assigned manually and never rebalanced within a group, so every source reads the whole topic.
"""

from __future__ import annotations

from typing import Any

from nes_core.connectors.kafka import KafkaSource
from nes_core.connectors.protocols import Context
from nes_worker.connectors.kafka.consumer import TopicConsumer
from nes_worker.connectors.kafka.offsets import decode_position, encode_position, format_split_name


def open_kafka_source(options: KafkaSource, context: Context) -> dict[str, PartitionReader]:
    consumer = TopicConsumer(options, context)
    return {
        format_split_name(options.topic, index): PartitionReader(consumer, index)
        for index in range(consumer.split_count)
    }


class PartitionReader:
    live = True

    def __init__(self, consumer: TopicConsumer, split_index: int) -> None:
        self._consumer = consumer
        self._split_index = split_index

    def read_messages(self, size: int) -> list[bytes]:
        values = self._consumer.buffers.read_messages(self._split_index, size)
        if not values:
            self._consumer.cluster.raise_if_failed()
        return values

    def position(self) -> list[Any] | None:
        index, initial_ranges = self._split_index, self._consumer.initial_ranges
        if ranges := self._consumer.buffers.get_ranges(index):
            return encode_position(index, ranges)
        return encode_position(index, {index: initial_ranges[index]}) if index in initial_ranges else None

    def commit(self, position: list[Any] | None) -> None:
        if committer := self._consumer.committer:
            committer.store_offsets(decode_position(self._split_index, position))

    def close(self) -> None:
        """Closes this split, and also the shared consumer if no other split remains open."""
        if self._consumer.buffers.close_split(self._split_index):
            self._consumer.close()
