"""Converts a fragment to its protobuf message."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from nes_core.errors import SourceLocation
from nes_core.plan import NO_OPERATOR_ID, Plan
from nes_core.traversal import iter_postorder
from nes_proto import plan_pb2 as pb
from nes_proto.plan_mapping import NODE_MAPPINGS

_KIND_FIELD_NAMES = {mapping.node_class: name for name, mapping in NODE_MAPPINGS.items()}


def encode_fragment(root: Plan) -> pb.Fragment:
    """Returns the protobuf message of the fragment whose root node is `root`.

    A node that `is_shared` is encoded once, and referenced by its other consumers. Any other node is encoded
    once per consumer.
    """
    operators: list[pb.Operator] = []
    shared_indices: dict[Plan, int] = {}

    def get_unencoded_inputs(node: Plan) -> tuple[Plan, ...]:
        return () if node in shared_indices else node.inputs

    for index, node in enumerate(iter_postorder(root, get_unencoded_inputs, distinct=False)):
        if node in shared_indices:
            operators.append(pb.Operator(reused_index=shared_indices[node]))
        else:
            operators.append(_encode_operator(node, index))
            if node.is_shared:
                shared_indices[node] = index
    return pb.Fragment(operators=operators)


def encode_location(location: SourceLocation | None) -> pb.SourceLocation | None:
    return pb.SourceLocation(**asdict(location)) if location else None


def _encode_operator(node: Plan, index: int) -> pb.Operator:
    kind_name = _KIND_FIELD_NAMES.get(type(node))
    if kind_name is None:
        raise TypeError(f"the node {type(node).__name__} has no field in the message Operator of plan.proto")
    kind: dict[str, Any] = {kind_name: NODE_MAPPINGS[kind_name].encode_node(node)}
    operator_id = None if node.operator_id in (index, NO_OPERATOR_ID) else node.operator_id
    return pb.Operator(operator_id=operator_id, duplicate_ids=node.duplicate_ids, **kind)
