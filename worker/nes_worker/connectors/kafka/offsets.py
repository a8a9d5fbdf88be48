"""Determines the offsets at which each partition starts and ends, and encodes them as split positions.

A position begins with `[offset, end]` for the partition that has the split's index.
One `[partition, offset, end]` follows for each further partition of that split.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from nes_core.connectors.kafka import KafkaSource, StartAt
from nes_worker.connectors.kafka.client import confluent_kafka
from nes_worker.connectors.restore import make_restore_error

COMMIT_METADATA = "nestream"
"""The metadata string of the offsets that a Kafka source commits.

It indicates that every partition was committed, including partitions without messages.
"""


class OffsetRange(NamedTuple):
    offset: int
    """The offset of the next message to read."""
    end: int
    """The partition's end offset when the source first read it. With `STOP_AT_END`, reading stops there."""


def format_split_name(topic: str, split_index: int) -> str:
    return f"{topic}[{split_index}]"


def encode_position(split_index: int, ranges: Mapping[int, OffsetRange]) -> list[Any] | None:
    if split_index not in ranges:
        return None
    other_entries = (
        [partition, *offset_range] for partition, offset_range in ranges.items() if partition != split_index
    )
    return [*ranges[split_index], *other_entries]


def decode_position(split_index: int, position: list[Any] | None) -> dict[int, OffsetRange]:
    if position is None:
        return {}
    entries = [[split_index, *position[:2]], *position[2:]]
    return {partition: OffsetRange(offset, end) for partition, offset, end in entries}


def decode_checkpoint(topic: str, positions: Mapping[str, Any]) -> dict[int, OffsetRange]:
    ranges: dict[int, OffsetRange] = {}
    for index in range(len(positions)):
        ranges |= decode_position(index, positions[format_split_name(topic, index)])
    return ranges


class OffsetLookup:
    """One attempt to fetch the offsets of all partitions, in batched requests of up to `timeout` seconds.

    Its methods raise `KafkaException` if a request fails.
    """

    def __init__(self, consumer: Any, options: KafkaSource, partition_count: int, timeout: float) -> None:
        self._consumer = consumer
        self._options = options
        self._partition_count = partition_count
        self._timeout = timeout

    def fetch_initial_ranges(self) -> dict[int, OffsetRange]:
        committed = []
        if self._options.group_id:
            partitions = self._create_partitions(confluent_kafka.OFFSET_INVALID)
            committed = _check_errors(self._consumer.committed(partitions, self._timeout))
        offsets = {entry.partition: entry.offset for entry in committed if entry.offset >= 0}
        # If an earlier run committed, a partition without an offset was added later and is entirely unread.
        has_run_before = any(entry.metadata == COMMIT_METADATA for entry in committed)
        is_latest = self._options.start_at is StartAt.LATEST and not has_run_before
        return {
            partition: OffsetRange(offsets.get(partition, end if is_latest else first), end)
            for partition, (first, end) in self._fetch_stored_ranges().items()
        }

    def fetch_restored_ranges(
        self, saved_ranges: Mapping[int, OffsetRange], name: str
    ) -> dict[int, OffsetRange]:
        """Returns `saved_ranges`, plus the range of each new partition unless `STOP_AT_END` is set.

        Raises error 5100 if the topic no longer contains the required offsets. `name` identifies the topic in
        that error.
        """
        if self._partition_count <= max(saved_ranges):
            counts = (
                f"has {self._partition_count} partitions, and had {max(saved_ranges) + 1} at the checkpoint"
            )
            raise make_restore_error(name, counts)
        stored, stop_at_end = self._fetch_stored_ranges(), self._options.stop_at_end
        for partition, (offset, stop) in saved_ranges.items():
            first, end = stored[partition]
            required = offset if offset < first or not stop_at_end else stop
            if not (stop_at_end and offset >= stop) and not first <= required <= end:
                stored_range = f"holds the offsets from {first} to {end} in partition {partition}"
                raise make_restore_error(name, f"{stored_range}, but the checkpoint needs {required}")
        # All messages of a partition that was added later are unread, and are past the end of `STOP_AT_END`.
        return dict(saved_ranges) if stop_at_end else stored | dict(saved_ranges)

    def _fetch_stored_ranges(self) -> dict[int, OffsetRange]:
        first_offsets = self._list_offsets(confluent_kafka.OFFSET_BEGINNING)
        end_offsets = self._list_offsets(confluent_kafka.OFFSET_END)
        return {
            partition: OffsetRange(first, end_offsets[partition])
            for partition, first in first_offsets.items()
        }

    def _list_offsets(self, logical_offset: int) -> dict[int, int]:
        """Returns the offset of each partition at `logical_offset`, which is OFFSET_BEGINNING or OFFSET_END.

        Sends one ListOffsets request per leader, with `logical_offset` as its timestamp.
        """
        partitions = self._consumer.offsets_for_times(self._create_partitions(logical_offset), self._timeout)
        return {entry.partition: entry.offset for entry in _check_errors(partitions)}

    def _create_partitions(self, offset: int) -> list[Any]:
        topic, count = self._options.topic, self._partition_count
        return [confluent_kafka.TopicPartition(topic, partition, offset) for partition in range(count)]


def _check_errors(partitions: list[Any]) -> list[Any]:
    for partition in partitions:
        if partition.error is not None:
            raise confluent_kafka.KafkaException(partition.error)
    return partitions
