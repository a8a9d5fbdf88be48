import pytest
from support.scripts import DIFFERENTIAL, EXPECTED_ERROR, EXPLAIN, FAILING, PASSING, PLAN, READINGS, UNBOUNDED

NON_CANONICAL_CASE = "SELECT level FROM readings WHERE id = 1 INTO File();\n----\n  1e2 # as I like it\n\n"
NULL_CASE = "SELECT count FROM readings WHERE id = 2 INTO File();\n----\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_update_rewrites_only_failing_expectations(run_systest, write_file, newline):
    cases = [
        (FAILING, PASSING),
        (NON_CANONICAL_CASE, NON_CANONICAL_CASE),
        (NULL_CASE + "# why\n\n", NULL_CASE + "NULL\nNULL\n# why\n\n"),
        (EXPECTED_ERROR.replace("ERROR 2003", "1\n2"), EXPECTED_ERROR),
        (PASSING.replace("\n1\n", "\nERROR 2003\n"), PASSING),
        (EXPLAIN + "old\n\nplan\n==END==\n\n", EXPLAIN + PLAN),
        (DIFFERENTIAL, DIFFERENTIAL),
        (FAILING.removesuffix("\n7\n\n"), PASSING.removesuffix("\n")),
    ]
    preamble = "\ufeffGlobalConfiguration sql.sum_type: [WIDE, INPUT]\n" + READINGS
    before, after = ((preamble + "".join(side)).replace("\n", newline) for side in zip(*cases, strict=True))
    path = write_file("a.test", before)
    run = run_systest("--update", "--shuffle")
    assert (run.exit_status, run.stdout.count("Updated a.test")) == (0, 6)
    assert path.read_bytes().decode() == after
    assert run_systest().exit_status == 0


def test_update_preserves_unselected_cases(run_systest, write_file):
    path = write_file("a.test", READINGS + FAILING * 2)
    assert run_systest("--update", "-t", "a.test:2").exit_status == 0
    assert path.read_text() == READINGS + FAILING + PASSING


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (DIFFERENTIAL.replace("+ 0", "+ 1"), 'no "----" block'),
        (EXPLAIN + "<REGEX>JOIN</REGEX>\n", "regex assertions"),
        ("SELECT 'a # b' AS hash FROM readings INTO File();\n----\n", "cannot be written"),
        ("SELECT 'select one' AS s FROM readings INTO File();\n----\n", "cannot be written"),
        (
            "Configuration sql.integer_overflow: [WRAP, FAIL]\n"
            "SELECT UINT64(0) - id AS n FROM readings INTO File();\n----\nERROR 3013\n",
            "depends on the settings",
        ),
    ],
    ids=range(5),
)
def test_update_skips_case_without_representable_expectation(run_systest, write_file, case, reason):
    path = write_file("a.test", READINGS + case)
    run = run_systest("--update")
    assert run.exit_status == 1
    assert reason in run.stdout
    assert path.read_text() == READINGS + case


def test_update_skips_case_after_timeout(run_systest, write_file):
    path = write_file("a.test", UNBOUNDED)
    assert run_systest("--update", "--timeout", "0.1").exit_status == 1
    assert path.read_text() == UNBOUNDED
