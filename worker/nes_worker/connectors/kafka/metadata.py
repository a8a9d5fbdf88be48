"""Reads a topic's partition count from cluster metadata, and detects that the topic no longer exists."""

from __future__ import annotations

import threading
import time
from typing import Any

from nes_core.system.backoff import RETRY_INTERVAL_SECONDS
from nes_worker.connectors.kafka.client import KafkaCluster, confluent_kafka

METADATA_INTERVAL_SECONDS = 2.0
MISSING_TOPIC_TIMEOUT_SECONDS = 30.0
"""The time for which a topic may be missing before the query fails.

A restarting broker reports topics as missing until it has loaded the cluster's metadata.
"""
_REQUEST_TIMEOUT_SECONDS = 10.0

_KafkaError = confluent_kafka.KafkaError
MISSING_TOPIC_ERRORS = {
    _KafkaError.UNKNOWN_TOPIC_OR_PART,
    _KafkaError.UNKNOWN_TOPIC_ID,
    _KafkaError._UNKNOWN_TOPIC,
    _KafkaError._UNKNOWN_PARTITION,
}
PERMANENT_ERRORS = {
    _KafkaError.TOPIC_EXCEPTION,
    _KafkaError.TOPIC_AUTHORIZATION_FAILED,
    _KafkaError.GROUP_AUTHORIZATION_FAILED,
}


class TopicMetadata:
    """Tracks the partition count of `topic`.

    Records an error on `cluster` if the topic is inaccessible or remains missing.
    """

    def __init__(self, cluster: KafkaCluster, topic: str, *, is_expected: bool) -> None:
        """Creates the tracker without sending a request.

        If `is_expected` is false, a missing `topic` is an immediate error until a response has listed it.
        Otherwise it is an error after `MISSING_TOPIC_TIMEOUT_SECONDS`.
        """
        self.partition_count = 0
        """The number of partitions in the latest response that listed the topic. Initially 0."""
        self._cluster = cluster
        self._topic = topic
        self._is_expected = is_expected
        self._missing_since: float | None = None

    def refresh_topic(self, client: Any, timeout: float) -> None:
        try:
            topic = client.list_topics(self._topic, timeout).topics[self._topic]
        except confluent_kafka.KafkaException:
            # An outage does not count towards the timeout: the broker may be about to restart.
            self.reset_timeout()
            return
        if topic.error is not None:
            if topic.error.code() in MISSING_TOPIC_ERRORS:
                self._record_missing_topic(topic.error.str())
            elif topic.error.code() in PERMANENT_ERRORS:
                self._cluster.record_error(topic.error.str())
        elif (count := len(topic.partitions)) < self.partition_count:
            self._record_missing_topic(f"it has {count} partitions, expected at least {self.partition_count}")
        else:
            self.partition_count, self._is_expected = count, True
            self.reset_timeout()

    def reset_timeout(self) -> None:
        self._missing_since = None

    def _record_missing_topic(self, cause: str) -> None:
        now = time.monotonic()
        self._missing_since = self._missing_since or now
        if not self._is_expected:
            self._cluster.record_error(cause)
        elif now - self._missing_since >= MISSING_TOPIC_TIMEOUT_SECONDS:
            self._cluster.record_error(f"{cause}, for {MISSING_TOPIC_TIMEOUT_SECONDS:g} s")


def monitor_topic(metadata: TopicMetadata, client: Any, closed: threading.Event) -> None:
    """Refreshes `metadata` periodically through `client` until `closed` is set.

    `client` must not be the consumer: confluent-kafka serializes calls on a consumer, so a request to an
    unresponsive broker would block fetches from all other brokers.
    """
    while not closed.is_set():
        metadata.refresh_topic(client, _REQUEST_TIMEOUT_SECONDS)
        client.poll(0)
        closed.wait(METADATA_INTERVAL_SECONDS if metadata.partition_count else RETRY_INTERVAL_SECONDS)
