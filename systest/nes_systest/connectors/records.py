"""Generates numbered test records, and tracks their delivery.

A record contains its number twice, so neither a truncated record nor a splice of two is a valid record.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nes_core.types import DataType, Field, Schema

SCHEMA = Schema.from_fields(
    [Field("N", DataType.INT64, nullable=False), Field("ECHO", DataType.INT64, nullable=False)]
)
ECHO_OFFSET = 10**12
"""The value of `ECHO - N` in every valid record."""
FIRST_PROBE_NUMBER = 10**9
"""The lowest record number of a probe. Probes test connectivity, and are excluded from the counts."""

_HEADER = ",".join(SCHEMA.names).encode()


def lines(numbers: Iterable[int]) -> list[bytes]:
    """Returns the records with `numbers` as CSV lines, each with its line feed."""
    return [b"%d,%d\n" % (number, number + ECHO_OFFSET) for number in numbers]


def batch(numbers: range) -> pa.RecordBatch:
    """Returns the records with `numbers` as a record batch."""
    column = np.arange(numbers.start, numbers.stop, numbers.step)
    return pa.record_batch([column, column + ECHO_OFFSET], names=SCHEMA.names)


@dataclass(frozen=True)
class Tally:
    """The delivery counts of one check or scenario."""

    sent: int
    lost: int = 0
    repeated: int = 0
    """The number of duplicate deliveries."""
    garbled: int = 0
    """The number of deliveries that match no sent record, such as a truncated one."""

    def __str__(self) -> str:
        return f"of {self.sent} records, {self.lost} lost, {self.repeated} repeated, {self.garbled} garbled"


class DeliveryTracker:
    """Allocates record numbers, and counts lost, duplicate and corrupt records from any thread."""

    def __init__(self) -> None:
        self._sent_count = self._duplicate_count = self._corrupt_count = 0
        self._next_probe = FIRST_PROBE_NUMBER
        self._latest_probe = -1
        self._received_numbers: set[int] = set()
        self._lock = threading.Lock()

    def allocate_numbers(self, count: int) -> range:
        self._sent_count += count
        return range(self._sent_count - count, self._sent_count)

    def allocate_probe(self) -> range:
        self._next_probe += 1
        return range(self._next_probe - 1, self._next_probe)

    def has_probe_since(self, probe: range) -> bool:
        return self._latest_probe >= probe.start

    def track_records(self, records: bytes | pa.RecordBatch) -> None:
        """Counts the delivery of `records`, which are a record batch or complete CSV lines."""
        rows: Iterable[Iterable[bytes | int]]
        if isinstance(records, bytes):
            rows = [line.split(b",") for line in records.splitlines() if line and line != _HEADER]
        else:
            rows = list(zip(*(records.column(name).to_pylist() for name in SCHEMA.names), strict=True))
        with self._lock:
            for row in rows:
                self._track_number(_parse_record_number(row))

    def get_counts(self) -> Tally:
        with self._lock:
            return Tally(
                self._sent_count,
                self._sent_count - len(self._received_numbers),
                self._duplicate_count,
                self._corrupt_count,
            )

    def _track_number(self, number: int) -> None:
        if FIRST_PROBE_NUMBER <= number < self._next_probe:
            self._latest_probe = max(self._latest_probe, number)
        elif not 0 <= number < self._sent_count:
            self._corrupt_count += 1
        elif number in self._received_numbers:
            self._duplicate_count += 1
        else:
            self._received_numbers.add(number)


def _parse_record_number(row: Iterable[bytes | int]) -> int:
    """Returns the number of the record `row`, or -1 if `row` is not a valid record."""
    try:
        number, echo = map(int, row)
    except (TypeError, ValueError):
        return -1
    return number if echo == number + ECHO_OFFSET else -1
