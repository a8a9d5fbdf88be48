"""Measures throughput on files: against other engines, by thread count, and through each interface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

from benchmarks.engines import DuckDB, Engine, Nestream, Polars, Systest
from benchmarks.flink import start_flink
from benchmarks.run import BenchmarkRun
from benchmarks.tables import Table
from benchmarks.workers import start_two_workers
from benchmarks.workloads import UNTUNED, Workload

GEOMETRIC_MEAN_LABEL = "**Geometric mean, CSV workloads**"


def _compare_with_batch_engines(
    bench: BenchmarkRun, workloads: Sequence[Workload], *, averaged: Sequence[Workload], file_count: int = 2
) -> Table:
    table = Table(["Workload", "Nestream", "Polars", "DuckDB", "Ratio"])
    nestream, polars, ratios = Nestream(), Polars(), []
    for workload in workloads:
        bench.check_results(job := bench.create_job(workload, file_count), [nestream, polars])
        nestream_rate, *peer_rates = bench.measure_throughput(job, [nestream, polars, DuckDB()])
        table.add_row(workload.name, nestream_rate, *peer_rates, nestream_rate / max(peer_rates))
        if workload in averaged:
            ratios.append(nestream_rate / max(peer_rates))
    if ratios:
        table.add_row(GEOMETRIC_MEAN_LABEL, "", "", "", geometric_mean(ratios))
    return table


def measure_batch(bench: BenchmarkRun) -> Table:
    workloads = [candidate for candidate in bench.workloads if not candidate.uses_parquet]
    return _compare_with_batch_engines(
        bench, workloads, averaged=[candidate for candidate in workloads if not candidate.is_bound_by_format]
    )


def measure_batch_small(bench: BenchmarkRun) -> Table:
    return measure_batch(replace(bench, row_count=bench.row_count // 10))


def measure_batch_untuned(bench: BenchmarkRun) -> Table:
    return _compare_with_batch_engines(bench, bench.filter_workloads(UNTUNED), averaged=UNTUNED, file_count=1)


def measure_batch_parquet(bench: BenchmarkRun) -> Table:
    return _compare_with_batch_engines(
        bench, [candidate for candidate in bench.workloads if candidate.uses_parquet], averaged=()
    )


def measure_flink(bench: BenchmarkRun) -> Table:
    """Returns a table of the throughput of Nestream and Flink on the CSV workloads of `bench`.

    Results are first verified at a tenth of the row count, which also warms up the JVM.
    """
    table = Table(["Workload", "Nestream", "Flink", "Ratio"])
    small_run, ratios = replace(bench, row_count=bench.row_count // 10), []
    with start_flink() as flink:
        engines: list[Engine] = [Nestream(), flink]
        for workload in (candidate for candidate in bench.workloads if not candidate.is_bound_by_format):
            small_run.check_results(small_run.create_job(workload), engines)
            engines[0].run_job(job := bench.create_job(workload), None)
            nestream_rate, flink_rate = bench.measure_throughput(job, engines)
            ratios.append(nestream_rate / flink_rate)
            table.add_row(workload.name, nestream_rate, flink_rate, ratios[-1])
        table.add_row(GEOMETRIC_MEAN_LABEL, "", "", geometric_mean(ratios))
        table.add_row("Flink's start-up, in seconds", "", flink.start_up_seconds, "")
    return table


def measure_interfaces(bench: BenchmarkRun) -> Table:
    """Returns a table of the throughput with one thread, two threads, `systest -b` and two workers.

    Each dataset is read from a single file.
    """
    header = ["Workload", "1 thread", "2 threads", "Gain", "`systest -b`", "Two workers", "Share"]
    table = Table(header)
    threads = [
        Nestream(f"{count} threads", ["--set", f"worker.query_engine.number_of_worker_threads={count}"])
        for count in (1, 2)
    ]
    with start_two_workers(bench) as topology:
        remote = Nestream("two workers", ["--remote", "--topology", str(topology.file)])
        for workload in (candidate for candidate in bench.workloads if not candidate.is_bound_by_format):
            bench.check_results(job := bench.create_job(workload, file_count=1), [remote])
            one_thread_rate, two_thread_rate, systest_rate, remote_rate = bench.measure_throughput(
                job, [*threads, Systest(), remote]
            )
            table.add_row(
                workload.name,
                one_thread_rate,
                two_thread_rate,
                two_thread_rate / one_thread_rate,
                systest_rate,
                remote_rate,
                remote_rate / two_thread_rate,
            )
    return table
