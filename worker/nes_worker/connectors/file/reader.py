"""Reads a regular file up to the size that it had when the query opened it."""

from __future__ import annotations

import io
import os
import threading
from typing import Any

from nes_core.connectors.protocols import Reader
from nes_core.errors import Code, NesError
from nes_core.system.globs import make_read_error
from nes_worker.connectors.file.input_file import ReopenableFile, translate_read_errors
from nes_worker.connectors.file.prefix_checksum import PrefixChecksum
from nes_worker.connectors.file.snapshot import FileSnapshot
from nes_worker.connectors.restore import make_restore_error


class RegularFileReader:
    """Reads a regular file up to the size in `snapshot`.

    Appended records are ignored, so that two scans of a growing file in one query return the same rows.
    """

    live = False

    def __init__(
        self, file: io.FileIO | ReopenableFile, snapshot: FileSnapshot, offset: int, delimiter: bytes | None
    ) -> None:
        """Creates a reader that owns `file` and starts at the byte `offset`.

        Unless `delimiter` is None, a record that spans the end of `snapshot` is read up to its delimiter.
        """
        self._file = file
        self._snapshot = snapshot
        self._offset = offset
        self._delimiter = delimiter
        self._is_closed = False
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview) -> int:
        with self._lock:
            if self._is_closed:
                return 0
            count = self._read_and_verify_block(buffer, self._offset)
            if self._snapshot.has_grown:
                count = self._count_snapshot_bytes(buffer[:count])
            if count:
                self._offset += count
                self._snapshot.record_read(buffer[:count], self._offset)
            return count

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if isinstance(self._file, io.FileIO):
                self._file.close()

    def _read_and_verify_block(self, buffer: memoryview, offset: int) -> int:
        if isinstance(self._file, ReopenableFile):
            with translate_read_errors(self._snapshot.name), self._file.open_verified() as file:
                return os.preadv(file.fileno(), [buffer], offset)
        # Avoids `translate_read_errors`: this runs for every block, and a context manager adds several calls.
        try:
            count = os.preadv(descriptor := self._file.fileno(), [buffer], offset)
            self._snapshot.verify_unchanged(descriptor)
        except OSError as error:
            raise make_read_error(self._snapshot.name, error) from None
        return count

    def _count_snapshot_bytes(self, data: memoryview) -> int:
        """Returns the length of the prefix of `data` whose records began within the snapshot's size.

        `data` was read at the current offset.
        """
        if self._offset < self._snapshot.size:
            return min(len(data), self._snapshot.size - self._offset)
        if not (self._delimiter and self._offset):
            return 0
        self._read_and_verify_block(memoryview(previous_byte := bytearray(1)), self._offset - 1)
        if previous_byte == self._delimiter:
            return 0
        return data.tobytes().find(self._delimiter) + 1 or len(data)


class LastRecordValidator:
    """Wraps `reader`, and raises error 4002 if the file has grown and its last record lacks `delimiter`.

    Such a record may be incomplete.
    """

    def __init__(self, reader: Reader, snapshot: FileSnapshot, delimiter: bytes) -> None:
        self.live = reader.live
        self._reader = reader
        self._snapshot = snapshot
        self._delimiter = delimiter
        self._is_in_record = False

    def read_into(self, buffer: memoryview) -> int:
        if count := self._reader.read_into(buffer):
            self._is_in_record = buffer[count - 1] != self._delimiter[0]
        elif self._is_in_record and self._snapshot.has_grown:
            raise self._snapshot.make_error("ends in an incomplete record, and was appended to")
        return count

    def close(self) -> None:
        self._reader.close()


class CheckpointableFileReader:
    """Wraps `reader`, adds the bytes read to `checksum`, and reports that checksum as its position."""

    live = False

    def __init__(
        self,
        snapshot: FileSnapshot,
        reader: Reader,
        checksum: PrefixChecksum,
        saved_position: dict[str, Any] | None,
        *,
        is_gzipped: bool,
    ) -> None:
        self._snapshot = snapshot
        self._reader = reader
        self._checksum = checksum
        self._size = (saved_position or {}).get("size", snapshot.size)
        """The file size at the last read, which may have been in an earlier attempt."""
        self._pending_position = pending_position = saved_position if is_gzipped else None
        """The saved position in a gzip file until decompression has reached it, and otherwise None."""
        # An unmodified file is decompressed at its first read, which never happens if it was read to its end.
        if pending_position and not checksum.is_unmodified_since(pending_position):
            self._skip_to_position(pending_position)

    def read_into(self, buffer: memoryview) -> int:
        if self._pending_position:
            self._skip_to_position(self._pending_position)
        count = self._reader.read_into(buffer)
        self._checksum.add_bytes(buffer[:count])
        self._size = self._snapshot.size
        return count

    def position(self) -> dict[str, Any]:
        return self._pending_position or {**self._checksum.get_position(), "size": self._size}

    def close(self) -> None:
        self._reader.close()

    def _skip_to_position(self, position: dict[str, Any]) -> None:
        try:
            self._checksum.restore_from_reader(self._reader.read_into, position)
        except NesError as error:
            self.close()
            if error.code is Code.CannotFormatSourceData:
                change = f"has changed since the checkpoint: {error.message}"
                raise make_restore_error(self._snapshot.name, change) from None
            raise
        self._pending_position = None
