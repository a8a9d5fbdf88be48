"""Converts sqlglot's queries to the nodes of `ast`. To support a clause, consume its argument here."""

from __future__ import annotations

from dataclasses import replace

from sqlglot import exp

from nes_coordinator.sql import ast
from nes_coordinator.sql.expression_builder import build_expression, build_star
from nes_coordinator.sql.sqlglot_nodes import (
    END_LOCATION_KEY,
    JOIN_HINT,
    RELATION_KEY,
    SPELLING_KEY,
    build_identifier,
    consume_arguments,
    get_location,
    make_node_error,
    make_unsupported_error,
)
from nes_core.errors import Code, NesError, SourceLocation
from nes_core.plan import JoinKind

_MAX_ROW_COUNT = (1 << 63) - 1
_QUERY_KEYS = ("with_", "limit")
"""The keys of the sqlglot arguments that `build_relation` consumes for every node."""


def build_relation(node: exp.Expr, *, is_table: bool = False) -> ast.Relation:
    """Converts the sqlglot query `node` to an `ast.Relation`.

    If `is_table` is true, `node` is an item of FROM, which may also have an alias and joins.
    """
    with_clause = node.args.get("with_")
    definitions = _build_definitions(with_clause) if with_clause else ()
    relation = _build_body(node, is_table)
    if limit := node.args.get("limit"):
        relation = _build_limit(limit, relation)
    return ast.With(get_location(with_clause), definitions, relation) if with_clause else relation


def _build_body(node: exp.Expr, is_table: bool) -> ast.Relation:
    if isinstance(node, exp.Select):
        return _build_select(node)
    if isinstance(node, exp.Union):
        return _build_union(node, is_table)
    if not isinstance(node, exp.Table | exp.Subquery | exp.Values):
        raise make_node_error(node)
    keys = ("expressions" if isinstance(node, exp.Values) else "this", *_QUERY_KEYS)
    content = consume_arguments(node, *keys, *(("alias", "joins") if is_table else ()))[0]
    if isinstance(node, exp.Values):
        relation: ast.Relation = ast.Values(get_location(node), tuple(map(_build_row, content)))
    elif isinstance(content, exp.Identifier):
        relation = ast.Table(get_location(node), build_identifier(content))
    else:
        relation = content.meta.get(RELATION_KEY) or _build_nested_relation(content, is_table)
    if alias := node.args.get("alias"):
        relation = _build_alias(alias, relation, relation.location)
    return _build_joins(relation, node.args.get("joins"))


def _build_nested_relation(node: exp.Expr, is_table: bool) -> ast.Relation:
    if isinstance(node, exp.Anonymous):
        hint = "use a WINDOW clause"
        raise make_unsupported_error(f"the table function {node.name.upper()}", hint, get_location(node))
    return build_relation(node, is_table=is_table)


def _build_row(row: exp.Expr) -> tuple[ast.Expression, ...]:
    return tuple(map(build_expression, *consume_arguments(row, "expressions")))


def _build_alias(alias: exp.Expr, relation: ast.Relation, location: SourceLocation) -> ast.Aliased:
    name, columns = consume_arguments(alias, "this", "columns")
    return ast.Aliased(
        location, relation, build_identifier(name), tuple(map(build_identifier, columns or ()))
    )


def _build_definitions(with_clause: exp.Expr) -> tuple[ast.Aliased, ...]:
    definitions = []
    for definition in consume_arguments(with_clause, "expressions")[0]:
        query, alias = consume_arguments(definition, "this", "alias")
        definitions.append(_build_alias(alias, build_relation(query), get_location(alias)))
    return tuple(definitions)


def _build_limit(limit: exp.Expr, relation: ast.Relation) -> ast.Relation:
    if not isinstance(limit, exp.Limit):
        raise make_node_error(limit)
    [count] = consume_arguments(limit, "expression")
    if limit.meta.get("top"):
        raise make_unsupported_error("TOP", "use LIMIT", get_location(limit))
    if isinstance(count, exp.Var):  # LIMIT ALL
        return relation
    digits = count.name if isinstance(count, exp.Literal) and not count.is_string else ""
    if not digits.isdigit() or len(digits) > len(str(_MAX_ROW_COUNT)) or int(digits) > _MAX_ROW_COUNT:
        message = f"LIMIT needs an integer from 0 to {_MAX_ROW_COUNT}"
        raise NesError(Code.InvalidQuerySyntax, message, get_location(count))
    return ast.Limit(get_location(count), relation, int(digits))


def _build_union(union: exp.Expr, is_table: bool) -> ast.Relation:
    """Flattens the left-deep sqlglot tree `union` into one `ast.Union`.

    The conversion is iterative, since a UNION may have thousands of branches. `is_table` is passed to
    `build_relation` for the first branch.
    """
    first, last, *_ = consume_arguments(union, "this", "expression", *_QUERY_KEYS)
    others = [last]
    while isinstance(first, exp.Union):
        first, other = consume_arguments(first, "this", "expression")
        others.append(other)
    branches = (build_relation(first, is_table=is_table), *map(build_relation, reversed(others)))
    return ast.Union(branches[0].location, branches)


def _build_select(select: exp.Expr) -> ast.Select:
    items, from_clause, joins, where, group, windows, having, *_ = consume_arguments(
        select, "expressions", "from_", "joins", "where", "group", "windows", "having", *_QUERY_KEYS
    )
    select_items = tuple(map(_build_select_item, items))
    source = None
    if from_clause:
        source = _build_joins(build_relation(*consume_arguments(from_clause, "this"), is_table=True), joins)
    elif joins:
        raise NesError(Code.InvalidQuerySyntax, "JOIN needs a FROM before it", get_location(joins[0]))
    predicate = _build_condition(where)
    keys, watermarks = _build_grouping(group) if group else ((), ())
    window = _build_window(windows)
    if window:
        window = replace(window, watermarks=window.watermarks + watermarks)
    elif group:
        message = "GROUP BY needs a window, such as WINDOW TUMBLING(ts, SIZE 1 MIN)"
        if isinstance(source, ast.JoinChain):
            message = "GROUP BY needs a window besides the join's: add WINDOW TUMBLING(start, SIZE ...)"
        raise NesError(Code.InvalidQuerySyntax, message, get_location(group))
    elif having:
        raise make_unsupported_error("HAVING without a WINDOW", "use WHERE", get_location(having))
    location = get_location(select)
    return ast.Select(location, select_items, source, predicate, keys, window, _build_condition(having))


def _build_select_item(node: exp.Expr) -> ast.SelectItem:
    if isinstance(node, exp.Alias):
        value, alias = consume_arguments(node, "this", "alias")
        return ast.SelectItem(build_expression(value), build_identifier(alias))
    return ast.SelectItem(build_star(node) or build_expression(node), None)


def _build_condition(clause: exp.Expr | None) -> ast.Expression | None:
    return build_expression(*consume_arguments(clause, "this")) if clause else None


def _build_grouping(group: exp.Expr) -> tuple[tuple[ast.Expression, ...], tuple[ast.Watermark, ...]]:
    keys, watermarks = consume_arguments(group, "expressions", "watermarks")
    if not keys:
        raise NesError(Code.InvalidQuerySyntax, "expected a key after GROUP BY", get_location(group))
    is_tuple = len(keys) == 1 and isinstance(keys[0], exp.Tuple) and keys[0].expressions
    return _build_row(keys[0]) if is_tuple else tuple(map(build_expression, keys)), watermarks or ()


def _build_window(windows: list[exp.Expr | ast.WindowClause] | None) -> ast.WindowClause | None:
    window = windows[0] if windows else None
    if isinstance(window, exp.Expr):
        raise make_unsupported_error("a named WINDOW", "use TUMBLING or SLIDING", get_location(window))
    return window


def _build_joins(first: ast.Relation, joins: list[exp.Expr] | None) -> ast.Relation:
    return ast.JoinChain(first.location, first, tuple(map(_build_join, joins))) if joins else first


def _build_join(join: exp.Expr) -> ast.JoinStep:
    location, first_word = get_location(join), join.meta[SPELLING_KEY]
    right, method, side, kind, predicate, windows = consume_arguments(
        join, "this", "method", "side", "kind", "on", "windows"
    )
    if first_word == ",":
        raise make_unsupported_error("a list of sources in FROM", JOIN_HINT, location)
    # sqlglot also gives the kind CROSS to a plain JOIN without a condition.
    if method or (kind not in (None, "INNER", "OUTER") and first_word != "JOIN"):
        raise make_unsupported_error(f"{method or kind} JOIN", JOIN_HINT, location)
    if kind == ("INNER" if side else "OUTER"):
        raise NesError(Code.InvalidQuerySyntax, "expected INNER, LEFT, RIGHT or FULL JOIN", location)
    right_relation = build_relation(right, is_table=True)
    if not predicate:
        raise NesError(Code.InvalidQuerySyntax, f"expected ON: {JOIN_HINT}", join.meta[END_LOCATION_KEY])
    condition, window = build_expression(predicate), _build_window(windows)
    if not window:
        message = "expected the join's window, such as WINDOW TUMBLING(left_ts, right_ts, SIZE 1 MIN)"
        raise NesError(Code.InvalidQuerySyntax, message, join.meta[END_LOCATION_KEY])
    return ast.JoinStep(location, JoinKind[side or "INNER"], right_relation, condition, window)
