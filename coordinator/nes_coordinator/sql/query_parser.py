"""Overrides sqlglot's query grammar where Nestream's differs.

Nestream adds streaming windows, files, inline connectors and MODEL_INFERENCE, and has INTO at the end. The
other overrides record a location, or reject input that sqlglot tolerates, such as clauses in any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from sqlglot import exp
from sqlglot.tokenizer_core import TokenType

from nes_coordinator.sql import ast
from nes_coordinator.sql.clause_parser import ClauseParser
from nes_coordinator.sql.dialect import RESERVED_WORDS, restore_keyword
from nes_coordinator.sql.expression_parser import set_default_location
from nes_coordinator.sql.query_builder import build_relation
from nes_coordinator.sql.sqlglot_nodes import (
    END_LOCATION_KEY,
    RELATION_KEY,
    SPELLING_KEY,
    get_location,
    make_feature_error,
    make_unsupported_error,
)
from nes_coordinator.sql.token_parser import RecoverableParseError
from nes_core.errors import Code, NesError, format_suggestion

_QUERY_START_WORDS = ("SELECT", "WITH", "VALUES", "(")
_CLAUSE_WORDS = ("FROM", "WHERE", "GROUP", "WINDOW", "WATERMARK", "HAVING", "LIMIT", "INTO")
_UNSUPPORTED_CLAUSE_WORDS = ("ORDER", "SORT", "OFFSET", "FETCH", "QUALIFY", "EXCEPT", "INTERSECT")
_JOIN_TOKENS = {
    TokenType.JOIN,
    *ClauseParser.JOIN_METHODS,
    *ClauseParser.JOIN_SIDES,
    *ClauseParser.JOIN_KINDS,
}
_CLAUSE_PARSERS: dict[TokenType, Callable[[ClauseParser], tuple[str, Any]]] = (
    ClauseParser.QUERY_MODIFIER_PARSERS
)
_CLAUSE_RANKS = {
    token_type: rank
    for rank, token_types in enumerate(
        (
            {TokenType.COMMA, *_JOIN_TOKENS},
            {TokenType.WHERE},
            {TokenType.GROUP_BY, TokenType.WINDOW},
            {TokenType.HAVING},
            {TokenType.UNION},
            {TokenType.LIMIT},
        )
    )
    for token_type in token_types
}
_NON_ALIAS_WORDS = (
    RESERVED_WORDS
    | {*_CLAUSE_WORDS, *_UNSUPPORTED_CLAUSE_WORDS, "EMIT", "SET"}
    | {"PIVOT", "UNPIVOT", "TABLESAMPLE", "MATCH_RECOGNIZE", "LATERAL", "COLLATE", "USING"}
    | {"INNER", "LEFT", "RIGHT", "FULL", "OUTER", "CROSS", "NATURAL", "SEMI", "ANTI", "ASOF"}
)
"""The words that can follow a select item or a table, and therefore need AS to be an alias."""
_TABLE_FUNCTIONS = ("TABLE", "TUMBLE", "HOP", "CUMULATE", "SESSION")


class QueryParser(ClauseParser):
    QUERY_MODIFIER_PARSERS: ClassVar = {
        token_type: lambda self: self._parse_clause() for token_type in _CLAUSE_PARSERS
    }

    _last_bare_alias: tuple[int, exp.Expr | None] = (0, None)
    """The index of the token after the latest alias without AS, and that alias."""

    def is_at_query(self, distance: int = 0) -> bool:
        return self.peek_word(distance) in _QUERY_START_WORDS

    def parse_query_with_sink(self) -> ast.QueryWithSink:
        body = build_relation(self.parse_nested_rule(self._parse_whole_query))
        if not self._match(TokenType.INTO):
            return ast.QueryWithSink(body, None)
        if self._curr.token_type is TokenType.STRING:
            raise self.make_expected_error("a sink, such as File('out.csv' AS SINK.FILE_PATH)")
        is_inline = self.peek_word(1) == "("
        sink = self.parse_connector("SINK", is_inline=True) if is_inline else self.expect_identifier("a sink")
        if self.peek_word() == ",":
            raise make_unsupported_error("a second sink", "run one query for each", self.location)
        return ast.QueryWithSink(body, sink)

    def make_trailing_token_error(self, expected: str) -> NesError:
        """Returns the error for the current token, which follows a complete clause instead of `expected`."""
        word = self.peek_word().partition(" ")[0]
        if self.peek_word() in ("GROUP", "ORDER"):
            self._advance()
            return self.make_expected_error("BY")
        if word in _UNSUPPORTED_CLAUSE_WORDS:
            return make_feature_error(word.lower(), self.location)
        if word == "EMIT":
            return make_unsupported_error(word, "", self.location)
        if word == "WATERMARK":
            return make_unsupported_error("WATERMARK without a WINDOW before it", "", self.location)
        if word in _CLAUSE_WORDS:
            message = (
                f"{word} is out of order: clauses go in the order SELECT, FROM, WHERE, GROUP BY and WINDOW, "
                "HAVING, LIMIT, INTO, and INTO only at the very end"
            )
            return NesError(Code.InvalidQuerySyntax, message, self.location)
        # In `SELECT a FORM s`, the misspelt keyword has just been parsed as an alias.
        index, alias = self._last_bare_alias
        keywords = (*_CLAUSE_WORDS, "UNION", "JOIN")
        if alias and index == self._index and (hint := format_suggestion(alias.name, keywords)):
            message = f'unexpected "{alias.name.upper()}"{hint}'
            return NesError(Code.InvalidQuerySyntax, message, get_location(alias))
        return self.make_expected_error(expected, _CLAUSE_WORDS)

    def _match_r_paren(self, expression: exp.Expr | None = None) -> None:
        """Consumes the ")" after `expression`, or raises. `expression` is None after a subquery."""
        if expression:
            self.expect_token(TokenType.R_PAREN, '")"' if isinstance(expression, exp.Paren) else '"," or ")"')
        elif not self._match(TokenType.R_PAREN):
            raise RecoverableParseError(self.make_trailing_token_error('")"'))

    def _parse_whole_query(self) -> exp.Expr:
        query = self.require_node(self._parse_select(nested=True, parse_set_operation=False), "SELECT")
        return self.require_node(self._parse_query_modifiers(self._parse_set_operations(query)))

    def _parse_statement(self) -> exp.Expr:
        """Parses the query after the definitions of a WITH, where sqlglot accepts any statement."""
        location = self.location
        # `joins` prevents sqlglot from unwrapping the subquery, which would merge nested WITH scopes.
        return set_default_location(exp.Subquery(this=self._parse_whole_query(), joins=[]), location)

    def _parse_select_query(self, *args: Any, **kwargs: Any) -> exp.Expr | None:
        """Parses a query and records its location. Returns None if no query starts at the current token.

        Unlike sqlglot, does not accept a query that starts with FROM, as in DuckDB.
        """
        if not self.is_at_query():
            return None
        location = self.location
        query = super()._parse_select_query(*args, **kwargs)
        first = query
        while isinstance(first, exp.SetOperation):
            first = first.this
        set_default_location(first, location)
        return query

    def parse_set_operation(self, *args: Any, **kwargs: Any) -> exp.SetOperation | None:
        """Parses a set operation, or returns None unless the current token is a set operator.

        sqlglot's rule would silently drop the NATURAL of NATURAL UNION.
        """
        if self._curr.token_type not in self.SET_OPERATIONS:
            return None
        location = self.location
        return set_default_location(super().parse_set_operation(*args, **kwargs), location)

    def _parse_wrapped_select(self, table: bool = False) -> exp.Expr | None:
        """Parses a parenthesized query. Allows UNION after joins: `(a JOIN b ... UNION SELECT ...)`."""
        parse = super()._parse_wrapped_select
        return self.parse_nested_rule(lambda: self._parse_set_operations(parse(table)))

    def _parse_with(self, skip_with_token: bool = False) -> exp.With | None:
        if self._curr.token_type is not TokenType.WITH:
            return None
        if self._prev.token_type in (TokenType.UNION, TokenType.ALL):
            self.raise_expected_error("SELECT")
        location = self.location
        return set_default_location(super()._parse_with(skip_with_token), location)

    def _parse_cte(self) -> exp.CTE:
        """Parses one WITH definition. Unlike sqlglot, requires AS, and a comma before the next definition."""
        name = self._parse_any_identifier("a name for the WITH query", RESERVED_WORDS)
        alias = self._parse_column_aliases(name)
        self.expect_words("AS")
        query = self._parse_wrapped(lambda: self.parse_nested_rule(self._parse_whole_query))
        if self.peek_word() in ("WITH", "SEARCH"):
            self.raise_expected_error('"," or SELECT')
        return exp.CTE(this=query, alias=alias)

    def _parse_projections(self) -> tuple[list[exp.Expr], None]:
        """Parses the select list. Rejects an empty list, and BigQuery's SELECT AS."""
        if self._prev.token_type is TokenType.ALIAS:
            self._advance(-1)
        return self.require_node(self._parse_expressions() or None), None

    def _parse_into(self) -> None:
        """Disables sqlglot's INTO after the select list, because INTO follows the whole query in Nestream."""

    def _parse_clause(self) -> tuple[str, Any]:
        """Parses the clause at the current token, and returns its sqlglot argument key and value.

        Raises if the following clause is repeated or out of order.
        """
        token_type, location = self._curr.token_type, self.location
        if token_type is TokenType.LIMIT and self.peek_word(1) in (",", "+"):
            self._advance()  # sqlglot would drop the symbol.
            self.raise_expected_error("a number of rows")
        key, clause = _CLAUSE_PARSERS[token_type](self)
        if token_type is TokenType.LIMIT and self._prev.text.upper() in ("BY", "ONLY"):
            self._advance(-1)  # sqlglot would drop the word.
        for node in clause if isinstance(clause, list) else [clause]:
            set_default_location(node, location)
        is_out_of_order = False
        if token_type is TokenType.GROUP_BY and (watermarks := self.parse_watermarks()):
            clause.set("watermarks", watermarks)
            is_out_of_order = self._curr.token_type is TokenType.WINDOW
        next_type = self._curr.token_type
        is_out_of_order |= _CLAUSE_RANKS.get(next_type, math.inf) < _CLAUSE_RANKS.get(token_type, 0)
        if not clause or is_out_of_order or next_type is token_type:
            raise self.make_trailing_token_error("the end of the query")
        return key, clause

    def _parse_window_clause(self) -> list[Any] | None:
        if self._curr.token_type is TokenType.WINDOW and self.peek_word(2) != "AS":
            return [self.parse_streaming_window()]
        return super()._parse_window_clause()

    def _parse_join(self, *args: Any, **kwargs: Any) -> exp.Join | None:
        """Parses a join and the WINDOW clause after its condition. Returns None if no join follows."""
        if self._curr.token_type not in _JOIN_TOKENS and self._curr.token_type is not TokenType.COMMA:
            return None
        location, first_word = self.location, self.peek_word()
        join = super()._parse_join(*args, **kwargs)
        if join is None:
            self._parse_join_parts()
            self.raise_expected_error("a source" if first_word == "," else "JOIN")
        join.meta.update({SPELLING_KEY: first_word, END_LOCATION_KEY: self.location})
        join.set("windows", self._parse_window_clause())
        return set_default_location(join, location)

    def _values_to_select(self, values: exp.Values) -> Any:
        """Returns `values` unchanged, whereas sqlglot would wrap it in a SELECT."""
        return values

    def _parse_derived_table_values(self, allow_value_synonym: bool = False) -> exp.Values | None:
        if self._curr.token_type is not TokenType.VALUES:
            return None
        location = self.location
        return set_default_location(super()._parse_derived_table_values(), location)

    def _parse_value(self, values: bool = True) -> exp.Tuple:
        """Parses one row of VALUES, which must be non-empty and in parentheses."""
        row = self.parse_list(self.require_expression)
        return exp.Tuple(expressions=list(row))

    def _parse_table(self, *args: Any, **kwargs: Any) -> exp.Expr | None:
        location = self.location
        if {self.peek_word(), self.peek_word(1)} & {".", "/"}:
            message = "a source's name has no dot or slash; a file's path takes single quotes"
            raise NesError(Code.InvalidQuerySyntax, message, location)
        if self.peek_word() == "SELECT" and self._prev.token_type is not TokenType.L_PAREN:
            self.raise_expected_error("a source")
        return set_default_location(super()._parse_table(*args, **kwargs), location)

    def _parse_table_parts(self, *args: Any, **kwargs: Any) -> Any:
        """Parses a table name. Rejects PostgreSQL's `FROM name *`, whose `*` sqlglot would drop."""
        table = super()._parse_table_parts(*args, **kwargs)
        if self.peek_word() == "*":
            self.raise_expected_error("the next clause")
        return table

    def _parse_table_part(self, schema: bool = False) -> exp.Expr | None:
        """Parses a table name, a file path, an inline source or a MODEL_INFERENCE call.

        If `schema` is true, inline sources and MODEL_INFERENCE are not recognized.
        """
        location, word = self.location, self.peek_word()
        if self._match(TokenType.STRING):
            relation: ast.Relation = ast.File(location, self._prev.text)
        elif schema or self.peek_word(1) != "(" or (word in _TABLE_FUNCTIONS and self.peek_word(2)):
            return self.require_node(super()._parse_table_part(schema), "a source")
        elif self._match_text_seq("MODEL_INFERENCE", "("):
            model = self.expect_identifier("a model")
            self.expect_words(",")
            source = self.require_node(self.parse_nested_rule(self._parse_table), "a source")
            if alias := source.args.get("alias"):
                raise NesError(Code.InvalidQuerySyntax, 'expected ")", found an alias', get_location(alias))
            relation = ast.ModelInference(location, model, build_relation(source, is_table=True))
            self._match_r_paren()
        else:
            relation = self.parse_connector("SOURCE", is_inline=True)
        placeholder = exp.Var(this=word)
        placeholder.meta[RELATION_KEY] = relation
        return placeholder

    def _parse_alias(self, this: exp.Expr | None, explicit: bool = False) -> exp.Expr | None:
        if this is None or this.is_star or (explicit and self._curr.token_type is not TokenType.ALIAS):
            return this
        alias = self._parse_alias_name()
        return self.expression(exp.Alias(this=this, alias=alias)) if alias else this

    def _parse_table_alias(self, alias_tokens: Collection[TokenType] | None = None) -> exp.TableAlias | None:
        name = self._parse_alias_name()
        return self._parse_column_aliases(name) if name else None

    def _parse_column_aliases(self, name: exp.Expr) -> exp.TableAlias:
        columns = self.parse_list(self._parse_any_identifier) if self.peek_word() == "(" else ()
        return exp.TableAlias(this=name, columns=list(columns))

    def _parse_alias_name(self) -> exp.Expr | None:
        """Parses `[AS] name`, and returns the identifier, or None if there is no alias.

        sqlglot's rule reserves more words, and accepts AS without a name.
        """
        if self._match(TokenType.ALIAS):
            return self._parse_any_identifier("an alias", ("FROM",))
        next_word = self.peek_word(1)
        is_for_clause = (
            self.peek_word() == "FOR" and next_word.isidentifier() and next_word not in _NON_ALIAS_WORDS
        )
        if is_for_clause or not self.is_at_identifier(_NON_ALIAS_WORDS):
            return None
        alias = self._parse_any_identifier()
        self._last_bare_alias = (self._index, alias)
        restore_keyword(self._curr)
        return alias

    def _parse_any_identifier(
        self, expected: str = "a name", excluded_words: Collection[str] = ()
    ) -> exp.Expr:
        name = self.expect_identifier(expected, excluded_words)
        return self._identifier_expression(quoted=name.quoted)
