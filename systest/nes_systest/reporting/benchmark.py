"""The JSON report of `systest --benchmark`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

RESULTS_FILE = "BenchmarkResults.json"


@dataclass(frozen=True)
class QueryMeasurement:
    query_name: str
    seconds: float
    input_files: Sequence[Path]
    """The input files of the query. A file that several sources read is listed once per source."""


def format_benchmark_json(measurements: Iterable[QueryMeasurement]) -> str:
    """Returns a JSON array with the run time and throughput of each of `measurements`."""
    count_lines = cache(_count_lines)
    entries = []
    for measurement in measurements:
        byte_count = sum(path.stat().st_size for path in measurement.input_files)
        line_count = sum(map(count_lines, measurement.input_files))
        entries.append(
            {
                "query name": measurement.query_name,
                "time": measurement.seconds,
                "bytesPerSecond": byte_count / measurement.seconds,
                "tuplesPerSecond": line_count / measurement.seconds,
            }
        )
    return json.dumps(entries, indent=2)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 20), b""))
