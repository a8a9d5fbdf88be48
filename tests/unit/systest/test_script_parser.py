from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scripts import DIFFERENTIAL, EXPECTED_ERROR, EXPLAIN, PASSING, PLAN, READINGS

from nes_core.errors import Code, NesError, SourceLocation
from nes_systest.driver.parser import load_script, parse_script
from nes_systest.driver.plan_match import check_plan
from nes_systest.driver.records import ExpectedError, ExpectedPlan, ExpectedRows, ReferenceQuery

BUFFER_SIZE_KEY = "worker.default_query_execution.operator_buffer_size"
ALL_DIRECTIVES = (
    f"# groups: [A]\nGlobalConfiguration {BUFFER_SIZE_KEY}: [64, 128]\nSEQUENTIAL_EXECUTION\n"
    f"{READINGS}{PASSING}{DIFFERENTIAL}{EXPECTED_ERROR}{EXPLAIN}{PLAN}"
    f"{EXPLAIN}<REGEX>\nSINK\n</REGEX>\n<!REGEX>x</!REGEX>\n\n"
    "CREATE PHYSICAL SOURCE FOR readings TYPE File;\nATTACH FILE TESTDATA/a.csv\n"
)


def parse_text(text, data="/data"):
    return parse_script(text, Path("a.test"), "a", Path(data))


def test_comments_do_not_end_records_and_preserve_line_numbers():
    script = parse_text("# one\nSELECT a\n# two\n  # three\nFROM s; # four\n----\n1\n# five\n2# six\n\n")
    (case,) = script.cases
    assert case.query.location == SourceLocation("a.test", 2, 1)
    assert case.query.text == "SELECT a\n\n  \nFROM s; "
    assert case.expectation == ExpectedRows(("1", "2"))
    assert case.expectation_lines == (6, 7, 9)


@pytest.mark.parametrize(
    ("sql", "comment"),
    [
        ("SELECT 'plant/#', \"a # b\", `#`;", "# it's a comment"),
        ("SELECT 'it''s #', 'it\\'s #';", "#comment"),
        ("SELECT 'a\n  # b\nc #';", "# comment"),
        ("SELECT 1 -- it's one\n, '#' /* it's\n # two */;", "# comment"),
    ],
)
def test_hash_in_quotes_does_not_start_sql_comment(sql, comment):
    create = sql.replace("SELECT", "CREATE")
    script = parse_text(f"{create}{comment}\n{sql}{comment}\n----\n")
    assert (script.definitions[0].sql.text, script.cases[0].query.text) == (create, sql)


def test_row_comment_requires_unquoted_hash_adjacent_to_whitespace():
    lines = ["plant/#", "a#1,#2", '"a # b" # why', "  # why", "it's #1 'a'", "SELECTION(T = 'a # b')"]
    (case,) = parse_text("\n".join(["SELECT 1;", "----", *lines])).cases
    assert case.expectation == ExpectedRows(
        ("plant/#", "a#1,#2", '"a # b"', "it's", "SELECTION(T = 'a # b')")
    )


def test_hash_directly_after_directive_or_error_code_starts_comment():
    script = (
        "CREATE x;\nATTACH FILE in.csv{0}\n\nSEQUENTIAL_EXECUTION{0}\nConfiguration sql.sum_type: WIDE{0}\n"
    )
    script += "SELECT 1;\n----{0}\nERROR 2003{0}\n"
    commented, plain = parse_text(script.format("#why")), parse_text(script.format(""))
    assert (commented.definitions, commented.cases) == (plain.definitions, plain.cases)


def test_inline_data_is_not_trimmed_or_terminated_by_keywords():
    (source,) = parse_text("CREATE x;\n\nATTACH INLINE;\n a \nSELECT 1\n \nb\n\n").definitions
    assert source.attachment.data == (" a ", "SELECT 1", " ", "b")


def test_semicolons_are_optional():
    script = parse_text(
        "CREATE a\n\nCREATE b(\n\nx)\nATTACH FILE in.csv\n"
        "SELECT 1 INTO s\n====\nSELECT 2 INTO s\n\nSELECT 3 UNION\n\nSELECT 4 INTO s\n----\n"
    )
    assert [definition.sql.text for definition in script.definitions] == ["CREATE a", "CREATE b(\n\nx)"]
    assert script.definitions[1].attachment.data == Path("/data/in.csv")
    pair, union = script.cases
    assert isinstance(pair.expectation, ReferenceQuery)
    assert pair.expectation.query.text == "SELECT 2 INTO s"
    assert union.query.text == "SELECT 3 UNION\n\nSELECT 4 INTO s"
    assert union.expectation == ExpectedRows(())


def test_directive_ends_expected_rows_and_starts_next_record():
    first, second = parse_text("SELECT 1;\n----\n1\nselect 2;\n----\n2").cases
    assert (first.expectation, second.expectation) == (ExpectedRows(("1",)), ExpectedRows(("2",)))


@pytest.mark.parametrize("line", ["ERROR 2003", "error CannotInferSchema", 'Error 2003 "a, b" # why'])
def test_expected_error_parses_from_number_or_name(line):
    assert parse_text(f"SELECT 1;\n----\n{line}\n").cases[0].expectation == ExpectedError(
        Code.CannotInferSchema
    )


def test_expected_plan_ends_at_end_marker_or_next_record():
    terminated, unterminated, last = parse_text(
        f"{EXPLAIN}a\n\nSELECTION(b)\n==END==\n{EXPLAIN}c\n\n{PASSING}"
    ).cases
    assert terminated.expectation == ExpectedPlan(("a", "", "SELECTION(b)"))
    assert unterminated.expectation == ExpectedPlan(("c",))
    assert last.number == 3


def test_settings_expand_to_cartesian_product_and_later_values_override():
    script = parse_text(
        f"{PASSING}GlobalConfiguration {BUFFER_SIZE_KEY}: [1, 2]\n"
        "GlobalConfiguration sql.sum_type: [WIDE, INPUT, WIDE]\n"
        f"{PASSING}Configuration {BUFFER_SIZE_KEY.removeprefix('worker.')}: 3\n{PASSING}"
        f"GlobalConfiguration sql.sum_type: INPUT\n{PASSING}{EXPLAIN}{PLAN}"
    )
    assert [[tuple(variant.values()) for variant in case.variants] for case in script.cases] == [
        [()],
        [("1", "WIDE"), ("1", "INPUT"), ("2", "WIDE"), ("2", "INPUT")],
        [("3", "WIDE"), ("3", "INPUT")],
        [("1", "INPUT"), ("2", "INPUT")],
        [()],
    ]


def test_testdata_placeholder_is_escaped_in_sql():
    (case,) = parse_text("SELECT 'TESTDATA/x', MY_TESTDATA;\n----\nTESTDATA\n", data="/it's #1\\1").cases
    assert case.query.text == "SELECT '/it''s #1\\1/x', MY_TESTDATA;"
    assert case.expectation == ExpectedRows(("/it's #1\\1",))


@pytest.mark.parametrize(
    ("text", "line", "code"),
    [
        ("\n  SHOW SINKS;", 2, 1002),
        ("SELECT 1;\n----\n1\n\n2\n", 5, 1002),
        ("----\n1\n", 1, 1002),
        ("SELECT 1 INTO s\n", 1, 1002),
        ("SELECT 1;\n====\n", 2, 1002),
        ("SELECT 1;\n====\nSELECT 1;\n====\nSELECT 2;\n", 5, 1002),
        ("CREATE x;\nATTACH INLINE\n1\nSELECT 1;\n----\n2\n\nSELECT 1;\n----\n1\n", 4, 1002),
        ("ATTACH INLINE\n", 1, 1002),
        ("CREATE x;\nATTACH FILE\n", 2, 1002),
        ("SELECT 1;\n----\nERROR 7\n", 3, 1002),
        ("SELECT 1;\n----\nERROR\n", 3, 1002),
        ('SELECT 1;\n----\nERROR 2003 "open\n', 3, 1002),
        (f"GlobalConfiguration {BUFFER_SIZE_KEY}: []", 1, 1002),
        (f"GlobalConfiguration {BUFFER_SIZE_KEY} : 1", 1, 1002),
        (f"GlobalConfiguration {BUFFER_SIZE_KEY}: 1, 2", 1, 1002),
        (f"GlobalConfiguration {BUFFER_SIZE_KEY}: [1, big]", 1, 1000),
        ("GlobalConfiguration worker.nothing: 1", 1, 1000),
        (f"GlobalConfiguration {BUFFER_SIZE_KEY}: {list(range(1, 1002))}\n{PASSING}", 2, 1002),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_file_raises_error_with_line_number(text, line, code):
    with pytest.raises(NesError) as raised:
        parse_text(text)
    assert (raised.value.code, raised.value.position.line) == (code, line)


def test_bom_and_crlf_do_not_change_parsed_records(write_file):
    unix_script = load_script(write_file("a.test", ALL_DIRECTIVES), "a")
    windows_script = load_script(
        write_file("a.test", "\ufeff" + ALL_DIRECTIVES.rstrip().replace("\n", "\r\n")), "a"
    )
    assert (windows_script.definitions, windows_script.cases) == (unix_script.definitions, unix_script.cases)


def test_non_utf8_file_is_rejected(write_file):
    with pytest.raises(NesError, match=r"a\.test:2: error 1002 .* not UTF-8"):
        load_script(write_file("a.test", b"\n# caf\xe9\n"), "a")


FRAGMENTS = st.sampled_from(
    [*"\n #;:,[]\"'\0\u017f", "----", "====", "==END==", "\n\n", "ERROR ", "<REGEX>", "("]
)
EDITS = st.tuples(st.integers(0, len(ALL_DIRECTIVES)), st.integers(0, 40), FRAGMENTS | st.text(max_size=3))


@given(st.lists(EDITS, min_size=1, max_size=6), st.randoms(use_true_random=False), st.booleans())
def test_fuzzed_file_parses_or_raises_nes_error(edits, random, should_move_line):
    text = ALL_DIRECTIVES
    for start, length, fragment in edits:
        text = text[:start] + fragment + text[start + length :]
    lines = text.split("\n")
    if should_move_line:
        lines.insert(random.randrange(len(lines)), lines.pop(random.randrange(len(lines))))
    try:
        script = parse_text("\n".join(lines))
    except NesError as error:
        assert error.code in (Code.SLTUnexpectedToken, Code.InvalidConfigParameter)
        assert 1 <= error.position.line <= len(lines)
        return
    for case in script.cases:
        assert lines[case.query.location.line - 1].startswith(case.query.text.split("\n")[0][:4])
        if isinstance(case.expectation, ExpectedPlan):
            check_plan(case.expectation.lines, "SINK")
