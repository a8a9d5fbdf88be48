from __future__ import annotations

from dataclasses import replace

from nes_coordinator.optimizer.analysis import add_filter, can_fail, is_computable_from
from nes_core.config.settings import Settings
from nes_core.expressions import Expr, Literal, build_conjunction, split_conjuncts
from nes_core.plan import Join, Plan
from nes_core.types import DataType


def push_join_conditions(plan: Plan, settings: Settings) -> Plan:
    """Converts each ON conjunct in `plan` that references only one join input to a filter on that input.

    The preserved input of an outer join is not filtered, because its rows appear even if ON is false.
    """
    return plan.transform_up(_push_single_input_conditions)


def _push_single_input_conditions(node: Plan) -> Plan:
    if not isinstance(node, Join):
        return node
    left_conditions: list[Expr] = []
    right_conditions: list[Expr] = []
    join_conditions: list[Expr] = []
    for condition in split_conjuncts(node.predicate):
        if can_fail(condition) or isinstance(condition, Literal):
            join_conditions.append(condition)
        elif not node.kind.is_left_preserved and is_computable_from(condition, node.left.schema.names):
            left_conditions.append(condition)
        elif not node.kind.is_right_preserved and is_computable_from(condition, node.right.schema.names):
            right_conditions.append(condition)
        else:
            join_conditions.append(condition)
    return replace(
        node,
        left=add_filter(node.left, left_conditions),
        right=add_filter(node.right, right_conditions),
        predicate=build_conjunction(join_conditions) or Literal(True, DataType.BOOLEAN),
    )
