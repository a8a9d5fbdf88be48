"""Validates the graph structure of a decoded fragment. Each node validates its own fields."""

from __future__ import annotations

from nes_core.plan import ExchangeSink, Plan, Sink, Source, count_consumers
from nes_core.plan.validation import require_well_formed


def validate_node_position(node: Plan, *, is_root: bool) -> None:
    """Raises error 2002 unless `node` is a sink and `is_root` is true, or neither is the case."""
    node_name = type(node).__name__
    if isinstance(node, Sink | ExchangeSink):
        require_well_formed(is_root, f"the operator {node_name} is not the root of its fragment")
    else:
        require_well_formed(not is_root, f"the root of a fragment is {node_name}; expected a sink")


def validate_sharing(root: Plan) -> None:
    """Raises error 2002 if node sharing is inconsistent in the fragment `root`.

    A shared node must be shareable and have one consumer per id in `use_ids`. Distinct nodes may have the
    same `reuse_id` only if they are sources with equal schemas.
    """
    consumer_counts = count_consumers(root)
    first_by_reuse_id: dict[int, Plan] = {}
    for node in root.iter_nodes():
        if node.is_shared:
            # A worker runs a union as the pipelines of its branches, so nested shared unions would need
            # exponentially many. The options of a source are not parsed before the source is opened.
            require_well_formed(
                isinstance(node, Source) or node.can_be_shared, f"a {type(node).__name__} cannot be shared"
            )
            require_well_formed(
                consumer_counts[node] == len(node.use_ids),
                f"operator {node.operator_id} has {consumer_counts[node]} consumers; "
                f"expected {len(node.use_ids)}",
            )
        if node.reuse_id is not None:
            first = first_by_reuse_id.setdefault(node.reuse_id, node)
            is_same_input = (
                isinstance(first, Source) and isinstance(node, Source) and first.schema == node.schema
            )
            require_well_formed(
                first is node or is_same_input, f"different operators have the reuse id {node.reuse_id}"
            )
