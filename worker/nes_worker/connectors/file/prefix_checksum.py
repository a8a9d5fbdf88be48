"""Checksums the prefix of a file that a query has read or written, to verify it on restore.

Every byte is hashed when it is read or written, and again on restore. XXH3's state cannot be serialized, so
each segment starts a new hash, seeded with the digest of the previous segment. If a file's change time shows
that it is unmodified, only its last segment is read again.
"""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64

from nes_worker.connectors.file.snapshot import get_file_version
from nes_worker.connectors.restore import make_restore_error

_SEGMENT_BYTES = 16 << 20
_READ_BYTES = 256 << 10
_MAX_TIMESTAMP_RESOLUTION_SECONDS = 2


class PrefixChecksum:
    def __init__(self, name: str, file: io.FileIO | None = None) -> None:
        """Creates the checksum of an empty prefix of the file `name`.

        `file` is the open input file, whose version is recorded and which must not have been read yet. If it
        is None, a restore hashes the whole prefix again.
        """
        self.length = 0
        self._name = name
        self._file_version = _get_reliable_version(file) if file else None
        self._seed = 0
        self._hash = xxh3_64()

    def add_bytes(self, data: bytes | memoryview) -> None:
        remaining = memoryview(data)
        while remaining:
            segment_data = remaining[: _SEGMENT_BYTES - self.length % _SEGMENT_BYTES]
            self._hash.update(segment_data)
            self.length, remaining = self.length + len(segment_data), remaining[len(segment_data) :]
            if not self.length % _SEGMENT_BYTES:
                self._begin_segment(self._hash.intdigest())

    def extend_from_reader(self, read_into: Callable[[memoryview], int], length: int) -> None:
        """Adds bytes from `read_into` until the prefix has `length` bytes or the input ends."""
        buffer = memoryview(bytearray(min(max(length - self.length, 0), _READ_BYTES)))
        while self.length < length and (count := read_into(buffer[: length - self.length])):
            self.add_bytes(buffer[:count])

    def extend_from_file(self, file: io.FileIO, length: int) -> None:
        self.extend_from_reader(self._make_read_function(file), length)

    def get_position(self) -> dict[str, Any]:
        return {
            "bytes": self.length,
            "seed": self._seed,
            "xxh3": self._hash.intdigest(),
            "stamp": self._file_version,
        }

    def is_unmodified_since(self, position: dict[str, Any]) -> bool:
        return self._file_version is not None and self._file_version == position["stamp"]

    def restore_from_reader(self, read_into: Callable[[memoryview], int], position: dict[str, Any]) -> None:
        """Hashes the bytes from `read_into` up to the saved `position`.

        Raises error 5100 if the input ends earlier, or its digest differs from the digest in `position`.
        """
        self.extend_from_reader(read_into, length := position["bytes"])
        if self.length < length:
            raise make_restore_error(
                self._name, f"has {self.length:,} bytes, and had at least {length:,} at the checkpoint"
            )
        if self._hash.intdigest() != position["xxh3"]:
            raise make_restore_error(
                self._name, f"has changed in its first {length:,} bytes since the checkpoint"
            )

    def restore_from_file(self, file: io.FileIO, position: dict[str, Any] | None) -> None:
        if position:
            if self.is_unmodified_since(position):
                self.length = position["bytes"] - position["bytes"] % _SEGMENT_BYTES
                self._begin_segment(position["seed"])
            self.restore_from_reader(self._make_read_function(file), position)

    def _make_read_function(self, file: io.FileIO) -> Callable[[memoryview], int]:
        return lambda buffer: os.preadv(file.fileno(), [buffer], self.length)

    def _begin_segment(self, seed: int) -> None:
        self._seed, self._hash = seed, xxh3_64(seed=seed)


def _get_reliable_version(file: io.FileIO) -> list[int] | None:
    """Returns the device, inode, size and timestamps of `file`.

    Returns None if `file` changed so recently that another write could leave its timestamps unchanged.
    """
    stat_result = os.fstat(file.fileno())
    if time.time() - stat_result.st_ctime <= _MAX_TIMESTAMP_RESOLUTION_SECONDS:
        return None
    return list(get_file_version(stat_result))
