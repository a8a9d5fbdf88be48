"""Formats the EXPLAIN label of a plan node. The labels of the TEXT format match NebulaStream's."""

from __future__ import annotations

from nes_core.plan import LabelStyle, Plan

_DEFAULT_STYLE = LabelStyle()


def format_label(node: Plan, style: LabelStyle = _DEFAULT_STYLE) -> str:
    """Returns the label of `node`, followed in a verbose `style` by its details and its output schema."""
    label = node.format_label(style)
    if not style.is_verbose:
        return label
    details = [*node.format_details(style), f"schema: {node.schema}"]
    return f"{label} [{'; '.join(details)}]"
