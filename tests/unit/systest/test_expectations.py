"""Tests that `systest` passes correct expectations and fails incorrect expectations, on the real engine."""

import queue
import shlex
import threading

import pytest
from support.scripts import (
    ALL_ROWS,
    DIFFERENTIAL,
    EXPECTED_ERROR,
    EXPLAIN,
    FAILING,
    PASSING,
    PLAN,
    READINGS,
    UNBOUNDED,
)

from nes_systest.driver.deadline_executor import DeadlineExecutor

CORRECT_CASES = {
    "rows in another order": ALL_ROWS + "2,2.5,NULL\n1,100,0\n2 2.5 null\n",
    "an error": EXPECTED_ERROR,
    "a worker's error": "SELECT 1 / count AS q FROM readings INTO File();\n----\nERROR ArithmeticalError\n",
    "a pair": DIFFERENTIAL,
    "a plan": EXPLAIN + PLAN,
    "assertions": EXPLAIN + "<REGEX>SOURCE</REGEX>\n<!REGEX>LEVEL</!REGEX>\n",
    "a checksum": "SELECT id FROM readings INTO Checksum();\n----\n3,179\n",
    "printed rows": "SELECT id FROM readings WHERE id = 1 INTO Print();\n----\n1\n",
    "no sink": "SELECT id FROM readings WHERE id = 1;\n----\n1\n",
    "JSON text": "SELECT id FROM readings WHERE id = 1 INTO File('JSON' AS \"SINK\".OUTPUT_FORMAT);\n"
    '----\n{"ID":1}\n',
    "a sink created too late": "SELECT id FROM readings INTO late;\n----\nERROR 2033\n\n"
    "CREATE SINK late(id UINT64 NOT NULL) TYPE File;\n",
    "a sink created again": "CREATE SINK s(id UINT64 NOT NULL) TYPE File;\n"
    + PASSING.replace("File()", "s")
    + "CREATE SINK s(id UINT64 NOT NULL) TYPE File;\n",
    "a source created later": "SELECT n FROM later INTO File();\n----\n4\n\n"
    "CREATE LOGICAL SOURCE later(n INT8);\nCREATE PHYSICAL SOURCE FOR later TYPE TCP;\nATTACH INLINE\n4\n",
}
INCORRECT_CASES = {
    "a missing row": (
        ALL_ROWS + "1,100.0,0\n2,2.5,NULL\n2,2.5,NULL\n3,1.0,1\n",
        "1 missing (-), 0 unexpected",
    ),
    "an extra row": (ALL_ROWS + "2,2.5,NULL\n2,2.5,NULL\n", "0 missing (-), 1 unexpected"),
    "a repeated result": (ALL_ROWS + "1,100.0,0\n2,2.5,NULL\n", "0 missing (-), 1 unexpected"),
    "a repeated expectation": (
        ALL_ROWS + "1,100.0,0\n" * 2 + "2,2.5,NULL\n" * 2,
        "1 missing (-), 0 unexpected",
    ),
    "no rows": (ALL_ROWS, "0 missing (-), 3 unexpected"),
    "0 for NULL": (ALL_ROWS + "1,100.0,0\n2,2.5,0\n2,2.5,NULL\n", "1 missing (-), 1 unexpected"),
    "NULL for 0": (ALL_ROWS + "1,100.0,NULL\n2,2.5,NULL\n2,2.5,NULL\n", "1 missing (-), 1 unexpected"),
    "a float off by 0.1%": (ALL_ROWS + "1,100.1,0\n2,2.5,NULL\n2,2.5,NULL\n", "1 missing (-), 1 unexpected"),
    "the wrong code": (
        EXPECTED_ERROR.replace("2003", "2000"),
        "expected error 2000 (InvalidQuerySyntax), but got 2003",
    ),
    "no error": (ALL_ROWS + "ERROR 2003\n", "but the query succeeded"),
    "an error for no rows": (EXPECTED_ERROR.replace("ERROR 2003\n", ""), "failed with error 2003"),
    "an error and no expectation": ("SELECT nothing FROM readings INTO File();\n", "failed with error 2003"),
    "a pair with other rows": (DIFFERENTIAL.replace("+ 0", "+ 1"), "only in the first query"),
    "a pair with other columns": (DIFFERENTIAL.replace("AS id", "AS other"), "different columns"),
    "a pair with the same error": (DIFFERENTIAL.replace("readings", "nowhere"), "failed with error 2030"),
    "a pair that discards its rows": (DIFFERENTIAL.replace("File", "Void"), "nothing to compare"),
    "another plan": (EXPLAIN + PLAN.replace("[ID]", "[LEVEL]"), "the plan differs"),
    "another checksum": ("SELECT id FROM readings INTO Checksum();\n----\n3,178\n", "the rows differ"),
}


@pytest.mark.parametrize("name", CORRECT_CASES)
def test_correct_expectation_passes(run_systest, write_file, name):
    write_file("a.test", READINGS + CORRECT_CASES[name])
    run = run_systest()
    assert (run.exit_status, run.cases) == (0, [("a:01", "PASSED")]), run.stdout
    assert "All queries passed." in run.stdout
    assert "nothing to compare" not in run.stdout


@pytest.mark.parametrize("name", INCORRECT_CASES)
def test_incorrect_expectation_fails(run_systest, write_file, name):
    case, expected_message = INCORRECT_CASES[name]
    write_file("a.test", READINGS + case)
    run = run_systest()
    assert (run.exit_status, run.cases) == (1, [("a:01", "FAILED")])
    assert expected_message in run.stdout


@pytest.mark.parametrize(
    "case", ["SELECT id FROM readings INTO File();", "SELECT id FROM readings INTO Void();\n----"]
)
def test_case_without_comparison_passes_with_note(run_systest, write_file, case):
    write_file("a.test", READINGS + case)
    run = run_systest()
    assert run.exit_status == 0
    assert "PASSED (ran, with nothing to compare)" in run.stdout


def test_failure_report_has_location_query_diff_and_rerun_command(run_systest, write_file):
    write_file("my tests/it's.test", READINGS + PASSING + FAILING)
    run = run_systest("--profile", "nebulastream", "-c", "single-node.yaml", "--", "--sql.sum_type=WIDE")
    assert "my tests/it's.test:12: the rows differ" in run.stdout
    assert "  | SELECT id FROM readings WHERE id = 1 INTO File();\n     ID\n  -  7\n  +  1\n" in run.stdout
    command = shlex.split(run.stdout.split("rerun: ")[1].split("\n")[0])
    assert {"nebulastream", "single-node.yaml", "--sql.sum_type=WIDE"} < set(command)
    assert run_systest(*command[1:]).cases == [("it's:02", "FAILED")]


def test_timed_out_cases_fail_without_affecting_other_cases(run_systest, write_file):
    write_file("a.test", f"{UNBOUNDED}\n{UNBOUNDED}ERROR 9999\n\nSELECT FROM;\n----\nERROR 2000\n")
    run = run_systest("--timeout", "0.1")
    assert (run.exit_status, run.failed_names, len(run.cases)) == (1, ["a:01", "a:02"], 3)
    assert run.stdout.count("timed out") == 2


@pytest.mark.parametrize(
    ("step", "case"), [("plan_query", PASSING), ("plan_query", EXPLAIN + PLAN), ("Cluster.submit", PASSING)]
)
def test_timeout_applies_to_planning_and_deployment(run_systest, write_file, monkeypatch, step, case):
    released = threading.Event()

    def block_until_released(*_):
        released.wait()
        raise RuntimeError("too late")

    monkeypatch.setattr(f"nes_systest.driver.cluster_engine.{step}", block_until_released)
    write_file("a.test", READINGS + case)
    run = run_systest("--timeout", "0.1")
    released.set()
    assert (run.exit_status, run.failed_names) == (1, ["a:01"])
    assert "timed out" in run.stdout


def test_result_after_deadline_is_discarded():
    released, discarded = threading.Event(), queue.SimpleQueue()
    with pytest.raises(TimeoutError):
        DeadlineExecutor().call_with_deadline(released.wait, deadline=0, discard=discarded.put)
    released.set()
    assert discarded.get() is True


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nDROP SINK s;\n", "bad.test:2:1: error 1002"),
        ("\nCREATE LOGICAL SOURCE s(a INT8,, b INT8);\n", "bad.test:2:32: error 2000"),
        ("CREATE WORKER 'a:1';\n", "bad.test:1:1: error 2008"),
        ("CREATE LOGICAL SOURCE s(a INT8);\nATTACH INLINE\n1\n", "bad.test:2:1: error 1002"),
        (READINGS.replace("File", "Generator"), "bad.test:3:1: error 1000"),
        (READINGS.replace("File", "File SET('x' AS \"SOURCE\".FILE_PATH)"), "bad.test:3:1: error 1000"),
        (READINGS.split("File")[0] + "TCP;\nATTACH FILE gone.csv\n", "bad.test:3:1: error 10000"),
    ],
    ids=range(7),
)
def test_load_error_does_not_stop_other_files(run_systest, write_file, text, message):
    write_file("bad.test", text)
    write_file("good.test", READINGS + PASSING)
    run = run_systest()
    assert (run.exit_status, run.cases) == (2, [("good:01", "PASSED")])
    assert message in run.stdout
    assert "All queries passed." not in run.stdout


def test_case_parsed_as_inline_data_prints_warning(run_systest, write_file):
    source = "CREATE LOGICAL SOURCE s(a INT8);\nCREATE PHYSICAL SOURCE FOR s TYPE File;\nATTACH INLINE\n1\n"
    write_file("a.test", source + "SELECT a FROM s INTO File();\n")
    assert "a.test has no case" in run_systest().stdout


def test_unknown_group_prints_warning(run_systest, write_file):
    write_file("a.test", "# groups: [Join]\n" + READINGS + PASSING)
    warnings = [line for line in run_systest("-g", "join", "Windw").stdout.splitlines() if "warning" in line]
    assert warnings == ['warning: no selected file is in the group "Windw"']


def test_malformed_separator_error_lists_valid_separators(run_systest, write_file):
    write_file("a.test", "SELECT 1 AS a;\n---\n1\n")
    assert 'expected "----", "====" or an empty line after the ";"' in run_systest().stdout
