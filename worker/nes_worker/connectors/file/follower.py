"""Follows a growing file by its name, as `tail -F` does."""

from __future__ import annotations

import io
import os
import threading
from typing import Any

from nes_core.connectors.common import DEFAULT_FLUSH_INTERVAL_MS
from nes_core.connectors.protocols import Context, Interrupted
from nes_core.system.backoff import Backoff
from nes_worker.connectors.file.input_file import open_input_file, translate_read_errors
from nes_worker.connectors.file.prefix_checksum import PrefixChecksum

_MAX_POLL_INTERVAL_SECONDS = 0.1
_TAIL_BYTES = 1024


class FileFollower:
    """Polls a file for appended bytes with exponential backoff, which works on every file system."""

    live = True

    def __init__(self, name: str, file: io.FileIO, context: Context) -> None:
        self._name = name
        self._file = file
        self._context = context
        self._offset = 0
        self._tail = b""
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview) -> int:
        with self._lock, translate_read_errors(self._name):
            if self._closed.is_set():
                return 0
            return self._read_available_bytes(buffer) or self._poll_for_data(buffer)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._file.close()

    def _poll_for_data(self, buffer: memoryview) -> int:
        """Waits until the file grows, reads into `buffer`, and returns the byte count, or 0 after `close`.

        Raises `Interrupted` if the file is rotated or truncated.
        """
        backoff = Backoff(DEFAULT_FLUSH_INTERVAL_MS / 1000, _MAX_POLL_INTERVAL_SECONDS, factor=1.5)
        while not self._is_rotated():
            if self._closed.wait(backoff.take_delay()):
                return 0
            if count := self._read_available_bytes(buffer):
                return count
        # The writer may have appended to the old file just before the rotation.
        if count := self._read_available_bytes(buffer):
            return count
        raise self._restart_at_beginning(open_input_file(self._name, self._context))

    def _read_available_bytes(self, buffer: memoryview) -> int:
        descriptor, expected_tail = self._file.fileno(), self._tail
        count = os.preadv(descriptor, [buffer], self._offset)
        # The size alone would miss a file that was truncated and has grown again.
        if os.pread(descriptor, len(expected_tail), self._offset - len(expected_tail)) != expected_tail:
            raise self._restart_at_beginning(self._file)
        self._offset += count
        self._tail = (expected_tail + buffer[:count][-_TAIL_BYTES:])[-_TAIL_BYTES:]
        return count

    def _is_rotated(self) -> bool:
        """Returns whether the followed path now refers to a different, non-empty file.

        While the new file is empty, the writer may still be appending to the old file.
        """
        try:
            path_stat = self._context.resolve_path(self._name).stat()
        except FileNotFoundError:
            return False
        return path_stat.st_size > 0 and not os.path.samestat(path_stat, os.fstat(self._file.fileno()))

    def _restart_at_beginning(self, file: io.FileIO) -> Interrupted:
        """Continues at offset 0 of `file`, and returns the `Interrupted` exception for the caller to raise.

        Counts a truncation if `file` is the current file, and otherwise a rotation.
        """
        self._context.count("truncations" if file is self._file else "rotations", 1)
        if file is not self._file:
            self._file.close()
        self._file, self._offset, self._tail = file, 0, b""
        return Interrupted()


class CheckpointableFileFollower(FileFollower):
    def __init__(self, name: str, file: io.FileIO, context: Context, checksum: PrefixChecksum) -> None:
        super().__init__(name, file, context)
        self._checksum = checksum
        self._offset = checksum.length
        tail_length = min(self._offset, _TAIL_BYTES)
        with translate_read_errors(name):
            self._tail = os.pread(file.fileno(), tail_length, self._offset - tail_length)

    def read_into(self, buffer: memoryview) -> int:
        try:
            count = super().read_into(buffer)
        except Interrupted:
            self._checksum = PrefixChecksum(self._name)
            raise
        self._checksum.add_bytes(buffer[:count])
        return count

    def position(self) -> dict[str, Any]:
        return self._checksum.get_position()
