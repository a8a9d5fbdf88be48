"""UTF-8 validation for the outputs that require it. String values may contain any bytes."""

from __future__ import annotations

import pyarrow as pa

from nes_worker.arrow import get_string_buffers

_MAX_ASCII = 0x7F


def is_utf8(strings: pa.Array) -> bool:
    """Returns whether every value of the binary array `strings` is valid UTF-8."""
    offsets, data = get_string_buffers(strings)
    if data[offsets[0] : offsets[-1]].max(initial=0) <= _MAX_ASCII:
        return True
    try:
        strings.cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return True


def find_invalid_utf8(strings: pa.Array) -> bytes:
    """Returns the first invalid UTF-8 value of `strings`, by binary search. Such a value must exist."""
    while len(strings) > 1:
        first_half = strings[: len(strings) // 2]
        strings = strings[len(first_half) :] if is_utf8(first_half) else first_half
    return bytes(strings[0].as_py())
