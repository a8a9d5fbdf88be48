"""Starts the worker processes of a benchmark."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.run import BenchmarkRun
from nes_systest.distributed import ProcessCluster


@contextmanager
def start_two_workers(bench: BenchmarkRun) -> Iterator[ProcessCluster]:
    """Yields a running cluster of an edge worker for the sources and a server worker for the sink.

    The workers may access the directories of `bench`. Sets NES_TOKEN to the token of the cluster.
    """
    flags = [f"--allow-path={directory}" for directory in (bench.data_directory, bench.scratch_directory)]
    with ProcessCluster("two-node", Path(tempfile.mkdtemp(dir=bench.scratch_directory)), flags) as cluster:
        os.environ["NES_TOKEN"] = cluster.token  # For the commands that are timed.
        yield cluster
