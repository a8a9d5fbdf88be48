"""Renders a placed plan and its topology as a text or Mermaid diagram."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING

from nes_coordinator.explain.labels import format_label
from nes_coordinator.explain.trees import render_indented
from nes_core.plan import ExchangeSink, ExchangeSource, Plan, iter_uses

if TYPE_CHECKING:
    from nes_coordinator.planner import PlannedQuery
    from nes_core.topology import Topology


def terminal_picture(planned: PlannedQuery, topology: Topology) -> str:
    """Returns a text diagram of `planned` on `topology`.

    Each worker is a box of operators followed by its outgoing links. Upstream workers come first.
    """
    lines = []
    for host in _sort_topologically(topology):
        roots = planned.fragments.get(host, ())
        body = [line for root in roots for line in render_indented(root, _format_label_with_peer)]
        lines += _draw_box(_format_worker_title(host, planned, topology), body or ["idle"])
        exchange_sinks = [root for root in roots if isinstance(root, ExchangeSink)]
        targets = topology.workers[host].downstream
        for target in targets:
            channels = ", ".join(f"#{sink.channel_id}" for sink in exchange_sinks if sink.host == target)
            corner = "└" if target == targets[-1] else "├"
            lines.append(f"  {corner}──► {target} ({channels or 'unused'})")
    return "\n".join(lines)


def mermaid_picture(planned: PlannedQuery, topology: Topology) -> str:
    """Returns a Mermaid flowchart of `planned`, with a subgraph per worker of `topology`.

    Channels are thick arrows, and unused links are dotted arrows.
    """
    subgraph_ids = {host: f"w{index}" for index, host in enumerate(_sort_topologically(topology))}
    node_indices = count()
    lines = ["flowchart TB"]
    link_lines = []
    for host, subgraph_id in subgraph_ids.items():
        roots = planned.fragments.get(host, ())
        exchange_sinks = [root for root in roots if isinstance(root, ExchangeSink)]
        body = [line for root in roots for line in _render_mermaid_nodes(root, {}, node_indices)]
        lines.append(
            f"  subgraph {subgraph_id}[{_quote_label(_format_worker_title(host, planned, topology))}]"
        )
        lines += [f"    {line}" for line in body or [f'{subgraph_id}idle["idle"]']]
        lines.append("  end")
        link_lines += [f"  send{sink.channel_id} ==> receive{sink.channel_id}" for sink in exchange_sinks]
        used_targets = {sink.host for sink in exchange_sinks}
        link_lines += [
            f"  {subgraph_id} -.-> {subgraph_ids[target]}"
            for target in topology.workers[host].downstream
            if target not in used_targets and target in subgraph_ids
        ]
    return "\n".join(lines + link_lines)


def _sort_topologically(topology: Topology) -> list[str]:
    """Returns the hosts of `topology`, each before its downstream hosts."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(topology.workers, ()))
    for host, spec in topology.workers.items():
        for target in spec.downstream:
            sorter.add(target, host)
    return [host for host in sorter.static_order() if host in topology.workers]


def _format_worker_title(host: str, planned: PlannedQuery, topology: Topology) -> str:
    """Returns the diagram title for `host`, with its operator count in `planned` and its capacity.

    As in placement, the count excludes leaves and roots, and includes a shared operator once per use.
    """
    operator_count = sum(
        bool(inputs) and node is not root
        for root in planned.fragments.get(host, ())
        for node, inputs in iter_uses(root)
    )
    capacity = topology.workers[host].max_operators
    return f"{host}, operators: {operator_count}" + ("" if capacity is None else f" of {capacity}")


def _format_label_with_peer(node: Plan) -> str:
    if isinstance(node, ExchangeSink):
        return f"#{node.channel_id} to {node.host}"
    if isinstance(node, ExchangeSource):
        return f"#{node.channel_id} from {node.host}"
    return format_label(node)


def _draw_box(title: str, body: Sequence[str]) -> list[str]:
    width = max(len(title) + 2, *map(len, body))
    return [
        f"┌{f'─ {title} ':─<{width + 2}}┐",
        *(f"│ {line:<{width}} │" for line in body),
        f"└{'─' * (width + 2)}┘",
    ]


def _render_mermaid_nodes(
    node: Plan, node_ids: dict[Plan, str], node_indices: Iterator[int]
) -> Iterator[str]:
    """Yields the Mermaid vertices and edges of the subplan `node`, skipping nodes already in `node_ids`.

    Adds each rendered node to `node_ids`, with an id generated from `node_indices`.
    """
    if node in node_ids:
        return
    node_ids[node] = _make_mermaid_id(node, node_indices)
    yield f"{node_ids[node]}[{_quote_label(format_label(node))}]"
    for child in node.inputs:
        yield from _render_mermaid_nodes(child, node_ids, node_indices)
        yield f"{node_ids[child]} --> {node_ids[node]}"


def _make_mermaid_id(node: Plan, node_indices: Iterator[int]) -> str:
    if isinstance(node, ExchangeSink):
        return f"send{node.channel_id}"
    if isinstance(node, ExchangeSource):
        return f"receive{node.channel_id}"
    return f"n{next(node_indices)}"


def _quote_label(label: str) -> str:
    """Returns `label` in quotes, with special characters escaped as entities.

    Mermaid would otherwise interpret HTML, Markdown and directives in `label`.
    """
    return '"' + re.sub(r"[^\w ()\[\],.:=+/'-]", lambda match: f"#{ord(match[0])};", label) + '"'
