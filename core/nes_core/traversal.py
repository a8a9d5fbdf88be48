"""Depth-first traversal of trees and DAGs, for both plans and expressions.

The functions are iterative, because a plan may be deeper than the interpreter's recursion limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def iter_preorder(root: T, get_children: Callable[[T], Sequence[T]], *, distinct: bool) -> Iterator[T]:
    """Yields `root` and its descendants in pre-order, visiting `get_children(node)` from left to right.

    If `distinct` is true, a node with several parents is yielded once. Otherwise it is yielded, with its
    descendants, once per path from `root`.
    """
    stack = [root]
    visited_ids: set[int] = set()
    while stack:
        node = stack.pop()
        if distinct:
            if id(node) in visited_ids:
                continue
            visited_ids.add(id(node))
        yield node
        stack.extend(reversed(get_children(node)))


def iter_postorder(root: T, get_children: Callable[[T], Sequence[T]], *, distinct: bool) -> Iterator[T]:
    """Yields `root` and its descendants in post-order, visiting `get_children(node)` from left to right.

    If `distinct` is true, a node with several parents is yielded once, and otherwise once per path from
    `root`.
    """
    stack = [(root, False)]
    visited_ids: set[int] = set()
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif not distinct or id(node) not in visited_ids:
            visited_ids.add(id(node))
            if children := get_children(node):
                stack.append((node, True))
                for child in reversed(children):
                    stack.append((child, False))
            else:
                yield node
