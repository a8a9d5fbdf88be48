"""Appends to an output file, and fails if the file at its path no longer contains the written bytes."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from nes_core.errors import Code, NesError
from nes_worker.connectors.file.content_sample import ContentSample


@contextmanager
def translate_write_errors(name: str) -> Iterator[None]:
    """Converts an `OSError` into error 4004, which names the output `name`."""
    try:
        yield
    except OSError as error:
        raise NesError(Code.CannotOpenSink, f"cannot write {name}: {error.strerror or error}") from None


class VerifiedOutput:
    """Writes to `file`, and verifies before each write and on `close` that the file is unchanged.

    The operating system reports no error for a write to a deleted or truncated file. A pipe or a device is
    not verified.
    """

    def __init__(self, name: str, path: Path, file: io.FileIO, *, exclusive: bool) -> None:
        """Wraps `file`, which is open at `path` and is called `name` in errors.

        A regular file must be open in mode `a+`. If `exclusive` is false, other writers may append to it.
        """
        self._name = name
        self._path = path.absolute()
        self._file = file
        self._is_exclusive = exclusive
        stat_result = os.fstat(file.fileno())
        is_regular = stat.S_ISREG(stat_result.st_mode)
        self._last_write = ContentSample.from_file(file.fileno(), stat_result.st_size) if is_regular else None

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, data: bytes | memoryview) -> None:
        self.verify_unchanged()
        remaining = memoryview(data)
        with translate_write_errors(self._name):
            while remaining:
                count = self._file.write(remaining)
                if self._last_write:
                    end = self._file.tell()
                    self._verify_size(end - count, self._last_write.end)
                    self._last_write = ContentSample.from_data(remaining[:count], end)
                remaining = remaining[count:]

    def verify_unchanged(self) -> None:
        """Raises error 4004 if the file was deleted, renamed, replaced, truncated or overwritten."""
        if not self._last_write:
            return
        with translate_write_errors(self._name):
            stat_result = os.fstat(self._file.fileno())
            try:
                if not os.path.samestat(stat_result, self._path.stat()):
                    raise self._make_error("replaced")
            except FileNotFoundError:
                raise self._make_error("deleted or renamed") from None
            self._verify_size(stat_result.st_size, self._last_write.end)
            if not self._last_write.matches_file(self._file.fileno()):
                raise self._make_error("modified")

    def close(self) -> None:
        if not self.closed:
            with translate_write_errors(self._name), closing(self._file):
                self.verify_unchanged()

    def _verify_size(self, size: int, expected_size: int) -> None:
        if size < expected_size:
            raise self._make_error(f"truncated from {expected_size:,} to {size:,} bytes")
        if size > expected_size and self._is_exclusive:
            raise self._make_error("modified")

    def _make_error(self, change: str) -> NesError:
        message = f"cannot write {self._name}: the file was {change} while the query wrote it"
        return NesError(Code.CannotOpenSink, message)
