"""Windowed aggregation. `functions` defines each aggregate function; the other modules are generic."""

from __future__ import annotations

from nes_core.plan import Aggregate
from nes_worker.operators.aggregate.holistic import HolisticAggregateOperator
from nes_worker.operators.aggregate.operator import WindowAggregateOperator
from nes_worker.operators.base import Operator, OperatorContext


def create_aggregate_operator(node: Aggregate, context: OperatorContext) -> Operator:
    """Returns a row-buffering operator if `node` has a holistic aggregate, or else a pane-based operator."""
    if node.is_holistic:
        return HolisticAggregateOperator(node, context)
    return WindowAggregateOperator(node, context)
