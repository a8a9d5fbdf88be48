"""Renders a plan as lines of text: indented, or drawn as a tree.

A node with several consumers is shown once, marked `[reuse_id: N]`. Its later uses are `REUSED(reuse_id: N)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from nes_core.errors import escape_unprintable
from nes_core.plan import Plan, count_consumers

LabelFormatter: TypeAlias = Callable[[Plan], str]

_SIBLING_GAP = 3


def render_indented(root: Plan, format_label: LabelFormatter) -> Iterator[str]:
    """Yields one line per operator of `root`, in pre-order and indented by depth."""
    return ("  " * depth + label for depth, label in _iter_labels(root, format_label))


def render_centered(root: Plan, format_label: LabelFormatter) -> list[str]:
    """Returns the lines of a tree diagram of `root`, with each operator centered above its inputs."""
    # The drawings that have no parent yet, by depth. Reverse pre-order visits inputs first, right to left.
    drawings: dict[int, list[_Drawing]] = {}
    for depth, label in reversed(list(_iter_labels(root, format_label))):
        input_drawings = drawings.pop(depth + 1, [])[::-1]
        drawings.setdefault(depth, []).append(_draw_operator(label, input_drawings))
    return drawings[0][0].lines


def _iter_labels(root: Plan, format_label: LabelFormatter) -> Iterator[tuple[int, str]]:
    """Yields the depth and the single-line label of each operator of `root`, in pre-order."""
    consumer_counts = count_consumers(root)
    reuse_ids: dict[Plan, int] = {}
    stack = [(root, 0)]
    while stack:
        node, depth = stack.pop()
        if node in reuse_ids:
            yield depth, f"REUSED(reuse_id: {reuse_ids[node]})"
            continue
        label = escape_unprintable(format_label(node))
        if consumer_counts[node] > 1:
            reuse_ids[node] = len(reuse_ids) + 1
            label += f" [reuse_id: {reuse_ids[node]}]"
        yield depth, label
        stack.extend((child, depth + 1) for child in reversed(node.inputs))


@dataclass(frozen=True)
class _Drawing:
    lines: list[str]
    root_column: int
    """The column of the center of the first line's label or connector."""

    @property
    def width(self) -> int:
        return max(map(len, self.lines))


def _draw_operator(label: str, input_drawings: list[_Drawing]) -> _Drawing:
    label_center = (len(label) - 1) // 2
    if not input_drawings:
        return _Drawing([label], label_center)
    inputs = _draw_siblings(input_drawings)
    root_column = max(label_center, inputs.root_column)
    input_lines = (" " * (root_column - inputs.root_column) + line for line in inputs.lines)
    return _Drawing([" " * (root_column - label_center) + label, *input_lines], root_column)


def _draw_siblings(drawings: list[_Drawing]) -> _Drawing:
    """Returns `drawings` side by side, below a connector line that joins their roots."""
    lines = [""] * max(len(drawing.lines) for drawing in drawings)
    child_columns = []
    offset = 0
    for drawing in drawings:
        for line_index, line in enumerate(drawing.lines):
            lines[line_index] = lines[line_index].ljust(offset) + line
        child_columns.append(offset + drawing.root_column)
        offset += drawing.width + _SIBLING_GAP
    parent_column = (child_columns[0] + child_columns[-1]) // 2
    return _Drawing([_draw_connector(child_columns, parent_column), *lines], parent_column)


def _draw_connector(child_columns: list[int], parent_column: int) -> str:
    first, last = child_columns[0], child_columns[-1]
    if first == last:
        return " " * first + "│"
    parent_junction = "┼" if parent_column in child_columns else "┴"
    junctions = dict.fromkeys(child_columns, "┬") | {first: "┌", last: "┐", parent_column: parent_junction}
    return " " * first + "".join(junctions.get(column, "─") for column in range(first, last + 1))
