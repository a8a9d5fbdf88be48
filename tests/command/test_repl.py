"""Tests `nes repl` with a terminal or a pipe as standard input."""

import re
import time
from pathlib import Path

import pytest
from support.queries import TcpProducer
from support.terminal import Terminal
from support.workers import run_command

from nestream.cli.shell.history import can_contain_secret
from nestream.cli.shell.statement_reader import is_input_complete, read_statements


def send_input(repl, keys):
    """Waits for the prompt, which implies that the terminal is in raw mode, then sends `keys` to `repl`."""
    repl.expect_output("(?m)^nes>")
    repl.send_keys(keys)


def test_repl_autocompletes_executes_and_interrupts_statements():
    with (
        TcpProducer() as producer,
        TcpProducer() as background_producer,
        Terminal("repl", NO_COLOR=1) as repl,
    ):
        send_input(repl, "CREATE LOGICAL SOURCE boilers\r(pressure UINT64); SHOW LOGICAL SOURCES;\r")
        repl.expect_output(r"BOILERS +\(PRESSURE UINT64\)")
        send_input(repl, "SELECT press\t")
        repl.expect_output("ure")
        repl.send_keys(" FROM boilers;\r")
        repl.expect_output("has no input yet")
        send_input(repl, "SELEC 'hunter2' AS SOURCE.PASSWORD;\r")
        repl.expect_output("error 2000")
        send_input(repl, f"SELECT n FROM {background_producer.sql} INTO Void();\r")
        repl.expect_output("query 1 runs in the background")
        send_input(repl, f"SELECT n FROM {producer.sql};\r")
        producer.send([4711])
        repl.expect_output("4711\n")
        repl.send_keys("\x03")
        repl.expect_output("stopped")
        assert producer.was_closed_by_reader()
        send_input(repl, "SHOW QUERIES;\r")
        repl.expect_output(r"1 +RUNNING.*\n2 +STOPPED")
        send_input(repl, "\x04")
        assert repl.wait() == 0
        assert background_producer.was_closed_by_reader()
        assert not re.search(rb"\x1b\[[0-9;]*\b(3[0-8]|9[0-7])\b[0-9;]*m", repl.raw)
    history = Path("state/nestream/history")
    assert "SHOW QUERIES;" in history.read_text()
    assert "hunter2" not in history.read_text()
    assert history.stat().st_mode & 0o777 == 0o600


def test_piped_input_stops_at_first_error():
    process = run_command("nestream", "repl", input="SHOW\nSINKS FORMAT JSON;\nSHOW NOTHING;\nSHOW SINKS;")
    assert (process.returncode, process.stdout) == (1, "[]\n")
    assert process.stderr.startswith("<stdin>:3:6: error 2000")


def test_statement_is_yielded_before_next_line_is_read():
    lines = iter([b"\xef\xbb\xbfSHOW SINKS; -- first\r\n", b"SHOW MODELS"])
    assert next(read_statements(lines)).object_type.name == "SINK"
    assert list(lines) == [b"SHOW MODELS"]


@pytest.mark.parametrize(
    ("text", "complete"),
    [("", True), ("a; -- b", True), ("a; /* b */", True), ("a", False), ("a ';", False), ("a -- ;", False)],
)
def test_statement_ends_at_semicolon_outside_quotes_and_comments(text, complete):
    assert is_input_complete(text) == complete


@pytest.mark.parametrize("line", [b"('a;b'),\n", b"(1), -- a;\n", b"/* a;\n b; */\n"])
def test_statement_with_semicolon_on_every_line_is_read_in_linear_time(line):
    start_time = time.process_time()
    lines = (b"VALUES\n" + line * 2000 + b"(1);\nSHOW SINKS;\n").splitlines(keepends=True)
    assert len(list(read_statements(lines))) == 2
    assert time.process_time() - start_time < 5


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("""SELECT * FROM MQTT('x' AS "SOURCE"."password");""", True),
        ("""SELECT * FROM MQTT('tcp://me:x@broker' AS "SOURCE".SERVER_URI);""", True),
        ("""SELECT * FROM MQTT('tcp://broker' AS "SOURCE".SERVER_URI);""", False),
    ],
)
def test_history_filter_detects_secrets(text, secret):
    assert can_contain_secret(text) == secret
