"""Runs the one consumer of a Kafka source: looks up its offsets, fetches its messages and commits.

confluent-kafka serializes all calls on a consumer, so one thread makes them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import compress, count
from typing import Any

from nes_core.connectors.kafka import KafkaSource
from nes_core.connectors.protocols import Context
from nes_core.errors import Code, NesError
from nes_core.system.backoff import Backoff
from nes_worker.connectors.client_names import ClientNameReservation
from nes_worker.connectors.kafka.client import (
    POLL_TIMEOUT_SECONDS,
    AdminClient,
    KafkaCluster,
    confluent_kafka,
)
from nes_worker.connectors.kafka.commits import GroupCommitter
from nes_worker.connectors.kafka.metadata import (
    MISSING_TOPIC_ERRORS,
    PERMANENT_ERRORS,
    TopicMetadata,
    monitor_topic,
)
from nes_worker.connectors.kafka.offsets import OffsetLookup, OffsetRange, decode_checkpoint
from nes_worker.connectors.kafka.split_buffers import SplitBuffers

FALLBACK_SPLIT_COUNT = 64
"""The split count if no broker responds while the source opens.

Splits that receive no partition end once the partition count is known.
"""
_OPEN_TIMEOUT_SECONDS = 10.0
_FINAL_COMMIT_TIMEOUT_SECONDS = 5.0
_CLOSE_TIMEOUT_SECONDS = 0.5
_MIN_LOOKUP_TIMEOUT_SECONDS, _MAX_LOOKUP_TIMEOUT_SECONDS = 1.0, 8.0
_CALLBACK_POLL_SECONDS = 0.005
"""The poll timeout while waiting for a callback. It is short, because a callback does not end a poll."""
_MAX_BATCH_MESSAGE_COUNT = 10_000

_KafkaError = confluent_kafka.KafkaError
_CONSUMER_CONFIG = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "check.crcs": True,
    "queued.max.messages.kbytes": 16 << 10,
    # The default pauses for a second whenever the queue has been full.
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 100,
    # No group is joined, so this only bounds how long a commit waits for a coordinator.
    "session.timeout.ms": 2000,
    "heartbeat.interval.ms": 500,
}
# The consumer reports the same connection errors, and without delay.
_METADATA_CLIENT_CONFIG = {"allow.auto.create.topics": False, "error_cb": lambda error: None}


class TopicConsumer:
    def __init__(self, options: KafkaSource, context: Context) -> None:
        """Starts the Kafka clients, and blocks until the starting offsets are known.

        Returns earlier if no broker is reachable or after `_OPEN_TIMEOUT_SECONDS`. The first attempt of a
        query with checkpoints requires the offsets, and raises error 4002 after that timeout.
        """
        self.cluster = KafkaCluster(options, context, Code.CannotOpenSource)
        positions = (context.resumption.positions if context.resumption else None) or {}
        self.initial_ranges = decode_checkpoint(options.topic, positions)
        """The starting offsets by partition, or the checkpoint's offsets until the lookup has finished."""
        self.committer: GroupCommitter | None = None
        self._options = options
        self._metadata = TopicMetadata(self.cluster, options.topic, is_expected=bool(positions))
        self._started, self._opened = threading.Event(), threading.Event()
        self._closed, self._stopped = threading.Event(), threading.Event()
        self._paused_partitions: set[int] = set()
        self._cleanup = ExitStack()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._start_clients(context)
                self._wait_until_started(requires_offsets=bool(context.resumption and not positions))
            finally:
                self._create_buffers()  # The consumer thread waits for the buffers, even during shutdown.
            on_failure.pop_all()

    def close(self) -> None:
        """Commits the last offsets and stops the clients."""
        self._cleanup.close()

    def _create_buffers(self) -> None:
        known_count = max(self.initial_ranges, default=-1) + 1
        self.split_count = known_count or self._metadata.partition_count or FALLBACK_SPLIT_COUNT
        self.buffers = SplitBuffers(self.split_count, stop_at_end=self._options.stop_at_end)
        self._opened.set()

    def _start_clients(self, context: Context) -> None:
        options = self._options
        # librdkafka requires a group even if nothing is committed.
        config: dict[str, Any] = {"group.id": "nestream"}
        if options.group_id:
            group = ClientNameReservation((options.bootstrap_servers, options.topic), options.group_id)
            self._cleanup.callback(group.release)
            self.committer = GroupCommitter(self.cluster, options.topic, group.name, context)
            config = {"group.id": group.name, "on_commit": self.committer.handle_result}
        metadata_client = self.cluster.create_client(AdminClient, _METADATA_CLIENT_CONFIG)
        self._consumer = self.cluster.create_client(confluent_kafka.Consumer, _CONSUMER_CONFIG | config)
        _start_thread(self._run_monitor, metadata_client)
        self._cleanup.callback(self._stop_thread, _start_thread(self._run_consumer))

    def _wait_until_started(self, *, requires_offsets: bool) -> None:
        deadline = time.monotonic() + _OPEN_TIMEOUT_SECONDS
        while not self._started.wait(_CALLBACK_POLL_SECONDS):
            self.cluster.raise_if_failed()
            is_unreachable = self.cluster.were_all_brokers_down and not self._metadata.partition_count
            has_timed_out = time.monotonic() >= deadline
            if requires_offsets and has_timed_out:
                raise self.cluster.make_error(
                    "no broker responds, and the first checkpoint requires its offsets"
                )
            if not requires_offsets and (has_timed_out or is_unreachable):
                return

    def _stop_thread(self, thread: threading.Thread) -> None:
        self._closed.set()
        if self.committer and self._started.is_set():
            self._stopped.wait()
        # A request to an unresponsive broker cannot be cancelled, so the thread may end later.
        thread.join(_CLOSE_TIMEOUT_SECONDS)

    @contextmanager
    def _record_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.cluster.record_error(error if isinstance(error, NesError) else str(error))

    def _run_monitor(self, client: Any) -> None:
        with self._record_failure():
            monitor_topic(self._metadata, client, self._closed)

    def _run_consumer(self) -> None:
        with self._record_failure():
            if self._look_up_offsets() and self._commit_initial_offsets():
                self._started.set()
                self._opened.wait()
                self._consume_messages()
        self._opened.wait()
        self.buffers.abort_reads()
        # After a failure, the engine may still acknowledge rows until it closes the source.
        self._closed.wait()
        with self._record_failure():
            self._commit_final_offsets()
        self._stopped.set()
        self._consumer.close()

    def _is_running(self) -> bool:
        self.cluster.raise_if_failed()
        return not self._closed.is_set()

    def _poll_events(self, timeout: float) -> None:
        """Polls the consumer for callbacks and errors until a poll of `timeout` seconds returns no event.

        No partition may be assigned yet.
        """
        while (event := self._consumer.poll(timeout)) is not None:
            self._handle_event(event)

    def _look_up_offsets(self) -> bool:
        """Fetches `initial_ranges` from the brokers, retrying with an exponentially increasing timeout.

        Returns True on success, and False if the source is closed first.
        """
        timeout_backoff = Backoff(_MIN_LOOKUP_TIMEOUT_SECONDS, _MAX_LOOKUP_TIMEOUT_SECONDS)
        saved_ranges = self.initial_ranges
        while self._is_running():
            if partition_count := self._metadata.partition_count:
                lookup = OffsetLookup(
                    self._consumer, self._options, partition_count, timeout_backoff.take_delay()
                )
                try:
                    self.initial_ranges = (
                        lookup.fetch_restored_ranges(saved_ranges, self.cluster.name)
                        if saved_ranges
                        else lookup.fetch_initial_ranges()
                    )
                    return True
                except confluent_kafka.KafkaException as error:
                    if error.args[0].code() in PERMANENT_ERRORS:
                        self.cluster.record_error(error.args[0].str())
            is_retry = partition_count or self.cluster.is_down
            self._poll_events(POLL_TIMEOUT_SECONDS if is_retry else _CALLBACK_POLL_SECONDS)
        return False

    def _commit_initial_offsets(self) -> bool:
        """Commits `initial_ranges`, so that the next run does not apply `START_AT` again.

        Returns False if the source is closed first, and otherwise True.
        """
        if committer := self.committer:
            committer.store_offsets(self.initial_ranges)
            while committer.is_required and not committer.is_up_to_date:
                if not self._is_running():
                    return False
                committer.commit_if_due(self._consumer)
                self._poll_events(_CALLBACK_POLL_SECONDS)
        return True

    def _commit_final_offsets(self) -> None:
        if not (committer := self.committer) or not self._started.is_set() or committer.is_up_to_date:
            return
        committer.commit_offsets(self._consumer)
        deadline = time.monotonic() + _FINAL_COMMIT_TIMEOUT_SECONDS
        while committer.pending_count and time.monotonic() < deadline:
            self._consumer.consume(_MAX_BATCH_MESSAGE_COUNT, _CALLBACK_POLL_SECONDS)
        committer.log_unconfirmed_offsets()

    def _consume_messages(self) -> None:
        self._assign_partitions(self.initial_ranges)
        partition_count = len(self.initial_ranges)
        while self._is_running():
            if not self._options.stop_at_end and (latest := self._metadata.partition_count) > partition_count:
                self._assign_partitions(dict.fromkeys(range(partition_count, latest)))
                partition_count = latest
            if self.committer:
                self.committer.commit_if_due(self._consumer)
            if (paused_partitions := self.buffers.wait_for_demand(POLL_TIMEOUT_SECONDS)) is not None:
                self._set_paused_partitions(paused_partitions)
                self._fetch_messages()

    def _assign_partitions(self, ranges: Mapping[int, OffsetRange | None]) -> None:
        """Starts fetching each partition in `ranges` at its offset, or at its beginning for None."""
        self.buffers.add_partitions(ranges)
        self._consumer.incremental_assign(
            [
                self._create_partition(
                    partition, offset_range.offset if offset_range else confluent_kafka.OFFSET_BEGINNING
                )
                for partition, offset_range in ranges.items()
                if not (
                    offset_range and self._options.stop_at_end and offset_range.offset >= offset_range.end
                )
            ]
        )

    def _set_paused_partitions(self, partitions: set[int]) -> None:
        if added := partitions - self._paused_partitions:
            self._consumer.pause(list(map(self._create_partition, added)))
        if removed := self._paused_partitions - partitions:
            self._consumer.resume(list(map(self._create_partition, removed)))
        self._paused_partitions = partitions

    def _fetch_messages(self) -> None:
        # `consume` waits until it has all the messages requested, so it must not get the long timeout.
        if (first := self._consumer.poll(POLL_TIMEOUT_SECONDS)) is None:
            return
        timeout = 0 if first.error() else self._options.flush_interval_ms / 1000
        messages = [first, *self._consumer.consume(_MAX_BATCH_MESSAGE_COUNT, timeout)]
        self.cluster.is_down = False
        start = 0
        for index in compress(count(), map(confluent_kafka.Message.error, messages)):
            self.buffers.append_messages(messages[start:index])
            self._handle_event(messages[index])
            start = index + 1
        self.buffers.append_messages(messages[start:])

    def _handle_event(self, event: Any) -> None:
        error = event.error()
        if error.code() == _KafkaError._PARTITION_EOF:
            self.buffers.append_eof(event.partition(), event.offset())
        elif error.code() == _KafkaError._AUTO_OFFSET_RESET:
            cause = f"partition {event.partition()} no longer holds offset {event.offset()}"
            self.cluster.record_error(f"{cause}, so messages were deleted unread: {error.str()}")
        elif error.code() == _KafkaError.GROUP_AUTHORIZATION_FAILED and not self.committer:
            pass  # librdkafka looks up the coordinator of the placeholder group, which is never used.
        elif error.code() not in MISSING_TOPIC_ERRORS:  # `TopicMetadata` applies a timeout to those.
            self.cluster.record_error(error.str())

    def _create_partition(self, partition: int, offset: int = confluent_kafka.OFFSET_INVALID) -> Any:
        return confluent_kafka.TopicPartition(self._options.topic, partition, offset)


def _start_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="nes-kafka", daemon=True)
    thread.start()
    return thread
