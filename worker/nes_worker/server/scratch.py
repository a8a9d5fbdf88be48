"""A worker's scratch space: one directory per client, with one size limit for all of them."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nes_core.errors import Code, NesError

_ROOT_PREFIX = "nes-worker-scratch-"
_CLIENT_PREFIX = "client-"
_LOCK_MARKER_NAME = "locked"
_FILE_OVERHEAD_BYTES = 4096
"""The bytes added to each file's measured size, so that the limit also bounds the number of empty files."""


class ScratchSpace:
    """A temporary directory `root` for the files of all clients, limited to `limit_bytes` in total.

    `root` is locked until `close`, so a later worker can identify an unlocked root as abandoned.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._reservation_lock = threading.Lock()
        _remove_abandoned_roots()
        self.root = Path(tempfile.mkdtemp(prefix=_ROOT_PREFIX)).resolve()
        self._root_descriptor = os.open(self.root, os.O_RDONLY)
        fcntl.flock(self._root_descriptor, fcntl.LOCK_EX)
        (self.root / _LOCK_MARKER_NAME).touch()

    def create_client_directory(self) -> Path:
        # A cleanup job such as systemd-tmpfiles may have removed `root` after a long idle period.
        self.root.mkdir(mode=0o700, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=_CLIENT_PREFIX, dir=self.root))

    def measure_usage(self) -> dict[Path, int]:
        """Returns the size in bytes of each client directory."""
        return {path: _measure_directory(path) for path in self.root.glob(f"{_CLIENT_PREFIX}*")}

    def make_limit_error(self) -> NesError:
        message = f"the worker's scratch space of {self.limit_bytes:,} bytes is full; see --scratch-bytes"
        return NesError(Code.CannotAllocateBuffer, message)

    def store_file(self, path: Path, expected_bytes: int, buffers: Iterable[memoryview]) -> None:
        """Atomically creates `path` from `buffers`, whose sizes must add up to `expected_bytes`."""
        with tempfile.NamedTemporaryFile(dir=path.parent) as temporary_file:
            with self._reservation_lock:
                if sum(self.measure_usage().values()) + expected_bytes > self.limit_bytes:
                    raise self.make_limit_error()
                temporary_file.truncate(expected_bytes)
            received_bytes = 0
            for buffer in buffers:
                received_bytes += len(buffer)
                if received_bytes > expected_bytes:
                    break
                temporary_file.write(buffer)
            if received_bytes != expected_bytes:
                message = f"received {received_bytes:,} bytes of an upload that announced {expected_bytes:,}"
                raise NesError(Code.CannotOpenSource, message)
            temporary_file.flush()
            # File names are content-addressed, so an existing file has the same content.
            with suppress(FileExistsError):
                path.hardlink_to(temporary_file.name)

    def close(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)
        os.close(self._root_descriptor)


def _measure_directory(directory: Path) -> int:
    """Returns the total size in bytes of the files in `directory`, plus `_FILE_OVERHEAD_BYTES` for each.

    Hard links to the same inode are counted once.
    """
    bytes_by_inode = {}
    for path in directory.glob("*"):
        with suppress(FileNotFoundError):
            stat_result = path.stat()
            bytes_by_inode[stat_result.st_ino] = stat_result.st_size + _FILE_OVERHEAD_BYTES
    return sum(bytes_by_inode.values())


def _remove_abandoned_roots() -> None:
    """Removes this user's scratch roots that no worker has locked."""
    for root in Path(tempfile.gettempdir()).glob(f"{_ROOT_PREFIX}*"):
        with suppress(OSError):
            # The marker is created after locking, so a root without it may belong to a starting worker.
            if root.lstat().st_uid == os.getuid() and (root / _LOCK_MARKER_NAME).exists():
                descriptor = os.open(root, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(root)
                finally:
                    os.close(descriptor)
