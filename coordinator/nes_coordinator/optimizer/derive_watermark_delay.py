"""Derives the watermark delay of windows over bounded tables from the tables' out-of-orderness."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, TypeAlias

from nes_coordinator.binder.lineage import find_column_origins
from nes_core.limits import MAX_WINDOW_MS
from nes_core.plan import Aggregate, AssignWatermark, ConnectorConfig, Join, Plan, Sink, Source


class TableStatistics(Protocol):
    def compute_max_out_of_orderness(self, column: str) -> int:
        """Returns an upper bound, in milliseconds, on how far a time in `column` lags an earlier row's."""


StatisticsBySource: TypeAlias = Mapping[ConnectorConfig, TableStatistics]


def derive_watermark_delay(plan: Sink, statistics: StatisticsBySource) -> Sink:
    """Returns `plan` with watermark delays increased so that no row is late.

    Only windows whose sources all have an entry in `statistics` are changed.
    """

    def increase_delay(node: Plan) -> Plan:
        if not isinstance(node, Aggregate | Join):
            return node
        descendants = list(node.iter_nodes())
        sources = (each for each in descendants if isinstance(each, Source))
        if not all(config in statistics for source in sources for config in source.configs):
            return node
        assigners = (each for each in descendants if isinstance(each, AssignWatermark))
        delay = max([node.window.watermark_delay, *(_compute_delay(each, statistics) for each in assigners)])
        return replace(node, window=replace(node.window, watermark_delay=min(delay, MAX_WINDOW_MS)))

    return plan.with_inputs([plan.input.transform_up(increase_delay)])


def _compute_delay(assigner: AssignWatermark, statistics: StatisticsBySource) -> int:
    """Returns the out-of-orderness of `assigner.time_column` in ms, or `MAX_WINDOW_MS` if unknown."""
    origins = find_column_origins(assigner, assigner.time_column)
    if origins is None or any(len(origin.source.configs) > 1 for origin in origins):
        return MAX_WINDOW_MS
    delays = (
        statistics[each.source.configs[0]].compute_max_out_of_orderness(each.column) for each in origins
    )
    return max(delays, default=0)
