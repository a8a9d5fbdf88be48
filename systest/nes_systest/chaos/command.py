"""Runs the rounds of `systest --chaos`, and prints their results."""

from __future__ import annotations

import random
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from nes_systest.chaos.runner import RoundResult, open_chaos_runner
from nes_systest.chaos.scenario import Scenario, generate_scenario
from nes_systest.reporting.console import ConsoleReport


def run_chaos(seed: int | None, round_count: int, prepare: Callable[[], None] | None = None) -> int:
    """Runs `round_count` chaos rounds, and returns the exit status: 1 after any failure, otherwise 0.

    The rounds have consecutive seeds that start at `seed`, or at a random seed if `seed` is None. Each worker
    and client process calls `prepare`, if given, at startup.
    """
    report, start_time = ConsoleReport(), time.perf_counter()
    first_seed = random.randrange(1 << 32) if seed is None else seed
    counts: Counter[str] = Counter()
    with (
        TemporaryDirectory(prefix="systest-chaos-") as directory,
        open_chaos_runner(Path(directory), prepare) as runner,
    ):
        for round_seed in range(first_seed, first_seed + round_count):
            scenario, round_start_time = generate_scenario(round_seed), time.perf_counter()
            result = runner.run_scenario(scenario)
            _report_round(report, scenario, result, time.perf_counter() - round_start_time)
            passed_status = "allowed_error" if result.error_code else "exact"
            counts["failed" if result.failure_message else passed_status] += 1
            counts.update(
                faults=len(scenario.faults),
                mid_stream_faults=result.mid_stream_fault_count,
                poison_pills=bool(scenario.poison_pill),
                checkpointed=bool(scenario.checkpoint_interval_ms),
            )
        if shutdown_error := runner.terminate_workers():
            report.print_message(f"FAILED at the end: {shutdown_error}", "bold red")
    seconds = time.perf_counter() - start_time
    report.print_message(
        f"{round_count} rounds in {seconds:.0f} s, {counts['checkpointed']} with checkpoints "
        f"and {counts['poison_pills']} with a poison pill: {counts['exact']} exact, "
        f"{counts['allowed_error']} with the error that their faults allow, {counts['failed']} failed\n"
        f"{counts['mid_stream_faults']} of {counts['faults']} faults injected in mid-stream"
    )
    return int(bool(shutdown_error or counts["failed"]))


def _report_round(report: ConsoleReport, scenario: Scenario, result: RoundResult, seconds: float) -> None:
    if result.failure_message:
        report.print_message(f"seed {scenario.seed}: FAILED: {result.failure_message}", "bold red")
        report.print_message(textwrap.indent(f"{scenario}\n{result.diagnostics}".rstrip(), "  "))
        report.print_message(f"  Replay it with: systest --chaos --seed {scenario.seed} --rounds 1")
        return
    termination = f"error {result.error_code.value}" if result.error_code else "exact"
    checkpoints = ", checkpoints" if scenario.checkpoint_interval_ms else ""
    fault_names = " ".join(fault.kind.name.lower() for fault in scenario.faults)
    report.print_message(
        f"seed {scenario.seed}: {termination} in {seconds:.1f} s{checkpoints}; "
        f"{result.mid_stream_fault_count} of {len(scenario.faults)} in mid-stream: {fault_names}"
    )
