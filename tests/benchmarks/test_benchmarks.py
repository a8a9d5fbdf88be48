"""Runs the benchmarks on small inputs, and tests that `check_results` detects a wrong result."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from benchmarks.connectors import measure_connectors
from benchmarks.engines import Nestream, Polars
from benchmarks.run import BenchmarkRun
from benchmarks.workloads import TUMBLING_SUM, UNTUNED, WORKLOADS


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return BenchmarkRun(150_000, 1, tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("scratch"))


@pytest.mark.parametrize("workload", WORKLOADS + UNTUNED, ids=lambda workload: workload.name)
def test_nestream_and_polars_results_match_duckdb(bench, workload):
    blocks = ["--set", "worker.default_query_execution.operator_buffer_size=400000"]
    bench.check_results(bench.create_job(workload), [Nestream(flags=blocks), Polars()])


def test_result_check_fails_on_wrong_result(bench):
    wrong = replace(TUMBLING_SUM, stream_sql=TUMBLING_SUM.stream_sql.replace("amount > 0", "amount > 1"))
    with pytest.raises(AssertionError, match="Nestream got Tumbling sum wrong"):
        bench.check_results(bench.create_job(wrong), [Nestream()])


def test_connector_section_covers_file_tcp_and_kafka(bench):
    names = [row[0] for row in measure_connectors(replace(bench, row_count=2000)).rows]
    assert {name.split()[0] for name in names} >= {"File", "TCP", "Kafka"}


def test_command_prints_one_table_per_section(tmp_path):
    sections = ["batch", "interfaces", "serving", "recovery", "modeltest", "memory"]
    flags = ["-k", "tumbling", "--rows", "20000", "--repeats", "1", "--data", tmp_path]
    command = [sys.executable, "-m", "benchmarks", *sections, *flags]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert output.count("| --- |") == len(sections)
