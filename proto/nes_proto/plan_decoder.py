"""Decodes a plan fragment from its protobuf message, and raises error 2002 if it is malformed."""

from __future__ import annotations

from nes_core.errors import SourceLocation
from nes_core.plan import Plan
from nes_core.plan.validation import make_malformed_plan_error
from nes_proto import plan_pb2 as pb
from nes_proto.plan_mapping import NODE_MAPPINGS
from nes_proto.plan_validation import validate_node_position, validate_sharing
from nes_proto.postorder_stack import PostorderStack


def decode_fragment(message: pb.Fragment) -> Plan:
    """Decodes and validates `message`, and returns the root node of the fragment.

    A shared subplan is decoded to one node object with several consumers.
    """
    stack = PostorderStack[Plan]("a fragment")
    shared_nodes: dict[int, Plan] = {}
    has_reuse = False
    for index, operator in enumerate(message.operators):
        if operator.HasField("reused_index"):
            if operator.reused_index not in shared_nodes:
                raise make_malformed_plan_error(
                    f"operator {index} reuses operator {operator.reused_index}, "
                    "which is not an earlier shared operator"
                )
            stack.push_shared_node(shared_nodes[operator.reused_index])
            continue
        node = _decode_operator(operator, index, stack)
        validate_node_position(node, is_root=index == len(message.operators) - 1)
        node.validate()
        stack.push(node)
        has_reuse |= node.reuse_id is not None
        if node.is_shared:
            shared_nodes[index] = node
    root = stack.get_root()
    if has_reuse:
        validate_sharing(root)
    return root


def decode_location(message: pb.SourceLocation) -> SourceLocation | None:
    return SourceLocation(message.file, message.line, message.column) if message.ListFields() else None


def _decode_operator(operator: pb.Operator, index: int, stack: PostorderStack[Plan]) -> Plan:
    kind_name = operator.WhichOneof("kind")
    if kind_name is None:
        raise make_malformed_plan_error(f"operator {index} is of an unknown kind")
    mapping, message = NODE_MAPPINGS[kind_name], getattr(operator, kind_name)
    return mapping.decode_node(
        message,
        stack.pop(mapping.count_inputs(message)),
        operator_id=operator.operator_id if operator.HasField("operator_id") else index,
        duplicate_ids=tuple(operator.duplicate_ids),
    )
