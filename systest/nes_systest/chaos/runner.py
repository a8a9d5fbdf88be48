"""Runs chaos scenarios sequentially on the same worker processes."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nes_coordinator.script_runner import run_script
from nes_coordinator.sql import parse_script
from nes_core.errors import Code, SourceLocation
from nes_systest.chaos.expected_result import ExpectedResult
from nes_systest.chaos.faults import FaultKind
from nes_systest.chaos.scenario import OUTPUT_FILE_NAME, WORKERS, Scenario, create_topology
from nes_systest.distributed import ProcessCluster, ScriptRun, wait_until
from nestream.session import Session

_HANG_TIMEOUT_SECONDS = 30.0
# The timeout after which a worker stops the queries of an unresponsive client.
_WORKER_FLAGS = ("--worker.network.patience_ms=2000",)


@dataclass
class RoundResult:
    failure_message: str | None = None
    """The reason why the round failed, or None if it passed."""
    error_code: Code | None = None
    """The code of the error that ended the query, or None if no error was reported."""
    mid_stream_fault_count: int = 0
    """The number of faults injected after the first output row and before the estimated end of output."""
    diagnostics: str = ""
    """The SQL script and the last lines of each process log. Empty if the round passed."""


class ChaosRunner:
    def __init__(self, cluster: ProcessCluster) -> None:
        self._cluster = cluster
        self._process_groups = {worker.process.pid for worker in cluster.workers.values()}
        """The process group IDs to check for leaks. A group is a started process and its descendants."""

    def run_scenario(self, scenario: Scenario) -> RoundResult:
        cluster, result = self._cluster, RoundResult()
        directory = cluster.shared / f"seed-{scenario.seed}"
        directory.mkdir()
        cluster.rewire(scenario.topology)
        execution = _ScenarioExecution(
            cluster, scenario, directory, _compute_expected_result(scenario, directory)
        )
        try:
            execution.run_with_faults(result)
            result.failure_message = result.failure_message or self._check_workers(scenario)
        except TimeoutError as error:
            result.failure_message = f"a hang: {error}"
        finally:
            execution.kill_client()
        if result.failure_message:
            result.diagnostics = execution.collect_diagnostics()
        for name, worker in cluster.workers.items():
            cluster.link(name).heal()
            if result.failure_message or worker.process.poll() is not None:
                worker.restart()
        self._process_groups |= execution.process_groups | {
            worker.process.pid for worker in cluster.workers.values()
        }
        result.failure_message = result.failure_message or self._find_leaked_process()
        shutil.rmtree(directory, ignore_errors=True)
        return result

    def terminate_workers(self) -> str | None:
        """Terminates the workers. Returns an error message if a process is still running, otherwise None."""
        processes = [worker.process for worker in self._cluster.workers.values()]
        for process in processes:
            process.terminate()
        try:
            wait_until(
                lambda: all(process.poll() is not None for process in processes),
                description="the workers to exit",
            )
        except TimeoutError as error:
            return str(error)
        return self._find_leaked_process()

    def _check_workers(self, scenario: Scenario) -> str | None:
        killed_workers = {fault.worker for fault in scenario.faults if fault.kind is FaultKind.LOSS}
        workers = {
            name: worker for name, worker in self._cluster.workers.items() if name not in killed_workers
        }
        for name, worker in workers.items():
            if (status := worker.process.poll()) is not None:
                return f"{name} exited unexpectedly with status {status}"
            if "Traceback" in worker.log:
                return f"{name} has logged a traceback"
        wait_until(
            lambda: not any(_find_running_queries(worker.log) for worker in workers.values()),
            _HANG_TIMEOUT_SECONDS,
            "the workers to release the query",
        )
        return None

    def _find_leaked_process(self) -> str | None:
        running_groups = {
            worker.process.pid for worker in self._cluster.workers.values() if worker.process.poll() is None
        }
        ended_groups, self._process_groups = self._process_groups - running_groups, running_groups
        for group in ended_groups:
            with suppress(ProcessLookupError):
                os.killpg(group, 0)
                return f"a process of the group {group} has leaked"
        return None


@contextmanager
def open_chaos_runner(directory: Path, prepare: Callable[[], None] | None = None) -> Iterator[ChaosRunner]:
    """Starts a cluster of worker processes in `directory`, and yields a `ChaosRunner` for that cluster.

    Each worker and client process calls `prepare`, if given, at startup.
    """
    topology = create_topology(dict.fromkeys(WORKERS, ()), {})
    with ProcessCluster(
        topology, directory, _WORKER_FLAGS, proxied=True, forked=True, prepare=prepare
    ) as cluster:
        yield ChaosRunner(cluster)


class _ScenarioExecution:
    def __init__(
        self, cluster: ProcessCluster, scenario: Scenario, directory: Path, expected: ExpectedResult
    ) -> None:
        self.process_groups: set[int] = set()
        self._cluster = cluster
        self._scenario = scenario
        self._expected = expected
        self._output_path = directory / OUTPUT_FILE_NAME
        self._flags = scenario.build_flags(directory)
        self._script = scenario.build_script(directory, cluster.hosts, with_faults=True, limit=expected.limit)
        scenario.write_inputs(directory, with_poison_pill=True)
        self._set_link_latency()
        self._client = self._start_client()

    def run_with_faults(self, result: RoundResult) -> None:
        for fault in self._scenario.faults:
            self._wait_for_progress(fault.progress)
            if not self._client.running:
                break
            result.mid_stream_fault_count += self._get_output_size() < self._expected.estimated_bytes
            if fault.kind is FaultKind.KILL_CLIENT:
                self.kill_client()
                self._client = self._start_client()
            fault.inject_into(self._cluster)
            self._set_link_latency()
        status = self._client.wait(_HANG_TIMEOUT_SECONDS)
        result.error_code = self._client.error_code
        text = self._output_path.read_text(errors="replace") if self._output_path.exists() else ""
        result.failure_message = self._expected.check_result(status, result.error_code, text)

    def kill_client(self) -> None:
        self._client.kill()

    def collect_diagnostics(self) -> str:
        cluster = self._cluster
        logs = {"nes run": self._client.log}
        logs |= {
            f"{name} at {cluster.hosts[name]}": cluster.log(name) for name in self._scenario.topology.workers
        }
        log_tails = (f"-- {name}\n" + "".join(log.splitlines(True)[-8:]) for name, log in logs.items())
        return f"{self._script}\n{''.join(log_tails)}"

    def _start_client(self) -> ScriptRun:
        client = self._cluster.run(self._script, *self._flags)
        self.process_groups |= {
            client.process.pid,
            *(worker.process.pid for worker in self._cluster.workers.values()),
        }
        return client

    def _set_link_latency(self) -> None:
        for name in self._scenario.topology.workers:
            self._cluster.link(name).delay(self._scenario.latency_seconds)

    def _wait_for_progress(self, fraction: float) -> None:
        min_bytes = max(fraction * self._expected.estimated_bytes, self._expected.text.index("\n") + 2)
        wait_until(
            lambda: self._get_output_size() >= min_bytes or not self._client.running,
            _HANG_TIMEOUT_SECONDS,
            f"{fraction:.0%} of the result",
        )

    def _get_output_size(self) -> int:
        try:
            return self._output_path.stat().st_size
        except FileNotFoundError:
            return 0


def _compute_expected_result(scenario: Scenario, directory: Path) -> ExpectedResult:
    """Returns the expected result of `scenario`, computed by a fault-free run in `directory`.

    That run uses one embedded worker and the default settings.
    """
    scenario.write_inputs(directory, with_poison_pill=False)
    with Session() as session:
        hosts = dict.fromkeys(WORKERS, session.topology.sink_hosts[0])
        script = scenario.build_script(directory, hosts, with_faults=False)
        run_script(session, parse_script(script, SourceLocation("<chaos>", 1, 1)), lambda _: None)
    text = (directory / OUTPUT_FILE_NAME).read_text()
    (directory / OUTPUT_FILE_NAME).unlink()
    limit = max(int(scenario.limit_fraction * (text.count("\n") - 1)), 1) if scenario.limit_fraction else None
    return ExpectedResult(text, limit, scenario.allowed_errors, must_fail=bool(scenario.poison_pill_error))


def _find_running_queries(log: str) -> set[str]:
    ended = re.findall(r"query (\S+): (?:finished|stopped|failed)", log)
    return set(re.findall(r"query (\S+): started", log)).difference(ended)
