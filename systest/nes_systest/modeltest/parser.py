"""Finds the TEST blocks of a project, and parses each into its header and CTEs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nes_coordinator.project.graph import Project
from nes_coordinator.project.header import read_header
from nes_coordinator.project.layout import find_sql_files
from nes_coordinator.project.macros import find_macro_call
from nes_coordinator.project.references import find_references
from nes_coordinator.project.text import SqlText, TokenTree, format_path, iter_levels, split_nodes
from nes_core.errors import Code, NesError, SourceLocation
from nes_systest.modeltest.definitions import Cte

SOURCE_PREFIX = "__source__"
REF_PREFIX = "__ref__"
EXPECTED_PREFIX = "__expected__"
ASSERT_PREFIX = "__assert__"
MACRO_ACTUAL = "__macro_actual__"
MACRO_EXPECTED = "__macro_expected__"

_HEADER = re.compile(r"^[ \t]*(TEST\s*\()", re.MULTILINE)
_HEADER_KEYS = ("name", "mode")


@dataclass
class ParsedTest:
    """A TEST block before validation. If `error` is set, unparsed fields have their default values."""

    path: Path
    location: SourceLocation
    declared_name: str | None = None
    is_macro: bool = False
    ctes: Sequence[Cte] = field(default_factory=list)
    targets: Sequence[str] | None = None
    """The relations that expectations or assertions reference, or None if parsing failed before them."""
    error: NesError | None = None

    @property
    def name(self) -> str:
        return self.declared_name or self.path.stem


def read_project_tests(project: Project) -> list[ParsedTest]:
    parsed_tests = [
        parsed_test
        for path in find_sql_files(project.root / "tests")
        for parsed_test in _parse_file(path, project)
    ]
    tests_by_name: dict[str, ParsedTest] = {}
    for parsed_test in parsed_tests:
        if (
            not parsed_test.error
            and (other := tests_by_name.setdefault(parsed_test.name, parsed_test)) is not parsed_test
        ):
            parsed_test.error = make_invalid_test_error(
                f'the test at {other.location} is also named "{parsed_test.name}"', parsed_test.location
            )
    return parsed_tests


def make_invalid_test_error(message: str, location: SourceLocation) -> NesError:
    return NesError(Code.InvalidStatement, message, location)


def _parse_file(path: Path, project: Project) -> Iterator[ParsedTest]:
    try:
        texts = list(_split_tests(SqlText.read(path, project.tokenizer_class)))
    except NesError as error:
        yield ParsedTest(path, SourceLocation(format_path(path), 1), error=error)
        return
    for sql in texts:
        parsed_test = ParsedTest(path, SourceLocation(sql.file, sql.get_location().line))
        try:
            _parse_test(parsed_test, sql, project)
            if not parsed_test.declared_name and len(texts) > 1:
                raise make_invalid_test_error(
                    f"the file has {len(texts)} tests, so each needs a name", parsed_test.location
                )
        except NesError as error:
            parsed_test.error = error
        yield parsed_test


def _split_tests(file: SqlText) -> Iterator[SqlText]:
    start = next((token.start for token in file.scan_tokens()), None)
    if start is None:
        raise file.make_error('expected a header, "TEST (...);"')
    while start < len(file.text):
        end = _find_end_of_test(file, start)
        yield file.extract_range(start, end)
        start = end


def _find_end_of_test(file: SqlText, start: int) -> int:
    """Returns the offset in `file` of the first TEST header after offset `start`, or else `len(file.text)`.

    A header must begin a line, outside comments and strings.
    """
    if not (header := _HEADER.search(file.text, start + 1)):
        return len(file.text)
    next_header_offset = header.start(1)
    with suppress(NesError):
        body = read_header(file.extract_range(start, next_header_offset), "TEST", _HEADER_KEYS)[1]
        for token in file.scan_tokens(next_header_offset - len(body.text)):
            if token.text == "TEST" and _HEADER.match(file.text, file.text.rfind("\n", 0, token.start) + 1):
                end = token.start
                break
        else:
            end = len(file.text)
        # So that an unclosed quote hides no later test, a test that spans a header must end in SELECT 1.
        if end == next_header_offset or _has_final_select(
            file.extract_range(next_header_offset - len(body.text), end).nodes
        ):
            return end
    return next_header_offset


def _has_final_select(nodes: Sequence[TokenTree]) -> bool:
    keywords = [node.keyword for node in nodes[-3:]]
    return keywords[-2:] == ["SELECT", "1"] or keywords == ["SELECT", "1", ";"]


def _parse_test(parsed_test: ParsedTest, sql: SqlText, project: Project) -> None:
    header, body = read_header(sql, "TEST", _HEADER_KEYS)
    if "name" in header:
        if not isinstance(header["name"], str) or not header["name"].strip():
            raise make_invalid_test_error(
                f"the name must be a non-blank string, got {header['name']!r}", parsed_test.location
            )
        parsed_test.declared_name = header["name"].strip()
    if (mode := header.get("mode", "model")) not in ("model", "macro"):
        raise make_invalid_test_error(f'the mode must be model or macro, got "{mode}"', parsed_test.location)
    parsed_test.is_macro = mode == "macro"
    if parsed_test.is_macro:
        parsed_test.targets = []
        for cte in _parse_ctes(body):
            if cte.name != MACRO_ACTUAL and (call := find_macro_call(cte.sql)):
                raise cte.sql.make_error(f"in macro mode only {MACRO_ACTUAL} may call a macro", call.start())
    parsed_test.ctes = _parse_ctes(project.macros.expand_calls(body))
    expected = [
        cte.name.removeprefix(EXPECTED_PREFIX)
        for cte in parsed_test.ctes
        if cte.name.startswith(EXPECTED_PREFIX)
    ]
    asserted_references = [
        reference
        for cte in parsed_test.ctes
        if cte.name.startswith(ASSERT_PREFIX)
        for reference in find_references(cte.sql)
    ]
    parsed_test.targets = [*expected, *(reference.name for reference in asserted_references)]


def _parse_ctes(body: SqlText) -> list[Cte]:
    nodes = body.nodes
    keywords = [node.keyword for node in nodes]
    if keywords[:1] != ["WITH"]:
        raise body.make_error('expected "WITH name AS (query), ... SELECT 1"', nodes[0].start if nodes else 0)
    end = keywords.index("SELECT") if "SELECT" in keywords else len(nodes)
    is_recursive = keywords[1:2] == ["RECURSIVE"]
    ctes: dict[str, Cte] = {}
    for entry in split_nodes(nodes[1 + is_recursive : end], ","):
        cte = _parse_cte(body, entry, is_recursive)
        if ctes.setdefault(cte.name, cte) is not cte:
            raise make_invalid_test_error(f'the CTE "{cte.name}" is defined twice', cte.location)
    if keywords[end:] not in (["SELECT", "1"], ["SELECT", "1", ";"]):
        raise body.make_error('a test must end in "SELECT 1"', nodes[min(end, len(nodes) - 1)].start)
    return list(ctes.values())


def _parse_cte(body: SqlText, entry: Sequence[TokenTree], is_recursive: bool) -> Cte:
    name, *rest = entry
    keywords = [node.keyword for node in rest]
    if (
        not name.token.text.isidentifier()
        or keywords not in (["AS", "("], ["(", "AS", "("])
        or not rest[-1].children
    ):
        raise body.make_error('expected "name AS (query)", with a comma before the next CTE', name.start)
    label, query = name.token.text, rest[-1]
    if semicolon := next((node for node in query.children if node.keyword == ";"), None):
        raise body.make_error('a ";" is not allowed inside a CTE', semicolon.start)
    has_columns = keywords[0] == "(" and bool(rest[0].children)
    is_self_referencing = is_recursive and any(
        nested_node.token.text == label for level in iter_levels([query]) for nested_node in level
    )
    if has_columns or is_self_referencing:
        # Nest the CTE with its column list and RECURSIVE in a query, so that backends see only plain CTEs.
        columns = body.get_text(rest[0].children) if has_columns else "*"
        sql, length = body.extract_range(name.start, query.end), query.end - name.start
        prefix = "WITH RECURSIVE " if is_self_referencing else "WITH "
        sql = sql.apply_edits([(0, 0, prefix), (length, length, f" SELECT {columns} FROM {label}")])
    else:
        sql = body.extract_range(query.children[0].start, query.children[-1].end)
    return Cte(label, sql, body.get_location(name.start))
