"""Tests the output of `nes run` and `nes explain`."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from support.queries import TcpProducer, format_file_sink
from support.terminal import Terminal

from nes_core.types import DataType, Field, Schema
from nestream.cli.table import TableFormatter

QUERY = "SELECT * FROM 'in.csv' WHERE a > 1"


@pytest.fixture(autouse=True)
def input_file(isolated_directories):
    Path("in.csv").write_text("a,b\n1,x\n20,日本\n3,[red]\x1b]0;title\x07\n")


def test_output_to_pipe_is_not_escaped(nes):
    assert nes("run", "-c", QUERY) == (0, "a,b\n20,日本\n3,[red]\x1b]0;title\x07\n", "")
    _, output, _ = nes("run", "-c", f"{QUERY} AND a > 3; SHOW SINKS", "--format", "json")
    assert [json.loads(line) for line in output.splitlines()] == [{"a": 20, "b": "日本"}, []]


def test_table_aligns_wide_and_invalid_strings_and_widens_columns():
    table = TableFormatter(Schema.from_fields([Field("t", DataType.VARSIZED), Field("n", DataType.INT64)]))
    first = pa.record_batch({"t": ["日本".encode(), b"\xff\n", None], "n": [1, None, 3]})
    second = pa.record_batch({"t": [b"longer one"], "n": [4]})
    assert (
        table.encode_batch(first) + table.encode_batch(second) + table.encode_footer()
    ).decode().splitlines() == [
        "t      │ n",
        "───────┼─────",
        "日本   │    1",
        "\\xff\\n │ NULL",
        "NULL   │    3",
        "longer one │    4",
        "(4 rows)",
    ]


def test_terminal_output_has_table_escaped_text_and_progress_line():
    with (
        TcpProducer() as producer,
        Terminal("run", "-c", f"{QUERY}; {QUERY} INTO Print(); SELECT n FROM {producer.sql}") as nes,
    ):
        nes.expect_output(r"20 │ 日本\n 3 │ \[red\]\\x1b\]0;title\\x07\n\(2 rows\)")
        nes.expect_output(r"3,\[red\]\\x1b")
        producer.send([7, 8])
        nes.expect_output("2 rows read, 4 bytes")
        producer.close_connection()
        assert nes.wait() == 0
        assert nes.raw.endswith(b"\r\x1b[K(2 rows)\r\n")
        assert b"\x1b]" not in nes.raw


def test_explain_renders_each_worker_without_running_query(nes):
    workers = "CREATE WORKER 's:1'; CREATE WORKER 'e:1' SET ('s:1' AS DOWNSTREAM)"
    script = f"{workers}; {QUERY} INTO {format_file_sink('out.csv')}"
    status, text, _ = nes("explain", "-c", script)
    assert status == 0
    assert "┌─ e:1" in text
    assert "└──► s:1" in text
    assert nes("explain", "-c", script, "--format", "mermaid")[1].startswith("flowchart TB\n  subgraph")
    assert not Path("out.csv").exists()
    assert "no query" in nes("explain", "-c", "SHOW SINKS")[2]


@pytest.mark.parametrize("module", ["nestream", "nes_worker", "nes_systest", "nes_systest.modeltest"])
def test_help_does_not_import_engine(module):
    code = f"from {module}.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-Ximporttime", "-c", code, "--help"], capture_output=True, text=True
    )
    assert process.stdout.startswith("usage:")
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"pyarrow", "numpy", "sqlglot", "grpc", "rich", "prompt_toolkit"}


def test_documented_examples_match_output(nes):
    page = (Path(__file__).parents[2] / "docs/running.md").read_text()
    examples = re.findall(r"^\$ nes (\w+ -c .*)\n((?:[^$`].*\n)+)", page, re.MULTILINE)
    Path("in.csv").write_text("a,b\n1,x\n2,y\n")
    assert len(examples) == 2
    for command, expected_output in examples:
        assert nes(*shlex.split(command)) == (0, expected_output, "")
