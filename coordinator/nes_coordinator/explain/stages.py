"""Builds the output of the EXPLAIN statement."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING

from nes_coordinator.explain.labels import format_label
from nes_coordinator.explain.trees import render_centered, render_indented
from nes_core.plan import LabelStyle, Plan
from nes_core.system.recursion import raised_recursion_limit

if TYPE_CHECKING:
    from nes_coordinator.planner import PlannedQuery

HEADINGS = {
    "LOGICAL": "== Initial Logical Plan ==",
    "OPTIMIZED": "== Optimized Global Plan ==",
    "DISTRIBUTED": "== Decomposed Plans ==",
}
_RENDERERS = {"TEXT": render_indented, "VERBOSE": render_indented, "VISUAL": render_centered}


@raised_recursion_limit
def explain_query(
    planned: PlannedQuery, stages: Collection[str] = tuple(HEADINGS), format: str = "VISUAL"
) -> str:
    """Returns the EXPLAIN text of `planned` in `format`, for each of `stages` in planning order."""
    stage_renderers = {
        "LOGICAL": partial(_render_plan, planned.logical, format, is_logical=True),
        "OPTIMIZED": partial(_render_plan, planned.optimized, format),
        "DISTRIBUTED": partial(_render_fragments, planned, format),
    }
    return "\n\n".join(
        "\n".join([heading, *stage_renderers[stage]()])
        for stage, heading in HEADINGS.items()
        if stage in stages
    )


def _render_fragments(planned: PlannedQuery, format: str) -> Iterable[str]:
    for host, roots in planned.fragments.items():
        yield f"-- {len(roots)} plan(s) on {host} --"
        for index, root in enumerate(roots):
            yield f"{index}:"
            yield from _render_plan(root, format)


def _render_plan(root: Plan, format: str, *, is_logical: bool = False) -> Iterable[str]:
    style = LabelStyle(is_logical, is_verbose=format == "VERBOSE")
    return _RENDERERS[format](root, partial(format_label, style=style))
