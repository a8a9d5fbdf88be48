"""The sinks for tests and debugging: Checksum, Print and Void."""

from __future__ import annotations

import sys
import time
from contextlib import closing

import numpy as np
import pyarrow as pa

from nes_core.connectors.debug_sinks import ChecksumSink, PrintSink, VoidSink
from nes_core.connectors.formats import Format, Header, OutputFormat
from nes_core.connectors.protocols import Context
from nes_core.system.terminal import escape_control_bytes
from nes_worker.connectors.file.output_file import OutputFile
from nes_worker.connectors.file.verified_output import translate_write_errors
from nes_worker.connectors.restore import get_saved_position
from nes_worker.formats.text_encoder import TextEncoder

# Independent of the OUTPUT_FORMATTER options, so that checksums are comparable across settings.
_OUTPUT_FORMAT = OutputFormat(quote_strings=True, null_text="NULL", float_decimals=6, header=Header.NONE)
_HEADER = "Count:UINT64:NOT_NULLABLE,Checksum:UINT64:NOT_NULLABLE"


class ChecksumWriter:
    """Counts the lines and sums the signed bytes of the CSV that NebulaStream would write."""

    def __init__(self, options: ChecksumSink, context: Context) -> None:
        self._encoder = TextEncoder(context.schema, Format.CSV, _OUTPUT_FORMAT, quote_chars=False)
        self._file = OutputFile(options, context)
        totals: list[int] = get_saved_position(context) or [0, 0]
        self._line_count, self._byte_sum = totals

    def encode(self, batch: pa.RecordBatch) -> tuple[int, int]:
        signed_bytes = np.frombuffer(self._encoder.encode(batch), np.int8)
        return int(np.count_nonzero(signed_bytes == ord("\n"))), int(signed_bytes.sum(dtype=np.int64))

    def write(self, encoded: tuple[int, int]) -> None:
        self._file.verify_unchanged()
        self._line_count += encoded[0]
        self._byte_sum += encoded[1]

    def flush(self) -> None:
        self._file.verify_unchanged()

    def position(self) -> list[int]:
        return [self._line_count, self._byte_sum]

    def close(self) -> None:
        if not self._file.closed:
            with closing(self._file):
                self._file.write(f"{_HEADER}\n{self._line_count},{self._byte_sum % (1 << 64)}\n".encode())
                self._file.flush()


class PrintWriter:
    """Writes rows to the worker's standard output, without a header."""

    def __init__(self, options: PrintSink, context: Context) -> None:
        self._encoder = TextEncoder(context.schema, options.format, context.output_format or OutputFormat())
        self._delay_seconds = options.delay_ms / 1000

    def encode(self, batch: pa.RecordBatch) -> memoryview:
        return self._encoder.encode(batch)

    def write(self, encoded: memoryview) -> None:
        with translate_write_errors("standard output"):
            sys.stdout.flush()
            sys.stdout.buffer.write(escape_control_bytes(encoded) if sys.stdout.isatty() else encoded)
            sys.stdout.buffer.flush()
        if self._delay_seconds:
            time.sleep(self._delay_seconds)

    def close(self) -> None:
        pass


class VoidWriter:
    """Discards all rows."""

    def __init__(self, options: VoidSink, context: Context) -> None:
        pass

    def encode(self, batch: pa.RecordBatch) -> None:
        pass

    def write(self, encoded: None) -> None:
        pass

    def close(self) -> None:
        pass
