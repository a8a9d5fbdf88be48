"""Passes messages from the consumer thread to the split readers, with backpressure per partition.

The engine fixes the number of splits when the source opens. Partition `p` belongs to split `p % split_count`,
so it shares a split only if it was unknown at that time.

Pausing a partition discards the messages that librdkafka has prefetched for it. So when a buffer is full, the
consumer first stops polling, and pauses that partition only once a split waits for messages. A waiting split
therefore never depends on one that the engine does not read.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from nes_worker.connectors.kafka.client import confluent_kafka
from nes_worker.connectors.kafka.offsets import OffsetRange
from nes_worker.connectors.kafka.partition_buffer import PartitionBuffer, pop_oldest_messages

_TOPIC_CAPACITY_BYTES = 128 << 20
_MIN_PARTITION_CAPACITY_BYTES = 1 << 20
_MAX_PARTITION_CAPACITY_BYTES = 16 << 20
_Message: Any = confluent_kafka.Message


class SplitBuffers:
    def __init__(self, split_count: int, *, stop_at_end: bool) -> None:
        self._stop_at_end = stop_at_end
        self._lock = threading.Lock()
        self._demand = threading.Condition(self._lock)
        self._readable = [threading.Condition(self._lock) for _ in range(split_count)]
        self._splits: list[list[PartitionBuffer]] = [[] for _ in range(split_count)]
        self._partitions: dict[int, PartitionBuffer] = {}
        self._active_split_count = 0
        self._capacity_bytes = _MAX_PARTITION_CAPACITY_BYTES
        self._full_partitions: set[int] = set()
        self._paused_partitions: set[int] = set()
        self._waiting_splits: set[int] = set()
        self._open_splits = set(range(split_count))
        self._is_aborted = False

    def add_partitions(self, ranges: Mapping[int, OffsetRange | None]) -> None:
        """Creates a buffer for each partition of `ranges`. A range of None starts at the first offset."""
        with self._lock:
            # Splits that get no partition in the first call end, so no later partition is assigned to them.
            self._active_split_count = self._active_split_count or min(len(self._splits), len(ranges))
            for partition, offset_range in ranges.items():
                offset, end = offset_range or (None, 0)
                buffer = PartitionBuffer(partition, offset, end, stop_at_end=self._stop_at_end)
                self._partitions[partition] = buffer
                split_buffers = self._splits[partition % self._active_split_count]
                split_buffers.append(buffer)
                if len(split_buffers) > 1:
                    for shared_buffer in split_buffers:
                        shared_buffer.enable_timestamps()
            capacity = max(_TOPIC_CAPACITY_BYTES // len(self._partitions), _MIN_PARTITION_CAPACITY_BYTES)
            self._capacity_bytes = min(capacity, _MAX_PARTITION_CAPACITY_BYTES)
            self._notify_all_splits()

    def append_messages(self, messages: Iterable[Any]) -> None:
        with self._lock:
            for partition, group in groupby(messages, _Message.partition):
                buffer = self._partitions[partition]
                buffer.append_messages(list(group))
                self._handle_append(buffer)

    def append_eof(self, partition: int, offset: int) -> None:
        with self._lock:
            buffer = self._partitions[partition]
            buffer.append_eof(offset)
            self._handle_append(buffer)

    def wait_for_demand(self, timeout: float) -> set[int] | None:
        """Waits up to `timeout` seconds until a split is waiting for messages or no buffer is full.

        Returns the partitions to pause for the next poll, or None on timeout, in which case the consumer must
        not poll.
        """
        with self._lock:
            if not self._demand.wait_for(lambda: self._waiting_splits or not self._full_partitions, timeout):
                return None
            for partition in self._full_partitions:
                # librdkafka reports the end of a partition again after resuming it.
                self._partitions[partition].is_at_eof = False
            self._paused_partitions |= self._full_partitions
            self._full_partitions.clear()
            return self._paused_partitions.copy()

    def read_messages(self, split_index: int, size: int) -> list[bytes]:
        """Blocks until split `split_index` has messages, and returns about `size` bytes of them.

        The result is empty only if the split has ended, or is closed or aborted.
        """
        buffers = self._splits[split_index]
        values: list[bytes] = []
        with self._lock:
            while not self._is_ready(split_index):
                self._waiting_splits.add(split_index)
                self._demand.notify()
                self._readable[split_index].wait()
            self._waiting_splits.discard(split_index)
            while size > 0 and self._is_open(split_index) and _has_mergeable_messages(buffers):
                popped_values = pop_oldest_messages([buffer for buffer in buffers if buffer.batches], size)
                values += popped_values
                size -= sum(map(len, popped_values))
            for buffer in buffers:
                self._handle_pop(buffer)
        return values

    def get_ranges(self, split_index: int) -> dict[int, OffsetRange]:
        with self._lock:
            buffers = self._splits[split_index]
            return {
                buffer.partition: OffsetRange(buffer.offset, buffer.end)
                for buffer in buffers
                if buffer.offset is not None
            }

    def close_split(self, split_index: int) -> bool:
        """Closes split `split_index`, and returns whether it was the last open split."""
        with self._lock:
            is_last = self._open_splits == {split_index}
            self._open_splits.discard(split_index)
            self._readable[split_index].notify()
            return is_last

    def abort_reads(self) -> None:
        with self._lock:
            self._is_aborted = True
            self._notify_all_splits()

    def _notify_all_splits(self) -> None:
        for readable in self._readable:
            readable.notify()

    def _is_open(self, split_index: int) -> bool:
        return split_index in self._open_splits and not self._is_aborted

    def _is_ready(self, split_index: int) -> bool:
        buffers = self._splits[split_index]
        has_ended = bool(self._partitions) and all(buffer.is_fully_fetched for buffer in buffers)
        return has_ended or not self._is_open(split_index) or _has_mergeable_messages(buffers)

    def _handle_append(self, buffer: PartitionBuffer) -> None:
        if buffer.is_fully_fetched:
            self._paused_partitions.add(buffer.partition)
        elif buffer.memory_bytes >= self._capacity_bytes:
            self._full_partitions.add(buffer.partition)
        if self._is_ready(split_index := buffer.partition % self._active_split_count):
            self._waiting_splits.discard(split_index)
            self._readable[split_index].notify()

    def _handle_pop(self, buffer: PartitionBuffer) -> None:
        if buffer.memory_bytes < self._capacity_bytes and buffer.partition in self._full_partitions:
            self._full_partitions.remove(buffer.partition)
            self._demand.notify()
        if buffer.memory_bytes <= self._capacity_bytes // 2 and not buffer.is_fully_fetched:
            self._paused_partitions.discard(buffer.partition)


def _has_mergeable_messages(buffers: list[PartitionBuffer]) -> bool:
    """Returns whether any of `buffers` has messages, and no empty buffer has a backlog at the broker.

    A partition whose backlog has not arrived yet may have older messages than the other partitions.
    """
    return any(buffer.batches for buffer in buffers) and all(
        buffer.batches or buffer.is_at_eof or buffer.is_fully_fetched for buffer in buffers
    )
