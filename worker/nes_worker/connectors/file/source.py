"""The File source: reads files, a pipe or standard input."""

from __future__ import annotations

import io
import os
from contextlib import ExitStack
from typing import Any

from nes_core.connectors.file import FileSource, find_input_files
from nes_core.connectors.formats import Compression, Format, infer_compression
from nes_core.connectors.protocols import Context, Reader, SplitReader, SplitReaders
from nes_core.errors import NesError
from nes_core.options import make_option_error
from nes_core.system import stdin
from nes_worker.connectors.file.follower import CheckpointableFileFollower, FileFollower
from nes_worker.connectors.file.gzip import GzipReader
from nes_worker.connectors.file.input_file import (
    ReopenableFile,
    is_regular_file,
    open_input_file,
    translate_read_errors,
)
from nes_worker.connectors.file.pipe import PipeReader, StandardInputReader
from nes_worker.connectors.file.prefix_checksum import PrefixChecksum
from nes_worker.connectors.file.reader import CheckpointableFileReader, LastRecordValidator, RegularFileReader
from nes_worker.connectors.file.snapshot import FileSnapshot
from nes_worker.connectors.restore import get_saved_position, make_not_restorable_error, make_restore_error


def open_file_source(options: FileSource, context: Context) -> SplitReaders:
    path = options.file_path
    if path == stdin.PATH:
        return _open_standard_input(options, context)
    names = _list_input_files(path, context)
    if names == [path]:
        return _open_split(path, options, context, is_only_split=True)
    if options.follow:
        raise make_option_error(f"SOURCE.FOLLOW requires a single file, but {path} is a pattern")
    return {name: _open_split(name, options, context, is_only_split=False) for name in names}


def _list_input_files(path: str, context: Context) -> list[str]:
    if not (context.resumption and context.resumption.positions):
        return find_input_files(path, context.resolve_path)
    saved_names = {name or path for name in context.resumption.positions}
    for name in sorted(saved_names):
        with translate_read_errors(name):
            if not context.resolve_path(name).exists():
                raise make_restore_error(name, "is missing")
    names = find_input_files(path, context.resolve_path)
    if differing_names := saved_names.symmetric_difference(names):
        raise make_restore_error(
            path, f"matches other files than at the checkpoint, such as {min(differing_names)}"
        )
    return names


def _open_split(name: str, options: FileSource, context: Context, *, is_only_split: bool) -> SplitReader:
    is_gzipped = (options.compression or infer_compression(name)) is Compression.GZIP
    is_parquet = context.input_format.type is Format.PARQUET
    delimiter = context.input_format.tuple_delimiter
    saved_position = get_saved_position(context, "" if is_only_split else name)
    with ExitStack() as cleanup, translate_read_errors(name):
        file = cleanup.enter_context(open_input_file(name, context))
        if context.resumption and not is_regular_file(file):
            raise _make_not_replayable_error(name)
        if is_parquet and (is_gzipped or options.follow or not is_regular_file(file)):
            raise _make_parquet_input_error(name)
        if not is_regular_file(file):
            pipe = PipeReader(file.fileno(), name)
            return GzipReader(pipe, name) if is_gzipped else pipe
        snapshot = FileSnapshot(name, file.fileno(), allow_append=not is_parquet)
        checksum = PrefixChecksum(name, file) if context.resumption else None
        if is_parquet:
            from nes_worker.connectors.file.parquet_source import ParquetReader, ResumableParquetReader

            if checksum:
                return ResumableParquetReader(
                    ReopenableFile(snapshot, context), context, checksum, saved_position
                )
            return ParquetReader(ReopenableFile(snapshot, context), context)
        if checksum and not is_gzipped:
            checksum.restore_from_file(file, saved_position)
            _check_not_truncated_in_record(file, snapshot, delimiter, saved_position)
        if options.follow and is_gzipped:
            raise make_option_error(f"SOURCE.FOLLOW cannot follow the compressed file {name}")
        if is_only_split:
            cleanup.pop_all()
    if options.follow:
        if checksum:
            return CheckpointableFileFollower(name, file, context, checksum)
        return FileFollower(name, file, context)
    handle = file if is_only_split else ReopenableFile(snapshot, context)
    reader: Reader
    if is_gzipped:
        reader = GzipReader(RegularFileReader(handle, snapshot, 0, None), name)
    else:
        reader = RegularFileReader(handle, snapshot, checksum.length if checksum else 0, delimiter)
    reader = LastRecordValidator(reader, snapshot, delimiter)
    if checksum:
        return CheckpointableFileReader(snapshot, reader, checksum, saved_position, is_gzipped=is_gzipped)
    return reader


def _check_not_truncated_in_record(
    file: io.FileIO, snapshot: FileSnapshot, delimiter: bytes, saved_position: dict[str, Any] | None
) -> None:
    """Raises error 5100 if `file` is shorter than at `saved_position` and does not end with `delimiter`.

    `snapshot` provides the current size. Removing complete, unread records between two attempts is allowed.
    """
    size, saved_size = snapshot.size, (saved_position or {}).get("size", 0)
    if 0 < size < saved_size and os.pread(file.fileno(), 1, size - 1) != delimiter:
        change = f"was truncated from {saved_size:,} to {size:,} bytes, and ends in an incomplete record"
        raise make_restore_error(snapshot.name, change)


def _open_standard_input(options: FileSource, context: Context) -> Reader:
    if context.resumption:
        raise _make_not_replayable_error("standard input")
    if context.input_format.type is Format.PARQUET:
        raise _make_parquet_input_error("standard input")
    if not context.is_embedded:
        raise make_option_error("a remote worker cannot read standard input; set FILE_PATH to a file")
    stdin_reader = StandardInputReader()
    reader: Reader = stdin_reader
    if options.compression is Compression.GZIP:
        reader = GzipReader(stdin_reader, "standard input")
    if stdin_reader.snapshot:
        return LastRecordValidator(reader, stdin_reader.snapshot, context.input_format.tuple_delimiter)
    return reader


def _make_parquet_input_error(name: str) -> NesError:
    return make_option_error(f"cannot read {name}: Parquet requires a regular file, without gzip or FOLLOW")


def _make_not_replayable_error(name: str) -> NesError:
    return make_not_restorable_error(f"read {name}, whose bytes cannot be read again", "save them to a file")
