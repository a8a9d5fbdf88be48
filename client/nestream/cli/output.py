"""Writes to standard output and standard error, escaping control characters that could reach a terminal."""

from __future__ import annotations

import os
import sys

from nes_core.errors import Code, NesError
from nes_core.system.terminal import escape_control_bytes, escape_control_characters


def write_to_stdout(data: bytes | memoryview) -> None:
    """Writes `data` to standard output, and escapes its control bytes if that is a terminal.

    The write is unbuffered, so rows appear immediately and a thread blocked on a full pipe holds no lock.
    """
    descriptor = sys.stdout.fileno()
    remaining = memoryview(escape_control_bytes(data) if os.isatty(descriptor) else data)
    try:
        while remaining:
            remaining = remaining[os.write(descriptor, remaining) :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise NesError(Code.CannotOpenSink, f"cannot write to standard output: {error.strerror}") from None


def write_line(text: str) -> None:
    write_to_stdout(f"{text}\n".encode(errors="backslashreplace"))


def print_to_stderr(message: object) -> None:
    print(escape_control_characters(str(message)), file=sys.stderr)
