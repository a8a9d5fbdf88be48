"""Tests the report, SQL artifacts and exit status of `modeltest`, on embedded ClickHouse and over HTTP."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import support.streambuild
from support.streambuild import format_test, run_modeltest, write_project
from support.workers import find_free_addresses, run_command

TILL_MOCK = "__source__till AS (SELECT 1 AS n)"
TESTS = {
    "tests/gross.sql": format_test("taxed", TILL_MOCK, "__expected__gross AS (SELECT 2 AS n)")
    + format_test("wrong", TILL_MOCK, "__expected__gross AS (SELECT number + 5 AS n FROM numbers(30))")
    + format_test("broken", "__source__till AS (SELECT 1 AS m)", "__expected__gross AS (SELECT 2 AS n)")
    + format_test("invalid", TILL_MOCK, "__expected__gross AS (\n@nothing())"),
    "tests/sales.sql": format_test(
        "../../../../out", TILL_MOCK, "__ref__total AS (SELECT 1)", "__expected__sales AS (SELECT 1 n)"
    ),
}


@pytest.fixture
def project_directory(tmp_path):
    return write_project(tmp_path / "shop", TESTS)


def test_run_prints_report_and_writes_sql_artifacts(project_directory):
    (project_directory / "target/run/tests").mkdir(parents=True)
    (project_directory / "target/run/tests/stale.sql").touch()
    process = run_modeltest(project_directory)
    assert process.returncode == 1
    for expected_text in (
        "PASS  gross  tests/gross.sql  [taxed]\nFAIL  gross  tests/gross.sql  [wrong]\n",
        "... and 10 more",
        "tests/gross.sql:19:1: error 2029",
        "warning: nothing reaches the mock __ref__total",
        "Results: 2 passed, 1 failed, 2 errors",
        "Models without a test: total\n",
    ):
        assert expected_text in process.stdout
    artifact_paths = {
        str(path.relative_to(project_directory / "target/run/tests"))
        for path in project_directory.glob("target/**/*.sql")
    }
    assert artifact_paths == {
        "gross/taxed.sql",
        "gross/wrong.sql",
        "gross/broken.sql",
        "sales/..%2F..%2F..%2F..%2Fout.sql",
    }

    rerun_command = shlex.split(process.stdout.split("Failed:\n")[1].splitlines()[0])
    rerun_output = run_modeltest(project_directory / "tests", *rerun_command[1:], "--verbose").stdout
    assert "Results: 0 passed, 1 failed in" in rerun_output
    assert "more" not in rerun_output


def test_target_vars_and_tolerance_flags_apply(tmp_path):
    ctes = "__macro_actual__ AS (SELECT @taxed('0.1') AS x)", "__macro_expected__ AS (SELECT 0.3 AS x)"
    write_project(tmp_path, {"tests/tax.sql": format_test("tax", *ctes, mode="macro")})
    assert run_modeltest(tmp_path, "--target", "abroad", "--tolerance", "1e-9").returncode == 0
    assert "0.30000000000000004" in run_modeltest(tmp_path, "--vars", '{"tax": 3}').stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-k", "nothing"], 1, "no test matches"),
        (["tests/absent.sql"], 1, "no file or directory"),
        (["--remote"], 1, "require a nestream.toml"),
        (["--vars", "[]"], 2, "expected a JSON object"),
    ],
)
def test_invalid_arguments_are_rejected(project_directory, arguments, status, message):
    process = run_modeltest(project_directory, *arguments)
    assert (process.returncode, message in process.stderr) == (status, True), process.stderr


def test_project_without_tests_passes(tmp_path):
    process = run_modeltest(write_project(tmp_path, {}))
    assert (process.returncode, process.stdout.splitlines()[0]) == (0, "No SQL tests found.")


def test_missing_chdb_error_includes_install_command(project_directory):
    (project_directory / "chdb.py").write_text("raise ModuleNotFoundError")
    assert "pip install 'nestream[clickhouse]'" in run_modeltest(project_directory).stderr


def test_help_does_not_import_engine(project_directory):
    imports = run_modeltest(project_directory, "--help", PYTHONPROFILEIMPORTTIME=1).stderr
    assert "argparse" in imports
    assert not [name for name in ("chdb", "pyarrow", "sqlglot", "rich", "yaml") if name in imports]


def test_remote_server_receives_artifact_sql_and_gives_same_results(project_directory, tmp_path):
    script, log = Path(support.streambuild.__file__).with_name("clickhouse_http.py"), tmp_path / "queries"
    with subprocess.Popen(
        [sys.executable, "-P", script, "ann:sesame", log], stdout=subprocess.PIPE
    ) as server:
        try:
            flags = "--host", "127.0.0.1", "--port", int(server.stdout.readline()), "--username", "ann"
            unauthenticated_process = run_modeltest(project_directory, *flags, "--password", "guess")
            process = run_modeltest(project_directory, *flags, STREAMBUILD_CLICKHOUSE_PASSWORD="sesame")
        finally:
            server.kill()
    assert (
        unauthenticated_process.returncode,
        "Authentication failed" in unauthenticated_process.stderr,
    ) == (1, True), unauthenticated_process.stderr
    assert "Results: 2 passed, 1 failed, 2 errors" in process.stdout, process.stderr
    assert "UNKNOWN_IDENTIFIER" in process.stdout
    assert "sesame" not in process.stdout
    assert (project_directory / "target/run/tests/gross/taxed.sql").read_bytes() in log.read_bytes().split(
        b"\0"
    )
    assert b"clickhouse-connect/" in log.read_bytes()
    assert b"os_user" not in log.read_bytes()


def test_unreachable_server_reports_connection_error(project_directory):
    process = run_modeltest(
        project_directory, "--host", "127.0.0.1", "--port", find_free_addresses(1)[0].split(":")[1]
    )
    assert (process.returncode, "cannot connect to ClickHouse" in process.stderr) == (1, True), process.stderr


def test_pytest_collects_one_item_per_test(project_directory):
    process = run_command(
        "pytest", "-q", "-p", "no:cacheprovider", cwd=project_directory, PYTEST_ADDOPTS=None
    )
    assert "3 failed, 2 passed" in process.stdout


@pytest.mark.parametrize(("path", "summary"), [("shop", "2 passed"), ("shop/tests/sales.sql", "1 passed")])
def test_path_argument_selects_project_outside_working_directory(project_directory, path, summary):
    assert f"Results: {summary}" in run_modeltest(project_directory.parent, path).stdout
