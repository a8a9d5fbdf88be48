"""Opens the input files of the File source."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from nes_core.connectors.protocols import Context
from nes_core.system.globs import make_read_error
from nes_worker.connectors.file.snapshot import FileSnapshot


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Converts an `OSError` into a `NesError` that names the input `name`."""
    try:
        yield
    except OSError as error:
        raise make_read_error(name, error) from None


def open_input_file(name: str, context: Context) -> io.FileIO:
    with translate_read_errors(name):
        return io.FileIO(context.resolve_path(name), opener=_open_without_blocking)


def _open_without_blocking(path: str, flags: int) -> int:
    # Without O_NONBLOCK, opening a pipe would wait for its writer.
    return os.open(path, flags | os.O_NONBLOCK)


def is_regular_file(file: io.FileIO) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


class ReopenableFile:
    """An input file that is reopened for each read, so that no file descriptor remains open between reads."""

    def __init__(self, snapshot: FileSnapshot, context: Context) -> None:
        self.name = snapshot.name
        self.size = snapshot.size
        self._snapshot = snapshot
        self._context = context

    @contextmanager
    def open_verified(self) -> Iterator[io.FileIO]:
        """Opens and yields the file. On exit, raises error 4002 if the file no longer matches its snapshot.

        That error takes precedence over any read error that the change has caused.
        """
        with translate_read_errors(self.name):
            try:
                file = io.FileIO(self._context.resolve_path(self.name), opener=_open_without_blocking)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise self._snapshot.make_error("was deleted or renamed") from None
        with file:
            try:
                yield file
            finally:
                with translate_read_errors(self.name):
                    self._snapshot.verify_unchanged(file.fileno())

    def read_range(self, offset: int, size: int) -> bytes:
        with translate_read_errors(self.name), self.open_verified() as file:
            return os.pread(file.fileno(), size, offset)
