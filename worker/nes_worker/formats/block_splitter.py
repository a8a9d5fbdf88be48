"""Splits the bytes of a source into blocks of complete records.

Record boundaries are exact: the kernel examines every quote, at several gigabytes per second.
"""

from __future__ import annotations

import codecs
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nes_core.connectors.formats import Format, InputFormat, Quotes
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.limits import MAX_RECORD_BYTES
from nes_worker.formats.base import PADDING, Block
from nes_worker.kernels.csv_index import NO_QUOTES, RFC_QUOTES, TOGGLING_QUOTES, find_last_record_boundary

_UNSUPPORTED_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def get_record_syntax(options: InputFormat) -> tuple[int, int, int]:
    """Returns the field delimiter, record delimiter and quoting mode for the `csv_index` kernels."""
    if options.type is not Format.CSV or not options.allow_commas_in_strings:
        quoting = NO_QUOTES
    else:
        quoting = RFC_QUOTES if options.quotes is Quotes.RFC4180 else TOGGLING_QUOTES
    return options.field_delimiter[0], options.tuple_delimiter[0], quoting


class BlockSplitter:
    """Splits the byte stream of one file or connection into blocks."""

    def __init__(
        self, read_into: Callable[[memoryview], int], options: InputFormat, block_bytes: int, source_name: str
    ) -> None:
        self._read_into = read_into
        self._syntax = get_record_syntax(options)
        self._block_bytes = block_bytes
        self._source_name = source_name
        self._remainder = np.empty(0, np.uint8)
        self._next_line = 1
        self._is_at_end = False
        self.consumed_bytes = 0

    @property
    def incomplete_record(self) -> bytes:
        """The bytes that have been read after the last record boundary."""
        return self._remainder.tobytes()

    @property
    def next_line(self) -> int:
        return self._next_line

    def snapshot_state(self) -> dict[str, Any]:
        remainder = self.incomplete_record.decode("latin-1")
        return {
            "rest": remainder,
            "line": self._next_line,
            "bytes_cut": self.consumed_bytes,
            "ended": self._is_at_end,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._remainder = np.frombuffer(state["rest"].encode("latin-1"), np.uint8)
        self._next_line = state["line"]
        self.consumed_bytes = state["bytes_cut"]
        self._is_at_end = state["ended"]

    def read_block(self, size: int | None = None) -> Block | None:
        """Returns the next block of complete records, or None at end of input.

        Reads `size` bytes at a time, or `block_bytes` if `size` is None, until at least one record is
        complete.
        """
        while not self._is_at_end:
            # Each read at least doubles the remainder, so a long record is scanned in amortized linear time.
            remainder_length = len(self._remainder)
            read_size = max(size or self._block_bytes, remainder_length)
            data = np.empty(remainder_length + read_size + 2 * PADDING, np.uint8)
            data[PADDING : PADDING + remainder_length] = self._remainder
            byte_count = self._read_into(data[PADDING + remainder_length : -PADDING].data)
            start, stop = PADDING, PADDING + remainder_length + byte_count
            self._is_at_end = not byte_count
            if not self.consumed_bytes:
                start += self._get_bom_length(data[start : min(start + 4, stop)].tobytes())
            if self._is_at_end:
                if start == stop:
                    break
                data[stop] = self._syntax[1]
                stop += 1
            block_end, line_count, delimiter_count, delimiter_bitmap = self._find_block_end(data, start, stop)
            if block_end > start:
                # A view instead of a copy would keep the whole block in memory until the next read.
                self._remainder = data[block_end:stop].copy()
                self._check_record_lengths(data, start, block_end)
                self.consumed_bytes += block_end - PADDING - self._is_at_end
                self._next_line += line_count
                return Block(
                    data,
                    start,
                    block_end,
                    self._next_line - line_count,
                    line_count,
                    delimiter_count,
                    delimiter_bitmap,
                    start,
                )
            self._remainder = data[PADDING:stop]
            if self._is_at_end:
                raise self._make_error("a quote in this record is never closed", self._next_line)
            if stop - start > MAX_RECORD_BYTES:
                raise self._make_length_error(self._next_line)
        return None

    def _find_block_end(
        self, data: np.ndarray, start: int, stop: int
    ) -> tuple[int, int, int, NDArray[np.int64]]:
        delimiter_bitmap = np.empty((stop - start) // 64 + 1, np.int64)
        boundary = find_last_record_boundary(data, start, stop, *self._syntax, delimiter_bitmap)
        return *boundary, delimiter_bitmap

    def _get_bom_length(self, first_bytes: bytes) -> int:
        if first_bytes.startswith(_UNSUPPORTED_BOMS):
            raise self._make_error("the text is UTF-16 or UTF-32; save it as UTF-8", 1)
        return len(codecs.BOM_UTF8) if first_bytes.startswith(codecs.BOM_UTF8) else 0

    def _check_record_lengths(self, data: np.ndarray, start: int, stop: int) -> None:
        """Raises `NesError` if a record in `data[start:stop]` is longer than `MAX_RECORD_BYTES`."""
        line = self._next_line
        while stop - start > MAX_RECORD_BYTES:
            block_end, line_count, *_ = self._find_block_end(data, start, start + MAX_RECORD_BYTES + 1)
            if block_end == start:
                raise self._make_length_error(line)
            start, line = block_end, line + line_count

    def _make_length_error(self, line: int) -> NesError:
        limit = f"this record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"
        return self._make_error(f"{limit}; is a quote left open, or TUPLE_DELIMITER wrong?", line)

    def _make_error(self, message: str, line: int) -> NesError:
        return NesError(Code.CannotFormatSourceData, message, SourceLocation(self._source_name, line))
