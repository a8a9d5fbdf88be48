"""Buffers the messages of one partition between the consumer and the engine."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any

from nes_worker.connectors.kafka.client import confluent_kafka

_MESSAGE_OVERHEAD_BYTES = 48
"""The size of a `bytes` header and its list slot. Counting it also bounds a buffer of empty messages."""
_NO_TIMESTAMP = -1
_Message: Any = confluent_kafka.Message


@dataclass(slots=True)
class MessageBatch:
    values: list[bytes]
    offsets: Sequence[int]
    timestamps: list[int]
    """The running maximum of the Kafka timestamps. Empty unless the partition shares its split."""
    value_bytes: int

    @property
    def memory_bytes(self) -> int:
        return self.value_bytes + _MESSAGE_OVERHEAD_BYTES * len(self.values)

    def count_messages(self, size: int) -> int:
        """Returns the length of the shortest non-empty prefix of `values` that reaches `size` bytes.

        Returns the length of `values` if their total size is at most `size`.
        """
        if self.value_bytes <= size:
            return len(self.values)
        return bisect_left(list(accumulate(map(len, self.values))), size) + 1

    def split_prefix(self, count: int) -> MessageBatch:
        values = self.values[:count]
        prefix = MessageBatch(values, self.offsets[:count], self.timestamps[:count], sum(map(len, values)))
        del self.values[:count], self.timestamps[:count]
        self.offsets = self.offsets[count:]
        self.value_bytes -= prefix.value_bytes
        return prefix


class PartitionBuffer:
    """The fetched messages of `partition` that the engine has not read. Not thread-safe."""

    def __init__(self, partition: int, offset: int | None, end: int, *, stop_at_end: bool) -> None:
        self.partition = partition
        self.offset = offset
        """The offset of the next message to deliver, or None while the first offset is unknown."""
        self.end = end
        self.batches: deque[MessageBatch] = deque()
        self.memory_bytes = 0
        self.is_at_eof = False
        """Whether the broker had no further message at the latest fetch."""
        self._fetch_offset = offset or 0
        self._stop_at_end = stop_at_end
        self._has_timestamps = False

    @property
    def is_fully_fetched(self) -> bool:
        return self._stop_at_end and self._fetch_offset >= self.end

    def enable_timestamps(self) -> None:
        """Starts recording timestamps. The messages that are already buffered sort before all others."""
        if not self._has_timestamps:
            self._has_timestamps = True
            for batch in self.batches:
                batch.timestamps = [_NO_TIMESTAMP] * len(batch.values)

    def append_messages(self, messages: list[Any]) -> None:
        self.is_at_eof = False
        next_offset = messages[-1].offset() + 1
        if self._stop_at_end and next_offset > self.end:
            messages = messages[: bisect_left(messages, self.end, key=_Message.offset)]
        if messages:
            self._append_batch(self._create_batch(messages))
        self._skip_to_offset(next_offset)

    def append_eof(self, offset: int) -> None:
        self._skip_to_offset(offset)
        self.is_at_eof = True

    def pop_messages(self, count: int) -> MessageBatch:
        """Removes and returns the first `count` messages, which must all be in `batches[0]`."""
        first = self.batches[0]
        batch = self.batches.popleft() if count == len(first.values) else first.split_prefix(count)
        self.memory_bytes -= batch.memory_bytes
        self.offset = batch.offsets[-1] + 1
        return batch

    def _create_batch(self, messages: list[Any]) -> MessageBatch:
        values = list(map(_Message.value, messages))
        if not all(values):
            values = [value or b"" for value in values]
        offsets: Sequence[int] = range(messages[0].offset(), messages[-1].offset() + 1)
        if len(offsets) != len(messages):
            offsets = list(map(_Message.offset, messages))
        timestamps = []
        if self._has_timestamps:
            timestamps = list(accumulate(map(itemgetter(1), map(_Message.timestamp, messages)), max))
        return MessageBatch(values, offsets, timestamps, sum(map(len, values)))

    def _skip_to_offset(self, offset: int) -> None:
        """Advances the fetch offset to `offset`, past offsets without a message, such as transaction markers.

        The engine queries the position only after a read, so this appends an empty message, which produces no
        row, at `offset - 1`.
        """
        offset = min(offset, self.end) if self._stop_at_end else offset
        if offset > self._fetch_offset:
            timestamps = [_NO_TIMESTAMP] if self._has_timestamps else []
            self._append_batch(MessageBatch([b""], [offset - 1], timestamps, 0))

    def _append_batch(self, batch: MessageBatch) -> None:
        self.batches.append(batch)
        self.memory_bytes += batch.memory_bytes
        self._fetch_offset = batch.offsets[-1] + 1


def pop_oldest_messages(buffers: Sequence[PartitionBuffer], size: int) -> list[bytes]:
    """Removes and returns up to about `size` bytes of messages from `buffers`, merged by Kafka timestamp.

    No buffer may be empty. Partitions that share a split share a watermark, so reading their backlogs
    sequentially would make rows late.
    """
    counts = {buffer: buffer.batches[0].count_messages(size // len(buffers)) for buffer in buffers}
    if len(buffers) == 1:
        return buffers[0].pop_messages(counts[buffers[0]]).values
    maximum_timestamp = min(buffer.batches[0].timestamps[count - 1] for buffer, count in counts.items())
    messages: list[tuple[int, bytes]] = []
    for buffer, limit in counts.items():
        if count := bisect_right(buffer.batches[0].timestamps, maximum_timestamp, hi=limit):
            batch = buffer.pop_messages(count)
            messages += zip(batch.timestamps, batch.values, strict=True)
    return list(map(itemgetter(1), sorted(messages, key=itemgetter(0))))
