"""Measures the throughput cost of checkpoints, and the delay from a worker's restart to new output."""

from __future__ import annotations

import shutil
import statistics
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.engines import format_source_statements, quote_string
from benchmarks.run import BenchmarkRun
from benchmarks.tables import Table
from benchmarks.workers import start_two_workers
from benchmarks.workloads import TUMBLING_SUM
from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.sql import parse_script
from nes_core.errors import SourceLocation
from nes_systest.distributed import ProcessCluster, wait_until
from nestream.session import Session

_PASS_COUNT = 4
_INTERVAL_SECONDS = 1.0


def measure_recovery(bench: BenchmarkRun) -> Table:
    table = Table(["Measure", "Result"])
    job = bench.create_job(TUMBLING_SUM, file_count=1)
    job = replace(
        job,
        inputs={
            name: _create_input_links(file, bench.scratch_directory) for name, (file,) in job.inputs.items()
        },
    )
    with start_two_workers(bench) as workers:
        output = workers.shared / "sums.csv"
        script = "\n".join(
            [*format_source_statements(job), f"{job.workload.stream_sql} INTO {_format_sink(output)};"]
        )
        _time_query(workers, script, output, None)  # Loads the kernels, and warms the file cache.
        checkpoint_directories = None, bench.scratch_directory / "checkpoints"
        rounds = [
            [_time_query(workers, script, output, directory) for directory in checkpoint_directories]
            for _ in range(bench.repeat_count)
        ]
        baseline_seconds, checkpointing_seconds = (
            statistics.median(results[side][0] for results in rounds) for side in (0, 1)
        )
        millions = bench.row_count * _PASS_COUNT / 1e6
        table.add_row(
            f"{job.workload.name}, no checkpoints, million rows a second", millions / baseline_seconds
        )
        table.add_row("With a checkpoint every second", millions / checkpointing_seconds)
        table.add_row(
            "Checkpoints in such a run", str(statistics.median_low(results[1][1] for results in rounds))
        )
        table.add_row("Cost, % of throughput", f"{100 * (1 - baseline_seconds / checkpointing_seconds):.1f}")
        for name, seconds in _measure_resume_delays(workers, bench.scratch_directory / "resumed").items():
            table.add_row(f"Return of {name.partition(':')[0]} to new output, s", seconds)
    return table


def _create_input_links(file: Path, directory: Path) -> list[Path]:
    """Creates and returns `_PASS_COUNT` symbolic links to `file` in `directory`.

    A source cannot declare one path twice, so each pass reads `file` through a different link.
    """
    links = [directory / f"{index}-{file.name}" for index in range(_PASS_COUNT)]
    for link in links:
        link.symlink_to(file)
    return links


def _format_sink(path: Path) -> str:
    return f"File({quote_string(path)} AS SINK.FILE_PATH)"


def _start_query(session: Session, script: str) -> QueryHandle:
    *_, query = map(session.execute, parse_script(script, SourceLocation("benchmark", 1, 1)))
    assert isinstance(query, QueryHandle)
    return query


def _time_query(
    workers: ProcessCluster, script: str, output: Path, checkpoint_directory: Path | None
) -> tuple[float, int]:
    """Runs `script` on `workers`, and returns its duration in seconds and its checkpoint count.

    A `checkpoint_directory` of None disables checkpoints. Deletes `output` and `checkpoint_directory`
    afterwards.
    """
    with workers.session(
        checkpoint_dir=checkpoint_directory, checkpoint_interval=_INTERVAL_SECONDS
    ) as session:
        start = time.perf_counter()
        query = _start_query(session, script)
        query.wait()
        result = time.perf_counter() - start, query.status().checkpoint
    output.unlink()
    if checkpoint_directory:
        shutil.rmtree(checkpoint_directory)
    return result


def _measure_resume_delays(workers: ProcessCluster, checkpoint_directory: Path) -> dict[str, float]:
    input_path, output = workers.shared / "feed.csv", workers.shared / "counts.csv"
    options = "'true' AS SOURCE.FOLLOW, SCHEMA(ts INT64) AS SOURCE.SCHEMA"
    source = f"File({quote_string(input_path)} AS SOURCE.FILE_PATH, {options})"
    script = f"SELECT end, COUNT(*) FROM {source} WINDOW TUMBLING(ts, SIZE 1 MS) INTO {_format_sink(output)};"
    input_path.write_text("0\n1\n2\n")

    def wait_for_window(end: int) -> None:
        wait_until(lambda: output.exists() and f"\n{end},1\n" in output.read_text())

    delays = {}
    with workers.session(
        checkpoint_dir=checkpoint_directory, checkpoint_interval=_INTERVAL_SECONDS
    ) as session:
        _start_query(session, script)
        wait_for_window(1)
        for end, name in enumerate(workers.hosts, 2):
            workers.kill(name)
            with input_path.open("a") as file:
                file.write(f"{end + 1}\n")
            workers.restart(name)
            restart_time = time.perf_counter()
            wait_for_window(end)
            delays[name] = time.perf_counter() - restart_time
    return delays
