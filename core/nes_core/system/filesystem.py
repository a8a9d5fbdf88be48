"""Atomic replacement of files, and durability of directory entries."""

import os
from pathlib import Path


def write_text_atomically(path: Path, text: str, temporary_suffix: str = ".tmp") -> None:
    """Writes `text` to a temporary file and renames that file to `path`, without fsync.

    The temporary file is `path` with the suffix `temporary_suffix`, which must differ between concurrent
    writers.
    """
    temporary_path = path.with_suffix(temporary_suffix)
    temporary_path.write_text(text, encoding="utf-8")
    temporary_path.replace(path)


def fsync_directory(path: Path) -> None:
    """Flushes the entries of the directory `path`, so that a created or renamed file survives a crash."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
