"""The split readers of the File source for Parquet files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nes_core.connectors.protocols import Context
from nes_worker.connectors.file.input_file import ReopenableFile, translate_read_errors
from nes_worker.connectors.file.prefix_checksum import PrefixChecksum
from nes_worker.connectors.restore import make_restore_error
from nes_worker.formats.arrow_input import find_required_indices
from nes_worker.formats.parquet.file import ParquetFile
from nes_worker.formats.parquet.reader import ParquetBatch, read_batches


class ParquetReader:
    live = False

    def __init__(self, file: ReopenableFile, context: Context) -> None:
        self._file = file
        # Validate the schema before the sink is opened. The footer is discarded and read again later,
        # because the footers of thousands of files would use too much memory.
        self._required_indices = find_required_indices(context, ParquetFile(file).schema, file.name)
        self._batches: Iterator[ParquetBatch] | None = None
        self._first_row = 0

    def read_batch(self, size: int) -> ParquetBatch | None:
        self._batches = self._batches or read_batches(
            ParquetFile(self._file), self._required_indices, size, self._first_row
        )
        return next(self._batches, None)

    def close(self) -> None:
        self._batches = iter(())


class ResumableParquetReader(ParquetReader):
    """A `ParquetReader` that supports checkpoints, and resumes at `position` unless that is None.

    `checksum` covers the file up to the end of the last row group from which rows were read.
    """

    def __init__(
        self,
        file: ReopenableFile,
        context: Context,
        checksum: PrefixChecksum,
        position: dict[str, Any] | None,
    ) -> None:
        with translate_read_errors(file.name), file.open_verified() as raw_file:
            checksum.restore_from_file(raw_file, position and position["prefix"])
        self._checksum = checksum
        # Column names and types are in the footer, which the prefix checksum does not cover.
        self._column_signatures = [f"{field.name} {field.type}" for field in ParquetFile(file).schema]
        if position and position["rows"] and position["columns"] != self._column_signatures:
            raise make_restore_error(file.name, "has other columns than at the checkpoint")
        super().__init__(file, context)
        self._first_row = self._row_count = position["rows"] if position else 0

    def read_batch(self, size: int) -> ParquetBatch | None:
        if batch := super().read_batch(size):
            self._row_count += batch.num_rows
            with translate_read_errors(self._file.name), self._file.open_verified() as file:
                self._checksum.extend_from_file(file, batch.row_groups.get_end_offset())
        return batch

    def position(self) -> dict[str, Any]:
        return {
            "rows": self._row_count,
            "columns": self._column_signatures,
            "prefix": self._checksum.get_position(),
        }
