"""Divides broker messages into decode tasks.

Each message contains only complete records, and a malformed message does not affect any other message.
"""

from __future__ import annotations

import codecs
import io
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from nes_core.connectors.formats import Format, InputFormat, OnError
from nes_core.connectors.protocols import MessageReader
from nes_core.errors import Code, NesError, SourceLocation, format_value_for_error
from nes_core.types import Schema
from nes_worker.batch import Batch, DeadLetter, RecordOrigin, find_true_indices
from nes_worker.formats.base import Block, DecodeErrorReporter, Decoder, DecodeTask
from nes_worker.formats.block_splitter import get_record_syntax
from nes_worker.formats.text_input import TextTaskReader
from nes_worker.kernels.csv_index import RFC_QUOTES

_UNCLOSED_QUOTE_ERROR = "a quote is never closed"

_UnclosedMessages: TypeAlias = list[tuple[int, bytes]]
"""The line number and the payload of each message that ends inside a quoted field."""


class MessageTaskReader(TextTaskReader):
    """Concatenates the messages of each read into one block."""

    def __init__(
        self,
        reader: MessageReader,
        schema: Schema,
        options: InputFormat,
        source_name: str,
        error_reporter: DecodeErrorReporter,
    ) -> None:
        super().__init__(self._read_joined_messages, schema, options, source_name, error_reporter)
        self._reader = reader
        self._joined_messages = io.BytesIO()

    def read_task(self, size: int) -> DecodeTask | None:
        if not (messages := self._reader.read_messages(size)):
            return None
        text, unclosed_messages = self._join_messages(messages)
        self._joined_messages = io.BytesIO(text)
        block = self._splitter.read_block(len(text))
        assert block, "the joined messages end with an unquoted record delimiter"
        unclosed_messages = [(block.first_line + line, message) for line, message in unclosed_messages]
        if not self._decoder and text.strip(b"\r\n" + self._options.tuple_delimiter):
            self._decoder = self._create_decoder()
            block = self._decoder.read_header(block)
        return partial(self._decode_block, self._decoder, block, unclosed_messages)

    def _read_joined_messages(self, buffer: memoryview) -> int:
        return self._joined_messages.readinto(buffer)

    def _join_messages(self, messages: Sequence[bytes]) -> tuple[bytes, _UnclosedMessages]:
        """Returns `messages` joined by the record delimiter, and the messages with an unclosed quote.

        Each message with an unclosed quote is replaced by a blank line, and listed with the 0-based index of
        that line.
        """
        delimiter = self._options.tuple_delimiter
        text = delimiter.join(messages)
        self._error_reporter.add("bytes_in", len(text) - len(messages) + 1)
        if text.count(delimiter) >= len(messages) or codecs.BOM_UTF8 in text:
            messages = [message.removeprefix(codecs.BOM_UTF8).removesuffix(delimiter) for message in messages]
            text = delimiter.join(messages)
        unclosed_messages = []
        is_json_lines = self._options.type is Format.JSON and delimiter == b"\n"
        if is_json_lines and text.count(delimiter) >= len(messages):
            text = delimiter.join(map(_collapse_multiline_json, messages))
        elif get_record_syntax(self._options)[2] == RFC_QUOTES and b'"' in text:
            pattern = _build_unclosed_quote_pattern(self._options)
            is_unclosed = pc.match_substring_regex(pa.array(messages, pa.large_binary()), pattern)
            valid_messages, line, previous_index = list(messages), 0, 0
            for index in find_true_indices(is_unclosed).tolist():
                line += sum(message.count(delimiter) + 1 for message in valid_messages[previous_index:index])
                unclosed_messages.append((line, valid_messages[index]))
                valid_messages[index], previous_index = b"", index
            text = delimiter.join(valid_messages) if unclosed_messages else text
        return text + delimiter, unclosed_messages

    def _decode_block(
        self, decoder: Decoder | None, block: Block, unclosed_messages: _UnclosedMessages
    ) -> Batch | None:
        if unclosed_messages:
            if self._options.on_error is not OnError.SKIP:
                line, message = unclosed_messages[0]
                reason = f"{_UNCLOSED_QUOTE_ERROR} in the message {format_value_for_error(message)}"
                raise NesError(Code.CannotFormatSourceData, reason, SourceLocation(self._source_name, line))
            self._error_reporter.add("skipped_records", len(unclosed_messages))
            self._error_reporter.write_dead_letters(
                DeadLetter("malformed", RecordOrigin(self._source_name, line, message), _UNCLOSED_QUOTE_ERROR)
                for line, message in unclosed_messages
            )
        return decoder.decode(block) if decoder and block.start < block.stop else None


def _collapse_multiline_json(message: bytes) -> bytes:
    """Returns `message` as one line if it is a multi-line JSON object, or unchanged if it is JSON Lines."""
    if message.lstrip().partition(b"\n")[0].rstrip().endswith(b"}"):
        return message
    # Like a line feed, a tab is valid between tokens and invalid inside a string.
    return message.replace(b"\n", b"\t")


def _build_unclosed_quote_pattern(options: InputFormat) -> str:
    """Returns a regex that matches CSV text, with the delimiters of `options`, that ends in a quoted field.

    A quote opens a quoted field only as the first byte of the field.
    """
    delimiters = "".join(rf"\x{byte:02x}" for byte in options.field_delimiter + options.tuple_delimiter)
    open_field = '"(?:[^"]|"")*'
    unquoted_text = f'[^"{delimiters}][^{delimiters}]*'
    return rf'^(?:(?:{open_field}")?(?:{unquoted_text})?[{delimiters}])*{open_field}$'
