"""Expression predicates and plan constructors that several optimizer rules share."""

from __future__ import annotations

from collections.abc import Iterable

from nes_core.expressions import Call, Expr, build_conjunction, collect_column_names, iter_subexpressions
from nes_core.plan import Filter, Plan, Union

# An unlisted function is assumed to be able to fail, so a new function is safe without an entry.
_INFALLIBLE_FUNCTIONS = {
    *("=", "!=", "<", "<=", ">", ">=", "BETWEEN", "IN", "IS_DISTINCT_FROM", "ISNULL", "ISNAN"),
    *("AND", "OR", "NOT", "CASE", "COALESCE", "NULLIF"),
    *("CEIL", "FLOOR", "SQRT", "EXP", "OCTET_LENGTH", "CHAR_LENGTH"),
}
_INFALLIBLE_FLOAT_FUNCTIONS = {"+", "-", "*", "NEG", "ABS"}


def can_fail(expr: Expr) -> bool:
    """Returns whether evaluating `expr` may raise a runtime error, such as division by zero."""
    return not all(
        node.function in _INFALLIBLE_FUNCTIONS
        or (node.function in _INFALLIBLE_FLOAT_FUNCTIONS and node.type.is_float)
        for node in iter_subexpressions(expr)
        if isinstance(node, Call)
    )


def is_computable_from(expr: Expr, column_names: Iterable[str]) -> bool:
    return collect_column_names(expr).issubset(column_names)


def add_filter(plan: Plan, conditions: Iterable[Expr]) -> Plan:
    """Returns `plan` below a filter on the conjunction of `conditions`, or `plan` if there are none."""
    predicate = build_conjunction(conditions)
    return plan if predicate is None else Filter(plan, predicate)


def split_union_branches(plan: Plan) -> list[Plan]:
    """Returns plans whose union equals `plan`, by copying row-wise nodes above a union onto each branch."""
    if isinstance(plan, Union):
        return [branch for child in plan.branches for branch in split_union_branches(child)]
    if plan.is_row_wise:
        return [plan.with_inputs([branch]) for branch in split_union_branches(plan.inputs[0])]
    return [plan]


def build_union(plans: Iterable[Plan]) -> Plan:
    """Returns the union of `plans`, or the plan itself if there is only one."""
    first, *others = plans
    return Union((first, *others)) if others else first
