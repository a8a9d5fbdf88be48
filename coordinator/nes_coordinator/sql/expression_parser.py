"""Overrides sqlglot's expression grammar where Nestream's differs.

Most overrides record a location, or reject malformed input that sqlglot tolerates, such as a missing THEN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

from nes_coordinator.sql import ast
from nes_coordinator.sql.dialect import TRIM_FUNCTIONS_BY_SIDE
from nes_coordinator.sql.expression_builder import EXPECTED_TYPE, build_expression
from nes_coordinator.sql.sqlglot_nodes import LOCATION_KEY, SPELLING_KEY
from nes_coordinator.sql.token_parser import TokenParser
from nes_coordinator.sql.type_names import DATA_TYPES_BY_NAME, find_data_type
from nes_core.errors import Code, NesError, SourceLocation

T = TypeVar("T")

_PREDICATE_TOKENS = frozenset(TokenParser.RANGE_PARSERS) - {TokenType.FOR}
_BINARY_OPERATOR_TOKENS = frozenset(
    {
        TokenType.AND,
        TokenType.OR,
        TokenType.DPIPE,
        *TokenParser.EQUALITY,
        *TokenParser.COMPARISON,
        *TokenParser.FACTOR,
    }
)
_RESERVED_VALUES = {TokenType.CASE, TokenType.TRUE, TokenType.FALSE, TokenType.NULL}


def set_default_location(node: T, location: SourceLocation) -> T:
    """Returns `node`, after setting its location to `location` if it is a sqlglot node without one."""
    if isinstance(node, exp.Expr):
        node.meta.setdefault(LOCATION_KEY, location)
    return node


class ExpressionParser(TokenParser):
    # All comparisons have one precedence, and bind tighter than IS, IN, BETWEEN and LIKE.
    COMPARISON: ClassVar = {**TokenParser.COMPARISON, TokenType.EQ: exp.EQ, TokenType.NEQ: exp.NEQ}
    # As a column operator, `->` would log the string after it, and take cubic time in a chain.
    BITWISE: ClassVar = {**TokenParser.BITWISE, TokenType.ARROW: exp.JSONExtract}
    COLUMN_OPERATORS: ClassVar = {
        token_type: TokenParser.COLUMN_OPERATORS[token_type]
        for token_type in (TokenType.DOT, TokenType.DCOLON)
    }
    RANGE_PARSERS: ClassVar = {
        token_type: lambda self, this: self._parse_predicate(this) for token_type in _PREDICATE_TOKENS
    }

    # sqlglot's function classes reorder, add and drop arguments, so a plain call stays an `exp.Anonymous`.
    # The function registry then receives the name and the arguments as they were written.
    FUNCTIONS: ClassVar = {}
    FUNCTION_PARSERS: ClassVar = {
        "CAST": lambda self: self._parse_special_call(lambda: self._parse_cast(strict=True)),
        "CASTTOTYPE": lambda self: self._parse_special_call(lambda: self._parse_cast(strict=True)),
        "TRY_CAST": lambda self: self._parse_special_call(lambda: self._parse_cast(strict=False)),
        "EXTRACT": lambda self: self._parse_special_call(self._parse_extract_arguments),
        "SUBSTRING": lambda self: self._parse_special_call(self._parse_substring_arguments),
        "TRIM": lambda self: self._parse_special_call(self._parse_trim_arguments),
    }
    NO_PAREN_FUNCTION_PARSERS: ClassVar = {"CASE": TokenParser.NO_PAREN_FUNCTION_PARSERS["CASE"]}

    ID_VAR_TOKENS: ClassVar = TokenParser.ID_VAR_TOKENS - _RESERVED_VALUES
    PLACEHOLDER_PARSERS: ClassVar = {}
    # Disables a shortcut for simple arguments, which would bypass `_parse_unary` and the depth limit.
    LAMBDA_ARG_TERMINATORS: ClassVar = frozenset()
    PRIMARY_PARSERS: ClassVar = {
        **TokenParser.PRIMARY_PARSERS,
        TokenType.NUMBER: lambda self, token: self._parse_number_literal(token),
    }

    def parse_expression(self) -> ast.Expression:
        return build_expression(self.require_expression())

    def require_expression(self) -> exp.Expr:
        return self.require_node(self._parse_disjunction())

    def require_node(self, node: T | None, expected: str = "an expression") -> T:
        if node is None:
            self.raise_expected_error(expected)
        return node

    def _parse_csv(self, parse_method: Callable[[], T | None], sep: TokenType = TokenType.COMMA) -> list[T]:
        """Parses `sep`-separated items with `parse_method`. Unlike sqlglot, rejects an empty item."""
        first = parse_method()
        items = [] if first is None else [first]
        while items and self._match(sep):
            items.append(self.require_node(parse_method()))
        return items

    def _parse_unary(self) -> exp.Expr | None:
        location, first_word = self.location, self.peek_word()
        if first_word == "UNSIGNED" and self.peek_word(1) in DATA_TYPES_BY_NAME and self.peek_word(2) == "(":
            # The name of the function in `UNSIGNED INT(7)` has two words.
            self._next.text, self._next.token_type = f"UNSIGNED {self._next.text}", TokenType.VAR
            self._advance()
        elif self._match(TokenType.TABLE):
            # The first argument of a window table function.
            table = self.require_node(self._parse_table_parts(schema=True))
            table.set("partition", self._parse_partition_by())
            return set_default_location(table, location)
        operand = inner = self.parse_nested_rule(super()._parse_unary)
        while isinstance(inner, exp.Paren):
            inner = inner.this
        set_default_location(inner, location)
        if operand is None and (first_word == "+" or self._curr.token_type in _BINARY_OPERATOR_TOKENS):
            self.raise_expected_error("an expression")
        if first_word == "+" and operand and operand.is_star:
            raise NesError(Code.InvalidQuerySyntax, 'expected an expression after "+", found "*"', location)
        return operand

    def _parse_window(self, this: exp.Expr | None, alias: bool = False) -> exp.Expr | None:
        """Parses OVER, FILTER or WITHIN GROUP after the call `this`, and records the keyword's location."""
        if isinstance(this, exp.Case):
            return this
        keyword, node = self._curr, super()._parse_window(this, alias)
        return self.expression(node, keyword) if node and node is not this else node

    def _parse_function_call(self, *args: Any, **kwargs: Any) -> exp.Expr | None:
        """Parses a function call, or returns None after a dot.

        Method calls are excluded because sqlglot needs cubic time for a chain such as `a.f().g()`.
        """
        return (
            None if self._prev.token_type is TokenType.DOT else super()._parse_function_call(*args, **kwargs)
        )

    def _parse_star_op(self, *keywords: str) -> list[exp.Expr] | None:
        """Parses one of `keywords`, such as EXCLUDE, after `*`. Returns None if none is present.

        The operand is required, because sqlglot silently drops a keyword that has none.
        """
        return self.require_node(super()._parse_star_op(*keywords)) if self.peek_word() in keywords else None

    def _parse_number_literal(self, token: Token) -> exp.Expr:
        # Otherwise 0x1F or 1_000 would be a number with an alias.
        if self._curr.start == token.end + 1 and self.peek_word().isidentifier():
            location = self.statement.source.get_location(token.start)
            raise NesError(
                Code.InvalidQuerySyntax, f"{token.text}{self._curr.text} is not a number", location
            )
        return self.expression(exp.Literal(this=token.text, is_string=False), token)

    def _is_predicate_ahead(self) -> bool:
        if self._curr.token_type is not TokenType.NOT:
            return self._curr.token_type in _PREDICATE_TOKENS
        if self._next.token_type not in _PREDICATE_TOKENS - {TokenType.IS}:
            self.raise_expected_error("an operator")
        return True

    def _parse_predicate(self, subject: exp.Expr | None) -> exp.Expr | None:
        """Parses the predicate on `subject` whose keyword is the previous token, and records its location."""
        keyword = self._tokens[self._index - 2]
        keyword = keyword if keyword.token_type is TokenType.NOT else self._prev
        parse = TokenParser.RANGE_PARSERS[self._prev.token_type]
        predicate: exp.Expr | None = parse(self, self.require_node(subject))
        location = self.statement.source.get_location(keyword.start)
        set_default_location(predicate.this if isinstance(predicate, exp.Not) else predicate, location)
        self._is_predicate_ahead()  # Rejects NOT NULL, which sqlglot accepts after a predicate.
        return predicate

    def _parse_is_rhs(self, distinct: bool = False) -> exp.Expr | None:
        if distinct:
            return super()._parse_is_rhs(distinct)
        word = self.expect_one_of(("NULL", "NAN", "TRUE", "FALSE"), "NULL, NAN, TRUE, FALSE or DISTINCT FROM")
        if word == "NAN":
            return exp.Var(this=word)
        return self.expression(exp.Null() if word == "NULL" else exp.Boolean(this=word == "TRUE"), self._prev)

    def _parse_in(self, this: exp.Expr | None, alias: bool = False) -> exp.In:
        self.expect_words("(")
        if self.peek_word() == ")":
            self.raise_expected_error("an expression")
        self._advance(-1)
        return self.parse_nested_rule(lambda: super(ExpressionParser, self)._parse_in(this, alias))

    def _parse_between(self, this: exp.Expr | None) -> exp.Between:
        """Parses the bounds of `this BETWEEN low AND high`. Unlike sqlglot, requires the AND."""
        low = self.require_node(self._parse_bitwise())
        self.expect_words("AND")
        return self.expression(exp.Between(this=this, low=low, high=self._parse_bitwise()))

    def _parse_escape(self, this: exp.Expr | None) -> exp.Expr | None:
        """Parses an optional ESCAPE clause after the LIKE predicate `this`.

        Accepts any operand, such as CHAR('!'), whereas sqlglot accepts only a string.
        """
        if not self._match(TokenType.ESCAPE):
            return this
        return self.expression(exp.Escape(this=this, expression=self._parse_bitwise()))

    def _parse_case(self) -> exp.Expr | None:
        """Parses a CASE expression. Unlike sqlglot, requires each THEN and a value after ELSE."""
        keyword, subject, branches = self._prev, self._parse_disjunction(), list[exp.If]()
        while not branches or self._curr.token_type is TokenType.WHEN:
            self.expect_words("WHEN")
            condition = self.require_expression()
            self.expect_words("THEN")
            branches.append(self.expression(exp.If(this=condition, true=self._parse_disjunction())))
        default = self.require_expression() if self._match(TokenType.ELSE) else None
        self.expect_words("END")
        return self.expression(exp.Case(this=subject, ifs=branches, default=default), keyword)

    def _parse_special_call(self, parse_arguments: Callable[[], exp.Expr]) -> exp.Expr:
        """Parses a call with keywords between its arguments using `parse_arguments`, and requires the ")".

        sqlglot's own rules for these calls allow a missing ")", drop empty arguments and clauses, and reject
        comparisons.
        """
        name_token = self._tokens[self._index - 2]
        call = (
            exp.Anonymous(this=name_token.text, expressions=[])
            if self.peek_word() == ")"
            else parse_arguments()
        )
        if self.peek_word() != ")":
            self.raise_expected_error('")"')
        return self.expression(call, name_token)

    def _parse_cast(self, strict: bool, safe: bool | None = None) -> exp.Expr:
        value = self.require_expression()
        self.expect_words("AS")
        return self.build_cast(strict=strict, this=value, to=self._parse_types())

    def _parse_extract_arguments(self) -> exp.Expr:
        field = self.expect_one_of(("YEAR", "MONTH", "DAY"))
        self.expect_words("FROM")
        return exp.Anonymous(this=f"{field}_OF", expressions=[self.require_expression()])

    def _parse_substring_arguments(self) -> exp.Expr:
        """Parses the arguments of SUBSTRING: `text, ...` or `text [FROM start] [FOR length]`."""
        arguments = self._parse_csv(self.require_expression)
        if len(arguments) == 1 and self.peek_word() in ("FROM", "FOR"):
            has_start = self._match(TokenType.FROM)
            arguments.append(self.require_expression() if has_start else exp.Literal.number(1))
            if self._match(TokenType.FOR):
                arguments.append(self.require_expression())
        return exp.Anonymous(this="SUBSTRING", expressions=arguments)

    def _parse_trim_arguments(self) -> exp.Expr:
        """Parses the arguments of TRIM: `[side] text, ...` or `[side] [characters] FROM text`."""
        has_side = self.peek_word(1) not in (",", ")") and self._match_texts(TRIM_FUNCTIONS_BY_SIDE)
        name = TRIM_FUNCTIONS_BY_SIDE[self._prev.text.upper()] if has_side else "TRIM"
        arguments = [] if self.peek_word() == "FROM" else self._parse_csv(self.require_expression)
        if self._match(TokenType.FROM):
            arguments.insert(0, self.require_expression())
        return exp.Anonymous(this=name, expressions=arguments)

    def _parse_types(self, check_func: bool = False, *args: Any, **kwargs: Any) -> exp.Expr | None:
        """Parses a data type with an optional UNSIGNED prefix, and records its spelling and location.

        If `check_func` is true, the tokens may be an operand instead, and sqlglot's rule applies unchanged.
        """
        if check_func:
            return super()._parse_types(check_func, *args, **kwargs)
        start, location = self._index, self.location
        self._match_text_seq("UNSIGNED")
        node: exp.Expr | None
        if find_data_type(self.peek_word()) and self.peek_word(1) in ("ARRAY", "UNSIGNED"):
            # sqlglot would read the alias in `a::INT array` as a part of the type.
            node = exp.DataType(this=exp.DType.UNKNOWN)
            self._advance()
        else:
            node = super()._parse_types(check_func, *args, **kwargs) if self.peek_word() else None
        if node is None:
            self.raise_expected_error(EXPECTED_TYPE, DATA_TYPES_BY_NAME)
        words = (token.text.upper() for token in self._tokens[start : self._index])
        node.meta[SPELLING_KEY] = " ".join(words)
        return set_default_location(node, location)
