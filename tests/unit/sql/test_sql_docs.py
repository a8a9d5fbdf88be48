"""Tests that the examples and tables in docs/sql.md and docs/migration.md match the implementation."""

import re
from pathlib import Path

import yaml

from nes_coordinator.sql.dialect import RESERVED_WORDS
from nes_coordinator.sql.type_names import DATA_TYPES_BY_NAME
from nes_core import limits
from nes_core.errors import Code
from nestream.cli import main

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs" / "sql.md").read_text()
EXAMPLES = re.findall(r"```sql\n(.*?)```\n```csv\n(.*?)```", PAGE, re.DOTALL)


def test_examples_print_documented_output(tmp_path, monkeypatch, capfd):
    assert len(EXAMPLES) == PAGE.count("```sql")
    monkeypatch.chdir(tmp_path)
    Path("readings.csv").write_text(re.search(r"```csv readings.csv\n(.*?)```", PAGE, re.DOTALL)[1])
    declarations = "".join(re.findall(r"^CREATE .*\n", PAGE, re.MULTILINE))
    for sql, expected_output in EXAMPLES:
        Path("tour.sql").write_text(sql if "CREATE" in sql else declarations + sql)
        assert not main(["run", "tour.sql"])
        assert sorted(capfd.readouterr().out.splitlines()) == sorted(expected_output.splitlines())


def test_every_error_code_is_listed():
    rows = dict(re.findall(r"^\| (\d+) \| (\w+) \|", PAGE, re.MULTILINE))
    unused_codes = re.findall(r"\d+", PAGE.splitlines()[-1])
    assert rows == {str(code.value): code.name for code in Code if str(code.value) not in unused_codes}


def test_documented_limits_match_constants():
    documented_numbers = re.findall(r"\b\d[\d,]+", PAGE.partition("## Limits")[2].partition("## Error")[0])
    names = "SQL_BYTES SQL_DEPTH EXPRESSION_HEIGHT QUERY_RELATIONS QUERY_TERMS KEYS WINDOWS_PER_ROW WINDOW_MS"
    names += " PLAN_BYTES RECORD_BYTES MODEL_BYTES COLUMN_STRING_BYTES"
    actual_limits = [f"{getattr(limits, f'MAX_{name}'):,}" for name in names.split()]
    assert [
        number for number in documented_numbers if number not in ("2008", "4000", "2042", "3003")
    ] == actual_limits


def test_every_reserved_word_and_type_is_listed():
    assert f"`{' '.join(sorted(RESERVED_WORDS))}`" in PAGE
    assert [name for name in DATA_TYPES_BY_NAME if f"`{name}`" not in PAGE] == []


def test_migration_page_lists_every_profile_setting():
    page = (ROOT / "docs" / "migration.md").read_text()
    profile = yaml.load((ROOT / "configs/profiles/nebulastream.yaml").read_text(), yaml.BaseLoader)
    values = {(f"{group}.{key}", value) for group in profile for key, value in profile[group].items()}
    assert set(re.findall(r"`([\w.]+)`: `(\w+)` \|$", page, re.MULTILINE)) == values
