"""Commits a source's offsets to its consumer group, and reports commits that fail."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from nes_core.connectors.protocols import Context
from nes_worker.connectors.kafka.client import KafkaCluster, confluent_kafka
from nes_worker.connectors.kafka.metadata import MISSING_TOPIC_ERRORS
from nes_worker.connectors.kafka.offsets import COMMIT_METADATA, OffsetRange

_COMMIT_INTERVAL_SECONDS = 1.0
_RECOMMIT_INTERVAL_SECONDS = 5.0
"""The commit interval of unchanged offsets, which a broker would expire for a group without members."""

_log = logging.getLogger("nes_worker")
_KafkaError = confluent_kafka.KafkaError
_TRANSIENT_BROKER_ERRORS = MISSING_TOPIC_ERRORS | {
    _KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    _KafkaError.COORDINATOR_NOT_AVAILABLE,
    _KafkaError.NETWORK_EXCEPTION,
    _KafkaError.NOT_COORDINATOR,
    _KafkaError.REQUEST_TIMED_OUT,
}


class GroupCommitter:
    """Commits the offsets of `topic` to the consumer group `group_id`.

    `store_offsets` is thread-safe. Only the consumer thread may call the other methods.
    """

    def __init__(self, cluster: KafkaCluster, topic: str, group_id: str, context: Context) -> None:
        self.is_required = context.resumption is None
        """Whether commits must succeed. Without checkpoints, only commits record the read position."""
        self.pending_count = 0
        self._cluster = cluster
        self._topic = topic
        self._group_id = group_id
        self._increment_counter = context.count
        self._stored_offsets: dict[int, int] = {}
        self._confirmed_offsets: dict[int, int] = {}
        self._commit_time = -math.inf
        self._is_failing = False

    @property
    def is_up_to_date(self) -> bool:
        return self._stored_offsets == self._confirmed_offsets

    def store_offsets(self, ranges: Mapping[int, OffsetRange]) -> None:
        self._stored_offsets.update(
            {partition: offset_range.offset for partition, offset_range in ranges.items()}
        )

    def commit_if_due(self, consumer: Any) -> None:
        elapsed = time.monotonic() - self._commit_time
        if elapsed >= _RECOMMIT_INTERVAL_SECONDS or (
            elapsed >= _COMMIT_INTERVAL_SECONDS and not self.is_up_to_date
        ):
            self.commit_offsets(consumer)

    def commit_offsets(self, consumer: Any) -> None:
        """Commits the stored offsets asynchronously. A later poll of `consumer` calls `handle_result`."""
        partitions = [
            confluent_kafka.TopicPartition(self._topic, partition, offset, COMMIT_METADATA)
            for partition, offset in self._stored_offsets.copy().items()
        ]
        consumer.commit(offsets=partitions, asynchronous=True)
        self.pending_count += 1
        self._commit_time = time.monotonic()

    def handle_result(self, error: Any, partitions: list[Any]) -> None:
        self.pending_count -= 1
        error = error or next((result.error for result in partitions if result.error), None)
        if error is None:
            self._confirmed_offsets = {result.partition: result.offset for result in partitions}
            self._is_failing = False
            return
        self._increment_counter("failed_commits", 1)
        message = f'cannot commit offsets for GROUP_ID "{self._group_id}": {error.str()}'
        if not self._is_failing:
            self._is_failing = True
            _log.warning("%s: %s", self._cluster.name, message)
        # librdkafka's own errors, such as timeouts, have negative codes.
        if self.is_required and error.code() > 0 and error.code() not in _TRANSIENT_BROKER_ERRORS:
            self._cluster.record_error(
                f"{message}; check the group's ACL, and that the group has no active members"
            )

    def log_unconfirmed_offsets(self) -> None:
        if not self.is_up_to_date:
            message = 'stopped reading %s before its last offsets were committed for GROUP_ID "%s"'
            _log.warning(message, self._cluster.name, self._group_id)
