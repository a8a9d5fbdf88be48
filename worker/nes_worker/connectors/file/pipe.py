"""Reads a named pipe or standard input, each byte of which reaches only one reader."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from nes_core.connectors.common import DEFAULT_FLUSH_INTERVAL_MS
from nes_core.errors import Code, NesError
from nes_core.system import stdin
from nes_worker.connectors.descriptor_reader import DescriptorReader
from nes_worker.connectors.file.input_file import translate_read_errors
from nes_worker.connectors.file.snapshot import FileSnapshot

_readers_by_inode: dict[tuple[int, int], PipeReader] = {}
"""The open readers of this process, by device and inode."""


class PipeReader(DescriptorReader):
    def __init__(self, descriptor: int, name: str) -> None:
        """Duplicates `descriptor`, which is called `name` in errors.

        Raises error 4002 if another reader of this process has the same pipe open.
        """
        with translate_read_errors(name):
            stat_result = os.fstat(descriptor)
            self._inode_key = stat_result.st_dev, stat_result.st_ino
            super().__init__(os.dup(descriptor), name, DEFAULT_FLUSH_INTERVAL_MS)
        is_null = os.path.samestat(stat_result, Path(os.devnull).stat())
        if not is_null and _readers_by_inode.setdefault(self._inode_key, self) is not self:
            self.close()
            message = f"{name} is being read already, and a second reader would get only some of its rows"
            raise NesError(Code.CannotOpenSource, message)

    def close(self) -> None:
        if _readers_by_inode.get(self._inode_key) is self:
            _readers_by_inode.pop(self._inode_key, None)
        super().close()


class StandardInputReader(PipeReader):
    def __init__(self) -> None:
        with translate_read_errors("standard input"):
            was_blocking = os.get_blocking(stdin.DESCRIPTOR)
            self.snapshot = _snapshot_redirected_file()
        try:
            super().__init__(stdin.DESCRIPTOR, "standard input")
        finally:
            # O_NONBLOCK is shared with the shell, and with standard output on a terminal.
            os.set_blocking(stdin.DESCRIPTOR, was_blocking)

    def read_into(self, buffer: memoryview) -> int:
        if count := stdin.read_peeked_into(buffer):
            return count
        count = super().read_into(buffer)
        if self.snapshot:
            with translate_read_errors(self.snapshot.name):
                self.snapshot.verify_unchanged(stdin.DESCRIPTOR)
        return count


def _snapshot_redirected_file() -> FileSnapshot | None:
    """Returns a `FileSnapshot` of standard input if it is a regular file, and otherwise None."""
    descriptor = stdin.DESCRIPTOR
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return None
    snapshot = FileSnapshot("standard input", descriptor, allow_append=True)
    # Schema inference may have read the start of the file already. Files in /proc have data past their size.
    if os.lseek(descriptor, 0, os.SEEK_CUR) > snapshot.size and not os.pread(descriptor, 1, snapshot.size):
        raise snapshot.make_error("was truncated")
    return snapshot
