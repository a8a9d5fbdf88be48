"""The `systest` command: selects and loads test files, runs their cases and reports the results."""

from __future__ import annotations

import os
import random
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import fields
from itertools import count
from pathlib import Path

from nes_core.errors import Code, NesError, SourceLocation
from nes_systest.defaults import DRIVER_HOST_VARIABLE
from nes_systest.driver.discovery import (
    SHIPPED_DISABLE_FILE,
    FileFilter,
    SelectedFile,
    discover_test_files,
    get_skip_reason,
    read_groups,
)
from nes_systest.driver.engine import Engine, EngineSession, QueryOutput
from nes_systest.driver.parser import load_script
from nes_systest.driver.records import Case, ExpectedRows, Script
from nes_systest.driver.runner import CaseOutcome, CaseRun, build_run_chains, execute_chains
from nes_systest.driver.target import Target
from nes_systest.driver.update import update_expectations
from nes_systest.reporting.benchmark import RESULTS_FILE, QueryMeasurement, format_benchmark_json
from nes_systest.reporting.console import ConsoleReport
from nes_systest.reporting.junit import clear_junit, write_junit
from nes_systest.reporting.results import Result, Status, make_load_failure


def run_command(args: Namespace) -> int:
    disable_file = None if args.ignoreDisableConfigFile else args.disableConfigFile or SHIPPED_DISABLE_FILE
    selected_files = discover_test_files(
        args.locations, FileFilter.from_options(args.groups, args.exclude_groups, disable_file)
    )
    report = ConsoleReport(show_times=args.show_query_performance)
    if args.list:
        report.print_message(_format_file_listing(selected_files))
        return 0
    if not selected_files:
        raise NesError(Code.TestException, "no .test file is selected; see -t, -g and -e")
    for group in args.groups:
        if not any(group.lower() in map(str.lower, read_groups(file.path)) for file in selected_files):
            report.print_message(f'warning: no selected file is in the group "{group}"', "yellow")
    if args.workingDir:
        args.workingDir.mkdir(parents=True, exist_ok=True)
    if args.junit:
        clear_junit(args.junit)
    target = Target(**{field.name: getattr(args, field.name) for field in fields(Target)})
    if args.docker and DRIVER_HOST_VARIABLE not in os.environ:
        from nes_systest.driver.docker_run import run_in_docker

        target.load_overrides()  # Rejects an invalid setting before the image is built.
        return run_in_docker(args, selected_files)
    with target.open(args.workingDir) as engine:
        return _SuiteRunner(args, target, engine, report).run_files(selected_files)


class _SuiteRunner:
    def __init__(self, args: Namespace, target: Target, engine: Engine, report: ConsoleReport) -> None:
        self._args = args
        self._target = target
        self._engine = engine
        self._report = report
        self._sessions: dict[Script, EngineSession] = {}
        self._chains: list[list[CaseRun]] = []
        self._load_failures: list[Result] = []
        self._skipped_results: list[Result] = []

    def run_files(self, selected_files: Iterable[SelectedFile]) -> int:
        args, start_time = self._args, time.perf_counter()
        for file in selected_files:
            self._load_file(file)
        if not self._chains and not self._load_failures:
            raise NesError(Code.TestException, "the selected files have no case to run")
        outcomes = self._run_rounds()
        results = [*self._load_failures, *self._skipped_results, *map(self._make_result, outcomes)]
        if args.junit:
            write_junit(args.junit, results)
        if args.benchmark:
            benchmark_report = format_benchmark_json(_collect_measurements(outcomes))
            self._report.print_message(benchmark_report)
            Path(args.workingDir or "", RESULTS_FILE).write_text(benchmark_report + "\n", encoding="utf-8")
        self._report.print_summary(results, time.perf_counter() - start_time)
        has_failures = (
            self._update_expectations(outcomes)
            if args.update
            else any(outcome.failure for outcome in outcomes)
        )
        return 2 if self._load_failures else int(has_failures)

    def _load_file(self, file: SelectedFile) -> None:
        if reason := get_skip_reason(file.path):
            result = Result(file.name, file.name, SourceLocation(str(file.path)), Status.SKIPPED, note=reason)
            self._skipped_results.append(result)
            self._report.print_result(result)
            return
        try:
            script = load_script(file.path, file.name, self._args.data)
            self._sessions[script] = self._engine.load_script(script)
        except NesError as error:
            result = make_load_failure(
                file.name, file.path, error, self._target.format_command(str(file.path))
            )
            self._load_failures.append(result)
            self._report.print_result(result)
            return
        if not script.cases:
            self._report.print_message(
                f"warning: {file.path} has no case; only an empty line ends inline data", "yellow"
            )
        for case_range in file.case_ranges:
            if case_range[0] < 1 or case_range[-1] > len(script.cases):
                unknown_number = case_range[0] if case_range[0] < 1 else case_range[-1]
                self._report.print_message(f"warning: {file.path} has no case {unknown_number}", "yellow")
        cases = [case for case in script.cases if file.has_case(case.number)]
        self._chains += build_run_chains(
            script, filter(_is_benchmark_case, cases) if self._args.benchmark else cases
        )

    def _run_rounds(self) -> list[CaseOutcome]:
        """Runs the cases once, or with `--endless` until a round fails. Returns the last round's outcomes."""
        args = self._args
        seed = random.randrange(1 << 32) if args.seed is None else args.seed
        for round_index in count():
            run_chains = list(self._chains)
            if args.shuffle or args.endless or args.seed is not None:
                heading = f"Round {round_index + 1}, shuffled" if args.endless else "Shuffled"
                self._report.print_message(f"{heading} with --seed {seed + round_index}")
                random.Random(seed + round_index).shuffle(run_chains)
            outcomes = self._run_round(run_chains)
            if not args.endless or self._load_failures or any(outcome.failure for outcome in outcomes):
                break
        return outcomes

    def _run_round(self, run_chains: Sequence[Sequence[CaseRun]]) -> list[CaseOutcome]:
        args, outcomes = self._args, []
        outcome_iterator = execute_chains(
            run_chains, self._engine, self._sessions, args.concurrency, args.timeout
        )
        with (
            self._report.show_progress(sum(map(len, run_chains))) as report_result,
            closing(outcome_iterator),
        ):
            for outcome in outcome_iterator:
                report_result(self._make_result(outcome))
                if args.workingDir:
                    _write_result_file(args.workingDir / "results", outcome)
                outcomes.append(outcome)
        return outcomes

    def _make_result(self, outcome: CaseOutcome) -> Result:
        return outcome.to_result(self._target.format_command(outcome.run.location))

    def _update_expectations(self, outcomes: Sequence[CaseOutcome]) -> bool:
        """Rewrites the expectations of the failed `outcomes`, and returns whether a failing case remains."""
        updates = update_expectations(outcomes)
        for update in updates:
            location = update.run.location
            self._report.print_message(
                f"Not updated {location}: {update.error_message}"
                if update.error_message
                else f"Updated {location}"
            )
        return any(update.error_message for update in updates)


def _is_benchmark_case(case: Case) -> bool:
    return not case.is_explain and isinstance(case.expectation, ExpectedRows | None)


def _collect_measurements(outcomes: Iterable[CaseOutcome]) -> list[QueryMeasurement]:
    """Returns the measurements of the passed `outcomes`. The run time of a wrong result is meaningless."""
    return [
        QueryMeasurement(outcome.run.script.path.stem, output.seconds, output.inputs)
        for outcome in outcomes
        if not outcome.failure and isinstance(output := outcome.observed, QueryOutput)
    ]


def _write_result_file(results_directory: Path, outcome: CaseOutcome) -> None:
    run, output = outcome.run, outcome.observed
    if isinstance(output, QueryOutput) and output.lines is not None:
        variant = f"_{run.case.variants.index(run.settings) + 1}" if len(run.case.variants) > 1 else ""
        path = results_directory / f"{run.script.name}_{run.case.number}{variant}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes("".join(f"{line}\n" for line in output.lines).encode(errors="surrogateescape"))


def _format_file_listing(selected_files: Sequence[SelectedFile]) -> str:
    paths_by_group = defaultdict(list)
    group_spellings: dict[str, str] = {}
    for file in selected_files:
        for group in read_groups(file.path):
            paths_by_group[group_spellings.setdefault(group.lower(), group)].append(file.path)
    lines = ["Test files:", *(f"  {file.path}" for file in selected_files)]
    for group in sorted(paths_by_group, key=str.lower):
        lines += [f"Group {group}:", *(f"  {path}" for path in paths_by_group[group])]
    return "\n".join(lines)
