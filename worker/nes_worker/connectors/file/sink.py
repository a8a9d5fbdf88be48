"""The File sink. CSV and JSON Lines are written as each batch arrives."""

from __future__ import annotations

import gzip
import io
import zlib
from functools import partial
from typing import Any

import pyarrow as pa

from nes_core.connectors.file import FileSink
from nes_core.connectors.formats import Format, OutputFormat
from nes_core.connectors.protocols import Context, Writer
from nes_core.errors import Code, NesError
from nes_worker.connectors.file.output_file import OutputFile
from nes_worker.connectors.restore import get_saved_position, make_not_restorable_error
from nes_worker.formats.text_encoder import TextEncoder

_GZIP_LEVEL = 3
_GZIP_WBITS = 16 + zlib.MAX_WBITS


def open_file_sink(options: FileSink, context: Context) -> Writer:
    if options.format is not Format.PARQUET:
        return TextWriter(options, context)
    if context.resumption:
        operation = f"write the Parquet file {options.file_path}, which is valid only after it is closed"
        raise make_not_restorable_error(operation, "write CSV or JSON")
    from nes_worker.connectors.file.parquet_sink import ParquetWriter

    return ParquetWriter(options, context)


class TextWriter:
    """Writes CSV or JSON Lines.

    With gzip, each batch is a separate gzip member, so that compute threads compress in parallel and the file
    is valid after every write.
    """

    def __init__(self, options: FileSink, context: Context) -> None:
        output_format = context.output_format or OutputFormat()
        self._options = options
        self._encoder = TextEncoder(context.schema, options.format, output_format)
        saved_position = get_saved_position(context)
        self._file = OutputFile(options, context, append=options.append, saved_position=saved_position)
        try:
            if not (saved_position or self._file.is_shared):
                self._write_preamble(output_format.tuple_delimiter if options.format is Format.CSV else b"\n")
            self._file.downgrade_lock()
        except NesError:
            self._file.close()
            raise

    def _write_preamble(self, record_delimiter: bytes) -> None:
        """Writes the header to an empty file, or `record_delimiter` to a file whose last record lacks one."""
        tail = self._file.read_tail(len(record_delimiter))
        if tail and self._options.is_gzipped:
            tail = self._read_decompressed_tail(len(record_delimiter))
        if tail != record_delimiter:
            self._file.write(self._compress_if_gzipped(record_delimiter if tail else self._encoder.header))

    def _read_decompressed_tail(self, count: int) -> bytes:
        tail = b""
        try:
            with io.FileIO(self._file.fileno(), closefd=False) as raw, gzip.GzipFile(fileobj=raw) as file:
                raw.seek(0)
                for data in iter(partial(file.read, 1 << 20), b""):
                    tail = (tail + data)[-count:]
        except (OSError, EOFError, zlib.error) as error:
            message = f"cannot append to {self._options.file_path}, which is not a valid gzip file: {error}"
            raise NesError(Code.CannotOpenSink, message) from None
        return tail

    def _compress_if_gzipped(self, text: bytes | memoryview) -> bytes | memoryview:
        return zlib.compress(text, _GZIP_LEVEL, _GZIP_WBITS) if self._options.is_gzipped else text

    def encode(self, batch: pa.RecordBatch) -> bytes | memoryview:
        return self._compress_if_gzipped(self._encoder.encode(batch))

    def write(self, encoded: bytes | memoryview) -> None:
        self._file.write(encoded)

    def flush(self) -> None:
        self._file.flush()

    def position(self) -> dict[str, Any] | None:
        return self._file.get_position()

    def close(self) -> None:
        self._file.close()
