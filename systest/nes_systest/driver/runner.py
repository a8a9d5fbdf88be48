"""Executes test cases concurrently on an engine."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event

from nes_core.errors import NesError, SourceLocation
from nes_systest.driver.engine import Engine, EngineSession, QueryOutput
from nes_systest.driver.expectations import Observation, check_expectation, compare_query_results
from nes_systest.driver.records import Case, ExpectedError, ReferenceQuery, Script, SqlStatement
from nes_systest.reporting.results import Failure, Result, Status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseRun:
    """One execution of a case, with one combination of settings."""

    script: Script
    case: Case
    settings: Mapping[str, str]

    @property
    def location(self) -> str:
        """The `-t` argument that selects this case."""
        return f"{self.script.path}:{self.case.number}"

    @property
    def label(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.case.number:02}" + (f" [{settings}]" if settings else "")


@dataclass(frozen=True)
class CaseOutcome:
    run: CaseRun
    observed: Observation | None
    """The result of the case's first query, or None after a timeout."""
    failure: Failure | None
    seconds: float

    def to_result(self, rerun_command: str = "") -> Result:
        script, case = self.run.script, self.run.case
        reference_text = (
            f"\n====\n{case.expectation.query}" if isinstance(case.expectation, ReferenceQuery) else ""
        )
        return Result(
            suite=script.name,
            name=f"{script.name}:{self.run.label}",
            location=SourceLocation(str(script.path), case.query.location.line),
            status=Status.FAILED if self.failure else Status.PASSED,
            seconds=self.seconds,
            failure=self.failure,
            query=f"{case.query}{reference_text}",
            rerun_command=rerun_command,
            note="" if self.failure or self._has_comparison() else "ran, with nothing to compare",
        )

    def _has_comparison(self) -> bool:
        expectation = self.run.case.expectation
        is_discarded = isinstance(self.observed, QueryOutput) and self.observed.lines is None
        return isinstance(expectation, ExpectedError) or not (expectation is None or is_discarded)


def build_run_chains(script: Script, cases: Iterable[Case]) -> list[list[CaseRun]]:
    """Returns the runs of `cases` from `script`, grouped into chains.

    The runs in a chain execute sequentially. Different chains may execute concurrently.
    """
    run_chains: list[list[CaseRun]] = []
    previous_case_index = 0  # The index of the first chain that contains a run of the previous case.
    for case in cases:
        runs = [CaseRun(script, case, settings) for settings in case.variants]
        if case.is_sequential:
            run_chains[previous_case_index:] = [[*itertools.chain(*run_chains[previous_case_index:]), *runs]]
        else:
            previous_case_index = len(run_chains)
            run_chains += [[run] for run in runs]
    return run_chains


def execute_run(run: CaseRun, session: EngineSession, timeout: float) -> CaseOutcome:
    """Executes `run` in `session`, and returns the outcome of checking its expectation.

    `timeout` is in seconds, and 0 disables the timeout.
    """
    deadline = time.monotonic() + timeout if timeout else None

    def execute_query(query: SqlStatement) -> Observation:
        try:
            if run.case.is_explain:
                return session.explain_query(query, run.settings, deadline)
            return session.run_query(query, run.settings, deadline)
        except NesError as error:
            return error

    expectation = run.case.expectation
    start_time = time.perf_counter()
    observed: Observation | None
    try:
        observed = execute_query(run.case.query)
        if isinstance(expectation, ReferenceQuery):
            failure = compare_query_results(observed, execute_query(expectation.query))
        else:
            failure = check_expectation(expectation, observed)
    except TimeoutError:
        observed, failure = None, Failure(f"timed out after {timeout or 0:g} s")
    log.info("%s:%s %s", run.script.name, run.label, failure.summary if failure else "passed")
    return CaseOutcome(run, observed, failure, time.perf_counter() - start_time)


def execute_chains(
    run_chains: Sequence[Sequence[CaseRun]],
    engine: Engine,
    sessions: Mapping[Script, EngineSession],
    concurrency: int,
    timeout: float,
) -> Generator[CaseOutcome, None, None]:
    """Executes `run_chains` on `concurrency` threads, and yields the outcomes in order of completion.

    Each run uses its script's entry in `sessions`, with `timeout` in seconds (0 for no timeout). Closing the
    generator early, as on Ctrl-C, stops the running queries of `engine`.
    """
    outcome_queue: SimpleQueue[CaseOutcome | Exception] = SimpleQueue()
    cancelled = Event()

    def execute_chain(chain: Sequence[CaseRun]) -> None:
        try:
            for run in chain:
                if not cancelled.is_set():
                    outcome_queue.put(execute_run(run, sessions[run.script], timeout))
        except Exception as error:
            outcome_queue.put(error)

    with ThreadPoolExecutor(concurrency, thread_name_prefix="systest") as pool:
        try:
            for chain in run_chains:
                pool.submit(execute_chain, chain)
            for _ in range(sum(map(len, run_chains))):
                outcome = outcome_queue.get()
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
        except BaseException:
            cancelled.set()
            engine.interrupt_queries()
            raise
