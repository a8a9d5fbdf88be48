"""The settings and keywords in which Nestream's SQL differs from sqlglot's base dialect.

sqlglot has about 300 keywords, and Nestream reserves 20. `classify_tokens` converts each non-reserved keyword
to an identifier where an operand or a name is expected, so END, LEFT and WINDOW are valid column names.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import ClassVar

from sqlglot import exp
from sqlglot.dialects.dialect import Dialect
from sqlglot.tokenizer_core import Token, TokenType
from sqlglot.tokens import Tokenizer

from nes_coordinator.sql.tokenizer import BaseTokenizer

RESERVED_WORDS = frozenset(
    {"AND", "AS", "CASE", "DISTINCT", "ELSE", "FALSE", "FROM", "HAVING", "INTO", "JOIN"}
    | {"NOT", "NULL", "ON", "OR", "SELECT", "THEN", "TRUE", "UNION", "WHEN", "WHERE"}
)
"""The keywords that must be quoted to be used as a column or source name."""

TRIM_FUNCTIONS_BY_SIDE = {"BOTH": "TRIM", "LEADING": "LTRIM", "TRAILING": "RTRIM"}

_INHERITED_OPERATORS = ("==", "!=", "<>", "<=", ">=", "||", "::", "->", "=>")
# After an operand, sqlglot reads these as operators of other databases, and Nestream as aliases.
_REMOVED_KEYWORDS = (
    *("DEFAULT", "ISNULL", "KEEP", "LIST", "NOTNULL", "OPERATOR", "OVERLAPS", "STRAIGHT_JOIN"),
    "CHAR VARYING",
)
_INVALID_TOKEN = TokenType.BACKSLASH
"""A token type that no rule of the grammar accepts. `TokenType.UNKNOWN` is a data type."""


class NestreamTokenizer(BaseTokenizer):
    HAS_JINJA_COMMENTS = True
    SINGLE_TOKENS: ClassVar = {**BaseTokenizer.SINGLE_TOKENS, **dict.fromkeys("{}?", _INVALID_TOKEN)}
    KEYWORDS: ClassVar = {
        **{
            keyword: token_type
            for keyword, token_type in Tokenizer.KEYWORDS.items()
            if keyword in _INHERITED_OPERATORS
            or (keyword.replace(" ", "").isidentifier() and keyword not in _REMOVED_KEYWORDS)
        },
        "!>": TokenType.LTE,
        "!<": TokenType.GTE,
        "<=>": TokenType.LT_EQ_GT,
        "TOP": TokenType.TOP,
        "MATCH_RECOGNIZE": TokenType.MATCH_RECOGNIZE,
        "UINT8": TokenType.UTINYINT,
        "UINT16": TokenType.USMALLINT,
        "UINT32": TokenType.UINT,
        "UINT64": TokenType.UBIGINT,
        "FLOAT32": TokenType.FLOAT,
        "FLOAT64": TokenType.DOUBLE,
        "VARSIZED": TokenType.VARBINARY,
    }


def _create_dialect() -> Dialect:
    """Returns Nestream's dialect as a `Dialect` instance, since sqlglot registers subclasses globally."""
    dialect = Dialect()
    vars(dialect).update(
        tokenizer_class=NestreamTokenizer,
        SET_OP_DISTINCT_BY_DEFAULT={**Dialect.SET_OP_DISTINCT_BY_DEFAULT, exp.Union: False},
        STRICT_STRING_CONCAT=True,
        SUPPORTS_LIMIT_ALL=True,
        SUPPORTS_USER_DEFINED_TYPES=False,
    )
    return dialect


DIALECT = _create_dialect()


def _get_token_types(keywords: str) -> frozenset[TokenType]:
    """Returns the token types of the comma-separated `keywords` and symbols."""
    token_types = {**NestreamTokenizer.SINGLE_TOKENS, **NestreamTokenizer.KEYWORDS}
    return frozenset(token_types[keyword] for keyword in keywords.split(", "))


_RESERVED = _get_token_types(", ".join(RESERVED_WORDS))
_INFIX_KEYWORDS = _get_token_types("BETWEEN, LIKE, ILIKE, ESCAPE, IN, IS, FOR, DIV")
_BEFORE_OPERAND = (
    (_RESERVED - _get_token_types("NULL, TRUE, FALSE, UNION"))
    | (_INFIX_KEYWORDS - _get_token_types("IN, IS"))
    | _get_token_types("(, [, ., +, -, /, %, =, !=, <, <=, >, >=, ||, =>")
    | _get_token_types("GROUP BY, ORDER BY, PARTITION BY, QUALIFY, WITH, RECURSIVE")
    | {TokenType.COMMA}
)
_WORDS = frozenset(
    {TokenType.VAR, TokenType.IDENTIFIER}
    | {token_type for keyword, token_type in NestreamTokenizer.KEYWORDS.items() if keyword.isidentifier()}
)
_NAMES = _WORDS - _RESERVED - _INFIX_KEYWORDS
_ANY = frozenset(TokenType)
_PREFIX_KEYWORD_CONTEXTS: dict[TokenType, tuple[frozenset[TokenType], frozenset[TokenType]]] = {
    token_type: (previous_types, next_types)
    for keywords, previous_types, next_types in (
        ("VALUES, UNNEST", _ANY, _get_token_types("(")),
        ("ROLLUP, CUBE", _get_token_types("GROUP BY") | {TokenType.COMMA}, _get_token_types("(")),
        ("DATE, TIME, TIMESTAMP", _ANY, frozenset({TokenType.STRING})),
        ("INTERVAL", _ANY, frozenset({TokenType.STRING, TokenType.NUMBER})),
        ("TOP", _get_token_types("SELECT"), frozenset({TokenType.NUMBER})),
        (
            "ALL",
            _get_token_types("SELECT, GROUP BY"),
            _ANY - _get_token_types("., FROM, AS") - {TokenType.COMMA},
        ),
        ("WITH, TABLE", _get_token_types("(, =>"), _NAMES),
        ("RECURSIVE", _get_token_types("WITH"), _WORDS - _RESERVED),
        ("LATERAL", _get_token_types("FROM, JOIN") | {TokenType.COMMA}, _get_token_types("(, TABLE, UNNEST")),
        ("REPLACE", _get_token_types("OR"), _get_token_types("TABLE, VIEW")),
    )
    for token_type in _get_token_types(keywords)
}
"""Maps each keyword that can start an operand to the token types allowed before and after it."""

_STRING_ESCAPE = re.compile(r"(\\.)|''", re.DOTALL)


def classify_tokens(tokens: Sequence[Token], text: str) -> list[Token]:
    """Returns the `tokens` of one statement in `text`, normalized for the parser.

    Keywords in the position of a name become identifiers, `.5` becomes one number, and strings retain their
    backslashes. Comments are removed, because sqlglot reads directives from them.
    """
    result: list[Token] = []
    expects_operand, previous_type = False, TokenType.SENTINEL
    is_create = bool(tokens) and tokens[0].token_type is TokenType.CREATE
    for index, token in enumerate(tokens, 1):
        token.comments, token_type = [], token.token_type
        if token_type is TokenType.STRING:
            token.text = _STRING_ESCAPE.sub(lambda match: match[1] or "'", text[token.start + 1 : token.end])
        elif token_type is TokenType.NUMBER and previous_type is TokenType.DOT:
            token.text, token.start = f".{token.text}", result.pop().start
        elif token.text == "!" and token_type is TokenType.NOT and not expects_operand:
            token.token_type = _INVALID_TOKEN
        elif token_type is TokenType.VAR:
            token.token_type = token_type if token.text.isidentifier() else _INVALID_TOKEN
        elif expects_operand and token_type is not TokenType.IDENTIFIER and token.text[0].isalpha():
            next_types = [each.token_type for each in tokens[index : index + 2]] + [TokenType.SENTINEL] * 2
            if not _is_keyword(previous_type, token, next_types, is_create):
                token.token_type = TokenType.VAR
                if " " in token.text:
                    result.append(_split_first_word(token, text))
        result.append(token)
        expects_operand = _precedes_operand(result, expects_operand)
        previous_type = token.token_type
    return result


def restore_keyword(token: Token) -> None:
    """Restores the keyword type of `token` if `classify_tokens` has converted it to an identifier.

    This is needed after an alias that is spelled like an operator.
    """
    if token.token_type is TokenType.VAR:
        token.token_type = NestreamTokenizer.KEYWORDS.get(token.text.upper(), TokenType.VAR)


def _split_first_word(token: Token, text: str) -> Token:
    """Splits a two-word `token` of `text`, such as PRIMARY KEY, and returns a token for the first word.

    `token` is modified in place to cover only the second word.
    """
    start, lengths = token.start, [len(word) for word in token.text.split()]
    token.start = token.end + 1 - lengths[1]
    token.text = text[token.start : token.end + 1]
    return Token(TokenType.VAR, text[start : start + lengths[0]], start=start, end=start + lengths[0] - 1)


def _is_keyword(previous_type: TokenType, token: Token, next_types: list[TokenType], is_create: bool) -> bool:
    """Returns whether `token` is a keyword at a position where an operand is expected.

    `previous_type` and `next_types` describe the adjacent tokens. `is_create` is true in a CREATE statement.
    """
    token_type = token.token_type
    if " " in token.text:
        # ORDER BY starts a window definition, and GROUP BY may follow an alias that looks like an operator.
        may_start_clause = previous_type is TokenType.L_PAREN or previous_type in _WORDS - _RESERVED
        is_clause = token_type in _BEFORE_OPERAND and may_start_clause
        return is_clause or previous_type is TokenType.ALIAS or next_types[0] is TokenType.L_PAREN
    if previous_type is TokenType.DOT:
        return False
    if previous_type is TokenType.ALIAS:
        return token_type is TokenType.FROM or (
            is_create and token_type in (TokenType.SELECT, TokenType.WITH)
        )
    if token_type is TokenType.WITH and next_types[0] in _INFIX_KEYWORDS:
        return next_types[1] is TokenType.ALIAS  # `WITH like AS`, and not `with LIKE a`
    if context := _PREFIX_KEYWORD_CONTEXTS.get(token_type):
        return previous_type in context[0] and next_types[0] in context[1]
    return token_type in _RESERVED


def _precedes_operand(tokens: list[Token], is_at_operand: bool) -> bool:
    """Returns whether an operand or a name is expected after `tokens[-1]`.

    `is_at_operand` is whether one was expected at the position of `tokens[-1]` itself.
    """
    match token_type := tokens[-1].token_type:
        case TokenType.VAR if tokens[-1].text.upper() in TRIM_FUNCTIONS_BY_SIDE:
            return [token.text.upper() for token in tokens[-3:-1]] == ["TRIM", "("]
        case TokenType.STAR:
            return not is_at_operand  # a multiplication, and not `SELECT *`
        case TokenType.NOT | TokenType.ALL:
            return is_at_operand  # a prefix, and not `a NOT IN` or `UNION ALL`
        case TokenType.L_PAREN:
            return len(tokens) == 1 or tokens[-2].token_type is not TokenType.OVER
        case _:
            return token_type in _BEFORE_OPERAND
