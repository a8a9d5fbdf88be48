"""Removes the trailing `#` comment from a line of a `.test` file."""

from __future__ import annotations

import re
from typing import ClassVar

from nes_coordinator.sql.source_text import SpanKind
from nes_coordinator.sql.tokenizer import BaseTokenizer

_LINE_COMMENT_START = re.compile("#|--")
_DATA_TOKEN = re.compile(r""""[^"]*"|(?<!\w)'[^']*'|(?P<comment>(?<=\s)#|#(?=\s))""")


class _BlockCommentTokenizer(BaseTokenizer):
    """A tokenizer that recognizes only `/* */` comments, so that a `#` after `--` is still found."""

    COMMENTS: ClassVar = [("/*", "*/")]


def strip_sql_comment(line: str, open_delimiter: str) -> tuple[str, str]:
    """Returns `line` up to its first `#` outside quotes, and the delimiter still open at the end of `line`.

    `open_delimiter` is the delimiter returned for the statement's previous line, since a string or block
    comment may span lines. An empty string means that no delimiter is open.
    """
    text = open_delimiter + line
    for kind, start, end in _BlockCommentTokenizer().scan_spans(text):
        if kind is SpanKind.UNTERMINATED:
            return line, text[start:end]
        if kind is SpanKind.UNQUOTED and (match := _LINE_COMMENT_START.search(text, start, end)):
            return text[len(open_delimiter) : match.start()] + text[match.start() :].partition("#")[0], ""
    return line, ""


def strip_data_comment(line: str) -> str:
    """Returns `line` up to its first `#` that is outside quotes and next to white space."""
    return next((line[: match.start()] for match in _DATA_TOKEN.finditer(line) if match["comment"]), line)
