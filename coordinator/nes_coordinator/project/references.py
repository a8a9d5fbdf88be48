"""Finds and replaces the table references `__ref("name")` and `__source("name")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nes_coordinator.project.text import SqlText, TokenKind, TokenTree, iter_levels

_REFERENCE_FUNCTIONS = ("__ref", "__source")
_REF_TYPES = ("reference", "mutable")


@dataclass(frozen=True)
class Reference:
    name: str
    is_source: bool
    ref_type: str | None
    start: int
    end: int
    following_nodes: Sequence[TokenTree]
    """Up to three token trees after the call, which include the table alias if there is one."""


def find_references(sql: SqlText) -> list[Reference]:
    """Returns the references in `sql`, in source order."""
    references = [
        _parse_reference(sql, name_node, argument_list, level[index + 2 : index + 5])
        for level in iter_levels(sql.nodes)
        for index, (name_node, argument_list) in enumerate(pairwise(level))
        if name_node.token.text in _REFERENCE_FUNCTIONS and argument_list.keyword == "("
    ]
    return sorted(references, key=lambda reference: reference.start)


def replace_references(sql: SqlText, get_relation_name: Callable[[Reference], str]) -> SqlText:
    return sql.apply_edits(
        (reference.start, reference.end, get_relation_name(reference)) for reference in find_references(sql)
    )


def _parse_reference(
    sql: SqlText, name_node: TokenTree, argument_list: TokenTree, following_nodes: Sequence[TokenTree]
) -> Reference:
    function_name, arguments = name_node.token.text, [node.token for node in argument_list.children]
    options = [token.name for token in arguments[1:]]
    has_ref_type = function_name == "__ref" and options in (
        [",", "ref_type", "=", allowed_type] for allowed_type in _REF_TYPES
    )
    if not arguments or arguments[0].kind is TokenKind.SYMBOL or (options and not has_ref_type):
        ref_type_hint = (
            ", optionally with ref_type='reference' or ref_type='mutable'" if function_name == "__ref" else ""
        )
        raise sql.make_error(f'expected {function_name}("name"){ref_type_hint}', name_node.start)
    ref_type = options[-1] if has_ref_type else None
    return Reference(
        arguments[0].name,
        function_name == "__source",
        ref_type,
        name_node.start,
        argument_list.end,
        following_nodes,
    )
