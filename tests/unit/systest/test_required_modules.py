"""Tests that `systest` skips a file whose `# requires:` header names a module that is not installed."""

from xml.etree import ElementTree

from support.scripts import FAILING, PASSING, READINGS
from support.workers import run_command

REASON = "requires no_such_module, which is not installed"


def write_suite(write_file):
    write_file("a.test", f"# requires: [json]\n{READINGS}{PASSING}")
    write_file("b.test", f"# requires: [json, no_such_module]\n{READINGS}{FAILING}")


def test_file_is_skipped_with_reason_if_module_is_missing(run_systest, write_file):
    write_suite(write_file)
    run = run_systest("--junit", "junit.xml")
    assert (run.exit_status, run.cases) == (0, [("a:01", "PASSED")])
    assert f"SKIPPED ({REASON})" in run.stdout
    assert "1 passed, 0 failed, 1 file(s) skipped" in run.stdout
    assert [element.get("message") for element in ElementTree.parse("junit.xml").iter("skipped")] == [REASON]


def test_run_fails_if_every_file_is_skipped(run_systest, write_file):
    write_suite(write_file)
    assert run_systest("-t", "b.test").exit_status == 2


def test_pytest_plugin_skips_file_with_reason(write_file):
    write_suite(write_file)
    output = run_command("pytest", "-rs", PYTEST_ADDOPTS=None).stdout
    assert "1 passed, 1 skipped" in output
    assert REASON in output
