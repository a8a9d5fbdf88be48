from __future__ import annotations

from collections.abc import Set

from nes_coordinator.optimizer.analysis import add_filter, can_fail, is_computable_from
from nes_core.config.settings import Settings
from nes_core.expressions import Expr, split_conjuncts
from nes_core.plan import Filter, Plan, Union


def push_filters(plan: Plan, settings: Settings) -> Plan:
    """Pushes each filter conjunct in `plan` towards the sources, to drop rows before an exchange.

    A conjunct passes a node only if it reads only that node's filterable columns. A limit, which counts rows,
    and a watermark assigner, which must receive all rows, have none. A conjunct that can fail moves only
    where it is evaluated on the same rows as before, and together with all conjuncts that may guard it.
    """
    return plan.transform_up(_push_filter)


def _push_filter(node: Plan) -> Plan:
    return _push_conditions(node.input, split_conjuncts(node.predicate)) if isinstance(node, Filter) else node


def _push_conditions(node: Plan, conditions: list[Expr]) -> Plan:
    """Returns `node` filtered by `conditions`, with each condition pushed down as far as possible."""
    if not conditions:
        return node
    if isinstance(node, Union):
        return node.with_inputs([_push_conditions(branch, conditions) for branch in node.branches])
    if isinstance(node, Filter):
        pushed, remaining = _partition_conditions(conditions, set(node.schema.names))
        merged = _push_conditions(node.input, split_conjuncts(node.predicate) + pushed) if pushed else node
        return add_filter(merged, remaining)
    inputs, remaining = [], conditions
    for input_index, child in enumerate(node.inputs):
        column_names = set(node.get_filterable_columns(input_index))
        if node.preserves_rows and all(is_computable_from(expr, column_names) for expr in remaining):
            pushed, remaining = remaining, []
        else:
            pushed, remaining = _partition_conditions(remaining, column_names)
        inputs.append(_push_conditions(child, list(map(node.rewrite_predicate, pushed))))
    return add_filter(node.with_inputs(inputs), remaining)


def _partition_conditions(conditions: list[Expr], column_names: Set[str]) -> tuple[list[Expr], list[Expr]]:
    """Splits `conditions` into a list that can be pushed down and a list of the remaining conditions.

    A condition can be pushed down if it cannot fail and references only `column_names`. If `column_names` is
    empty, not even a constant condition is pushed down.
    """
    pushed: list[Expr] = []
    remaining: list[Expr] = []
    for condition in conditions:
        can_push = column_names and is_computable_from(condition, column_names) and not can_fail(condition)
        (pushed if can_push else remaining).append(condition)
    return pushed, remaining
