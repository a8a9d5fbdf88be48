"""Extends sqlglot's `Parser` with coded errors, depth and backtracking limits, and token matching."""

from __future__ import annotations

import importlib.util
import re
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from sqlglot import exp, tokens
from sqlglot.errors import ParseError
from sqlglot.tokenizer_core import Token, TokenType

from nes_coordinator.sql.ast import Identifier
from nes_coordinator.sql.dialect import DIALECT, classify_tokens
from nes_coordinator.sql.script import TokenizedStatement
from nes_coordinator.sql.sqlglot_nodes import LOCATION_KEY, make_identifier
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion, format_value_for_error
from nes_core.limits import MAX_SQL_DEPTH

if TYPE_CHECKING or not tokens.SQLGLOTC_INSTALLED:
    from sqlglot import parser as sqlglot_parser
else:
    # sqlglotc shadows sqlglot's parser module with a compiled one, whose Parser cannot be subclassed.
    _spec = importlib.util.spec_from_file_location("_parser", Path(tokens.__file__).with_name("parser.py"))
    sqlglot_parser = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sqlglot_parser)

T = TypeVar("T")
E = TypeVar("E", bound=exp.Expr)

_MAX_REREADS_PER_TOKEN = 16
"""The limit on sqlglot's backtracking, which would need exponential time on some malformed input."""
_SQLGLOT_EXPECTATION = re.compile(r"Expect(?:ing|ed) ([\w ]+?|\W)(?: but got .*| after .*)?", re.DOTALL)


class RecoverableParseError(ParseError):
    """Wraps `error` in a `ParseError`, which sqlglot's parser may catch to backtrack to another rule."""

    def __init__(self, error: NesError) -> None:
        super().__init__(error.message)
        self.error = error


class TokenParser(sqlglot_parser.Parser):
    """The base parser for the tokens of one statement, which converts sqlglot's errors to `NesError`."""

    def __init__(self, statement: TokenizedStatement) -> None:
        super().__init__(dialect=DIALECT)
        statement.reject_curly_quotes()
        self.statement = statement
        self.sql = statement.source.text
        self.depth = 0
        self.redacts_errors = False
        """Whether error messages omit the token's text, which may be an incorrectly quoted password."""
        self._tokens = classify_tokens(statement.tokens, self.sql)
        self._tokens_size = len(self._tokens)
        self._remaining_rereads = _MAX_REREADS_PER_TOKEN * (self._tokens_size + 100)
        self._advance(0)

    @property
    def location(self) -> SourceLocation:
        """The location of the current token, or of the end of the statement."""
        return self.statement.source.get_location(self._curr.start if self._curr else self._prev.end + 1)

    def expression(self, instance: E, token: Token | None = None, comments: list[str] | None = None) -> E:
        if token:
            instance.meta[LOCATION_KEY] = self.statement.source.get_location(token.start)
        return instance if instance.is_primitive else self.validate_expression(instance)

    def validate_expression(self, expression: E, args: list[Any] | None = None) -> E:
        if expression.error_messages(args):
            self.raise_expected_error("an expression")
        return expression

    def raise_error(self, message: str, token: Token | None = None) -> NoReturn:
        """Raises an error at the current token, without sqlglot's `message`, which may quote a secret."""
        match = _SQLGLOT_EXPECTATION.fullmatch(message)
        expected = (match[1] if len(match[1]) > 1 else f'"{match[1]}"') if match else "the end of the clause"
        self.raise_expected_error(expected)

    def raise_expected_error(self, expected: str, suggestions: Collection[str] = ()) -> NoReturn:
        """Raises a `RecoverableParseError` stating that `expected` is missing at the current token.

        The message proposes one of `suggestions` if that is similar to the token.
        """
        raise RecoverableParseError(self.make_expected_error(expected, suggestions))

    def _warn_unsupported(self) -> None:
        """Suppresses sqlglot's warning, which quotes the statement and so may log a secret."""

    def _retreat(self, index: int) -> None:
        if index != self._index:
            self._remaining_rereads -= self._index - index
            if self._remaining_rereads < 0:
                message = (
                    f"the statement is ambiguous beyond the limit of {_MAX_REREADS_PER_TOKEN} parsing passes"
                )
                raise NesError(Code.UnsupportedQuery, message, self.location)
            self._advance(index - self._index)

    def parse_nested_rule(self, parse: Callable[[], T]) -> T:
        """Returns `parse()`, called with `depth` incremented. Raises if `depth` exceeds `MAX_SQL_DEPTH`."""
        if self.depth > MAX_SQL_DEPTH:
            raise self.make_depth_error()
        self.depth += 1
        try:
            return parse()
        finally:
            self.depth -= 1

    def make_depth_error(self) -> NesError:
        message = f"the statement is nested deeper than the limit of {MAX_SQL_DEPTH} levels"
        return NesError(Code.UnsupportedQuery, message, self.location)

    def make_expected_error(
        self, expected: str, suggestions: Collection[str] = (), code: Code = Code.InvalidQuerySyntax
    ) -> NesError:
        hint = format_suggestion(self.peek_word(), suggestions) if self.peek_word() not in suggestions else ""
        found = _describe_token(self._curr, self.redacts_errors)
        return NesError(code, f"expected {expected}, found {found}{hint}", self.location)

    def peek_word(self, distance: int = 0) -> str:
        """Returns the text of the token `distance` ahead in upper case, or "" if it is quoted or absent."""
        if self._index + distance >= self._tokens_size:
            return ""
        token = self._tokens[self._index + distance]
        return "" if token.token_type in self.TEXT_MATCH_EXCLUDED_TOKENS else token.text.upper()

    def expect_words(self, *words: str) -> None:
        for word in words:
            if not self._match_text_seq(word):
                raise self.make_expected_error(word if word.isalpha() else f'"{word}"')

    def expect_one_of(
        self, words: Collection[str], expected: str = "", code: Code = Code.InvalidQuerySyntax
    ) -> str:
        if not self._match_texts(tuple(words)):
            raise self.make_expected_error(expected or f"one of {', '.join(words)}", words, code)
        return self._prev.text.upper()

    def expect_token(self, token_type: TokenType, expected: str) -> str:
        """Consumes a token of `token_type` and returns its text, or raises an error that names `expected`."""
        if not self._match(token_type):
            raise self.make_expected_error(expected)
        return self._prev.text

    def expect_string(self, expected: str = "a string") -> str:
        return self.expect_token(TokenType.STRING, f"{expected} in single quotes")

    def is_at_identifier(self, excluded_words: Collection[str] = ()) -> bool:
        word = self.peek_word()
        is_quoted = self._curr.token_type is TokenType.IDENTIFIER
        return is_quoted or (word.isidentifier() and word not in excluded_words)

    def expect_identifier(self, expected: str = "a name", excluded_words: Collection[str] = ()) -> Identifier:
        """Consumes and returns a quoted identifier, or any word that is not in `excluded_words`.

        Otherwise raises an error that names `expected`.
        """
        if not self.is_at_identifier(excluded_words):
            raise self.make_expected_error(expected)
        token, location = self._curr, self.location
        self._advance()
        return make_identifier(token.text, token.token_type is TokenType.IDENTIFIER, location)

    def parse_list(self, parse_item: Callable[[], T], *, allow_empty: bool = False) -> tuple[T, ...]:
        """Parses a parenthesized, comma-separated list with `parse_item`. `allow_empty` permits `()`."""
        self.expect_words("(")
        items = [] if allow_empty and self.peek_word() == ")" else [parse_item()]
        while self._match(TokenType.COMMA):
            items.append(parse_item())
        self.expect_token(TokenType.R_PAREN, '"," or ")"')
        return tuple(items)


def _describe_token(token: Token, is_redacted: bool) -> str:
    if not token:
        return "the end of the statement"
    # A string may be a password.
    if token.token_type is TokenType.STRING:
        return "a string"
    if is_redacted and token.text not in (",", "(", ")", "="):
        return "a quoted name" if token.token_type is TokenType.IDENTIFIER else "text outside single quotes"
    # Pasted text may contain characters that are invisible or resemble ASCII characters.
    symbol = next((char for char in token.text if not (char.isascii() or char.isalnum())), None)
    detail = f" with the character U+{ord(symbol):04X} {unicodedata.name(symbol, '')}" if symbol else ""
    return f'"{format_value_for_error(token.text, quoted=False)}"{detail.rstrip()}'
