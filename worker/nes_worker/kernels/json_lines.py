"""Checks the line structure of JSON Lines input, without parsing the values."""

from __future__ import annotations

from nes_worker.kernels.field_spans import trim_whitespace
from nes_worker.kernels.intrinsics import equal_mask_64, trailing_zeros
from nes_worker.kernels.jit import ByteArray, inline, kernel

_OPEN_BRACE, _CLOSE_BRACE = b"{}"


@inline
def _find_line_end(data: ByteArray, offset: int, delimiter: int) -> int:
    while not equal_mask_64(data, offset, delimiter):
        offset += 64
    return offset + trailing_zeros(equal_mask_64(data, offset, delimiter))


@kernel
def count_objects(data: ByteArray, start: int, stop: int, delimiter: int) -> int:
    """Returns the number of non-blank lines in `data[start:stop]`, or 0 if any is not enclosed in braces.

    The brace check ensures that no object spans two lines. The last line must end with `delimiter`, and be
    followed by 64 bytes of padding.
    """
    object_count = 0
    while start < stop:
        line_end = _find_line_end(data, start, delimiter)
        content_start, content_stop = trim_whitespace(data, start, line_end)
        if content_start < content_stop:
            if data[content_start] != _OPEN_BRACE or data[content_stop - 1] != _CLOSE_BRACE:
                return 0
            object_count += 1
        start = line_end + 1
    return object_count
