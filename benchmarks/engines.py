"""Runs a workload on Nestream, DuckDB or Polars in this process, so that timings exclude start-up."""

from __future__ import annotations

import io
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import duckdb
import polars as pl

from benchmarks.datasets import Dataset
from benchmarks.workloads import Workload
from nes_systest.cli import main as systest
from nes_systest.reporting.benchmark import RESULTS_FILE
from nestream.cli import main as nes

_SQL_TYPES = {"INT32": "INTEGER", "INT64": "BIGINT", "FLOAT64": "DOUBLE", "VARSIZED": "VARCHAR"}
_DUCKDB_SCANS = {
    "csv": """read_csv({files}, columns={columns}, header=false, auto_detect=false, quote='"', escape='"')""",
    "jsonl": "read_ndjson({files}, columns={columns})",
    "parquet": "read_parquet({files})",
}


@dataclass(frozen=True)
class Job:
    workload: Workload
    inputs: Mapping[str, Sequence[Path]]
    """The paths of the input files, by dataset name."""
    scratch_directory: Path

    @staticmethod
    def from_workload(
        workload: Workload, data_directory: Path, row_count: int, file_count: int, scratch_directory: Path
    ) -> Job:
        inputs = {
            dataset.name: dataset.ensure_files(
                data_directory, row_count, file_count, workload.input_extension
            )
            for dataset in workload.datasets
        }
        return Job(workload, inputs, scratch_directory)


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def run_job(self, job: Job, output: Path | None) -> float:
        """Runs `job` and returns its duration in seconds.

        The result is written to `output` in the format of its extension, or discarded if `output` is None.
        """


def quote_string(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def format_source_statements(job: Job) -> list[str]:
    statements = []
    for dataset in job.workload.datasets:
        columns = ", ".join(f"{name} {data_type}" for name, data_type in dataset.columns.items())
        statements.append(f"CREATE LOGICAL SOURCE {dataset.name} ({columns});")
        statements += [
            f"CREATE PHYSICAL SOURCE FOR {dataset.name} TYPE File "
            f"SET ({quote_string(path)} AS SOURCE.FILE_PATH);"
            for path in job.inputs[dataset.name]
        ]
    return statements


def write_script(job: Job, output: Path | None) -> Path:
    sink = f"File({quote_string(output)} AS SINK.FILE_PATH)" if output else "Void()"
    script = job.scratch_directory / "query.sql"
    script.write_text("\n".join([*format_source_statements(job), f"{job.workload.stream_sql} INTO {sink};"]))
    return script


@dataclass(frozen=True)
class Nestream:
    """The engine that times `nes run` with `flags`, from reading the script to closing the sink."""

    name: str = "Nestream"
    flags: Sequence[str] = ()

    def run_job(self, job: Job, output: Path | None) -> float:
        script = write_script(job, output)
        start = time.perf_counter()
        if nes(["run", str(script), *self.flags]):
            raise RuntimeError(f"{job.workload.name} failed on {self.name}")
        return time.perf_counter() - start


@dataclass(frozen=True)
class Systest:
    """The engine that runs `systest -b` on one worker, and returns the duration in its results file.

    It writes no output, because `systest -b` replaces every sink by Void.
    """

    name: str = "systest -b"

    def run_job(self, job: Job, output: Path | None) -> float:
        case = job.scratch_directory / "query.test"
        case.write_text(
            "\n".join([*format_source_statements(job), "", f"{job.workload.stream_sql} INTO Void();", ""])
        )
        flags = ["-b", "-t", case, "--clusterConfig", "single-node", "--workingDir", job.scratch_directory]
        with redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            if systest(list(map(str, flags))):
                raise RuntimeError(f"{job.workload.name} failed on {self.name}")
        return float(json.loads((job.scratch_directory / RESULTS_FILE).read_text())[0]["time"])


class DuckDB:
    name = "DuckDB"

    def run_job(self, job: Job, output: Path | None) -> float:
        query = job.workload.batch_sql
        with self.open_connection(job) as connection:
            start = time.perf_counter()
            if output:
                connection.execute(f"COPY ({query}) TO {quote_string(output)}")
            else:
                # The cheapest query that makes DuckDB compute every column without materializing the result.
                connection.execute(f"SELECT MAX(COLUMNS(*)) FROM ({query})").fetchall()
            return time.perf_counter() - start

    def open_connection(self, job: Job) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(config={"preserve_insertion_order": False})
        connection.execute("SET enable_progress_bar = false")
        for dataset in job.workload.datasets:
            files = f"[{', '.join(map(quote_string, job.inputs[dataset.name]))}]"
            columns = {name: _SQL_TYPES[data_type] for name, data_type in dataset.columns.items()}
            scan = _DUCKDB_SCANS[job.workload.input_format].format(files=files, columns=columns)
            connection.execute(f"CREATE VIEW {dataset.name} AS FROM {scan}")
        return connection


class Polars:
    name = "Polars"

    def run_job(self, job: Job, output: Path | None) -> float:
        workload, start = job.workload, time.perf_counter()
        tables = {dataset.name: self._scan_dataset(dataset, job) for dataset in workload.datasets}
        frame = (
            workload.build_polars_query(tables)
            if workload.build_polars_query
            else pl.SQLContext(tables).execute(workload.batch_sql)
        )
        if output is None:
            frame.select(pl.all().max()).collect(engine="streaming")
        elif output.suffix == ".csv":
            frame.sink_csv(output, maintain_order=False, engine="streaming")
        elif output.suffix == ".parquet":
            frame.sink_parquet(output, compression="snappy", maintain_order=False, engine="streaming")
        else:
            frame.sink_ndjson(output, maintain_order=False, engine="streaming")
        return time.perf_counter() - start

    def _scan_dataset(self, dataset: Dataset, job: Job) -> pl.LazyFrame:
        files = list(job.inputs[dataset.name])
        schema = dataset.polars_schema
        if job.workload.input_format == "parquet":
            return pl.scan_parquet(files)
        if job.workload.input_extension == "csv":
            return pl.scan_csv(files, has_header=False, schema=schema)
        return pl.scan_ndjson(files, schema=schema)
