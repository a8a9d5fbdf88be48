"""Splits a script into statements at the semicolon tokens."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from sqlglot.tokenizer_core import Token, TokenType

from nes_coordinator.sql.dialect import NestreamTokenizer
from nes_coordinator.sql.source_text import SourceText
from nes_coordinator.sql.tokenizer import get_opening_delimiter
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.limits import MAX_SQL_BYTES

_WHITESPACE = re.compile(r"\s*")
_CURLY_QUOTE = re.compile("[\u2018-\u201f\u00b4]")
_CURLY_QUOTE_MESSAGE = "curly quotes do not work in SQL: type ' around a string and \" around a name"


class UnterminatedTokenError(NesError):
    """Raised if a script ends inside a string, quoted identifier or comment. More input may complete it."""


@dataclass(frozen=True)
class TokenizedStatement:
    """The text and tokens of one statement. `tokens` is empty if `text` has only comments."""

    text: str
    tokens: list[Token]
    source: SourceText
    """The text to which the offsets of `tokens` refer. It may include other statements."""

    def reject_curly_quotes(self) -> None:
        for token in () if self.text.isascii() else self.tokens:
            is_quoted = token.token_type in (TokenType.STRING, TokenType.IDENTIFIER)
            if not is_quoted and (match := _CURLY_QUOTE.search(token.text)):
                location = self.source.get_location(token.start + match.start())
                raise NesError(Code.InvalidQuerySyntax, _CURLY_QUOTE_MESSAGE, location)


class StatementEndDetector:
    """Detects incrementally which lines may end a statement, without tokenizing earlier lines again."""

    def __init__(self) -> None:
        self._open_delimiter = ""
        self._is_after_semicolon = True
        self._has_skipped_line = False

    def consume_line(self, line: str) -> bool:
        """Consumes the next `line` of the script, and returns whether the script may be complete.

        Returns False only if the script is known to end inside a statement or a comment.
        """
        # Only `split_script` rejects a very long line quickly.
        self._has_skipped_line |= len(line) > MAX_SQL_BYTES
        if self._has_skipped_line:
            return True
        text = self._open_delimiter + line
        tokens, offset = NestreamTokenizer().tokenize_prefix(text)
        self._open_delimiter = "" if offset is None else get_opening_delimiter(text, offset)
        if tokens:
            self._is_after_semicolon = tokens[-1].token_type is TokenType.SEMICOLON
        return self._is_after_semicolon and offset is None


def split_script(script: SourceText) -> Iterator[TokenizedStatement]:
    """Yields the statements of `script`, followed by the text after the final semicolon.

    At most `MAX_SQL_BYTES` characters are tokenized at a time, so a longer statement is rejected quickly.
    """
    text, start = script.text, 0
    while True:
        start = _skip_whitespace(text, start)
        is_last_range = len(text) - start <= MAX_SQL_BYTES
        end = len(text) if is_last_range else text.rfind(";", start, start + MAX_SQL_BYTES + 1) + 1
        source = script.extract_range(start, end)
        tokens, unterminated_offset = NestreamTokenizer().tokenize_prefix(source.text)
        offset = first_index = 0
        for index, token in enumerate(tokens):
            if token.token_type is TokenType.SEMICOLON:
                yield _make_statement(source, offset, token.start, tokens[first_index:index])
                offset, first_index = token.start + 1, index + 1
        if is_last_range:
            if unterminated_offset is not None:
                raise _make_unterminated_error(source, unterminated_offset)
            yield _make_statement(source, offset, len(source.text), tokens[first_index:])
            return
        if not offset:
            raise _make_length_error(script.get_location(start))
        start += offset


def _skip_whitespace(text: str, start: int) -> int:
    match = _WHITESPACE.match(text, start)
    return match.end() if match else start


def _make_statement(source: SourceText, start: int, end: int, tokens: list[Token]) -> TokenizedStatement:
    text = source.text[start:end].lstrip()
    start = end - len(text)
    try:
        byte_count = len(text.encode())
    except UnicodeEncodeError as error:
        location = source.get_location(start + error.start)
        raise NesError(Code.InvalidQuerySyntax, "the statement is not UTF-8", location) from None
    if byte_count > MAX_SQL_BYTES:
        raise _make_length_error(source.get_location(start))
    return TokenizedStatement(text, tokens, source)


def _make_length_error(location: SourceLocation) -> NesError:
    message = f"the statement is longer than the limit of {MAX_SQL_BYTES} bytes"
    return NesError(Code.UnsupportedQuery, message, location)


def _make_unterminated_error(source: SourceText, offset: int) -> NesError:
    delimiter, hint = source.text[offset], ""
    if delimiter == "'" and "\\'" in source.text[offset + 1 :]:
        hint = "; a quote after a backslash does not close it"
    elif delimiter not in "/{" and _CURLY_QUOTE.search(source.text):
        hint = f"; {_CURLY_QUOTE_MESSAGE}"
    token_name = {"'": "string", "/": "comment", "{": "comment"}.get(delimiter, "quoted name")
    message = f"this {token_name} is never closed{hint}"
    return UnterminatedTokenError(Code.InvalidQuerySyntax, message, source.get_location(offset))
