"""Detects a rewritten file by content, because a file that was truncated may regrow to its former size."""

from __future__ import annotations

import os
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

SAMPLE_BYTES = 4096


@dataclass(slots=True)
class ContentSample:
    """The hash of the `length` bytes of a file that precede the offset `end`."""

    end: int
    length: int
    digest: int

    @staticmethod
    def from_data(data: bytes | memoryview, end: int) -> ContentSample:
        """Returns a sample of the last `SAMPLE_BYTES` of `data`, which ends at the file offset `end`."""
        suffix = data[-SAMPLE_BYTES:]
        return ContentSample(end, len(suffix), xxh3_64_intdigest(suffix))

    @staticmethod
    def from_file(descriptor: int, end: int) -> ContentSample:
        length = min(end, SAMPLE_BYTES)
        return ContentSample(end, length, xxh3_64_intdigest(os.pread(descriptor, length, end - length)))

    def matches_file(self, descriptor: int) -> bool:
        return xxh3_64_intdigest(os.pread(descriptor, self.length, self.end - self.length)) == self.digest
