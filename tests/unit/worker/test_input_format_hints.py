"""Tests the handling of input files that were exported by another tool or pasted from a web page."""

from pathlib import Path

import pytest
from support.connectors import decode_rows

from nes_core.config.yaml_loader import load_yaml_file
from nes_core.connectors.formats import Format
from nes_core.errors import NesError
from nes_core.types import DataType, Field, Schema
from nes_systest.driver.parser import parse_script


@pytest.mark.parametrize(
    ("data", "message_pattern"),
    [
        (b'{"a":1}\r{"a":2}\r', "TUPLE_DELIMITER"),
        (b'[{"a":1},{"a":2}]', "a JSON array"),
        (b'[\n {"a":1}\n]', "a JSON array"),
        (b'{\n "a": 1\n}\n', "indented JSON"),
    ],
)
def test_error_names_unsupported_json_layout(data, message_pattern):
    with pytest.raises(NesError, match=message_pattern):
        decode_rows(data, Schema.from_fields([Field("A", DataType.INT64)]), type=Format.JSON)


def test_yaml_error_names_no_break_space(tmp_path):
    (path := tmp_path / "t.yaml").write_text("- host:\xa0a\n  data_address: b\n", encoding="utf-8")
    with pytest.raises(NesError, match="line 1 has a no-break space"):
        load_yaml_file(path)


def test_systest_parser_accepts_no_break_space_after_keyword():
    script = parse_script(
        "SELECT\xa0x FROM (VALUES (1)) AS v(x) INTO File();\n----\n1\n", Path("a.test"), "a", Path()
    )
    assert len(script.cases) == 1
