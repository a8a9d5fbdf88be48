"""Buffers the start of standard input, so that schema inference can read it before the query does."""

from __future__ import annotations

import os
import select

from nes_core.errors import Code, NesError

PATH = "-"
DESCRIPTOR = 0

_IDLE_TIMEOUT_SECONDS = 0.2
_peeked_bytes = bytearray()


def peek_bytes(size: int) -> tuple[bytes, bool]:
    """Returns the first `size` bytes of standard input without consuming them, and whether EOF was reached.

    Returns fewer bytes at EOF, or if no input arrives for `_IDLE_TIMEOUT_SECONDS` after at least two lines.
    """
    while len(_peeked_bytes) < size:
        if (
            _peeked_bytes.count(b"\n") >= 2
            and not select.select([DESCRIPTOR], [], [], _IDLE_TIMEOUT_SECONDS)[0]
        ):
            break
        try:
            data = os.read(DESCRIPTOR, size - len(_peeked_bytes))
        except OSError as error:
            raise NesError(Code.CannotOpenSource, f"cannot read standard input: {error.strerror}") from None
        if not data:
            return bytes(_peeked_bytes), True
        _peeked_bytes.extend(data)
    return bytes(_peeked_bytes), False


def read_peeked_into(buffer: memoryview) -> int:
    """Moves bytes that `peek_bytes` has buffered into `buffer`, and returns their count."""
    count = min(len(buffer), len(_peeked_bytes))
    buffer[:count] = _peeked_bytes[:count]
    del _peeked_bytes[:count]
    return count
