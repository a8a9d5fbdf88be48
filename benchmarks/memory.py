"""Compares Nestream's Python API with Polars on windowed aggregations of in-memory tables."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa
from polars.testing import assert_frame_equal

import nestream
from benchmarks.run import BenchmarkRun
from benchmarks.tables import Table

_SUM = "SUM(v) AS s"
_FOUR_AGGREGATES = "COUNT(*) AS n, MIN(x) AS low, MAX(x) AS high, AVG(x) AS mean"
_CASES = {
    "Sum, no key": ("ts", "", _SUM),
    "Sum, 100 keys": ("ts", "few", _SUM),
    "Sum, 10,000 keys": ("ts", "many", _SUM),
    "Four aggregates, 100 keys": ("ts", "few", _FOUR_AGGREGATES),
    "Sum, 100 string keys": ("ts", "name", _SUM),
    "Sum, 100 keys, rows in random order": ("shuffled", "few", _SUM),
}
_WINDOW_MS = 10_000
_PolarsEngine: TypeAlias = Literal["streaming", "in-memory"]
_POLARS_ENGINES: tuple[_PolarsEngine, ...] = ("streaming", "in-memory")


def measure_in_memory_queries(bench: BenchmarkRun) -> Table:
    table = Table(["Workload", "Nestream", "Polars", "Ratio"])
    data = _generate_events(bench.row_count)
    frame = pl.DataFrame(data).lazy()
    with nestream.connect() as db:

        def run_nestream(query: str) -> pl.DataFrame:
            # Each run registers the table again, so that its time includes deriving the watermark delay.
            db.register("t", data)
            return pl.DataFrame(db.sql(query).to_arrow())

        for name, (time_column, key, items) in _CASES.items():
            keys = ["w", *filter(None, [key])]
            stream = (
                f"SELECT start AS {', '.join(keys)}, {items} FROM t {f'GROUP BY {key}' if key else ''} "
                f"WINDOW TUMBLING({time_column}, SIZE {_WINDOW_MS} MS)"
            )
            batch_query = frame.with_columns(w=pl.col(time_column) // _WINDOW_MS * _WINDOW_MS).sql(
                f"SELECT {', '.join(keys)}, {items} FROM self GROUP BY {', '.join(keys)}"
            )
            peers = [partial(_collect_frame, batch_query, engine) for engine in _POLARS_ENGINES]
            (_, expected), peer = min(
                ((_time_query(peer), peer) for peer in peers), key=lambda pair: pair[0][0]
            )
            assert_frame_equal(run_nestream(stream).sort(keys), expected.sort(keys), check_dtypes=False)
            seconds = [
                (_time_query(partial(run_nestream, stream))[0], _time_query(peer)[0])
                for _ in range(bench.repeat_count)
            ]
            rate, polars_rate = (
                bench.row_count / statistics.median(durations) / 1e6
                for durations in zip(*seconds, strict=True)
            )
            table.add_row(name, rate, polars_rate, rate / polars_rate)
    return table


def _generate_events(row_count: int) -> pa.Table:
    random = np.random.default_rng(0)
    low_cardinality_keys = random.integers(0, 100, row_count)
    return pa.table(
        {
            "ts": np.arange(row_count) // 10,
            "shuffled": random.integers(0, row_count // 10, row_count),
            "few": low_cardinality_keys,
            "many": random.integers(0, 10_000, row_count),
            "name": pa.array([f"sensor-{index}" for index in range(100)]).take(low_cardinality_keys),
            "v": random.integers(0, 1000, row_count),
            "x": random.random(row_count),
        }
    )


def _collect_frame(frame: pl.LazyFrame, engine: _PolarsEngine) -> pl.DataFrame:
    return frame.collect(engine=engine)


def _time_query(run: Callable[[], pl.DataFrame]) -> tuple[float, pl.DataFrame]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result
