from __future__ import annotations

from nes_core.config.settings import Settings
from nes_core.expressions import Column
from nes_core.plan import Plan, Project


def remove_redundant_projections(plan: Plan, settings: Settings) -> Plan:
    """Removes projections in `plan` that at most reorder columns, since operators access columns by name."""
    return plan.transform_up(_remove_redundant_projection)


def _remove_redundant_projection(node: Plan) -> Plan:
    if (
        isinstance(node, Project)
        and len(node.items) == len(node.input.schema)
        and all(isinstance(item.expr, Column) and item.expr.name == item.name for item in node.items)
    ):
        return node.input
    return node
