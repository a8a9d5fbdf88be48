"""The benchmark queries, each as a streaming query, as an equivalent batch query, and in Flink SQL.

All three return the same columns in the same order. The batch queries are optimized: a sliding window is
aggregated by pane first, and a long one is a running sum.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import polars as pl

from benchmarks.datasets import (
    AUCTIONS,
    BIDS,
    CLICKS,
    POSITIONS,
    READINGS,
    TEXT_CLICKS,
    TICKETS,
    TRIPS,
    Dataset,
)


@dataclass(frozen=True)
class Workload:
    name: str
    datasets: tuple[Dataset, ...]
    stream_sql: str
    batch_sql: str
    """The query for DuckDB, and also for Polars unless `build_polars_query` is set."""
    flink_sql: str
    """The query for Flink.

    It may reference the timestamp columns `rt`, which is derived from `ts`, `window_start` and `window_end`.
    """
    build_polars_query: Callable[[Mapping[str, pl.LazyFrame]], pl.LazyFrame] | None = None
    input_extension: str = "csv"
    output_extension: str | None = None
    """The extension of the output file, or None if results are discarded."""

    @property
    def input_format(self) -> str:
        """`input_extension` without the prefix that names a Parquet writer: csv, jsonl or parquet."""
        return self.input_extension.rpartition(".")[2]

    @property
    def uses_parquet(self) -> bool:
        return "parquet" in (self.input_format, self.output_extension)

    @property
    def is_bound_by_format(self) -> bool:
        return self.input_extension != "csv" or self.output_extension is not None


def _make_stateless_workload(name: str, dataset: Dataset, items: str, where: str = "") -> Workload:
    query = f"SELECT {items} FROM {dataset.name} {where}"
    return Workload(name, (dataset,), query, query, query)


def _format_flink_windows(dataset: Dataset, seconds: int, slide: int | None = None) -> str:
    lengths = ", ".join(f"INTERVAL '{length}' SECOND(4)" for length in (slide, seconds) if length)
    return f"TABLE({'HOP' if slide else 'TUMBLE'}(TABLE {dataset.name}, DESCRIPTOR(rt), {lengths}))"


def _make_tumbling_workload(
    name: str, dataset: Dataset, key: str, items: str, seconds: int, where: str = ""
) -> Workload:
    windowed = f"(SELECT *, ts - ts % {seconds * 1000} AS w FROM {dataset.name} {where})"
    flink_items = items.replace("MEDIAN(temperature)", "PERCENTILE(temperature, 0.5)")
    return Workload(
        name,
        (dataset,),
        f"SELECT start AS w, {key}, {items} FROM {dataset.name} {where} "
        f"GROUP BY {key} WINDOW TUMBLING(ts, SIZE {seconds} SEC)",
        f"SELECT w, {key}, {items} FROM {windowed} AS t GROUP BY w, {key}",
        f"SELECT window_start AS w, {key}, {flink_items} "
        f"FROM {_format_flink_windows(dataset, seconds)} {where} GROUP BY window_start, window_end, {key}",
    )


def _make_join_workload(name: str, kind: str, condition: str = "") -> Workload:
    items = "b.auction, b.bidder, b.price, a.seller, a.category"
    left, right = (
        "(SELECT *, ts - ts % 10000 AS w FROM bids) AS b",
        "(SELECT *, ts - ts % 10000 AS w FROM auctions",
    )
    return Workload(
        name,
        (BIDS, AUCTIONS),
        f"SELECT start AS w, {items} FROM bids b {kind} JOIN (SELECT * FROM auctions {condition}) a "
        "ON b.auction = a.id WINDOW TUMBLING(b.ts, a.ts, SIZE 10 SEC)",
        f"SELECT b.w, {items} FROM {left} {kind} JOIN {right} {condition}) AS a "
        "ON b.auction = a.id AND b.w = a.w",
        f"SELECT b.window_start AS w, {items} "
        f"FROM (SELECT * FROM {_format_flink_windows(BIDS, 10)}) b {kind} JOIN "
        f"(SELECT * FROM {_format_flink_windows(AUCTIONS, 10)} {condition}) a "
        "ON b.auction = a.id AND b.window_start = a.window_start AND b.window_end = a.window_end",
    )


def _count_bids(tables: Mapping[str, pl.LazyFrame]) -> pl.LazyFrame:
    panes = tables["bids"].group_by("auction", pane=pl.col("ts") // 2000).agg(n=pl.len())
    windows = pl.concat([panes.select("auction", "n", w=(pl.col("pane") - back) * 2000) for back in range(5)])
    return windows.group_by("w", "auction").agg(pl.col("n").sum())


_SLIDING_COUNT = Workload(
    "Nexmark sliding count",
    (BIDS,),
    "SELECT start AS w, auction, COUNT(*) AS n FROM bids "
    "GROUP BY auction WINDOW SLIDING(ts, SIZE 10 SEC, ADVANCE BY 2 SEC)",
    "SELECT (pane - back) * 2000 AS w, auction, SUM(n)::BIGINT AS n "
    "FROM (SELECT ts // 2000 AS pane, auction, COUNT(*) AS n FROM bids GROUP BY ALL), range(5) AS r(back) "
    "GROUP BY ALL",
    f"SELECT window_start AS w, auction, COUNT(*) AS n FROM {_format_flink_windows(BIDS, 10, 2)} "
    "GROUP BY window_start, window_end, auction",
    _count_bids,
)

_HOT_ITEMS = Workload(
    "Nexmark hot items",
    (BIDS,),
    f"WITH counts AS ({_SLIDING_COUNT.stream_sql}) SELECT c.w, c.auction, c.n FROM counts c "
    "JOIN (SELECT start AS w, MAX(n) AS most FROM counts WINDOW TUMBLING(w, SIZE 2 SEC)) m "
    "ON c.n = m.most WINDOW TUMBLING(c.w, m.w, SIZE 2 SEC)",
    f"SELECT * FROM ({_SLIDING_COUNT.batch_sql}) QUALIFY n = MAX(n) OVER (PARTITION BY w)",
    "WITH counts AS (SELECT window_start, window_end, auction, COUNT(*) AS n "
    f"FROM {_format_flink_windows(BIDS, 10, 2)} GROUP BY window_start, window_end, auction) "
    "SELECT c.window_start AS w, c.auction, c.n FROM counts c JOIN (SELECT window_start, window_end, "
    "MAX(n) AS most FROM counts GROUP BY window_start, window_end) m "
    "ON c.window_start = m.window_start AND c.window_end = m.window_end AND c.n = m.most",
    lambda tables: _count_bids(tables).filter(pl.col("n") == pl.col("n").max().over("w")),
)

_SEGMENT = "highway, direction, segment"


def _find_slow_segments(tables: Mapping[str, pl.LazyFrame]) -> pl.LazyFrame:
    keys = _SEGMENT.split(", ")
    rows = tables["positions"].with_columns(segment=pl.col("place") // 5280, pane=pl.col("ts") // 1000)
    panes = rows.group_by("pane", *keys).agg(total=pl.col("speed").sum(), n=pl.len()).cache()
    seconds = panes.select(pane=pl.int_range(pl.col("pane").min(), pl.col("pane").max() + 300))
    grid = panes.select(keys).unique().join(seconds, how="cross")
    dense = grid.join(panes, on=["pane", *keys], how="left").fill_null(0).sort(*keys, "pane")
    # Each key ends with 299 empty panes, so no rolling sum includes values of the preceding key.
    total, count = (pl.col(name).cast(pl.Int64).rolling_sum(300, min_samples=1) for name in ("total", "n"))
    averages = dense.select(((pl.col("pane") - 299) * 1000).alias("w"), *keys, speed=total / count)
    return averages.filter(pl.col("speed") < 39)


_LINEAR_ROAD = Workload(
    "Linear Road",
    (POSITIONS,),
    f"SELECT start AS w, {_SEGMENT}, AVG(speed) AS mean "
    "FROM (SELECT *, place / 5280 AS segment FROM positions) "
    f"GROUP BY {_SEGMENT} WINDOW SLIDING(ts, SIZE 5 MINUTES, ADVANCE BY 1 SEC) HAVING mean < 39",
    "WITH panes AS MATERIALIZED (SELECT ts // 1000 AS pane, highway, direction, place // 5280 AS segment, "
    "SUM(speed)::BIGINT AS total, COUNT(*) AS n FROM positions GROUP BY ALL), "
    "seconds AS (SELECT unnest(range(MIN(pane) - 299, MAX(pane) + 1)) AS pane FROM panes) "
    f"SELECT pane * 1000 AS w, {_SEGMENT}, SUM(total) OVER later / SUM(n) OVER later AS mean "
    f"FROM (SELECT DISTINCT {_SEGMENT} FROM panes) CROSS JOIN seconds "
    f"LEFT JOIN panes USING (pane, {_SEGMENT}) "
    f"WINDOW later AS (PARTITION BY {_SEGMENT} ORDER BY pane ROWS BETWEEN CURRENT ROW AND 299 FOLLOWING) "
    "QUALIFY mean < 39",
    "SELECT window_start AS w, highway, direction, place / 5280 AS segment, "
    "AVG(CAST(speed AS DOUBLE)) AS mean "
    f"FROM {_format_flink_windows(POSITIONS, 300, 1)} GROUP BY window_start, window_end, highway, direction, "
    "place / 5280 HAVING AVG(CAST(speed AS DOUBLE)) < 39",
    _find_slow_segments,
)

TUMBLING_SUM = _make_tumbling_workload(
    "Tumbling sum", READINGS, "sensor", "SUM(amount) AS total", 60, "WHERE amount > 0"
)
_COPY = _make_stateless_workload("", BIDS, "ts, auction, bidder, price, channel", "WHERE channel < 5000")
_VIEWS = "COUNT(*) AS n"
_TEXT_VIEWS = _make_tumbling_workload(
    "Yahoo, string keys", TEXT_CLICKS, "campaign", _VIEWS, 30, "WHERE event_type = 'view'"
)
_FILTER = _make_stateless_workload(
    "Nexmark filter", BIDS, "ts, auction, bidder, price, channel", "WHERE auction % 123 = 0"
)
_TICKET_AGGREGATES = "COUNT(note) AS notes, AVG(cost) AS mean, MAX(delay) AS longest"

WORKLOADS = (
    _FILTER,
    _make_stateless_workload("Nexmark projection", BIDS, "ts, auction, bidder, price * 0.908 AS euros"),
    _SLIDING_COUNT,
    _HOT_ITEMS,
    _make_join_workload("Nexmark window join", "INNER"),
    _make_join_workload("Outer join", "LEFT", "WHERE category < 13"),
    _make_tumbling_workload("Yahoo, integer keys", CLICKS, "campaign", _VIEWS, 30, "WHERE event_type = 0"),
    _TEXT_VIEWS,
    _LINEAR_ROAD,
    TUMBLING_SUM,
    _make_tumbling_workload("A million keys", READINGS, "device", "COUNT(*) AS n, SUM(amount) AS total", 500),
    _make_tumbling_workload("Skewed keys", READINGS, "page", "COUNT(*) AS n, AVG(temperature) AS mean", 60),
    _make_tumbling_workload("NULLs and quoted strings", TICKETS, "site", _TICKET_AGGREGATES, 60),
    _make_tumbling_workload("Median", READINGS, "sensor", "MEDIAN(temperature) AS middle", 60),
    replace(_COPY, name="CSV output", output_extension="csv"),
    replace(_COPY, name="JSON output", output_extension="jsonl"),
    replace(TUMBLING_SUM, name="JSON input", input_extension="jsonl"),
    replace(TUMBLING_SUM, name="Parquet from Polars, tumbling sum", input_extension="polars.parquet"),
    replace(TUMBLING_SUM, name="Parquet from DuckDB, tumbling sum", input_extension="duckdb.parquet"),
    replace(TUMBLING_SUM, name="Parquet from Arrow, tumbling sum", input_extension="arrow.parquet"),
    replace(_FILTER, name="Parquet from Polars, filter", input_extension="polars.parquet"),
    replace(_TEXT_VIEWS, name="Parquet from DuckDB, string keys", input_extension="duckdb.parquet"),
    replace(_COPY, name="Parquet output", output_extension="parquet"),
)

_IN_AREA = "WHERE lat > 0 AND lon < 50 AND state <> 'idle'"
UNTUNED = tuple(
    replace(workload, output_extension="csv")
    for workload in (
        _make_tumbling_workload(
            "Sparse keys", TRIPS, "car", "AVG(kwh) AS mean, MAX(kmh) AS top, COUNT(*) AS n", 30
        ),
        _make_tumbling_workload(
            "Text keys", TRIPS, "depot, state", "SUM(kmh) AS s, MIN(kwh) AS m", 60, "WHERE kmh > 20"
        ),
        _make_tumbling_workload(
            "Three conditions", TRIPS, "depot", "COUNT(*) AS n, AVG(kmh) AS mean", 5, _IN_AREA
        ),
        _make_tumbling_workload(
            "Short windows", TRIPS, "state", "SUM(kwh * kmh) AS load, MAX(lat) AS north", 1
        ),
        _make_stateless_workload("Alerts", TRIPS, "ts, car, depot, kwh", "WHERE state = 'fault' AND kwh < 5"),
    )
)
"""Workloads that are excluded from tuning, so that they predict the throughput of users' queries."""
