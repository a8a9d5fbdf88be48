"""Algorithms over a whole plan: operator ids, subplan sharing, required source columns and secrets."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from typing import TypeVar

from nes_core.connectors.registry import SINK_PREFIX, SOURCE_PREFIX, find_config_secrets
from nes_core.plan.base import Plan, get_inputs
from nes_core.plan.nodes.sinks import Sink
from nes_core.plan.nodes.sources import Source
from nes_core.system.secrets import SecretRedactor
from nes_core.traversal import iter_postorder, iter_preorder

__all__ = [
    "assign_operator_ids",
    "collect_secrets",
    "count_consumers",
    "find_source_columns",
    "iter_uses",
    "merge_duplicates",
]

NodeT = TypeVar("NodeT", bound=Plan)


def count_consumers(root: Plan) -> Counter[Plan]:
    """Returns the number of consumer edges of each node in the plan `root`."""
    return Counter(child for node in root.iter_nodes() for child in node.inputs)


def iter_uses(root: Plan) -> Iterator[tuple[Plan, tuple[int, ...]]]:
    """Yields the nodes of `root` in post-order, repeating a shared subplan for each consumer.

    Each node is paired with the indices of its inputs in this sequence. These indices are the operator ids.
    """
    unconsumed_indices: list[int] = []
    for index, node in enumerate(iter_postorder(root, get_inputs, distinct=False)):
        first_input = len(unconsumed_indices) - len(node.inputs)
        yield node, tuple(unconsumed_indices[first_input:])
        unconsumed_indices[first_input:] = [index]


def assign_operator_ids(root: NodeT) -> NodeT:
    """Returns a copy of `root` as a tree whose nodes have post-order operator ids.

    A shared subplan is copied once per consumer.
    """
    copies: list[Plan] = []
    for operator_id, (node, input_ids) in enumerate(iter_uses(root)):
        node = node.with_inputs([copies[input_id] for input_id in input_ids])
        copies.append(node.with_ids(operator_id))
    numbered_root = copies[-1]
    assert isinstance(numbered_root, type(root))
    return numbered_root


def merge_duplicates(tree: NodeT, keys: Mapping[Plan, Hashable]) -> NodeT:
    """Returns `tree` as a DAG in which nodes with the same value in `keys` are merged into the leftmost.

    The nodes must have operator ids, and nodes with equal keys must be the roots of equal subplans.
    """
    if not keys:
        return tree
    originals: dict[Hashable, Plan] = {}
    original_of: dict[Plan, Plan] = {}
    duplicate_ids: defaultdict[Plan, list[int]] = defaultdict(list)

    def get_remaining_inputs(node: Plan) -> tuple[Plan, ...]:
        return () if node in original_of else node.inputs

    root: Plan = tree
    for node in iter_preorder(root, get_remaining_inputs, distinct=False):
        if node in keys and (original := originals.setdefault(keys[node], node)) is not node:
            original_of[node] = original
            duplicate_ids[original].append(node.operator_id)

    merged: dict[Plan, Plan] = {}
    for node in iter_postorder(root, get_remaining_inputs, distinct=False):
        if node in original_of:
            merged[node] = merged[original_of[node]]
        else:
            with_merged_inputs = node.with_inputs([merged[child] for child in node.inputs])
            merged[node] = with_merged_inputs.with_ids(node.operator_id, tuple(duplicate_ids[node]))
    return tree.with_inputs(merged[tree].inputs)


def find_source_columns(root: Plan, output_columns: Set[str]) -> Iterator[tuple[Source, Set[str]]]:
    """Yields each `Source` in the plan `root` with the names of its required columns.

    A column is required if it affects which rows `root` emits, or the values of their `output_columns`.
    """
    required: defaultdict[Plan, set[str]] = defaultdict(set)
    required[root].update(output_columns & set(root.schema.names))
    # Reverse post-order visits all consumers of a node before the node.
    for node in reversed(list(iter_postorder(root, get_inputs, distinct=True))):
        input_columns = node.get_required_columns(required[node])
        for child in node.inputs:
            required[child].update(input_columns & set(child.schema.names))
    return ((node, required[node]) for node in root.iter_nodes() if isinstance(node, Source))


def collect_secrets(roots: Iterable[Plan]) -> SecretRedactor:
    """Returns a redactor for the secret option values of all sources and sinks in `roots`."""
    values = []
    for node in (node for root in roots for node in root.iter_nodes()):
        if isinstance(node, Source):
            values += [
                value for config in node.configs for value in find_config_secrets(config, SOURCE_PREFIX)
            ]
        elif isinstance(node, Sink) and node.config:
            values += find_config_secrets(node.config, SINK_PREFIX)
    return SecretRedactor(values)
