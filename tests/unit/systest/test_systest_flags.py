import json
import logging
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.scripts import DIFFERENTIAL, EXPECTED_ERROR, EXPLAIN, FAILING, PASSING, PLAN, READINGS

BUFFER_SIZES = "GlobalConfiguration worker.default_query_execution.operator_buffer_size: [32, 64]\n"
OVERFLOW = "SELECT UINT64(0) - id AS n FROM readings WHERE id = 1 INTO File();\n----\n"
WRAPPED = OVERFLOW + "18446744073709551615\n\n"
FROM_FILE = (
    "CREATE LOGICAL SOURCE s(n INT8);\nCREATE PHYSICAL SOURCE FOR s TYPE File;\nATTACH FILE in.csv\n\n"
    "SELECT n FROM s INTO File();\n----\n1\n\n"
    'SELECT n FROM File(\'in.csv\' AS "SOURCE".FILE_PATH, SCHEMA(n INT8) AS "SOURCE"."SCHEMA") INTO File();\n'
    "----\n1\n"
)


@pytest.fixture
def suite_directory(write_file):
    for name, groups in {
        "a/one": "Fast, Join",
        "b/one": "fast",
        "b/two": "large, Join",
        ".hidden/x": "",
    }.items():
        write_file(f"{name}.test", f"# groups: [{groups}]\n{READINGS}{PASSING}")
    write_file("b/off.test.disabled", "nonsense")
    write_file("off.yaml", "disabled_test_files: [A/one.test, ne.test]\n")


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ("", "a/one b/one"),
        ("-t b", "b/one"),
        ("-g JOIN", "a/one"),
        ("-g large", "b/two"),
        ("-g large fast -e join", "b/one"),
        ("--ignoreDisableConfigFile", "a/one b/one b/two"),
        ("--disableConfigFile off.yaml", "b/one b/two"),
        ("-t b/two.test -e large", "b/two"),
        ("-t two.test -t a a", "b/two a/one"),
    ],
)
def test_flags_select_files_by_location_and_group(run_systest, suite_directory, arguments, files):
    run = run_systest("-l", *arguments.split())
    assert run.exit_status == 0
    assert run.stdout.split("Group")[0].split()[2:] == [f"{name}.test" for name in files.split()]


def test_list_flag_prints_files_by_group(run_systest, suite_directory):
    assert (
        "Group Fast:\n  a/one.test\n  b/one.test\nGroup Join:\n  a/one.test\n" in run_systest("--list").stdout
    )


def test_files_with_same_name_have_separate_inline_data(run_systest, write_file):
    write_file("tests/systests/a/x.test", READINGS + PASSING)
    write_file("tests/systests/b/x.test", READINGS.replace("1,100", "5,100") + PASSING.replace("1", "5"))
    write_file("elsewhere.test", READINGS + FAILING)
    run = run_systest()
    assert (run.exit_status, sorted(run.case_names)) == (0, ["a/x:01", "b/x:01"])


def test_cases_are_selected_by_number(run_systest, write_file):
    write_file("a.test", READINGS + PASSING * 5)
    run = run_systest("-t", "a.test:01,3-4,9", "--sequential")
    assert (run.exit_status, run.case_names) == (0, ["a:01", "a:03", "a:04"])
    assert "has no case 9" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-t gone.test", "gone.test: error 10000"),
        ("-t one.test", "several test files"),
        ("-t a/one.test:x", "case numbers"),
        ("-t a/one.test:3-1", "case numbers"),
        ("-t a/one.test:9", "no case to run"),
        ("-g nothing", "no .test file"),
        ("-c gone.yaml", "error 1001"),
        ("--profile gone", "error 1001"),
        ("--data gone", "no directory"),
        ("-q gone", "no file"),
        ("-w off.yaml", "off.yaml:1:1: error 1000"),
        ("--disableConfigFile gone", "no file"),
        ("--disableConfigFile a/one.test", "error 1001"),
        ("--log-path gone/log", "No such file"),
        ("--workingDir off.yaml", "off.yaml: error"),
        ("--junit a", "a: error"),
        ("--optimizer join_strategy=BEST", "error 1000"),
        ("-- --worker.nothing=1", "error 1000"),
        ("-- --worker.dump_graph", "KEY=VALUE"),
        ("-n 0", "from 1 to"),
        ("--timeout nan", "from 0 to"),
        ("-b -n 2", "one query at a time"),
        ("--endless --update", "cannot be combined with"),
        ("--nothing", "unrecognized"),
    ],
)
def test_invalid_arguments_are_rejected_before_running_cases(
    run_systest, suite_directory, arguments, message
):
    run = run_systest(*arguments.split())
    assert (run.exit_status, run.cases) == (2, [])
    assert message in run.stderr


def test_unreachable_worker_is_reported_once(run_systest, write_file, monkeypatch):
    monkeypatch.setenv("NES_TOKEN", "only-for-this-test")
    write_file("a.test", READINGS + PASSING * 2)
    with socket.socket() as unconnected_socket:
        unconnected_socket.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unconnected_socket.getsockname()[1]}"
        write_file(
            "one.yaml",
            f"workers: [{{host: '{host}', data_address: '127.0.0.1:1'}}]\n"
            f"allow_source_placement: ['{host}']\nallow_sink_placement: ['{host}']\n",
        )
        run = run_systest("--remote", "-c", "one.yaml")
    assert (run.exit_status, run.cases, run.stderr.count("error")) == (2, [], 1)
    assert host in run.stderr


def test_data_directory_precedence_is_flag_then_testdata_then_file_directory(run_systest, write_file):
    write_file("suite/deep/a.test", FROM_FILE)
    write_file("suite/deep/in.csv", "1\n")
    assert run_systest().exit_status == 0
    write_file("suite/testdata/in.csv", "2\n")
    assert len(run_systest().failed_names) == 2
    write_file("other/in.csv", "1\n")
    assert run_systest("--data", "other").exit_status == 0


def test_settings_precedence_is_file_then_arguments_then_profile(run_systest, write_file):
    write_file(
        "a.test", f"{READINGS}{WRAPPED}Configuration sql.integer_overflow: FAIL\n{OVERFLOW}ERROR 3013\n"
    )
    assert run_systest().failed_names == ["a:01"]
    assert run_systest("--profile", "nebulastream").exit_status == 0
    assert run_systest("--", "--sql.integer_overflow=WRAP").exit_status == 0
    assert run_systest("--profile", "nebulastream", "--", "--sql.integer_overflow=FAIL").failed_names == [
        "a:01"
    ]


def test_optimizer_settings_apply_to_planning(run_systest, write_file):
    explain = EXPLAIN.replace("LOGICAL", "OPTIMIZED").replace("readings", "readings WHERE id = 1")
    write_file("a.test", READINGS + explain + "<REGEX>SELECTION.*\\n *SOURCE</REGEX>\n")
    write_file("worker.yaml", "default_query_optimization:\n  disabled_rules: all\n")
    assert run_systest("-q", "worker.yaml").exit_status == 1
    assert run_systest("--optimizer", "disabled_rules=all").exit_status == 0
    assert run_systest("-w", "worker.yaml").exit_status == 0


def test_shuffle_order_is_reproducible_with_seed(run_systest, write_file):
    write_file("a.test", READINGS + EXPECTED_ERROR * 20)
    run = run_systest("--shuffle", "-n", "1")
    assert run.case_names != sorted(run.case_names)
    assert (
        run_systest("--seed", run.stdout.split("--seed ")[1].split()[0], "-n", "1").case_names
        == run.case_names
    )


def test_sequential_case_order_is_preserved_with_shuffle_and_errors(run_systest, write_file):
    write_file(
        "a.test",
        f"{BUFFER_SIZES}{READINGS}{PASSING}SEQUENTIAL_EXECUTION\n{EXPECTED_ERROR}{FAILING}{EXPECTED_ERROR}",
    )
    run = run_systest("--seed", "1", "-n", "8")
    assert [name[:4] for name in run.case_names] == [f"a:0{number}" for number in (1, 1, 2, 2, 3, 3, 4, 4)]
    assert run_systest("-t", "a.test:4").exit_status == 0


def test_endless_mode_stops_after_first_failed_round(run_systest, write_file, monkeypatch):
    from nes_systest.reporting.console import ConsoleReport

    write_file("a.test", FROM_FILE)
    print_message = ConsoleReport.print_message

    def corrupt_input_in_third_round(report, text, style=""):
        write_file("in.csv", "2\n" if text.startswith("Round 3") else "1\n")
        print_message(report, text, style)

    monkeypatch.setattr(ConsoleReport, "print_message", corrupt_input_in_third_round)
    run = run_systest("--endless", "--junit", "report.xml")
    assert run.exit_status == 1
    assert [status for _, status in run.cases] == ["PASSED"] * 4 + ["FAILED"] * 2
    assert ElementTree.parse("report.xml").getroot().get("failures") == "2"


def test_benchmark_measures_only_passing_cases_with_expected_rows(run_systest, write_file):
    write_file(
        "a.test", BUFFER_SIZES + READINGS + DIFFERENTIAL + EXPECTED_ERROR + EXPLAIN + PLAN + PASSING + FAILING
    )
    run = run_systest("-b", "--shuffle", "--workingDir", "work")
    assert (run.exit_status, len(run.cases), len(run.failed_names)) == (1, 4, 2)
    entries = json.loads(Path("work/BenchmarkResults.json").read_text())
    assert [entry["query name"] for entry in entries] == ["a", "a"]
    assert entries[0]["tuplesPerSecond"] * entries[0]["time"] == pytest.approx(3)
    assert entries[0]["bytesPerSecond"] * entries[0]["time"] == pytest.approx(24)


def test_junit_report_has_one_testcase_per_run(run_systest, write_file):
    write_file(
        "a.test", BUFFER_SIZES + READINGS + PASSING + FAILING.replace("WHERE", "WHERE '<&\x01' <> '' AND")
    )
    write_file("bad.test", "nonsense")
    assert run_systest("--junit", "out/report.xml").exit_status == 2
    root = ElementTree.parse("out/report.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["5", "2", "1"]
    assert len({case.get("name") for case in root.iter("testcase")}) == 5
    assert "'<&\\x01'" in root.find(".//failure").text


def test_working_directory_stores_results_and_preserves_existing_files(run_systest, write_file, tmp_path):
    write_file("a.test", READINGS + PASSING)
    assert run_systest().exit_status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["a.test"]
    existing_files = [
        write_file(name, "mine") for name in ("work/notes", "work/results/notes", "work/sources/notes")
    ]
    assert run_systest("--workingDir", "work").exit_status == 0
    assert [path.read_text() for path in existing_files] == ["mine"] * 3
    assert Path("work/results/a_1.csv").read_text() == "1\n"
    assert Path("work/sources/a_line3.csv").read_text().startswith("1,100.0,0\n")


def test_log_flags_timing_flag_and_host_root_apply_to_output(run_systest, write_file, monkeypatch):
    write_file("a.test", READINGS + FAILING)
    monkeypatch.setenv("HOST_NEBULASTREAM_ROOT", "/on/host")
    run = run_systest("--log-path", "plain.log", "--show-query-performance")
    assert "FAILED in " in run.stdout
    assert "\n/on/host/a.test:8: " in run.stdout
    run_systest("--log-path", "debug.log", "-d")
    assert "a:01 the rows differ" in Path("plain.log").read_text()
    assert "DEBUG" not in Path("plain.log").read_text()
    assert "DEBUG" in Path("debug.log").read_text()


@pytest.mark.parametrize("package", ["nestream", "nes_coordinator", "nes_proto", "nes_worker"])
def test_log_file_receives_records_of_every_engine_package(run_systest, write_file, package):
    write_file("a.test", READINGS + PASSING)
    run_systest("--log-path", "plain.log")
    logging.getLogger(f"{package}.module").info("reconnecting")
    assert f"{package}.module: reconnecting" in Path("plain.log").read_text()


def test_progress_bar_is_printed_only_on_terminal(run_systest, write_file, monkeypatch):
    write_file("a.test", READINGS + PASSING)
    assert "━" not in run_systest().stdout
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "━" in run_systest().stdout


def test_cli_and_plugin_modules_do_not_import_engine():
    code = "import sys, nes_systest.cli, nes_systest.pytest_plugin; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numba", "pyarrow", "grpc", "sqlglot", "rich", "yaml"} & set(modules.split())
