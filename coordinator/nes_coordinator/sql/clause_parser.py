"""Parses the clauses that sqlglot lacks: schemas, connector options, streaming windows and watermarks."""

from __future__ import annotations

import re
from decimal import Decimal

from sqlglot.tokenizer_core import TokenType

from nes_coordinator.sql.ast import Identifier, InlineConnector, Watermark, WindowClause
from nes_coordinator.sql.expression_builder import EXPECTED_TYPE, build_data_type
from nes_coordinator.sql.expression_parser import ExpressionParser
from nes_coordinator.sql.sqlglot_nodes import make_unsupported_error
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.limits import MAX_WINDOW_MS, MAX_WINDOWS_PER_ROW
from nes_core.plan import ConnectorConfig
from nes_core.types import Field, Schema

_MILLISECONDS_BY_UNIT = {
    spelling: milliseconds
    for milliseconds, spellings in {
        1: "MS MSEC MSECS MILLIS MILLISECOND MILLISECONDS",
        1000: "S SEC SECS SECOND SECONDS",
        60_000: "M MIN MINS MINUTE MINUTES",
        3_600_000: "H HR HRS HOUR HOURS",
        86_400_000: "D DAY DAYS",
        604_800_000: "WEEK WEEKS",
    }.items()
    for spelling in spellings.split()
}
_DURATION = re.compile(r"\s*([0-9]{0,30}\.?[0-9]{1,30})\s*([A-Z]*)\s*")
_UNSUPPORTED_WINDOWS = ("SESSION", "THRESHOLD", "COUNT", "CUMULATE")


class ClauseParser(ExpressionParser):
    def parse_schema(self) -> Schema:
        fields: dict[str, Field] = {}
        for name, field in self.parse_list(self._parse_schema_field):
            if name.text in fields:
                raise NesError(Code.FieldAlreadyExists, f'the column "{name.text}" repeats', name.location)
            fields[name.text] = field
        return Schema.from_fields(fields.values())

    def _parse_schema_field(self) -> tuple[Identifier, Field]:
        name = self.expect_identifier("a column name")
        data_type = build_data_type(self.require_node(self._parse_types(schema=True), EXPECTED_TYPE))
        is_nullable = self._match_text_seq("NULL") or not self._match_text_seq("NOT", "NULL")
        return name, Field(name.text, data_type, is_nullable)

    def parse_option(self) -> tuple[Identifier, str]:
        """Parses `literal AS key`, and returns the key and the value."""
        self.redacts_errors = True
        if self._match(TokenType.STRING):
            value = self._prev.text
        elif self._match_texts(("TRUE", "FALSE")):
            value = self._prev.text.upper()
        else:
            sign = "-" if self._match(TokenType.DASH) else ""
            value = sign + self.expect_token(TokenType.NUMBER, "an option such as 'value' AS SOURCE.KEY")
        key = self._parse_option_key()
        self.redacts_errors = False
        return key, value

    def _parse_option_key(self) -> Identifier:
        self.expect_words("AS")
        location, names = self.location, [self.expect_identifier("the option's name")]
        while self._match(TokenType.DOT):
            names.append(self.expect_identifier("the option's name"))
        return Identifier(".".join(name.text.upper() for name in names), location=location)

    def parse_connector(self, role: str, *, is_inline: bool) -> InlineConnector:
        """Parses `Type(options)` if `is_inline`, or else `Type [SET (options)]`. `role` is SOURCE or SINK."""
        location = self.location
        connector = self.expect_identifier(f"a {role.lower()} type such as File").text.upper()
        options: dict[str, str] = {}
        schemas: list[Schema] = []

        def add_option() -> None:
            if self._match_text_seq("SCHEMA"):
                schemas.append(self.parse_schema())
                key = self._parse_option_key()
                if not is_inline or key.text != f"{role}.SCHEMA" or len(schemas) > 1:
                    message = f"only an anonymous {role.lower()} takes a SCHEMA, once, AS {role}.SCHEMA"
                    raise _make_option_error(message, key)
                return
            key, value = self.parse_option()
            if "." not in key.text:
                raise _make_option_error(
                    f"the option {key.text} needs a prefix, as in {role}.{key.text}", key
                )
            if key.text in options:
                raise _make_option_error(f"the option {key.text} repeats", key)
            options[key.text] = value

        if is_inline or self._match_text_seq("SET"):
            self.parse_list(add_option, allow_empty=True)
        host = options.pop(f"{role}.HOST", None)
        config = ConnectorConfig(connector, options, host, location)
        return InlineConnector(location, config, next(iter(schemas), None))

    def parse_streaming_window(self) -> WindowClause:
        """Parses `WINDOW TUMBLING(...)` or `WINDOW SLIDING(...)`, and the WATERMARK clauses after it."""
        location = self.location
        self.expect_words("WINDOW")
        if self.peek_word() in _UNSUPPORTED_WINDOWS:
            raise make_unsupported_error(
                f"a {self.peek_word()} window", "use TUMBLING or SLIDING", self.location
            )
        is_sliding = self.expect_one_of(("TUMBLING", "SLIDING")) == "SLIDING"
        self.expect_words("(")
        times = []
        # A time column may itself be named SIZE.
        while self.peek_word(1) in (",", "*", "/", "+") or not self._match_text_seq("SIZE"):
            times.append(self.parse_expression())
            self.expect_token(TokenType.COMMA, '"," and then SIZE, as in (ts, SIZE 1 SEC)')
        size = slide = self._parse_duration(minimum_ms=1)
        if is_sliding:
            self.expect_words(",", "ADVANCE", "BY")
            slide = self._parse_duration(minimum_ms=1)
        self.expect_words(")")
        if is_sliding and not times:
            raise NesError(Code.InvalidQuerySyntax, "a SLIDING window needs a time column", location)
        if size > slide * MAX_WINDOWS_PER_ROW:
            message = f"each row would be in more windows than the limit of {MAX_WINDOWS_PER_ROW}"
            raise NesError(Code.UnsupportedQuery, message, location)
        return WindowClause(location, tuple(times), size, slide, self.parse_watermarks())

    def parse_watermarks(self) -> tuple[Watermark, ...]:
        watermarks = []
        while self.peek_word() == "WATERMARK":
            location = self.location
            self.expect_words("WATERMARK", "(")
            time = self.parse_expression()
            self.expect_words(",")
            watermarks.append(Watermark(location, time, self._parse_duration(minimum_ms=0)))
            self.expect_words(")")
        return tuple(watermarks)

    def _parse_duration(self, minimum_ms: int) -> int:
        """Parses `5 MIN`, `1.5s`, `'5 minutes'` or `INTERVAL '5' MINUTE`, and returns milliseconds.

        Raises unless the duration is a whole number of milliseconds from `minimum_ms` to `MAX_WINDOW_MS`.
        """
        location = self.location
        self._match_text_seq("INTERVAL")
        if not self._match(TokenType.STRING):
            self.expect_token(TokenType.NUMBER, "a duration such as 10 SEC")
        match = _DURATION.fullmatch(self._prev.text.upper())
        if not match:
            raise NesError(Code.InvalidQuerySyntax, "expected a duration such as 10 SEC", location)
        unit = match[2] or self.expect_one_of(
            _MILLISECONDS_BY_UNIT, "a time unit such as MS, SEC, MIN, HOUR or DAY"
        )
        if unit not in _MILLISECONDS_BY_UNIT:
            message = f'unknown time unit "{unit}"{format_suggestion(unit, _MILLISECONDS_BY_UNIT)}'
            raise NesError(Code.InvalidQuerySyntax, message, location)
        milliseconds = Decimal(match[1]) * _MILLISECONDS_BY_UNIT[unit]
        if milliseconds > MAX_WINDOW_MS:
            message = f"the duration {match[1]} {unit} is longer than the limit of {MAX_WINDOW_MS} ms"
            raise NesError(Code.UnsupportedQuery, message, location)
        if milliseconds < minimum_ms or milliseconds % 1:
            message = (
                f"expected a whole number of milliseconds, at least {minimum_ms}, found {match[1]} {unit}"
            )
            raise NesError(Code.InvalidQuerySyntax, message, location)
        return int(milliseconds)


def _make_option_error(message: str, key: Identifier) -> NesError:
    return NesError(Code.InvalidConfigParameter, message, key.location)
