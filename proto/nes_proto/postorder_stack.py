"""The stack on which the decoder rebuilds a plan or an expression from its nodes in post-order."""

from __future__ import annotations

from typing import Generic, TypeVar

from nes_core.limits import MAX_PLAN_DEPTH
from nes_core.plan.validation import make_malformed_plan_error

T = TypeVar("T")


class PostorderStack(Generic[T]):
    """A stack of the decoded nodes that have no parent yet. Rejects a height above `MAX_PLAN_DEPTH`."""

    def __init__(self, subject: str) -> None:
        """Creates an empty stack. `subject` names the decoded value in errors, such as "an expression"."""
        self._subject = subject
        self._nodes: list[T] = []
        self._heights: dict[int, int] = {}
        self._max_child_height = 0

    def pop(self, child_count: int) -> tuple[T, ...]:
        """Removes and returns the `child_count` children of the node that is pushed next."""
        first_index = len(self._nodes) - child_count
        if first_index < 0:
            raise make_malformed_plan_error(
                f"a node of {self._subject} lacks inputs: it needs {child_count}, and has {len(self._nodes)}"
            )
        children = tuple(self._nodes[first_index:])
        del self._nodes[first_index:]
        self._max_child_height = max((self._heights[id(child)] for child in children), default=0)
        return children

    def push(self, node: T) -> None:
        """Pushes the new `node`, whose children are the result of the preceding `pop`, if any."""
        if self._max_child_height >= MAX_PLAN_DEPTH:
            raise make_malformed_plan_error(f"{self._subject} is nested more than {MAX_PLAN_DEPTH} deep")
        self._nodes.append(node)
        self._heights[id(node)] = self._max_child_height + 1
        self._max_child_height = 0

    def push_shared_node(self, node: T) -> None:
        """Pushes the previously pushed `node` for an additional parent."""
        self._nodes.append(node)

    def get_root(self) -> T:
        if len(self._nodes) != 1:
            raise make_malformed_plan_error(f"{self._subject} has {len(self._nodes)} roots; expected 1")
        return self._nodes[0]
