"""Encodes batches as broker messages."""

from __future__ import annotations

from itertools import pairwise

import pyarrow as pa

from nes_core.connectors.formats import Format, OutputFormat
from nes_core.connectors.protocols import Context
from nes_worker.formats.text_encoder import TextEncoder


class EncodedMessages(list[bytes]):
    nbytes = 0


class MessageEncoder:
    """A thread-safe encoder of batches as messages of at most `rows_per_message` rows.

    A message has no header and no trailing record delimiter.
    """

    def __init__(self, context: Context, format: Format, rows_per_message: int) -> None:
        output = context.output_format or OutputFormat()
        self._encoder = TextEncoder(context.schema, format, output)
        self._delimiter_length = len(output.tuple_delimiter) if format is Format.CSV else 1
        self._rows_per_message = rows_per_message

    def encode(self, batch: pa.RecordBatch) -> EncodedMessages:
        buffer, offsets = self._encoder.encode_with_offsets(batch)
        text, delimiter_length = buffer.to_pybytes(), self._delimiter_length
        message_offsets = [*offsets[: -1 : self._rows_per_message].tolist(), len(text)]
        messages = EncodedMessages(
            [text[start : stop - delimiter_length] for start, stop in pairwise(message_offsets)]
        )
        messages.nbytes = len(text) - delimiter_length * len(messages)
        return messages
