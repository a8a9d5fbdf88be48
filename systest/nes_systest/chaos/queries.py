"""Generates random queries over the streams `a` and `b`.

Their results do not depend on timing or placement.
"""

from __future__ import annotations

from collections.abc import Callable
from random import Random

COLUMNS = "ts UINT64 NOT NULL, k VARSIZED NOT NULL, v INT64 NOT NULL"
"""The schema of both streams. Timestamps are unique, and integer sums do not depend on row order."""
WATERMARK_DELAY_MS = 40
"""The watermark delay in each generated WATERMARK clause."""

_AGGREGATES = ("COUNT(*)", "SUM(v)", "MIN(v)", "MAX(ts)", "AVG(v)", "MEDIAN(v)", "COUNT(DISTINCT k)")


def generate_query(random: Random) -> str:
    """Returns a random query, with the placeholders `{a}` and `{b}` for the streams."""
    return random.choice(_QUERY_GENERATORS)(random)


def _generate_window(random: Random, time_columns: str) -> str:
    size = random.choice((100, 200, 300))
    if random.random() < 0.5:
        return f"WINDOW TUMBLING({time_columns}, SIZE {size} MS)"
    return f"WINDOW SLIDING({time_columns}, SIZE {size} MS, ADVANCE BY {random.choice((50, 130, 350))} MS)"


def _generate_relation(random: Random) -> str:
    return random.choice(
        ("{a}", "(SELECT * FROM {a} WHERE v % 3 > 0)", "(SELECT * FROM {a} UNION SELECT * FROM {b})")
    )


def _generate_projection(random: Random) -> str:
    return f"SELECT ts, k, v * 2 AS doubled FROM {_generate_relation(random)}"


def _generate_aggregation(random: Random) -> str:
    items = ", ".join(f"{aggregate} AS x{n}" for n, aggregate in enumerate(random.sample(_AGGREGATES, 2)))
    key = random.choice(("", "k", "v"))
    grouping = (
        f", {key} FROM {_generate_relation(random)} GROUP BY {key}"
        if key
        else f" FROM {_generate_relation(random)}"
    )
    watermark = random.choice(("", f" WATERMARK(ts, {WATERMARK_DELAY_MS} MS)"))
    return f"SELECT start, {items}{grouping} {_generate_window(random, 'ts')}{watermark}"


def _generate_ingestion_time_window(random: Random) -> str:
    """Returns a query that counts rows in an ingestion-time window.

    It groups by the unique column `ts`, so the result does not depend on the window assignment of a row.
    """
    return (
        f"SELECT ts, COUNT(*) AS n FROM {_generate_relation(random)} GROUP BY ts WINDOW TUMBLING(SIZE 20 MS)"
    )


def _generate_join(random: Random) -> str:
    kind, right = random.choice(("INNER", "LEFT", "RIGHT", "FULL")), random.choice(("{a}", "{b}", "{b}"))
    condition = random.choice(("l.k = r.k", "l.v = r.v AND l.ts < r.ts", "l.v > r.v + 7"))
    return (
        f"SELECT start, l.ts AS x0, r.ts AS x1 FROM {{a}} AS l {kind} JOIN {right} AS r "
        f"ON {condition} {_generate_window(random, 'l.ts, r.ts')}"
    )


def _generate_nested_window(random: Random) -> str:
    inner = random.choice((_generate_aggregation, _generate_join))(random)
    return (
        f"SELECT start, COUNT(*) AS n, MAX(x0) AS maximum FROM (SELECT start AS t, x0 FROM ({inner})) "
        f"{_generate_window(random, 't')}"
    )


_QUERY_GENERATORS: tuple[Callable[[Random], str], ...] = (
    _generate_projection,
    _generate_projection,
    _generate_aggregation,
    _generate_aggregation,
    _generate_aggregation,
    _generate_ingestion_time_window,
    _generate_join,
    _generate_join,
    _generate_nested_window,
    _generate_nested_window,
)
