"""Checks an engine's output file against DuckDB's result for the equivalent batch query."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from benchmarks.engines import DuckDB, Job, quote_string


class Oracle:
    """Compares output files with DuckDB's result for `job`, by fingerprint.

    The comparison ignores row order, and has a relative tolerance of 1e-9 for the sums of float columns.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        with DuckDB().open_connection(job) as connection:
            description = connection.execute(f"DESCRIBE {job.workload.batch_sql}").fetchall()
        self._columns: Mapping[str, str] = {name: data_type for name, data_type, *_ in description}
        self._expected = self._compute_fingerprint(f"({job.workload.batch_sql})")

    def check_output(self, output: Path, engine: str) -> None:
        """Raises AssertionError, naming `engine`, if the file `output` differs from DuckDB's result.

        `output` is CSV with a header, Parquet or JSON Lines, according to its extension.
        """
        if output.suffix == ".csv":
            dialect = """header=true, auto_detect=false, escape='"' """
            scan = f"read_csv({quote_string(output)}, columns={self._columns}, {dialect})"
        elif output.suffix == ".parquet":
            scan = f"read_parquet({quote_string(output)})"
        else:
            scan = f"read_ndjson({quote_string(output)})"
        actual = self._compute_fingerprint(scan)
        exact, floats = actual[:2] == self._expected[:2], zip(actual[2:], self._expected[2:], strict=True)
        if not (exact and all(math.isclose(a or 0, b or 0, rel_tol=1e-9) for a, b in floats)):
            raise AssertionError(
                f"{engine} got {self._job.workload.name} wrong: {actual} != {self._expected}"
            )

    def _compute_fingerprint(self, relation: str) -> tuple[float, ...]:
        exact = ", ".join(
            f"{name}::{data_type}" for name, data_type in self._columns.items() if data_type != "DOUBLE"
        )
        floats = [
            f"SUM({name} * (h % 1000 + 1))"
            for name, data_type in self._columns.items()
            if data_type == "DOUBLE"
        ]
        items = ", ".join(["COUNT(*)", "SUM(h)", *floats])
        with DuckDB().open_connection(self._job) as connection:
            return connection.execute(
                f"SELECT {items} FROM (SELECT *, hash({exact}) AS h FROM {relation})"
            ).fetchall()[0]
