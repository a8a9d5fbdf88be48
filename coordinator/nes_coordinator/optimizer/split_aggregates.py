from __future__ import annotations

from dataclasses import replace

from nes_coordinator.optimizer.analysis import build_union, split_union_branches
from nes_core.config.settings import Settings
from nes_core.plan import Aggregate, AggregateMode, Plan, Source


def split_aggregates(plan: Plan, settings: Settings) -> Plan:
    """Splits each aggregation in `plan` into a PARTIAL node per source host and one FINAL node.

    This reduces network traffic. Holistic aggregations are not split, nor are those with all sources on one
    host: a SINGLE node can be placed wherever a PARTIAL node can.
    """
    return plan.transform_up(_split_aggregate)


def _split_aggregate(node: Plan) -> Plan:
    if not isinstance(node, Aggregate) or node.is_holistic:
        return node
    branches_by_hosts: dict[frozenset[str | None], list[Plan]] = {}
    for branch in split_union_branches(node.input):
        hosts = frozenset(leaf.configs[0].host for leaf in branch.iter_nodes() if isinstance(leaf, Source))
        branches_by_hosts.setdefault(hosts, []).append(branch)
    if len(branches_by_hosts) < 2:
        return node
    partial_aggregates = (
        replace(node, input=build_union(branches), mode=AggregateMode.PARTIAL)
        for branches in branches_by_hosts.values()
    )
    return replace(node, input=build_union(partial_aggregates), mode=AggregateMode.FINAL)
