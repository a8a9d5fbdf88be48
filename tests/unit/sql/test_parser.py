"""Tests where the SQL dialect differs from sqlglot's grammar, and the rejection of unsupported syntax."""

import logging
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import fields, is_dataclass

import pytest
from sqlglot import exp

from nes_coordinator.sql import ast, parse_script, parse_statement
from nes_coordinator.sql.dialect import RESERVED_WORDS, NestreamTokenizer
from nes_coordinator.sql.script import split_script
from nes_coordinator.sql.source_text import SourceText
from nes_coordinator.sql.statement_parser import StatementParser
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.limits import MAX_SQL_BYTES

ORIGIN = SourceLocation("query", 1, 1)
WINDOW = "WINDOW TUMBLING(ts, SIZE 1 SEC)"
KEYWORDS_BEFORE_OPERAND = "BETWEEN DIV ESCAPE FOR ILIKE LIKE RECURSIVE WITH"


def get_parse_error(sql):
    with pytest.raises(NesError) as error_info:
        parse_script(sql, ORIGIN)
    return error_info.value


def strip_locations(node):
    if isinstance(node, ast.Identifier):
        return node.text
    if is_dataclass(node):
        names = [field.name for field in fields(node) if field.name != "location"]
        return type(node).__name__, [strip_locations(getattr(node, name)) for name in names]
    return [strip_locations(item) for item in node] if isinstance(node, tuple) else node


def parse_tree(sql):
    return strip_locations(parse_statement(sql, ORIGIN).tree)


def test_unreserved_keywords_parse_like_quoted_names():
    template = (
        "WITH @(@) AS (SELECT 1 AS @) SELECT @, -@, (@ + 1), ABS(@), t.@, CASE @ WHEN @ THEN @ END, "
        "@ BETWEEN @ AND @, CAST(@ AS INT), SUBSTRING(@ FROM @ FOR @) "
        "FROM @ JOIN @ AS @ ON @ = @ WINDOW TUMBLING(@, @, SIZE 1 SEC) WHERE @ "
        "GROUP BY a, @ WINDOW TUMBLING(@, SIZE 1 SEC) HAVING @ LIMIT 1 INTO @"
    )
    words = {word for word in NestreamTokenizer.KEYWORDS if word.isidentifier()} - RESERVED_WORDS
    assert len(words) > 200
    for word in words:
        assert parse_tree(template.replace("@", word)) == parse_tree(template.replace("@", f'"{word}"'))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("SELECT a::INT @, b::DOUBLE @, c::CHAR @", "ARRAY UNSIGNED VARYING"),
        ("SELECT CASE WHEN a THEN b END @", "OVER"),
        (f"SELECT 1 FROM s @ LEFT JOIN t ON a {WINDOW}", KEYWORDS_BEFORE_OPERAND),
        (f"SELECT 1 FROM s @ GROUP BY a {WINDOW}", KEYWORDS_BEFORE_OPERAND),
        (f"SELECT 1 FROM s @ {WINDOW}", KEYWORDS_BEFORE_OPERAND),
        ("SELECT 1 FROM s @ LIMIT 1", KEYWORDS_BEFORE_OPERAND),
        ("SELECT 1 FROM (WITH @ AS (SELECT 1) SELECT 1)", f"{KEYWORDS_BEFORE_OPERAND} IN IS QUALIFY"),
        ("SELECT @ key FROM @ key", "PRIMARY FOREIGN"),
        ("SELECT @ by FROM @ by", "ORDER GROUP PARTITION"),
    ],
)
def test_keyword_in_ambiguous_position_parses_like_quoted_name(template, words):
    for word in words.split():
        assert parse_tree(template.replace("@", word)) == parse_tree(template.replace("@", f'"{word}"'))


def test_union_may_follow_joins_in_parentheses():
    join = f"s JOIN t ON a {WINDOW}"
    assert parse_tree(f"SELECT * FROM ({join} UNION SELECT 1)") == parse_tree(
        f"SELECT * FROM (({join}) UNION SELECT 1)"
    )


@pytest.mark.parametrize(
    ("prefix", "suffix", "message"),
    [
        ("SELECT ABS(a ", "FROM s", 'expected "," or ")", found "FROM"'),
        ("SELECT (a ", "FROM s", 'expected ")", found "FROM"'),
        ("SELECT * ", "FORM", 'expected the end of the statement, found "FORM"; did you mean "FROM"?'),
        ("SELECT * FROM s LEFT OUTER ", "JION t", 'expected JOIN, found "JION"'),
        ("SELECT a FROM s WHERE ", "= 1", 'expected an expression, found "="'),
        ("SELECT EXTRACT(", "DOW FROM a)", 'expected one of YEAR, MONTH, DAY, found "DOW"'),
        ("SELECT ", "{{ a }}", 'expected an expression, found "{"'),
        ("SELECT a ", "{# b", "this comment is never closed"),
    ],
)
def test_syntax_error_is_at_first_invalid_token(prefix, suffix, message):
    error = get_parse_error(prefix + suffix)
    assert (error.message, error.position.column) == (message, len(prefix) + 1)


@pytest.mark.parametrize("link", ["::INT", ".f()", " -> f()"])
def test_postfix_chain_is_parsed_in_linear_time(link):
    start_time = time.process_time()
    with suppress(NesError):
        parse_script("SELECT a" + link * 10_000, ORIGIN)
    assert time.process_time() - start_time < 5


@pytest.mark.parametrize(
    ("expression", "equivalent"),
    [
        ("a = b IN (c)", "(a = b) IN (c)"),
        ("a = b < c", "(a = b) < c"),
        ("a < b IS NULL = c", "((a < b) IS NULL) = c"),
        ("a || b NOT LIKE c ESCAPE '!'", "NOT ((a || b) LIKE c ESCAPE '!')"),
        ("a AND (b AND c)", "a AND b AND c"),
        ("a || b || c", "CONCAT(a, b, c)"),
        ("TRIM(LEADING a FROM b)", "LTRIM(b, a)"),
        ("TRIM(BOTH like FROM a = b)", 'TRIM(a = b, "LIKE")'),
        ("TRIM(a IS DISTINCT FROM b)", "TRIM((a IS DISTINCT FROM b))"),
        ("EXTRACT(DAY FROM a IS NULL)", "DAY_OF(a IS NULL)"),
        ("CAST(with::INT AS INT)", '"WITH"::INT::INT'),
        ("a {# comment #} + 1", "a + 1"),
        ("SUBSTRING(a FOR 2)", "SUBSTRING(a, 1, 2)"),
        ("a /* sqlglot.meta location=1 */ + 1", "a + 1"),
    ],
)
def test_expression_parses_like_its_explicit_form(expression, equivalent):
    assert parse_tree(f"SELECT {expression}") == parse_tree(f"SELECT {equivalent}")


@pytest.mark.parametrize("name", ["LOG10", "MOD", "LTRIM", "IFNULL", "CHAR", "CEIL", "COUNT", "LOCATE"])
def test_parser_preserves_function_name_and_argument_order(name):
    call = parse_statement(f"SELECT {name}(a, b, c)", ORIGIN).tree.body.items[0].expr
    assert (call.name, [argument.name.text for argument in call.arguments]) == (name, ["A", "B", "C"])


def test_nested_with_clause_has_separate_scope():
    outer = parse_statement("WITH a AS (SELECT 1) (WITH a AS (SELECT 2) SELECT 3)", ORIGIN).tree.body
    assert (len(outer.definitions), len(outer.body.definitions)) == (1, 1)


@pytest.mark.parametrize(
    ("sql", "name", "code"),
    [
        ("SELECT SUM(a) OVER (PARTITION BY end ORDER BY ts ROWS 2 PRECEDING) FROM s", "OVER", 2008),
        ("SELECT SUM(a) OVER (ROWS BETWEEN 1 PRECEDING AND CURRENT ROW) FROM s", "OVER", 2008),
        ("SELECT a FROM s WINDOW w AS (ORDER BY ts)", "a named WINDOW", 2008),
        ("SELECT a FROM s QUALIFY ROW_NUMBER() OVER (ORDER BY ts) = 1", "QUALIFY", 2008),
        ("SELECT ts + INTERVAL '1' DAY FROM s", "the INTERVAL literal", 2008),
        ("SELECT DATE '2020-01-01'", "the DATE literal", 2008),
        (
            "SELECT * FROM TABLE(TUMBLE(TABLE s, DESCRIPTOR(ts), INTERVAL '1' MINUTE))",
            "the table function TABLE",
            2008,
        ),
        ("SELECT * FROM s PIVOT (SUM(a) FOR b IN (1))", "PIVOT or UNPIVOT", 2008),
        ("CREATE TABLE t (a INT)", "CREATE TABLE", 2008),
        ("SELECT a FROM s INTO k ORDER BY a", "ORDER BY", 2008),
        ("SELECT a FROM s INTO k OFFSET 1", "OFFSET", 2008),
        ("SELECT CAST(a AS STRUCT<b ARRAY<INT>>)", "the type STRUCT", 2000),
        ("SELECT CAST(a AS LONG)", "the type LONG", 2000),
        # No table of unsupported syntax lists the following constructs.
        ("SELECT * FROM s FOR UPDATE", "the syntax LOCKS IN SELECT", 2000),
        ("SELECT * FROM s UNION BY NAME SELECT * FROM s", "the syntax BY NAME IN UNION", 2000),
        ("SELECT * FROM s AS t WITH (a)", "the syntax HINTS IN TABLE", 2000),
        ("SELECT a IS JSON", "the syntax JSON", 2000),
    ],
)
def test_unsupported_syntax_error_names_construct(sql, name, code):
    error = get_parse_error(sql)
    assert error.message.startswith(f"{name} is not supported")
    assert (error.code, error.position.line) == (code, 1)


def test_grammar_parses_create_table():
    sql = (
        "CREATE TABLE t (a INT NOT NULL, b MAP<STRING, ARRAY<INT>>, PRIMARY KEY (a)) WITH ('format' = 'csv')"
    )
    parser = StatementParser(next(split_script(SourceText(sql, ORIGIN))))
    parser.expect_words("CREATE")
    tree = parser._parse_create()
    assert [column.name for column in tree.find_all(exp.ColumnDef)] == ["a", "b"]
    assert [option.name for option in tree.find_all(exp.Property)] == ["format"]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT a AS FROM s",
        "SELECT AS a FROM s",
        "SELECT ABS(a,)",
        "SELECT +",
        "SELECT a NOT NULL",
        "SELECT a IN b",
        "SELECT CASE WHEN a THEN 1 ELSE END",
        "SELECT CAST(a AS INT",
        "SELECT CAST(a AS INT,)",
        "SELECT SUBSTRING(a FROM 1 FROM 2)",
        "SELECT * EXCLUDE FROM s",
        "SELECT * FROM s *",
        "SELECT * FROM s,",
        "SELECT * FROM SELECT 1",
        "SELECT * FROM s LIMIT 1 ONLY",
        "SELECT 1 LIMIT 1 UNION SELECT 2",
        "SELECT 1 UNION WITH a AS (SELECT 1) SELECT 2",
        f"SELECT * FROM s WHERE a JOIN t ON b {WINDOW}",
        f"SELECT a FROM s GROUP BY a WATERMARK(ts, 1 SEC) {WINDOW}",
        "WITH a (SELECT 1) SELECT 1",
        "WITH a AS (SELECT 1) WITH b AS (SELECT 1) SELECT 1",
        "VALUES 1",
        "(FROM s)",
        "SELECT CAST(a AS INT FORMAT 'x')",
        "SELECT CAST(a AS INT FORMAT ())",
        "SELECT CAST(a AS CHAR CHARACTER SET)",
        "SELECT COUNT(DISTINCT)",
        "SELECT SUBSTRING(FROM 1 FOR 2)",
        "SELECT EXTRACT(YEAR, a)",
        "SELECT a IS NULL NOT NULL",
        "SELECT +*",
        "SELECT {fn a",
        "SELECT $(a)",
        "SELECT $ 'a'",
        "SELECT 1 LIMIT , 1",
        "SELECT 1 NATURAL UNION SELECT 2",
        "(SELECT 1) ASOF UNION SELECT 2",
        "WITH a AS (SELECT 1) SEARCH SELECT 1",
        "SELECT * FROM MODEL_INFERENCE(m, s t)",
    ],
)
def test_malformed_syntax_that_sqlglot_accepts_is_rejected(sql):
    assert get_parse_error(sql).code is Code.InvalidQuerySyntax


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM s" + " JOIN s" * 40,
        "SELECT * FROM s" + " JOIN s" * 5000,
        "SELECT a" + "[1]" * 10_000,
        "SELECT " + "1, " * (10 * MAX_SQL_BYTES),
    ],
    ids=["backtracking", "join_recursion", "subscript_recursion", "length"],
)
def test_pathological_statement_is_rejected_in_bounded_time(sql):
    start_time = time.process_time()
    assert "limit" in get_parse_error(sql).message
    assert time.process_time() - start_time < 5


def test_script_longer_than_statement_limit_preserves_source_locations():
    statement = "SELECT ';' AS a, '" + "x" * (MAX_SQL_BYTES // 3) + ";';\n"
    statements = parse_script(statement * 7, ORIGIN)
    assert [each.location for each in statements] == [
        SourceLocation("query", line, 1) for line in range(1, 8)
    ]
    assert {each.text for each in statements} == {statement.removesuffix(";\n")}


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM MQTT(hunter2 AS SOURCE.PASSWORD)",
        "SELECT * FROM MQTT('a'hunter2' AS SOURCE.PASSWORD, 'b AS SOURCE.TOPIC)",
        "SELECT * FROM s, MQTT(hunter2 AS SOURCE.PASSWORD)",
        "SELECT * FROM s 'hunter2'",
        "SELECT a -> 'hunter2['",
        "SELECT CAST(a AS ENUM('hunter2'))",
        "SELECT CAST(a AS ARRAY<ENUM('hunter2')>)",
    ],
)
def test_errors_and_logs_omit_possible_secrets(sql, caplog):
    caplog.set_level(logging.DEBUG)
    assert "hunter2" not in f"{get_parse_error(sql)}{caplog.text}".lower()


GLOBAL_STATE_SCRIPT = """
import importlib, logging, pkgutil, sys
import sqlglot
from sqlglot.dialects.dialect import Dialect

def get_global_state():
    loggers = [logging.getLogger(), logging.getLogger("sqlglot")]
    return (
        sys.getrecursionlimit(),
        list(Dialect._classes),
        [(logger.level, logger.disabled, logger.handlers[:], logger.filters[:]) for logger in loggers],
        [repr(vars(each)) for each in (Dialect, sqlglot.Parser, sqlglot.Tokenizer)],
    )

initial_state = get_global_state()
import nes_coordinator, nestream
for module in pkgutil.walk_packages(nes_coordinator.__path__, "nes_coordinator."):
    importlib.import_module(module.name)
assert get_global_state() == initial_state
from nes_core.errors import SourceLocation
nes_coordinator.sql.parse_statement("SELECT " + "ABS(" * 60 + "1" + ")" * 60, SourceLocation("query"))
assert get_global_state() == initial_state
"""


def test_importing_and_parsing_leave_global_state_unchanged():
    subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT], check=True)
