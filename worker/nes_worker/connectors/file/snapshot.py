"""Verifies that an input file still has the content that it had when the query opened it.

A reader calls `verify_unchanged` after each read, and before it delivers the bytes. A write updates a file's
timestamps before its content, so no modified byte is delivered. An unchanged file costs one `fstat` per read.
Once it has changed, content samples distinguish an append from a rewrite. Hashing every byte would also find
an edit between the samples that coincides with an append, but it would slow down every query.
"""

from __future__ import annotations

import os
import time
from operator import attrgetter

from nes_core.errors import Code, NesError
from nes_worker.connectors.file.content_sample import SAMPLE_BYTES, ContentSample

_APPEND_TIMEOUT_SECONDS = 0.1
"""The time to wait for the size of a file to increase after its modification time has changed."""
get_file_version = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
"""Returns the device, inode, size and timestamps of a `stat_result`, in the order that checkpoints store."""


class FileSnapshot:
    def __init__(self, name: str, descriptor: int, *, allow_append: bool) -> None:
        self.name = name
        self._allow_append = allow_append
        self._verified_stat = os.fstat(descriptor)
        self.size = self._verified_stat.st_size
        """The size of the file in bytes when it was opened."""
        sample_ends = min(self.size, SAMPLE_BYTES), self.size
        self._samples = [ContentSample.from_file(descriptor, end) for end in sample_ends]
        self._last_read: list[ContentSample] = []

    @property
    def has_grown(self) -> bool:
        """Whether the file was larger than `size` at the last `verify_unchanged`."""
        return self._verified_stat.st_size > self.size

    def record_read(self, data: memoryview, end: int) -> None:
        """Stores a sample of `data`, which was read up to the file offset `end`, for `verify_unchanged`.

        The sample verifies that the next read continues the same content.
        """
        self._last_read = [ContentSample.from_data(data, end)]

    def verify_unchanged(self, descriptor: int) -> None:
        """Raises error 4002 if the open file `descriptor` was replaced, truncated or modified.

        An append is accepted if `allow_append` is true.
        """
        previous, current = self._verified_stat, os.fstat(descriptor)
        if get_file_version(current) == get_file_version(previous):
            return
        if not os.path.samestat(previous, current):
            raise self.make_error("was replaced")
        if _is_overwritten(previous, current):
            time.sleep(_APPEND_TIMEOUT_SECONDS)
            current = os.fstat(descriptor)
        if current.st_size < previous.st_size:
            raise self.make_error(f"was truncated from {previous.st_size:,} to {current.st_size:,} bytes")
        if (
            _is_overwritten(previous, current)
            or (current.st_size > self.size and not self._allow_append)
            or not all(sample.matches_file(descriptor) for sample in (*self._samples, *self._last_read))
        ):
            raise self.make_error("was modified")
        self._verified_stat = current

    def make_error(self, change: str) -> NesError:
        return NesError(Code.CannotOpenSource, f"{self.name} {change} while the query read it")


def _is_overwritten(previous: os.stat_result, current: os.stat_result) -> bool:
    return current.st_size == previous.st_size and current.st_mtime_ns != previous.st_mtime_ns
