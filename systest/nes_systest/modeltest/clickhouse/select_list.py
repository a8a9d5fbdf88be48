"""Derives the column names and types of a query's outermost SELECT from its tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise, takewhile

from nes_coordinator.project.text import SqlText, TokenKind, TokenTree, split_nodes
from nes_core.errors import Code, NesError

SET_OPERATORS = ("UNION", "EXCEPT", "INTERSECT")
_CLAUSES = {"FROM", "PREWHERE", "WHERE", "GROUP", "HAVING", "QUALIFY", "ORDER", "LIMIT", "SETTINGS", "WINDOW"}
_OPERATORS = {"AND", "OR", "NOT", "IS", "IN", "LIKE", "ILIKE", "BETWEEN", "DIV", "MOD", *"+-*/%<>=!|?"}
_BEFORE_OPERAND = _OPERATORS | {",", ".", "AS", "SELECT", "DISTINCT", "WHEN", "THEN", "ELSE"}
_RESERVED_WORDS = {"NULL", "TRUE", "FALSE", "END"}
_NUMBER = re.compile(r"-?[0-9.]+(e[-+]?[0-9]+)?", re.IGNORECASE)

Nodes = Sequence[TokenTree]
Scope = Mapping[str, "SqlText | Sequence[str]"]
"""Maps each relation name that a query may read to its query or its column names, in definition order."""


def get_output_names(sql: SqlText, scope: Scope) -> list[str]:
    """Returns the output column names of `sql`, using `scope` to expand `*`.

    For a set operation, the first operand determines the names.
    """
    scope = {**scope, **_get_local_ctes(sql)}
    first_branch, *other_branches = split_set_operands(sql.nodes)
    if first_branch[0].keyword == "(":
        return get_output_names(_get_bracket_content(sql, first_branch[0]), scope)
    items, clauses = _split_select_list(sql, first_branch)
    names = [name for item in items for name in _get_item_names(sql, item, clauses, scope)]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise sql.make_error(
            f'the column "{duplicates[0]}" is named twice', first_branch[0].start, Code.FieldAlreadyExists
        )
    for branch in other_branches:
        items = _split_select_list(sql, branch)[0] if branch[0].keyword != "(" else []
        if items and len(items) != len(names) and not any(map(_is_star, items)):
            message = f"this branch has {len(items)} column(s), and the first has {len(names)}"
            raise sql.make_error(message, branch[0].start)
    return names


def get_declared_types(sql: SqlText) -> dict[str, str]:
    """Returns a mapping from each output column name of `sql` to its declared type.

    Raises `NesError` unless each column has the form `expr::Type AS name` or `CAST(...) AS name`.
    """
    types: dict[str, str] = {}
    for item in _split_select_list(sql, sql.nodes)[0]:
        cast = _get_cast_type(sql, item[:-2]) if len(item) > 2 and item[-2].keyword == "AS" else None
        if not cast:
            message = 'write each column as "expr::Type AS name" or "CAST(expr AS Type) AS name", cast last'
            raise sql.make_error(message, item[0].start, Code.CannotInferSchema)
        if (name := item[-1].token.name) in types:
            raise sql.make_error(
                f'the column "{name}" is named twice', item[0].start, Code.FieldAlreadyExists
            )
        types[name] = sql.get_text(cast)
    return types


def split_set_operands(nodes: Nodes) -> list[list[TokenTree]]:
    """Splits `nodes` into the operands of UNION, EXCEPT and INTERSECT."""
    operands: list[list[TokenTree]] = [[]]
    for node in nodes:
        if (
            node.keyword in SET_OPERATORS
            and operands[-1]
            and operands[-1][-1].keyword not in ("*", ".", "AS")
        ):
            operands.append([])
        elif operands[-1] or node.keyword not in ("ALL", "DISTINCT"):
            operands[-1].append(node)
    return [branch for branch in operands if branch] or [list(nodes)]


def _split_select_list(sql: SqlText, nodes: Nodes) -> tuple[list[list[TokenTree]], Nodes]:
    """Returns the select items in `nodes`, and the nodes of the clauses after the select list.

    Raises a `NesError` located in `sql` if `nodes` has no SELECT or no select item.
    """
    keywords = [node.keyword for node in nodes] + ["", ""]
    if "SELECT" not in keywords:
        raise sql.make_error("expected a SELECT", nodes[0].start if nodes else 0)
    start = keywords.index("SELECT") + 1
    if keywords[start] in ("DISTINCT", "ALL"):
        start += 3 if keywords[start + 1] == "ON" else 1
    end = next((index for index in range(start, len(nodes)) if _is_clause_start(keywords, index)), len(nodes))
    if not (items := split_nodes(nodes[start:end], ",")):
        raise sql.make_error("this SELECT has no column", nodes[keywords.index("SELECT")].start)
    return items, nodes[end:]


def _is_clause_start(keywords: Sequence[str], index: int) -> bool:
    """Returns whether `keywords[index]` starts a clause, and is not a column with a name such as `limit`."""
    word, before = keywords[index], keywords[index - 1]
    if word not in _CLAUSES or keywords[index + 1] in ("::", ",", "AS"):
        return False
    return before not in _BEFORE_OPERAND or (word == "FROM" and before in ("*", ","))


def _is_star(item: Nodes) -> bool:
    keywords = [node.keyword for node in item]
    return keywords[0] == "*" or keywords[1:3] == [".", "*"]


def _is_name(node: TokenTree) -> bool:
    return node.token.kind is TokenKind.QUOTED_IDENTIFIER or (
        node.token.text.isidentifier() and node.keyword not in _RESERVED_WORDS
    )


def _get_item_names(sql: SqlText, item: Nodes, clauses: Nodes, scope: Scope) -> Sequence[str]:
    if _is_star(item):
        return _expand_star(sql, item, clauses, scope)
    *before, last = item
    is_column = all(_is_name(node) or node.keyword == "." for node in item)
    follows_operand = before and before[-1].keyword not in (*_OPERATORS, "::", "->", ":", ".")
    is_interval_unit = len(item) > 2 and item[-3].keyword == "INTERVAL"
    if (before and before[-1].keyword == "AS") or (
        _is_name(last) and (is_column or follows_operand) and not is_interval_unit
    ):
        return [last.token.name]
    raise sql.make_error('this column needs a name: add "AS name"', item[0].start, Code.CannotInferSchema)


def _expand_star(sql: SqlText, item: Nodes, clauses: Nodes, scope: Scope) -> Sequence[str]:
    tables = list(takewhile(lambda node: node.keyword not in _CLAUSES, clauses[1:]))
    modifiers = item[1:] if item[0].keyword == "*" else item[3:]
    if not tables or clauses[0].keyword != "FROM" or any(node.keyword in (",", "JOIN") for node in tables):
        raise _make_unknown_star_error(sql, item)
    relation = tables[0].token.name
    if relation in ("__ref", "__source") and tables[1:] and tables[1].children:
        relation = f"{relation}({tables[1].children[0].token.name})"
    if relation == "(":
        names: Sequence[str] = get_output_names(_get_bracket_content(sql, tables[0]), scope)
    elif (definition := scope.get(relation)) is None:
        raise _make_unknown_star_error(sql, item)
    elif isinstance(definition, SqlText):
        names = get_output_names(
            definition, {name: entry for name, entry in scope.items() if name != relation}
        )
    else:
        names = definition
    excluded_names = {
        node.token.name
        for word, operand in pairwise(entry for entry in modifiers if entry.keyword != "STRICT")
        if word.keyword == "EXCEPT"
        for node in operand.children or [operand]
    }
    return [name for name in names if name not in excluded_names]


def _make_unknown_star_error(sql: SqlText, item: Nodes) -> NesError:
    message = 'cannot infer the columns of this "*"; list them explicitly'
    return sql.make_error(message, item[0].start, Code.CannotInferSchema)


def _get_local_ctes(sql: SqlText) -> dict[str, SqlText]:
    if not sql.nodes:
        raise sql.make_error("expected a SELECT")
    clause = list(takewhile(lambda node: node.keyword != "SELECT", sql.nodes))
    return {
        entry[-3].token.name: _get_bracket_content(sql, entry[-1])
        for entry in split_nodes(clause[1:], ",")
        if len(entry) > 2 and [node.keyword for node in entry[-2:]] == ["AS", "("]
    }


def _get_bracket_content(sql: SqlText, bracket: TokenTree) -> SqlText:
    return sql.extract_range(bracket.start + 1, bracket.end - 1)


def _get_cast_type(sql: SqlText, expression: Nodes) -> Nodes | None:
    keywords = [node.keyword for node in expression]
    if keywords == ["("]:
        return _get_cast_type(sql, expression[0].children)
    if keywords == ["CAST", "("]:
        cast_arguments = split_nodes(expression[1].children, "AS")
        return cast_arguments[-1] if len(cast_arguments) > 1 else None
    if "::" not in keywords[1:-1]:
        return None
    type_index = len(keywords) - keywords[::-1].index("::")
    operand, cast = expression[: type_index - 1], expression[type_index:]
    return (
        cast
        if _is_operand(cast) and (_is_operand(operand) or _NUMBER.fullmatch(sql.get_text(operand)))
        else None
    )


def _is_operand(nodes: Nodes) -> bool:
    """Returns whether `nodes` form a single operand, so that a following `::` casts the whole expression."""
    case_depth = 0
    for index, node in enumerate(nodes):
        case_depth += (node.keyword == "CASE") - (node.keyword == "END" and case_depth > 0)
        is_name = node.token.kind is TokenKind.WORD and (
            len(nodes) == 1 or (nodes[index - 1].keyword == "." if index else nodes[1].keyword in ("(", "."))
        )
        if node.keyword in _OPERATORS and not case_depth and not is_name:
            return False
    return True
