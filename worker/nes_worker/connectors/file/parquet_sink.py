"""The Parquet writer of the File sink. The file is readable only after the query has ended or stopped."""

from __future__ import annotations

from contextlib import ExitStack, closing

import pyarrow as pa

from nes_core.connectors.file import FileSink
from nes_core.connectors.protocols import Context
from nes_worker.connectors.file.output_file import OutputFile
from nes_worker.formats.parquet.writer import ParquetSerializer


class ParquetWriter:
    def __init__(self, options: FileSink, context: Context) -> None:
        with ExitStack() as on_failure:
            self._file = on_failure.enter_context(closing(OutputFile(options, context)))
            self._serializer = ParquetSerializer(context.schema)
            on_failure.pop_all()

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return self._serializer.convert_batch(batch)

    def write(self, encoded: pa.RecordBatch) -> None:
        self._file.verify_unchanged()
        if row_group := self._serializer.add_batch(encoded):
            self._file.write(row_group)

    def close(self) -> None:
        if not self._file.closed:
            with closing(self._file):
                self._file.write(self._serializer.finish_file())
