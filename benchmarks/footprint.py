"""Measures the start-up time and the peak memory of whole processes."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.engines import quote_string, write_script
from benchmarks.run import BenchmarkRun
from benchmarks.tables import Table
from benchmarks.workloads import TUMBLING_SUM

_NES = [sys.executable, "-m", "nestream"]
# A child's peak memory starts at its parent's size, so a small intermediate process starts the measured one.
_PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure_footprint(bench: BenchmarkRun) -> Table:
    table = Table(["Measure", "Result"])
    for row_count in bench.row_count // 10, bench.row_count:
        script = write_script(
            replace(bench, row_count=row_count).create_job(TUMBLING_SUM, file_count=1),
            bench.scratch_directory / "sum.csv",
        )
        kibibytes = subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *_NES, "run", script])
        table.add_row(f"Peak memory of the tumbling sum, {row_count:,} rows, MB", int(kibibytes) * 1024 / 1e6)
    small_job = replace(bench, row_count=1000).create_job(TUMBLING_SUM, file_count=1)
    query = [*_NES, "run", str(write_script(small_job, bench.scratch_directory / "sum.csv"))]
    table.add_row(
        "First query after installing, s",
        time_process(query, NUMBA_CACHE_DIR=str(bench.scratch_directory / "jit")),
    )
    path = quote_string(small_job.inputs["readings"][0])
    peers = {
        "Polars": f"import polars; polars.scan_csv({path}).sum().collect(engine='streaming')",
        "DuckDB": f"import duckdb; duckdb.sql({f'SELECT SUM(#4) FROM {path}'!r}).fetchall()",
    }
    commands = {
        "A small query": query,
        **{f"A small query on {name}": [sys.executable, "-c", code] for name, code in peers.items()},
        "`nes --help`": [*_NES, "--help"],
    }
    for name, command in commands.items():
        table.add_row(
            f"{name}, s", statistics.median(time_process(command) for _ in range(bench.repeat_count))
        )
    return table


def time_process(command: Sequence[str], **variables: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env={**os.environ, **variables})
    return time.perf_counter() - start
