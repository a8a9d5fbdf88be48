import re
from itertools import count, islice

import pytest
from support import fault_injection
from support.workers import run_command

from nes_core.errors import Code
from nes_systest.chaos.command import run_chaos
from nes_systest.chaos.expected_result import ExpectedResult
from nes_systest.chaos.faults import FaultKind, PoisonPill
from nes_systest.chaos.scenario import generate_scenario

RESULT = "n\n1\n2\n2\n"
DISTRIBUTED_FAILURE = Code.DistributedFailure


def test_chaos_rounds_pass_with_mid_stream_faults():
    process = run_command("nes_systest", "--chaos", "--seed", 3, "--rounds", 3)
    assert process.returncode == 0, process.stdout
    assert re.search(r"\n[1-9]\d* of \d+ faults injected in mid-stream", process.stdout)


def test_scenarios_are_deterministic_and_cover_every_fault_kind():
    scenarios = [generate_scenario(seed) for seed in range(200)]
    assert generate_scenario(7) == scenarios[7]
    assert {fault.kind for scenario in scenarios for fault in scenario.faults} == set(FaultKind)
    assert {scenario.poison_pill for scenario in scenarios} == {None, *PoisonPill}


def test_chaos_detects_disabled_deduplication(capsys):
    # A connection reset causes a duplicate only if a frame has arrived and its acknowledgement is in flight.
    def can_produce_duplicates(seed):
        scenario = generate_scenario(seed)
        has_cut = any(fault.kind is FaultKind.CUT for fault in scenario.faults)
        return (
            has_cut
            and scenario.latency_seconds
            and "WINDOW" not in scenario.query
            and not scenario.checkpoint_interval_ms
        )

    for seed in islice(filter(can_produce_duplicates, count()), 12):
        if run_chaos(seed, 1, fault_injection.disable_deduplication):
            break
    report = capsys.readouterr().out
    assert "rows are wrong or repeated" in report
    assert f"systest --chaos --seed {seed} --rounds 1" in report


def test_chaos_detects_leaked_process(capsys):
    assert run_chaos(3, 1, fault_injection.leak_process) == 1
    assert "has leaked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("expected_result", "status", "code", "text", "expected_message"),
    [
        (ExpectedResult(RESULT), 0, None, "n\n2\n1\n2\n", None),
        (ExpectedResult(RESULT), 0, None, "n\n1\n2\n", "1 rows are missing"),
        (ExpectedResult(RESULT), 0, None, "n\n1\n1\n2\n2\n", "1 rows are wrong or repeated"),
        (ExpectedResult(RESULT), 0, None, RESULT + "2", "1 rows are wrong or repeated"),
        (ExpectedResult(RESULT), 1, DISTRIBUTED_FAILURE, "n\n", "the query failed with error 2303"),
        (
            ExpectedResult(RESULT, allowed_errors=[DISTRIBUTED_FAILURE]),
            1,
            DISTRIBUTED_FAILURE,
            "n\n1\n7",
            None,
        ),
        (
            ExpectedResult(RESULT, allowed_errors=[DISTRIBUTED_FAILURE]),
            1,
            DISTRIBUTED_FAILURE,
            "n\n7\n",
            "1 rows are wrong or repeated",
        ),
        (
            ExpectedResult(RESULT, allowed_errors=[DISTRIBUTED_FAILURE]),
            -11,
            None,
            "",
            "nes run ended with status -11",
        ),
        (
            ExpectedResult(RESULT, must_fail=True),
            0,
            None,
            RESULT,
            "the query succeeded despite a poison pill",
        ),
        (ExpectedResult(RESULT, limit=2), 0, None, "n\n2\n2\n", None),
        (ExpectedResult(RESULT, limit=2), 0, None, RESULT, "there are 3 rows under LIMIT 2"),
    ],
)
def test_check_result_accepts_only_exact_rows_or_allowed_errors(
    expected_result, status, code, text, expected_message
):
    message = expected_result.check_result(status, code, text)
    assert (message and message.partition(",")[0]) == expected_message


@pytest.mark.parametrize("flags", [["--rounds", 2], ["--chaos", "--remote"], ["--chaos", "--", "--a=b"]])
def test_incompatible_chaos_flags_are_rejected(flags):
    process = run_command("nes_systest", *flags)
    assert process.returncode == 2 and "--chaos" in process.stderr.splitlines()[-1]
