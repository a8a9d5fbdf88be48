"""Runs sqlglot's tokenizer, the only code that decides where strings, quoted identifiers and comments end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from sqlglot.dialects.dialect import DialectType
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token, TokenType
from sqlglot.tokens import Tokenizer

from nes_coordinator.sql.source_text import Span, SpanKind

_INITIAL_SCAN_LENGTH = 256
_QUOTED_SPAN_KINDS = {
    TokenType.STRING: SpanKind.STRING,
    TokenType.HEREDOC_STRING: SpanKind.STRING,
    TokenType.IDENTIFIER: SpanKind.QUOTED_IDENTIFIER,
}


class BaseTokenizer(Tokenizer):
    """A tokenizer for the quotes and comments of Nestream's SQL, which recognizes no keywords."""

    IDENTIFIERS: ClassVar = ['"', "`"]
    STRING_ESCAPES: ClassVar = ["'", "\\"]
    NESTED_COMMENTS = False
    KEYWORDS: ClassVar[dict[str, TokenType]] = {}
    COMMANDS: ClassVar[set[TokenType]] = set()
    HAS_JINJA_COMMENTS = False
    """Whether `{# ... #}` is a comment. Fingerprints of checkpoint format 1 include its words."""

    def __init__(self, dialect: DialectType = None) -> None:
        # sqlglot adds Jinja comments and N'...' strings to every tokenizer class, with no setting for them.
        super().__init__(dialect)
        if not self.HAS_JINJA_COMMENTS:
            self._core.comments = {start: end for start, end in self._COMMENTS.items() if start != "{#"}
        self._core.format_strings = {
            start: end for start, end in self._FORMAT_STRINGS.items() if start.upper() != "N'"
        }

    def tokenize_prefix(self, text: str) -> tuple[list[Token], int | None]:
        """Returns the tokens of `text` up to an unterminated quote or comment, and its start offset.

        The offset is None if all quotes and comments are terminated.
        """
        try:
            return self.tokenize(text), None
        except TokenError:
            return self.tokens, self._core._start

    def scan_spans(self, text: str, start: int = 0) -> Iterator[Span]:
        """Yields the spans of `text` from the offset `start`. Requires a tokenizer without keywords.

        Tokenizes lazily, in growing ranges of whole lines, so a caller that stops early skips the remaining
        text.
        """
        length = _INITIAL_SCAN_LENGTH
        while start < len(text):
            end = text.find("\n", start + length) + 1 or len(text)
            tokens, unterminated_offset = self.tokenize_prefix(text[start:end])
            yield from _merge_tokens(tokens, start)
            start = end if unterminated_offset is None else start + unterminated_offset
            if unterminated_offset is not None and end == len(text):
                delimiter_end = start + len(get_opening_delimiter(text, start))
                yield Span(SpanKind.UNTERMINATED, start, delimiter_end)
                start = delimiter_end
            length *= 2


def get_opening_delimiter(text: str, offset: int) -> str:
    """Returns the delimiter of the string, quoted identifier or comment that starts at `offset`."""
    return text[offset : offset + (2 if text.startswith(("/*", "{#"), offset) else 1)]


def _merge_tokens(tokens: list[Token], base_offset: int) -> list[Span]:
    spans: list[Span] = []
    for token in tokens:
        kind, start = _QUOTED_SPAN_KINDS.get(token.token_type, SpanKind.UNQUOTED), base_offset + token.start
        if spans and spans[-1].end == start and spans[-1].kind is kind is SpanKind.UNQUOTED:
            start = spans.pop().start
        spans.append(Span(kind, start, base_offset + token.end + 1))
    return spans
