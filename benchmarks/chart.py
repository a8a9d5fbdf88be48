"""Renders the comparison with the batch engines as an SVG bar chart."""

from __future__ import annotations

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.tables import PERFORMANCE_PAGE, Table
from benchmarks.throughput import GEOMETRIC_MEAN_LABEL

_COLORS = {"Nestream": "#0b6e99", "Polars": "#9aa5b1", "DuckDB": "#e3b23c"}


def save_chart(table: Table) -> None:
    rows = [row for row in table.rows if row[0] != GEOMETRIC_MEAN_LABEL]
    figure = Figure(figsize=(8, 1 + 0.42 * len(rows)), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(rows))
    for offset, (engine, color) in enumerate(_COLORS.items(), start=-1):
        rates = [float(row[table.header.index(engine)]) for row in rows]
        axes.barh(positions + 0.27 * offset, rates, height=0.27, color=color, label=engine)
    axes.set_yticks(positions, [str(row[0]) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("Million input rows per second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nestream"}):
        figure.savefig(PERFORMANCE_PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
