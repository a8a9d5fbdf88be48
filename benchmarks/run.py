"""The parameters of one benchmark run, and the interleaved timing of engines."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engines import Engine, Job
from benchmarks.oracle import Oracle
from benchmarks.workloads import WORKLOADS, Workload

FULL_ROW_COUNT = 20_000_000


@dataclass(frozen=True)
class BenchmarkRun:
    row_count: int
    repeat_count: int
    data_directory: Path
    scratch_directory: Path
    name_filters: Sequence[str] = ()
    """Substrings of the names of the workloads to run. An empty sequence selects all workloads."""

    @property
    def workloads(self) -> list[Workload]:
        return self.filter_workloads(WORKLOADS)

    def filter_workloads(self, workloads: Sequence[Workload]) -> list[Workload]:
        filters = [name_filter.casefold() for name_filter in self.name_filters or [""]]
        return [
            workload
            for workload in workloads
            if any(name_filter in workload.name.casefold() for name_filter in filters)
        ]

    def scale_by_row_count(self, amount: float) -> float:
        """Returns `amount` multiplied by the ratio of `row_count` to `FULL_ROW_COUNT`."""
        return amount * self.row_count / FULL_ROW_COUNT

    def create_job(self, workload: Workload, file_count: int = 2) -> Job:
        return Job.from_workload(
            workload, self.data_directory, self.row_count, file_count, self.scratch_directory
        )

    def check_results(self, job: Job, engines: Sequence[Engine]) -> None:
        """Runs `job` on each of `engines`, and raises AssertionError if an output differs from DuckDB's.

        This also warms up the engines and the page cache.
        """
        oracle, output = (
            Oracle(job),
            self.scratch_directory / f"checked.{job.workload.output_extension or 'csv'}",
        )
        for engine in engines:
            engine.run_job(job, output)
            oracle.check_output(output, engine.name)
            output.unlink()

    def measure_throughput(self, job: Job, engines: Sequence[Engine]) -> list[float]:
        """Returns the median throughput of each of `engines` on `job`, in million rows per second.

        The runs are interleaved, so that noise affects all engines equally.
        """
        output = (
            self.scratch_directory / f"timed.{job.workload.output_extension}"
            if job.workload.output_extension
            else None
        )
        seconds: list[list[float]] = [[] for _ in engines]
        for _ in range(self.repeat_count):
            for engine, times in zip(engines, seconds, strict=True):
                times.append(engine.run_job(job, output))
                if output:
                    output.unlink()
        rates = [self.row_count / statistics.median(times) / 1e6 for times in seconds]
        progress = ", ".join(f"{engine.name} {rate:.3g}" for engine, rate in zip(engines, rates, strict=True))
        print(f"{job.workload.name}: {progress}", file=sys.stderr)
        return rates
