"""Divides CSV or JSON input into decode tasks, one for each block."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, assert_never

from nes_core.connectors.formats import Format, InputFormat
from nes_core.connectors.protocols import Interrupted, Reader
from nes_core.options import make_option_error
from nes_core.types import Schema
from nes_worker.batch import DeadLetter, RecordOrigin
from nes_worker.formats.base import DecodeErrorReporter, Decoder, DecodeTask
from nes_worker.formats.block_splitter import BlockSplitter
from nes_worker.formats.csv.decoder import CsvDecoder


class TextTaskReader:
    """A base class that owns the block splitter and decoder of one CSV or JSON split, and checkpoints them.

    The decoder is created at the first record, which may be a header.
    """

    def __init__(
        self,
        read_into: Callable[[memoryview], int],
        schema: Schema,
        options: InputFormat,
        source_name: str,
        error_reporter: DecodeErrorReporter,
    ) -> None:
        self._read_into = read_into
        self._schema = schema
        self._options = options
        self._source_name = source_name
        self._error_reporter = error_reporter
        self._splitter = self._create_splitter()
        self._decoder: Decoder | None = None

    def snapshot_state(self) -> dict[str, Any]:
        return {
            "cutter": self._splitter.snapshot_state(),
            "decoder": self._decoder.snapshot_state() if self._decoder else None,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._splitter.restore_state(state["cutter"])
        if state["decoder"] is not None:
            self._decoder = self._create_decoder()
            self._decoder.restore_state(state["decoder"])

    def _create_splitter(self) -> BlockSplitter:
        return BlockSplitter(self._read_into, self._options, 0, self._source_name)

    def _create_decoder(self) -> Decoder:
        arguments = self._schema, self._options, self._source_name, self._error_reporter
        match self._options.type:
            case Format.CSV:
                return CsvDecoder(*arguments)
            case Format.JSON:
                # A local import, so that CSV queries do not load Arrow's JSON reader.
                from nes_worker.formats.json.decoder import JsonDecoder

                return JsonDecoder(*arguments)
            case Format.PARQUET:
                raise make_option_error(f"cannot read PARQUET from {self._source_name}, which is not a file")
            case _:
                assert_never(self._options.type)


class ByteTaskReader(TextTaskReader):
    """Divides a byte stream into decode tasks. A record may span several reads."""

    def __init__(
        self,
        reader: Reader,
        schema: Schema,
        options: InputFormat,
        source_name: str,
        error_reporter: DecodeErrorReporter,
    ) -> None:
        read_into = partial(_read_and_count_bytes, reader, error_reporter)
        super().__init__(read_into, schema, options, source_name, error_reporter)

    def read_task(self, size: int) -> DecodeTask | None:
        while True:
            try:
                block = self._splitter.read_block(size)
            except Interrupted:
                self._report_incomplete_record()
                # The decoder is replaced and not reset, because earlier blocks may still use its header.
                self._splitter, self._decoder = self._create_splitter(), None
                continue
            if block is None:
                return None
            if not self._decoder and block.data[block.start : block.stop].tobytes().strip(b"\r\n"):
                self._decoder = self._create_decoder()
                block = self._decoder.read_header(block)
            if self._decoder and block.start < block.stop:
                return partial(self._decoder.decode, block)

    def _report_incomplete_record(self) -> None:
        if (text := self._splitter.incomplete_record).strip():
            origin = RecordOrigin(self._source_name, self._splitter.next_line, text)
            dead_letter = DeadLetter("unfinished", origin, "its stream was interrupted")
            self._error_reporter.add("unfinished_records", 1)
            self._error_reporter.write_dead_letters([dead_letter])


def _read_and_count_bytes(reader: Reader, error_reporter: DecodeErrorReporter, buffer: memoryview) -> int:
    """Reads from `reader` into `buffer`, increments the `bytes_in` counter, and returns the byte count.

    Counting each read prevents input without a record delimiter from being reported as idle.
    """
    error_reporter.add("bytes_in", byte_count := reader.read_into(buffer))
    return byte_count
