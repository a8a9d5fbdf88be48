"""Tests secret redaction, using a connector plugin that leaks its password in errors and log messages."""

import pytest
from support.queries import SCHEMA
from support.workers import CREDENTIALS, run_worker

from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.sql import parse_script
from nes_core.errors import NesError, SourceLocation
from nestream.session import Session

PIN = "hunter2 é\\x/y"
PLUGIN = """
import logging
from dataclasses import dataclass
from urllib.parse import quote

from nes_core.connectors.protocols import SinkOptions, SourceOptions
from nes_core.options import option

@dataclass(frozen=True, kw_only=True)
class Options:
    runtime = "leaky_plugin:Connection"
    pin: str = option(secret=True)
    digits: int = option(0, secret=True)
    fails: str = ""

    def __post_init__(self):
        self.step("check")

    def step(self, name):
        if name == self.fails:
            logging.getLogger("library").warning("denied: %s", self.pin)
            raise OSError(f"denied: {self.pin} {self.pin!r} {self.pin.encode()} {quote(self.pin)} {self}")

@dataclass(frozen=True, kw_only=True)
class Source(Options, SourceOptions): ...

@dataclass(frozen=True, kw_only=True)
class Sink(Options, SinkOptions): ...

class Connection:
    live = False

    def __init__(self, options, context):
        self.step = options.step
        self.step("open")

    def read_into(self, buffer): return self.step("read") or 0
    def encode(self, batch): self.step("encode")
    def write(self, encoded): self.step("write")
    def close(self): self.step("close")
"""
ENTRY_POINTS = """
[nestream.sources]
leaky = leaky_plugin:Source
[nestream.sinks]
leaky = leaky_plugin:Sink
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    (directory / "leaky_plugin.py").write_text(PLUGIN)
    (directory / "leaky-1.dist-info").mkdir()
    (directory / "leaky-1.dist-info/METADATA").write_text("Name: leaky\nVersion: 1\n")
    (directory / "leaky-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield directory


def run_script(session, script):
    outcomes = [
        session.execute(statement) for statement in parse_script(script, SourceLocation("q.sql", 1, 1))
    ]
    return [each.wait() if isinstance(each, QueryHandle) else each for each in outcomes]


def format_connector(role, fails=""):
    return f"Leaky('{PIN}' AS {role}.PIN, '{fails}' AS {role}.FAILS, {SCHEMA.replace('SOURCE', role)})"


def assert_all_errors_redact_secret(session, rows):
    reads = [
        f"SELECT n FROM {format_connector('SOURCE', step)}" for step in ("check", "open", "read", "close")
    ]
    steps = "check", "open", "encode", "write", "close"
    for query in *reads, *(f"SELECT n FROM {rows} INTO {format_connector('SINK', step)}" for step in steps):
        with pytest.raises(NesError, match=r"denied: \*\*\*") as failure:
            run_script(session, query)
        assert "hunter2" not in str(failure.value)
    assert "hunter2" not in str(run_script(session, "SHOW QUERIES"))


def test_errors_and_logs_redact_secret(plugin, tmp_path):
    (tmp_path / "in.csv").write_text("1\n")
    rows = f"File('{tmp_path}/in.csv' AS SOURCE.FILE_PATH, {SCHEMA})"
    with Session() as session:
        assert_all_errors_redact_secret(session, rows)
    with (
        run_worker(tmp_path, ["--log-level=DEBUG", "--allow-path", tmp_path], PYTHONPATH=plugin) as worker,
        Session(worker.topology, remote=True, credentials=CREDENTIALS) as session,
    ):
        assert_all_errors_redact_secret(session, rows)
    assert "WARNING denied: ***" in worker.log and "hunter2" not in worker.log


def test_show_and_explain_redact_secret(plugin):
    script = f"""CREATE LOGICAL SOURCE s (n UINT64);
        CREATE PHYSICAL SOURCE FOR s TYPE Leaky
            SET ('{PIN}' AS SOURCE.PIN, 'x://me:hunter2@y' AS SOURCE.FAILS);
        CREATE SINK out (n UINT64) TYPE Leaky SET ('{PIN}' AS SINK.PIN);
        SHOW PHYSICAL SOURCES; SHOW SINKS;
        EXPLAIN FORMAT VERBOSE SELECT n FROM s INTO out;
        EXPLAIN SELECT n FROM {format_connector("SOURCE")};"""
    with Session() as session:
        output = str(run_script(session, script))
    assert "'SOURCE.PIN': '***'" in output and "'SINK.PIN': '***'" in output and "hunter2" not in output


@pytest.mark.parametrize(
    "option_sql",
    [
        "hunter2 AS SINK.PIN",
        '"hunter2" AS SINK.PIN',
        "'a'hunter2'b' AS SINK.PIN",
        "12hunter2 AS SINK.PIN",
        "'hunter2 AS SINK.PIN",
        "'hunter2' SINK.PIN",
        "SINK.PIN = 'hunter2'",
        "'hunter2' AS SINK.PINN",
        "'a' AS SINK.PIN, 'hunter2' AS SINK.DIGITS",
    ],
)
def test_syntax_error_in_option_omits_its_value(plugin, option_sql):
    with Session() as session, pytest.raises(NesError) as failure:
        run_script(session, f"CREATE SINK out (n UINT64) TYPE Leaky SET ({option_sql})")
    assert "hunter2" not in str(failure.value).lower() and failure.value.position.line == 1
