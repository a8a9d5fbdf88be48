"""Sizes the reads of a source, so that its memory does not grow with its number of splits."""

from __future__ import annotations

_MAX_FULL_SIZE_READERS = 16
"""The maximum number of active readers that read full blocks. Above it, all readers read smaller blocks."""
_MIN_READ_DIVISOR = 32
"""The ratio of `block_bytes` to the minimum read size."""


class ReadBudget:
    """Divides `_MAX_FULL_SIZE_READERS * block_bytes` bytes among the active readers of one source.

    No window fires before every file has produced a watermark. So if `reader_count` exceeds
    `_MAX_FULL_SIZE_READERS`, each bounded reader starts with one minimum-size read. It then emits `credit`
    empty elements, which use no memory while its pipeline is paused for being ahead in event time. The reader
    becomes active after these `initial_read_sizes`.
    """

    def __init__(self, block_bytes: int, reader_count: int, credit: int) -> None:
        self._block_bytes = block_bytes
        self._min_read_bytes = max(block_bytes // _MIN_READ_DIVISOR, 1)
        has_many_readers = reader_count > _MAX_FULL_SIZE_READERS
        self.initial_read_sizes = [self._min_read_bytes, *[0] * credit] if has_many_readers else []
        """The sizes in bytes of a bounded reader's first reads. A size of 0 produces an empty element."""
        self._active_readers: set[object] = set()

    def allocate_read_size(self, reader: object) -> int:
        """Marks `reader` as active, and returns the size in bytes of its next read."""
        self._active_readers.add(reader)
        bytes_per_reader = self._block_bytes * _MAX_FULL_SIZE_READERS // len(self._active_readers)
        return min(max(bytes_per_reader, self._min_read_bytes), self._block_bytes)

    def remove_reader(self, reader: object) -> None:
        self._active_readers.discard(reader)
