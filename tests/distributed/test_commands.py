"""End-to-end tests of the `nes` and `nes-worker` commands."""

import json
import signal
import socket
import subprocess
import sys

import pytest
from support.queries import SCHEMA, UNBOUNDED_SOURCE, TcpProducer, format_file_sink, format_file_source
from support.workers import build_environment, find_free_addresses, run_command, wait_until

from nestream import cli


@pytest.fixture
def nes_run(tmp_path, monkeypatch, capfd):
    """Returns a function that runs a script with `nes run` in this process.

    The function returns `(exit status, stdout, stderr)`. If its `script` is None, no script file is written.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "in.csv").write_text("1\n2\n")

    def run_script(script, *flags):
        if script is not None:
            (tmp_path / "q.sql").write_bytes(script if isinstance(script, bytes) else script.encode())
        return cli.main(["run", "q.sql", *flags]), *capfd.readouterr()

    return run_script


INPUT_SOURCE = format_file_source("in.csv")


def test_script_with_bom_and_crlf_runs_in_order(nes_run):
    first = f"SELECT n * 2 AS n FROM {INPUT_SOURCE} INTO {format_file_sink('mid.csv')}"
    script = f"\ufeff{first};\r\n\r\nSELECT n FROM {format_file_source('mid.csv')}"
    assert nes_run(script, "--topology", "eight-node") == (0, "N\n2\n4\n", "")


def test_set_flag_overrides_profile(nes_run):
    flags = "--profile", "nebulastream", "--set", "output_formatter.header=NONE"
    assert nes_run(f"SELECT n / 3.0 AS x FROM {INPUT_SOURCE}", *flags)[1] == "0.333333\n0.666667\n"


def test_unbounded_query_runs_in_background_until_dropped(nes_run):
    with TcpProducer() as producer:
        status, output, _ = nes_run(f"""
            CREATE WORKER 'server:8080';
            CREATE WORKER 'edge:8080' SET (3 AS CAPACITY, 'server:8080' AS DOWNSTREAM);
            SELECT n FROM {producer.sql[:-1]}, 'edge:8080' AS "SOURCE"."HOST")
                INTO Void() SET ('live' AS "QUERY".ID);
            SHOW QUERIES FORMAT JSON;
            DROP QUERY WHERE ID = 'live';
            SHOW QUERIES FORMAT JSON;""")
    running = {"id": "live", "state": "RUNNING", "workers": ["server:8080", "edge:8080"], "error": None}
    assert (status, [json.loads(line) for line in output.splitlines()]) == (0, [[running], []])


def test_query_waits_for_background_writer_of_its_input_file(nes_run):
    finite = f"""Generator('SEQUENCE UINT64 0 3 1' AS "SOURCE".GENERATOR_SCHEMA,
        'ALL' AS "SOURCE".STOP_GENERATOR_WHEN_SEQUENCE_FINISHES, {SCHEMA})"""
    writer = f"SELECT n FROM {finite} INTO {format_file_sink('mid.csv')}"
    script = f"{writer}; SELECT n FROM {format_file_source('./mid.csv')}"
    assert nes_run(script) == (0, "N\n0\n1\n2\n", "")


def test_background_query_failure_aborts_script(nes_run):
    with TcpProducer() as producer:
        status, _, errors = nes_run(
            f"SELECT 1 / (n - n) AS x FROM {UNBOUNDED_SOURCE} INTO Void(); SELECT n FROM {producer.sql}"
        )
    assert status == 1 and "error 3013" in errors


def test_show_and_explain_print_text(nes_run):
    status, output, _ = nes_run(
        f"CREATE LOGICAL SOURCE s (a INT8); SHOW LOGICAL SOURCES; EXPLAIN SELECT n FROM {INPUT_SOURCE}"
    )
    assert status == 0 and output.startswith("name  schema\nS     (A INT8)\n== Initial Logical Plan ==")


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (None, [], "q.sql: error 1001"),
        ("SHOW SINKS".encode("utf-16"), [], "q.sql: error 1001"),
        (f"SELECT n FROM {INPUT_SOURCE};\nSELEC 1", [], "q.sql:2:1: error 2000"),
        (f"SELECT n FROM {format_file_source('none.csv')}", [], "q.sql:1:15: error 1000"),
        ("\nDROP QUERY WHERE ID = 'x'", [], "q.sql:2:1: error 5000"),
        ("CREATE WORKER 'nowhere'", [], "q.sql:1:1: error 2301"),
        ("CREATE WORKER 'a:1'; CREATE WORKER 'a:1'", [], "q.sql:1:22: error 2301"),
        ("CREATE WORKER 'a:1'; CREATE WORKER 'a:2'", [], "already the DATA address"),
        ("CREATE WORKER 'a:1' SET (1 AS CAPACTY)", [], 'did you mean "CAPACITY"'),
        ("", ["--set", "sql.sum_typ=INPUT"], 'did you mean "sql.sum_type"'),
        ("", ["--set", "sql.sum_type"], "error 1000"),
        ("", ["--topology", "none"], "none: error 1001"),
        ("", ["--remote", "--tls-ca", "in.csv"], "not PEM"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_invalid_input_prints_one_error_line(nes_run, script, flags, message):
    status, output, errors = nes_run(script, *flags)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_unreachable_worker_error_names_host(nes_run):
    (closed,) = find_free_addresses(1)
    flags = "--remote", "--set", "worker.network.patience_ms=100"
    status, _, errors = nes_run(f"CREATE WORKER '{closed}';\nSELECT n FROM {INPUT_SOURCE}", *flags)
    assert status == 1 and errors.startswith(
        f"q.sql:2:1: error 2303 (DistributedFailure) on {closed}: cannot"
    )


def start_nes(tmp_path, script):
    (tmp_path / "q.sql").write_text(script)
    command = [sys.executable, "-m", "nestream", "run", "q.sql"]
    return subprocess.Popen(
        command, cwd=tmp_path, env=build_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_run_exits_with_zero_on_broken_pipe(tmp_path):
    with start_nes(tmp_path, f"SELECT n FROM {UNBOUNDED_SOURCE}") as process:
        assert process.stdout.read(4) == b"N\n0\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_sigterm_leaves_complete_rows_in_sink(tmp_path):
    output = tmp_path / "out.csv"
    with start_nes(tmp_path, f"SELECT n FROM {UNBOUNDED_SOURCE} INTO {format_file_sink(output)}") as process:
        wait_until(lambda: output.exists() and output.stat().st_size > 2)
        process.terminate()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGTERM)
    lines = output.read_text().splitlines(keepends=True)
    assert lines[-1] == f"{len(lines) - 2}\n"


@pytest.mark.parametrize(
    ("package", "arguments", "forbidden_modules"),
    [
        ("nestream", ["run", "--help"], ["sqlglot", "pyarrow", "numba", "grpc"]),
        ("nes_worker", ["--help"], ["pyarrow", "numba", "grpc"]),
        ("nestream", ["run", "-", "--topology", "two-node"], ["grpc", "pyarrow.flight"]),
    ],
)
def test_commands_do_not_import_unneeded_libraries(package, arguments, forbidden_modules):
    script = f"SELECT n FROM {UNBOUNDED_SOURCE} LIMIT 1"
    process = run_command(package, *arguments, input=script, PYTHONPROFILEIMPORTTIME=1)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "argparse" in imported and imported.isdisjoint(forbidden_modules)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grpc=8080"], "expected HOST:PORT"),
        (["--grpc={busy}"], "(--grpc): the port is in use"),
        (["--data_address={busy}"], "(--data_address): the port is in use"),
        (["--worker.query_engine.number_of_worker_threads=0"], "at least 1"),
        (["--verbose"], "neither a known flag nor a setting"),
        (["--configPath=none.yaml"], "none.yaml: error 1001"),
        (["--allow-path=none"], "no directory none"),
        (["--tls-mutual"], "needs --tls-ca"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_worker_startup_failure_prints_one_error_line(tmp_path, flags, message):
    control, data = find_free_addresses(2)
    with socket.create_server(("127.0.0.1", 0)) as other:
        flags = [flag.format(busy=f"127.0.0.1:{other.getsockname()[1]}") for flag in flags]
        process = run_command(
            "nes_worker", f"--grpc={control}", f"--data_address={data}", *flags, cwd=tmp_path, TMPDIR=tmp_path
        )
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert message in process.stderr and not list(tmp_path.glob("nes-*"))
