"""Options of the File source and sink, and the expansion of a source's path to its input files."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nes_core.connectors.common import FormattedSink, parse_path
from nes_core.connectors.formats import Compression, Format, infer_compression, infer_format
from nes_core.connectors.protocols import SourceOptions
from nes_core.options import make_option_error, option
from nes_core.system import stdin
from nes_core.system.globs import find_matching_files, has_wildcard

QUERY_INPUTS_KEY = "SINK.QUERY_INPUTS"


def find_input_files(path: str, resolve_path: Callable[[str], Path] = Path) -> list[str]:
    """Returns the files that a File source reads. `path` is a file, a glob pattern or a Parquet directory.

    `resolve_path` maps a path in a query to a local path.
    """
    directory_pattern = "*.parquet" if infer_format(path) is Format.PARQUET else None
    return find_matching_files(path, resolve_path, directory_pattern)


@dataclass(frozen=True, kw_only=True)
class FileSource(SourceOptions):
    runtime = "nes_worker.connectors.file.source:open_file_source"

    file_path: str = option(parse=parse_path)
    compression: Compression | None = None
    """The compression of the input files, or None to infer it from each file's extension."""
    follow: bool = False

    @property
    def live(self) -> bool:
        return self.follow or self.file_path == stdin.PATH

    @property
    def may_have_splits(self) -> bool:
        """Whether `file_path` has wildcards, or may be a Parquet directory on this host or on a worker."""
        # Unlike `Path.is_file`, this raises no error for a path that only a worker can access.
        is_local_file = os.path.isfile(self.file_path)  # noqa: PTH113
        is_parquet = infer_format(self.file_path) is Format.PARQUET
        return has_wildcard(self.file_path) or (is_parquet and not is_local_file)

    @property
    def path(self) -> str:
        return self.file_path

    @classmethod
    def relocate(cls, options: Mapping[str, str], move: Callable[[str], str]) -> dict[str, str]:
        path = options.get("SOURCE.FILE_PATH", stdin.PATH)
        return dict(options) if path == stdin.PATH else {**options, "SOURCE.FILE_PATH": move(path)}


@dataclass(frozen=True, kw_only=True)
class FileBackedSink(FormattedSink):
    """The options of a sink that writes to `file_path`."""

    file_path: str = option(parse=parse_path)
    query_inputs: tuple[str, ...] = option((), parse=lambda text: tuple(json.loads(text)))
    """The input paths of the query on all workers, which the sink must not overwrite. Set by the planner."""

    @property
    def path(self) -> str:
        return self.file_path


@dataclass(frozen=True, kw_only=True)
class FileSink(FileBackedSink):
    runtime = "nes_worker.connectors.file.sink:open_file_sink"

    append: bool = False
    compression: Compression | None = None
    """The compression of the output file, or None to infer it from the extension of `file_path`."""

    def __post_init__(self) -> None:
        if self.format is Format.PARQUET and self.append:
            raise make_option_error(f"APPEND is not supported for the Parquet file {self.file_path}")
        if self.format is Format.PARQUET and self.is_gzipped:
            raise make_option_error(f"cannot gzip {self.file_path}: Parquet has its own compression")

    @property
    def is_gzipped(self) -> bool:
        return (self.compression or infer_compression(self.file_path)) is Compression.GZIP
