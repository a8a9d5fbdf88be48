"""Opens, locks and restores the output file of a sink."""

from __future__ import annotations

import fcntl
import io
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from nes_core.connectors.file import FileBackedSink, find_input_files
from nes_core.connectors.protocols import Context
from nes_core.errors import Code, NesError
from nes_core.system import stdin
from nes_core.system.filesystem import fsync_directory
from nes_worker.connectors.file.prefix_checksum import PrefixChecksum
from nes_worker.connectors.file.verified_output import VerifiedOutput, translate_write_errors
from nes_worker.connectors.restore import make_not_restorable_error, make_restore_error

_LOCK_POLL_INTERVAL_SECONDS = 0.02
_LOCK_TIMEOUT_SECONDS = 2.0
"""The maximum wait for the file lock, which the query's previous attempt may hold until it has closed."""


def check_output_is_not_input(
    name: str, input_paths: Iterable[str], resolve_path: Callable[[str], Path]
) -> None:
    """Raises error 4004 if the output file `name` is also a file that one of `input_paths` matches.

    `resolve_path` maps a path in a query to a local path.
    """
    target = resolve_path(name)
    if not target.exists() or not stat.S_ISREG((output_stat := target.stat()).st_mode):
        return
    for path, input_stat in _stat_local_inputs(input_paths, resolve_path):
        if os.path.samestat(output_stat, input_stat):
            message = f"cannot write {name}: the query reads that file, as {path}; choose another output"
            raise NesError(Code.CannotOpenSink, message)


def _stat_local_inputs(
    input_paths: Iterable[str], resolve_path: Callable[[str], Path]
) -> Iterator[tuple[str, os.stat_result]]:
    for path in input_paths:
        # An input that another worker reads may not exist on this worker.
        with suppress(OSError, NesError):
            if path == stdin.PATH:
                yield "standard input", os.fstat(stdin.DESCRIPTOR)
            else:
                yield from (
                    (path, resolve_path(file).stat()) for file in find_input_files(path, resolve_path)
                )


class OutputFile:
    """An unbuffered, locked output file. Each write is visible immediately, so `close` flushes no data."""

    def __init__(
        self,
        options: FileBackedSink,
        context: Context,
        *,
        append: bool = False,
        saved_position: dict[str, Any] | None = None,
    ) -> None:
        """Opens and locks `options.file_path`, and truncates it unless `append` is true.

        Given a `saved_position`, instead verifies the content up to that position and truncates the file
        there.
        """
        self._name = name = options.file_path
        self._checksum: PrefixChecksum | None = None
        self._unsynced_directory: Path | None = None
        self._is_shareable = False
        self.is_shared = False
        """Whether other queries append to the file. If not, the lock is exclusive until `downgrade_lock`."""
        with translate_write_errors(name), ExitStack() as cleanup:
            check_output_is_not_input(name, options.query_inputs, context.resolve_path)
            path = context.resolve_path(name)
            is_regular = path.is_file() or not path.exists()
            is_durable = context.resumption is not None and is_regular
            if context.resumption and not (is_regular or path.is_dir() or path.samefile(os.devnull)):
                raise make_not_restorable_error(
                    f"write to {name}, which cannot be truncated to a checkpoint", "write to a regular file"
                )
            if saved_position and saved_position["bytes"] and not path.is_file():
                raise make_restore_error(name, "is missing")
            self._file = cleanup.enter_context(io.FileIO(path, "a+b" if append or is_regular else "ab"))
            if is_regular:
                # Queries may append concurrently, unless one of them may truncate the file on restore.
                self._is_shareable = append and not is_durable
                modes = (fcntl.LOCK_EX, fcntl.LOCK_SH) if self._is_shareable else (fcntl.LOCK_EX,)
                self.is_shared = self._acquire_lock(*modes) == fcntl.LOCK_SH
                if is_durable:
                    self._checksum, self._unsynced_directory = PrefixChecksum(name), path.resolve().parent
                    self._checksum.restore_from_file(self._file, saved_position)
                if saved_position or not append:
                    self._truncate_to(saved_position["bytes"] if saved_position else 0)
                elif self._checksum:
                    self._checksum.extend_from_file(self._file, os.fstat(self.fileno()).st_size)
            self._output = VerifiedOutput(name, path, self._file, exclusive=not self._is_shareable)
            cleanup.pop_all()

    def _truncate_to(self, size: int) -> None:
        # After any truncation, even of an empty file, ext4 flushes the file's data on close.
        if os.fstat(self.fileno()).st_size != size:
            self._file.truncate(size)
        self._file.seek(size)

    def _acquire_lock(self, *modes: int) -> int:
        """Locks the file in the first available of the `flock` `modes`, and returns that mode.

        Raises error 4004 after `_LOCK_TIMEOUT_SECONDS`.
        """
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            for mode in modes:
                with suppress(BlockingIOError):
                    fcntl.flock(self._file, mode | fcntl.LOCK_NB)
                    return mode
            if time.monotonic() > deadline:
                message = f"cannot write {self._name}: another query is writing that file"
                raise NesError(Code.CannotOpenSink, message)
            time.sleep(_LOCK_POLL_INTERVAL_SECONDS)

    def downgrade_lock(self) -> None:
        """Downgrades to a shared lock, unless this writer requires exclusive access."""
        if self._is_shareable:
            with translate_write_errors(self._name):
                self._acquire_lock(fcntl.LOCK_SH)

    @property
    def closed(self) -> bool:
        return self._file.closed

    def fileno(self) -> int:
        return self._file.fileno()

    def read_tail(self, count: int) -> bytes:
        """Returns the last `count` bytes of the file, which must have been opened with `append`."""
        with translate_write_errors(self._name):
            size = os.fstat(self._file.fileno()).st_size
            return os.pread(self._file.fileno(), count, max(size - count, 0)) if size else b""

    def write(self, data: bytes | memoryview) -> None:
        self._output.write(data)
        if self._checksum:
            self._checksum.add_bytes(data)

    def flush(self) -> None:
        """Calls `verify_unchanged`. With checkpoints, also fsyncs the file and its directory entry."""
        self.verify_unchanged()
        if self._checksum:
            with translate_write_errors(self._name):
                os.fsync(self._file)
                if self._unsynced_directory:
                    fsync_directory(self._unsynced_directory)
                    self._unsynced_directory = None

    def verify_unchanged(self) -> None:
        self._output.verify_unchanged()

    def get_position(self) -> dict[str, Any] | None:
        return self._checksum.get_position() if self._checksum else None

    def close(self) -> None:
        self._output.close()
