"""Parses a `.test` file into records. It finds the boundaries of statements, but does not parse SQL."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from nes_core.config.settings import Settings, merge_settings
from nes_core.errors import (
    Code,
    NesError,
    SourceLocation,
    format_suggestion,
    format_value_for_error,
    locate_errors,
)
from nes_core.limits import MAX_CASE_VARIANTS
from nes_systest.driver.lines import QUERY_DIRECTIVES, SEPARATOR_DIRECTIVES, Directive, Line, LineCursor
from nes_systest.driver.records import (
    Attachment,
    Case,
    Definition,
    Expectation,
    ExpectedError,
    ExpectedPlan,
    ExpectedRows,
    ReferenceQuery,
    Script,
    SqlStatement,
)

END_OF_PLAN = "==END=="

_ATTACH = re.compile(r"\s*ATTACH\s+(?:INLINE\s*;?|FILE\s+(?P<path>[^\s;].*?);?)", re.IGNORECASE)
_SETTING = re.compile(r"\s*\w+\s+(?P<key>[^\s:]+):\s*(?:\[(?P<list>[^\[\]]*)\]|(?P<scalar>[^,\[\]]+))")
_ERROR = re.compile(r'\s*ERROR\s+(?P<code>\w+)(?:\s+(?:"[^"]*"|[^"]*))?', re.IGNORECASE)
_DIRECTORY_PLACEHOLDER = re.compile(r"\bTESTDATA\b|\bCONFIG(?=/)")
_INTO = re.compile(r"\bINTO\b", re.IGNORECASE)
_CODES_BY_SPELLING = {spelling: code for code in Code for spelling in (code.name.upper(), str(code.value))}
# WITH and VALUES are too common as data to end a block of rows.
_DIRECTIVES_ALLOWED_IN_ROWS = (None, Directive.WITH, Directive.VALUES)


def load_script(path: Path, name: str, data_dir: Path | None = None) -> Script:
    """Reads and parses the test file at `path`, and returns a script that reports identify as `name`.

    `data_dir` defaults to the nearest `testdata` directory above `path`, or else the directory of `path`.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        message = f"cannot read the file: {error.strerror}"
        raise NesError(Code.TestException, message, SourceLocation(str(path))) from None
    except UnicodeDecodeError as error:
        location = SourceLocation(str(path), error.object.count(b"\n", 0, error.start) + 1)
        raise NesError(Code.SLTUnexpectedToken, "the file is not UTF-8 text", location) from None
    if data_dir is None:
        candidates = (directory / "testdata" for directory in path.resolve().parents)
        data_dir = next((directory for directory in candidates if directory.is_dir()), path.parent)
    return parse_script(text, path, name, data_dir.resolve())


def parse_script(text: str, path: Path, name: str, data_dir: Path) -> Script:
    parser = _ScriptParser(text, path, data_dir)
    parser.parse_records()
    return Script(path, name, data_dir, text, tuple(parser.definitions), tuple(parser.cases))


class _ScriptParser:
    def __init__(self, text: str, path: Path, data_dir: Path) -> None:
        self.definitions: list[Definition] = []
        self.cases: list[Case] = []
        self._lines = LineCursor(text)
        self._file = str(path)
        self._data_dir = data_dir
        self._file_settings: dict[str, list[str]] = {}
        self._case_settings: dict[str, list[str]] = {}
        self._is_sequential = False
        self._line_after_pair: Line | None = None
        """The first line after the "====" that closed the most recent query pair."""

    def parse_records(self) -> None:
        while line := self._lines.skip_blank_lines():
            match line.directive:
                case Directive.CREATE:
                    self.definitions.append(Definition(self._parse_create(), self._parse_attachment()))
                case directive if directive in QUERY_DIRECTIVES:
                    self.cases.append(self._parse_case(is_explain=directive is Directive.EXPLAIN))
                case Directive.GLOBALCONFIGURATION:
                    self._file_settings |= self._parse_setting()
                case Directive.CONFIGURATION:
                    self._case_settings |= self._parse_setting()
                case Directive.SEQUENTIAL_EXECUTION:
                    self._lines.consume_line()
                    self._is_sequential = not self._is_sequential
                case Directive.ATTACH:
                    raise self._make_error(line, "ATTACH must follow a CREATE PHYSICAL SOURCE")
                case Directive.EXPECT | Directive.COMPARE:
                    raise self._make_error(line, "a separator must follow a query")
                case _:
                    raise self._make_unexpected_line_error(line)

    def _parse_create(self) -> SqlStatement:
        lines = self._lines.consume_statement(
            lambda last_line, line: (
                _is_end_of_statement(last_line)
                or self._lines.is_at_record_boundary()
                or _is_attach_directive(line)
            )
        )
        return self._build_sql(lines)

    def _parse_attachment(self) -> Attachment | None:
        line = self._lines.skip_blank_lines()
        if not line or line.directive is not Directive.ATTACH:
            return None
        if not (match := _ATTACH.fullmatch(self._lines.consume_line().directive_text.rstrip())):
            raise self._make_syntax_error(line, '"ATTACH INLINE" or "ATTACH FILE path"')
        if match["path"]:
            return Attachment(
                self._data_dir / self._expand_placeholders(match["path"]), self._get_location(line)
            )
        rows = list(
            self._lines.consume_lines_until(lambda row: not row.text or self._lines.is_at_record_boundary())
        )
        query = next((row for row in rows if row.directive in QUERY_DIRECTIVES), None)
        if query and any(row.directive in SEPARATOR_DIRECTIVES and row.number > query.number for row in rows):
            raise self._make_error(
                query, "this case would be read as inline data; put an empty line before it"
            )
        return Attachment(
            tuple(self._expand_placeholders(row.text) for row in rows), self._get_location(line)
        )

    def _parse_case(self, is_explain: bool) -> Case:
        first_line = self._lines.peek_line()
        assert first_line
        query = self._parse_query()
        expectation: Expectation = None
        line_numbers: tuple[int, ...] = ()
        next_line = self._lines.skip_blank_lines()
        if next_line and next_line.directive is Directive.EXPECT:
            separator = self._lines.consume_line()
            expectation, lines = self._parse_expectation(is_explain)
            line_numbers = tuple(line.number for line in (separator, *lines))
        elif next_line and next_line.directive is Directive.COMPARE:
            expectation = self._parse_second_query(is_explain)
        elif first_line is self._line_after_pair:
            raise self._make_error(
                first_line, '"====" compares two queries, so nothing would check this third one'
            )
        elif not query.text.rstrip().endswith(";"):
            if any(line.rstrip().endswith(";") for line in query.text.split("\n")):
                raise self._make_error(
                    first_line, 'expected "----", "====" or an empty line after the ";" of this query'
                )
            raise self._make_error(first_line, 'this query is not terminated by ";", "----" or "===="')
        # A plan does not depend on worker settings, so EXPLAIN is not repeated for GlobalConfiguration.
        settings = ({} if is_explain else self._file_settings) | self._case_settings
        self._case_settings = {}
        variants = self._expand_variants(settings, first_line)
        return Case(
            len(self.cases) + 1, query, is_explain, expectation, line_numbers, variants, self._is_sequential
        )

    def _parse_query(self) -> SqlStatement:
        has_sink = False

        def is_end_of_query(last_line: Line, line: Line) -> bool:
            nonlocal has_sink
            has_sink = has_sink or bool(_INTO.search(last_line.text))
            return (
                line.directive in SEPARATOR_DIRECTIVES
                or (_is_end_of_statement(last_line) and (line.is_blank or line.directive is not None))
                or (has_sink and self._lines.is_at_record_boundary())
            )

        return self._build_sql(self._lines.consume_statement(is_end_of_query))

    def _parse_second_query(self, is_explain: bool) -> ReferenceQuery:
        separator = self._lines.consume_line()
        line = self._lines.skip_blank_lines()
        if (
            is_explain
            or not line
            or line.directive not in QUERY_DIRECTIVES
            or line.directive is Directive.EXPLAIN
        ):
            raise self._make_error(separator, '"====" must be between two SELECT queries')
        query = self._parse_query()
        if (closing := self._lines.peek_line()) and closing.directive in SEPARATOR_DIRECTIVES:
            self._lines.consume_line()
            self._line_after_pair = (
                self._lines.skip_blank_lines() if closing.directive is Directive.COMPARE else None
            )
        return ReferenceQuery(query)

    def _parse_expectation(self, is_explain: bool) -> tuple[Expectation, list[Line]]:
        first_line = self._lines.peek_line()
        if first_line and first_line.text.upper().split()[:1] == ["ERROR"]:
            return ExpectedError(self._parse_error_code(first_line)), [self._lines.consume_line()]
        if not is_explain:
            lines = list(self._lines.consume_lines_until(self._is_end_of_rows))
            return ExpectedRows(tuple(map(self._expand_placeholders, _get_expected_rows(lines)))), lines
        lines = list(
            self._lines.consume_lines_until(
                lambda line: _is_end_of_plan(line) or self._lines.is_at_record_boundary()
            )
        )
        plan = ExpectedPlan(tuple(self._expand_placeholders(line.text) for line in lines))
        if (last_line := self._lines.peek_line()) and _is_end_of_plan(last_line):
            lines.append(self._lines.consume_line())
        return plan, lines

    def _is_end_of_rows(self, line: Line) -> bool:
        return (
            not line.text
            or line.directive not in _DIRECTIVES_ALLOWED_IN_ROWS
            or self._lines.is_at_record_boundary()
        )

    def _parse_error_code(self, line: Line) -> Code:
        if not (match := _ERROR.fullmatch(line.directive_text.rstrip())):
            raise self._make_syntax_error(line, 'ERROR, a code or its name, and an optional "message"')
        if match["code"].upper() not in _CODES_BY_SPELLING:
            hint = format_suggestion(match["code"], Code.__members__)
            raise self._make_error(line, f'unknown error code "{match["code"]}"{hint}')
        return _CODES_BY_SPELLING[match["code"].upper()]

    def _parse_setting(self) -> dict[str, list[str]]:
        line = self._lines.consume_line()
        if not (match := _SETTING.fullmatch(self._expand_placeholders(line.directive_text).rstrip())):
            raise self._make_syntax_error(line, 'a setting as "key: value" or "key: [value, value]"')
        values = [value.strip() for value in (match["scalar"] or match["list"]).split(",")]
        if not all(values):
            raise self._make_error(line, f'a value of "{match["key"]}" is missing')
        with locate_errors(self._get_location(line)):
            for value in values:
                Settings.parse({match["key"]: value})
        (key,) = merge_settings({match["key"]: ""})
        return {key: list(dict.fromkeys(values))}

    def _expand_variants(self, settings: dict[str, list[str]], line: Line) -> tuple[dict[str, str], ...]:
        if (variant_count := math.prod(map(len, settings.values()))) > MAX_CASE_VARIANTS:
            message = (
                f"this case has {variant_count} combinations of settings; the limit is {MAX_CASE_VARIANTS}"
            )
            raise self._make_error(line, message)
        return tuple(
            dict(zip(settings, values, strict=True)) for values in itertools.product(*settings.values())
        )

    def _build_sql(self, lines: list[Line]) -> SqlStatement:
        text_by_line_number = {line.number: line.text for line in lines}
        text = "\n".join(
            text_by_line_number.get(number, "")
            for number in range(min(text_by_line_number), max(text_by_line_number) + 1)
        )
        return SqlStatement(
            self._expand_placeholders(text, quote="''"), SourceLocation(self._file, lines[0].number, 1)
        )

    def _expand_placeholders(self, text: str, quote: str = "'") -> str:
        """Replaces TESTDATA and CONFIG/ in `text` with paths, in which each single quote becomes `quote`."""

        def get_directory(match: re.Match[str]) -> str:
            path = self._data_dir if match[0] == "TESTDATA" else files("nes_core") / "configs"
            return str(path).replace("'", quote)

        return _DIRECTORY_PLACEHOLDER.sub(get_directory, text)

    def _make_unexpected_line_error(self, line: Line) -> NesError:
        word = format_value_for_error(line.text.split()[0])
        expected = "CREATE, SELECT, EXPLAIN, GlobalConfiguration, Configuration or SEQUENTIAL_EXECUTION"
        message = f"unexpected {word}: expected {expected} (an empty line ends a block of rows)"
        return self._make_error(line, message)

    def _make_syntax_error(self, line: Line, expected: str) -> NesError:
        actual = format_value_for_error(line.directive_text.strip())
        return self._make_error(line, f"expected {expected}, got {actual}")

    def _get_location(self, line: Line) -> SourceLocation:
        return SourceLocation(self._file, line.number, len(line.text) - len(line.text.lstrip()) + 1)

    def _make_error(self, line: Line, message: str) -> NesError:
        return NesError(Code.SLTUnexpectedToken, message, self._get_location(line))


def _get_expected_rows(lines: list[Line]) -> Iterator[str]:
    """Yields the text of `lines`, without comment-only lines and the white space before a comment."""
    for line in lines:
        if line.text == line.raw_text:
            yield line.text
        elif not line.is_blank:
            yield line.text.rstrip()


def _is_end_of_statement(line: Line) -> bool:
    return line.text.rstrip().endswith(";")


def _is_attach_directive(line: Line) -> bool:
    return bool(_ATTACH.match(line.text))


def _is_end_of_plan(line: Line) -> bool:
    return line.text.startswith(END_OF_PLAN)
