import re
from pathlib import Path

import pytest

import nestream
from nestream.cli import main

WINDOW = "WINDOW TUMBLING(ts, SIZE 1 SEC)"
CSV_WITH_TOTALS_ROW = 'ts,big,zip,name\n1000,900,01234,a\n\n2000,"1,200",12345,b\nTotal,"2,100",,\n'


def capture_query_error(query):
    with nestream.connect() as connection, pytest.raises(nestream.NesError) as exc_info:
        connection.sql(query)
    return exc_info.value


def test_hint_for_string_in_numeric_column_fixes_query(tmp_path, monkeypatch, capfd):
    def run_average(value):
        query = f"SELECT AVG({value}) AS mean FROM 'levels.csv' WINDOW TUMBLING(ts, SIZE 1 SEC)"
        Path("mean.sql").write_text(query)
        main(["run", "mean.sql"])
        return capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    Path("levels.csv").write_text("ts,level\n1,1.5\n2,N/A\n")
    hint = re.search(r"convert it with (.*)", run_average("level").err)[1]
    assert run_average(hint.replace("...", "level")).out == "MEAN\n1.5\n"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (
            f"SELECT SUM(big) FROM 't.csv' {WINDOW}",
            "line 4 of \"t.csv\" holds '1,200': save the file without",
        ),
        ("SELECT * FROM (SELECT big AS b FROM 't.csv') WHERE b > 5", '"big" is text because line 4'),
        (f"SELECT COUNT(*) FROM 't.csv' {WINDOW}", "line 5 of \"t.csv\" holds 'Total'"),
        (f"SELECT COUNT(*) FROM 't.csv' {WINDOW}", "CAST(NULLIF(..., 'Total') AS INT64)"),
        ("SELECT zip + 1 FROM 't.csv'", "line 2 of \"t.csv\" holds '01234'"),
        ("SELECT name + 1 FROM 't.csv'", "not VARSIZED; convert it with CAST"),
        ("SELECT level FROM 't.csv'", 'the input has "ts", "big", "zip", "name"'),
        ("SELECT v + 1 FROM 't.json'", "line 2 of \"t.json\" holds 'n/a'"),
    ],
)
def test_error_reports_cause_of_inferred_type(tmp_path, monkeypatch, query, cause):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text(CSV_WITH_TOTALS_ROW)
    Path("t.json").write_text('{"v": 1}\n{"v": "n/a"}\n')
    assert cause in capture_query_error(query).message


@pytest.mark.parametrize(
    ("query", "column", "hint"),
    [
        ("SELECT 'it\u2019s', \u2018a\u2019", 16, "curly quotes"),
        ("SELECT a AS x\u201d", 14, "curly quotes"),
        ("SELECT 'a\u2019", 8, "never closed; curly quotes"),
        ("SELECT 1 \u20132", 10, "U+2013 EN DASH"),
        ("SELECT\u200b 1", 1, "U+200B ZERO WIDTH SPACE"),
        ("SELECT * FROM data/t.csv", 15, "path takes single quotes"),
        ("SELECT 1 INTO 'out.csv'", 15, "such as File('out.csv' AS SINK.FILE_PATH)"),
    ],
)
def test_syntax_error_has_hint_for_unicode_punctuation_and_unquoted_path(query, column, hint):
    error = capture_query_error(query)
    assert (error.position.column, hint in error.message) == (column, True)


def test_run_suggests_command_flag_for_sql_as_script_path(capfd):
    assert main(["run", "select 1"]) == 1
    assert "put -c before statements" in capfd.readouterr().err


def test_duplicate_header_error_names_column(tmp_path):
    (path := tmp_path / "t.csv").write_text("ts,level,LEVEL\n1,2,3\n")
    error = capture_query_error(f"SELECT * FROM '{path}'")
    assert error.code is nestream.Code.FieldAlreadyExists
    assert "its first line repeats the column name 'level'" in error.message
