"""Splits a placed plan into fragments, with an exchange on each link that an edge of the plan crosses."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count

from nes_coordinator.placement.problem import Placement
from nes_core.plan import (
    AssignWatermark,
    Boundedness,
    ExchangeSink,
    ExchangeSource,
    Plan,
    Source,
    find_source_columns,
    merge_duplicates,
)


def create_fragments(placement: Placement) -> dict[str, tuple[Plan, ...]]:
    """Returns the fragment roots of `placement` by host, with the hosts in sorted order.

    A worker that only relays a stream gets an `ExchangeSink` over an `ExchangeSource`. The uses of a shared
    subplan that lie entirely within one fragment remain one shared subplan.
    """
    problem, hosts = placement.problem, placement.hosts
    roots: dict[str, list[Plan]] = defaultdict(list)
    channel_ids = count()
    subtrees: list[Plan] = []
    # For each subtree without an exchange, the node of the optimized plan of which it is a copy.
    originals: dict[Plan, Plan] = {}

    def route_output(task_index: int, target: str) -> Plan:
        """Returns the node that provides the output of task `task_index` on the host `target`.

        Adds an exchange for each link on the route to `target`.
        """
        node, host = subtrees[task_index], hosts[task_index]
        for next_host in problem.routing_table.get_routes(host)[target]:
            data_address = problem.routing_table.workers[next_host].data_address
            sink = ExchangeSink(node, next(channel_ids), next_host, data_address, operator_id=task_index)
            roots[host].append(sink)
            node, host = _create_exchange_source(sink, host), next_host
        return node

    for index, (task, host) in enumerate(zip(problem.tasks, hosts, strict=True)):
        inputs = [route_output(producer, host) for producer in task.inputs]
        subtrees.append(task.node.with_inputs(inputs).with_ids(index))
        if all(child in originals for child in inputs):
            originals[subtrees[index]] = task.node
    roots[problem.sink_host].append(subtrees[-1])

    use_counts = Counter(originals.values())
    merge_keys = {
        node: original
        for node, original in originals.items()
        if use_counts[original] > 1 and original.can_be_shared
    }
    return {
        host: tuple(_annotate_sources(merge_duplicates(root, merge_keys)) for root in roots[host])
        for host in sorted(roots)
    }


def _create_exchange_source(sink: ExchangeSink, sending_host: str) -> ExchangeSource:
    return ExchangeSource(
        sink.schema,
        sink.channel_id,
        sending_host,
        is_unbounded=sink.boundedness is Boundedness.UNBOUNDED,
        event_time_column=sink.event_time_column,
        has_window_watermarks=sink.has_window_watermarks,
        has_partial_aggregates=sink.has_partial_aggregates,
        operator_id=sink.operator_id,
    )


def _annotate_sources(root: Plan) -> Plan:
    """Returns the fragment `root` with the fragment-specific fields of its sources set.

    These fields are `reader_group_id`, `unused_columns` and `has_downstream_assigner`.
    """
    assigners = (node for node in root.iter_nodes() if isinstance(node, AssignWatermark))
    below_assigner = {node for assigner in assigners for node in assigner.iter_nodes()}
    columns_by_source = dict(find_source_columns(root, set(root.schema.names)))
    reader_groups: defaultdict[int | Source, list[Source]] = defaultdict(list)
    for source in columns_by_source:
        reader_groups[source if source.reader_group_id is None else source.reader_group_id].append(source)
    annotated_sources: dict[Plan, Plan] = {}
    for sources in reader_groups.values():
        # The reader of the first source may serve the whole group.
        required_columns = {name for source in sources for name in columns_by_source[source]}
        for source in sources:
            annotated_sources[source] = replace(
                source,
                # A tee for one consumer would commit a broker's offsets before that consumer has the rows.
                reader_group_id=source.reader_group_id if len(sources) > 1 else None,
                unused_columns=tuple(name for name in source.columns.names if name not in required_columns),
                has_downstream_assigner=source in below_assigner,
            )
    return root.transform_up(lambda node: annotated_sources.get(node, node))
