from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from nes_coordinator.optimizer.analysis import can_fail, is_computable_from
from nes_core.config.settings import JoinStrategy, Settings
from nes_core.expressions import Call, Expr, collect_column_names, split_conjuncts
from nes_core.limits import MAX_KEYS
from nes_core.plan import Join, Plan


def choose_join_keys(plan: Plan, settings: Settings) -> Plan:
    """Sets the hash keys of each join in `plan` whose predicate requires an equality between its inputs.

    Returns `plan` unchanged if `settings.join_strategy` is NESTED_LOOP_JOIN.
    """
    if settings.join_strategy is JoinStrategy.NESTED_LOOP_JOIN:
        return plan
    return plan.transform_up(_set_join_keys)


def _set_join_keys(node: Plan) -> Plan:
    return (
        replace(node, keys=tuple(islice(_iter_join_keys(node), MAX_KEYS))) if isinstance(node, Join) else node
    )


def _iter_join_keys(join: Join) -> Iterator[tuple[Expr, Expr]]:
    for index, condition in enumerate(split_conjuncts(join.predicate)):
        # Keys are computed for all rows, so a condition that an earlier one may guard cannot be a key.
        if isinstance(condition, Call) and condition.function == "=" and not (index and can_fail(condition)):
            first, second = condition.args
            for left, right in ((first, second), (second, first)):
                if _is_valid_join_key(left, join.left) and _is_valid_join_key(right, join.right):
                    yield left, right


def _is_valid_join_key(expr: Expr, join_input: Plan) -> bool:
    """Returns whether `expr` references at least one column, and only columns of `join_input`."""
    return bool(collect_column_names(expr)) and is_computable_from(expr, join_input.schema.names)
