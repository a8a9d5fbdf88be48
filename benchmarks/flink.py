"""Runs a workload on Flink SQL in streaming mode, in the Python interpreter at `FLINK_PYTHON`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.engines import Job, quote_string

_TYPES = {"INT32": "INT", "INT64": "BIGINT", "FLOAT64": "DOUBLE", "VARSIZED": "STRING"}


class Flink:
    name = "Flink"

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        start = time.perf_counter()
        self._execute_query([], "SELECT 1 AS n", None)
        self.start_up_seconds = time.perf_counter() - start

    def run_job(self, job: Job, output: Path | None) -> float:
        """Returns the net runtime of `job` in seconds, which excludes planning and cluster start-up."""
        output_directory = job.scratch_directory / "flink-output"
        tables = [_create_table_statement(dataset, job) for dataset in job.workload.datasets]
        seconds = self._execute_query(tables, job.workload.flink_sql, output_directory if output else None)
        if output:
            with output.open("wb") as file:
                file.write(b"header\n")
                file.writelines(output_file.read_bytes() for output_file in output_directory.iterdir())
            shutil.rmtree(output_directory)
        return seconds

    def _execute_query(self, tables: list[str], query: str, directory: Path | None) -> float:
        assert self._process.stdin and self._process.stdout
        request = {
            "tables": tables,
            "query": query,
            "output_directory": directory and quote_string(directory),
        }
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


@contextmanager
def start_flink() -> Iterator[Flink]:
    command = [os.environ["FLINK_PYTHON"], "-P", str(Path(__file__).with_name("flink_jobs.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Flink(process)


def _create_table_statement(dataset: Dataset, job: Job) -> str:
    # Flink reads a directory, and assigns each of its files to one reader.
    directory = job.scratch_directory / f"flink-{dataset.name}"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for path in job.inputs[dataset.name]:
        (directory / path.name).symlink_to(path)
    columns = ", ".join(f"`{name}` {_TYPES[data_type]}" for name, data_type in dataset.columns.items())
    return (
        f"CREATE TABLE {dataset.name} ({columns}, rt AS TO_TIMESTAMP_LTZ(ts, 3), "
        "WATERMARK FOR rt AS rt - INTERVAL '0.001' SECOND) "
        f"WITH ('connector' = 'filesystem', 'path' = {quote_string(directory)}, 'format' = 'csv', "
        "'csv.null-literal' = '')"
    )
