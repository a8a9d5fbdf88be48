"""Decompresses the gzip stream of another reader."""

from __future__ import annotations

import gzip
import io
import zlib
from typing import Any

from nes_core.connectors.protocols import Reader
from nes_core.errors import Code, NesError, SourceLocation

_READ_BYTES = 32 << 10


class GzipReader:
    def __init__(self, reader: Reader, name: str) -> None:
        self.live = reader.live
        self._reader = reader
        self._name = name
        self._file: gzip.GzipFile | None = None
        self._is_closed = False

    def read_into(self, buffer: memoryview) -> int:
        if self._is_closed:
            return 0
        if not (file := self._file):
            raw = _RawIOAdapter(self._reader)
            # With a blocking reader, filling a buffer would delay available rows until more arrive.
            file = self._file = gzip.GzipFile(
                fileobj=raw if self.live else io.BufferedReader(raw, _READ_BYTES)
            )
        try:
            return file.readinto1(buffer) if self.live else file.readinto(buffer)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            if self._is_closed:
                return 0
            message = f"invalid or truncated gzip file: {error}"
            raise NesError(Code.CannotFormatSourceData, message, SourceLocation(self._name)) from None

    def close(self) -> None:
        self._is_closed, self._file = True, None
        self._reader.close()


class _RawIOAdapter(io.RawIOBase):
    """Adapts a `Reader` to the file interface that `gzip.GzipFile` requires."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        count = self._reader.read_into(view)
        # The gzip module treats a short read of the two-byte magic number as an invalid file.
        return count + self._reader.read_into(view[1:]) if (count, len(view)) == (1, 2) else count
