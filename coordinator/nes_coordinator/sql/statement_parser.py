"""Parses the statements around queries: CREATE, SHOW, DROP and EXPLAIN."""

from __future__ import annotations

from dataclasses import replace

from sqlglot.tokenizer_core import TokenType

from nes_coordinator.sql import statements
from nes_coordinator.sql.query_parser import QueryParser
from nes_coordinator.sql.sqlglot_nodes import make_unsupported_error
from nes_coordinator.sql.statements import EXPLAIN_FORMATS, EXPLAIN_STAGES, ObjectType, Statement
from nes_coordinator.sql.token_parser import RecoverableParseError
from nes_core.errors import Code, NesError

_PLURAL_NAMES = {
    ObjectType.LOGICAL_SOURCE: "LOGICAL SOURCES",
    ObjectType.PHYSICAL_SOURCE: "PHYSICAL SOURCES",
    ObjectType.SINK: "SINKS",
    ObjectType.MODEL: "MODELS",
    ObjectType.QUERY: "QUERIES",
    ObjectType.WORKER: "WORKERS",
    ObjectType.VERSION: "VERSION",
}
_TYPES_WITH_IDS = (ObjectType.PHYSICAL_SOURCE, ObjectType.QUERY)
_UNSUPPORTED_STATEMENTS = ("INSERT", "UPDATE", "DELETE", "MERGE", "ALTER", "TRUNCATE", "COPY", "DESCRIBE")


class StatementParser(QueryParser):
    def parse_statement(self) -> Statement:
        """Parses all tokens as one statement."""
        location = self.location
        try:
            statement = self._parse_any_statement()
        except RecoverableParseError as parse_error:
            raise parse_error.error from None
        except RecursionError:
            # Rules of sqlglot for unsupported syntax, such as a[1][1]..., recurse without counting levels.
            raise self.make_depth_error() from None
        if self._curr:
            raise self.make_trailing_token_error("the end of the statement")
        return replace(statement, location=location)

    def _parse_any_statement(self) -> Statement:
        if self.is_at_query():
            return self._parse_query_statement()
        if self.peek_word() in _UNSUPPORTED_STATEMENTS:
            hint = "a query reads sources and writes INTO a sink"
            raise make_unsupported_error(self.peek_word(), hint, self.location)
        parsers = {
            "CREATE": self._parse_create_statement,
            "SHOW": self._parse_show_statement,
            "DROP": self._parse_drop_statement,
            "EXPLAIN": self._parse_explain_statement,
        }
        return parsers[self.expect_one_of(("SELECT", *parsers))]()

    def _parse_query_statement(self) -> statements.Query:
        location, tree, query_id = self.location, self.parse_query_with_sink(), None
        for key, value in self.parse_list(self.parse_option) if self._match_text_seq("SET") else ():
            if key.text != "QUERY.ID" or query_id is not None:
                message = f"unexpected option {key.text}: a query takes one option, QUERY.ID"
                raise NesError(Code.InvalidConfigParameter, message, key.location)
            query_id = value
        return statements.Query(tree, self.statement.text, query_id, location=location)

    def _parse_explain_statement(self) -> Statement:
        stages: tuple[str, ...] = EXPLAIN_STAGES
        if self.peek_word() == "(" and not self.is_at_query(1):
            location = self.location
            stages = self.parse_list(lambda: self.expect_one_of(EXPLAIN_STAGES, code=Code.InvalidStatement))
            if len(set(stages)) < len(stages):
                message = f"EXPLAIN ({', '.join(stages)}) repeats a stage"
                raise NesError(Code.InvalidStatement, message, location)
        output_format = self._parse_output_format(EXPLAIN_FORMATS, default="VISUAL")
        ordered_stages = tuple(stage for stage in EXPLAIN_STAGES if stage in stages)
        return statements.Explain(self._parse_query_statement(), ordered_stages, output_format)

    def _parse_output_format(self, formats: tuple[str, ...], default: str) -> str:
        has_format = self._match_text_seq("FORMAT")
        return self.expect_one_of(formats, code=Code.InvalidStatement) if has_format else default

    def _parse_object_type(self, names: dict[ObjectType, str]) -> ObjectType:
        by_first_word = {name.split()[0]: object_type for object_type, name in names.items()}
        object_type = by_first_word[self.expect_one_of(by_first_word, f"one of {', '.join(names.values())}")]
        self.expect_words(*names[object_type].split()[1:])
        return object_type

    def _parse_create_statement(self) -> Statement:
        if self.peek_word() == "TABLE":
            hint = "use CREATE LOGICAL SOURCE or CREATE SINK"
            raise make_unsupported_error("CREATE TABLE", hint, self.location)
        parsers = {
            ObjectType.LOGICAL_SOURCE: self._parse_create_logical_source,
            ObjectType.PHYSICAL_SOURCE: self._parse_create_physical_source,
            ObjectType.SINK: self._parse_create_sink,
            ObjectType.MODEL: self._parse_create_model,
            ObjectType.WORKER: self._parse_create_worker,
        }
        return parsers[self._parse_object_type({object_type: object_type.value for object_type in parsers})]()

    def _parse_create_logical_source(self) -> Statement:
        return statements.CreateLogicalSource(self.expect_identifier().text, self.parse_schema())

    def _parse_create_physical_source(self) -> Statement:
        self.expect_words("FOR")
        source = self.expect_identifier("a logical source").text
        self.expect_words("TYPE")
        return statements.CreatePhysicalSource(source, self.parse_connector("SOURCE", is_inline=False).config)

    def _parse_create_sink(self) -> Statement:
        name, schema = self.expect_identifier().text, self.parse_schema()
        self.expect_words("TYPE")
        return statements.CreateSink(name, schema, self.parse_connector("SINK", is_inline=False).config)

    def _parse_create_model(self) -> Statement:
        name = self.expect_identifier().text
        self.expect_words("(")
        path = self.expect_string("the model's path")
        self.expect_words(")", "INPUT")
        inputs = self.parse_schema()
        self.expect_words("OUTPUT")
        return statements.CreateModel(name, path, inputs, self.parse_schema())

    def _parse_create_worker(self) -> Statement:
        host = self.expect_string("the worker's host:port")
        options = self.parse_list(self.parse_option) if self._match_text_seq("SET") else ()
        return statements.CreateWorker(host, tuple((key.text, value) for key, value in options))

    def _parse_show_statement(self) -> Statement:
        object_type = self._parse_object_type(_PLURAL_NAMES)
        has_source = object_type is ObjectType.PHYSICAL_SOURCE and self._match_text_seq("FOR")
        source = self.expect_identifier().text if has_source else None
        has_filter = self.peek_word() == "WHERE"
        name, object_id = self._parse_object_filter(object_type) if has_filter else (None, None)
        output_format = self._parse_output_format(("TEXT", "JSON"), default="TEXT")
        return statements.Show(object_type, source or name, object_id, output_format)

    def _parse_drop_statement(self) -> Statement:
        if self.peek_word() == "WORKER":
            raise make_unsupported_error("DROP WORKER", "", self.location, Code.InvalidStatement)
        object_type = self._parse_object_type(
            {each: each.value for each in ObjectType if each is not ObjectType.VERSION}
        )
        return statements.Drop(object_type, *self._parse_object_filter(object_type))

    def _parse_object_filter(self, object_type: ObjectType) -> tuple[str | None, str | None]:
        """Parses `WHERE ID = ...` or `WHERE NAME = ...`, depending on `object_type`.

        Returns (name, id), of which one is None.
        """
        attribute = "ID" if object_type in _TYPES_WITH_IDS else "NAME"
        if not self._match_text_seq("WHERE"):
            raise self.make_expected_error(f"WHERE {attribute} = ...")
        self.expect_one_of((attribute,), attribute, Code.InvalidStatement)
        self.expect_token(TokenType.EQ, '"="')
        if attribute == "NAME":
            return self.expect_string("the name"), None
        is_string = self._curr.token_type is TokenType.STRING
        return None, self.expect_token(TokenType.STRING if is_string else TokenType.NUMBER, "the id")
