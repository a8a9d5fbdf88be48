"""Selects the `DecodeTaskReader` for a split, by whether it delivers batches, messages or bytes."""

from __future__ import annotations

from nes_core.connectors.formats import InputFormat
from nes_core.connectors.protocols import BatchReader, MessageReader, SplitReader
from nes_core.types import Schema
from nes_worker.formats.base import DecodeErrorReporter, DecodeTaskReader
from nes_worker.formats.text_input import ByteTaskReader


def create_task_reader(
    reader: SplitReader,
    schema: Schema,
    options: InputFormat,
    source_name: str,
    error_reporter: DecodeErrorReporter,
) -> DecodeTaskReader:
    # The imports are local, so that a query loads only the modules for its own input.
    if isinstance(reader, BatchReader):
        from nes_worker.formats.arrow_input import ArrowTaskReader

        return ArrowTaskReader(reader, schema, options, source_name, error_reporter)
    if isinstance(reader, MessageReader):
        from nes_worker.formats.message_input import MessageTaskReader

        return MessageTaskReader(reader, schema, options, source_name, error_reporter)
    return ByteTaskReader(reader, schema, options, source_name, error_reporter)
