"""Escapes control characters, so that printed user data cannot inject terminal commands."""

from __future__ import annotations

import re

# Control characters except tab and line feed, bidirectional overrides, and surrogates from file names.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Returns `text` with its control characters as backslash escapes, except for line feeds and tabs."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def escape_control_bytes(data: bytes | memoryview) -> bytes:
    return escape_control_characters(str(data, "utf-8", "backslashreplace")).encode()


def escape_to_single_line(text: str) -> str:
    """Returns `text` with all control characters as backslash escapes, including line feeds and tabs."""
    return escape_control_characters(text).replace("\n", "\\n").replace("\t", "\\t")
