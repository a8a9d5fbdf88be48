"""Reads sqlglot's nodes without ignoring any syntax: a node or argument that is not consumed is an error."""

from __future__ import annotations

from typing import Any

from sqlglot import exp

from nes_coordinator.sql.ast import Identifier
from nes_core.errors import Code, NesError, SourceLocation

# The keys under which the parser stores annotations in `Expr.meta`.
LOCATION_KEY = "location"
END_LOCATION_KEY = "end_location"
"""The `Expr.meta` key for the location of the token after a join."""
SPELLING_KEY = "spelling"
"""The `Expr.meta` key for the upper-case text of a type, or of the first word of a join.

The text is recorded because sqlglot maps synonyms to one node.
"""
RELATION_KEY = "relation"
"""The `Expr.meta` key for the `ast.Relation` of a placeholder node, for syntax that sqlglot lacks."""

JOIN_HINT = "write JOIN ... ON ... WINDOW ..."
_SORT_HINT = "a stream has no end at which to sort it"
TIME_HINT = "times are milliseconds; see CASTTOUNIXTS"
_SUBQUERY = ("a subquery in an expression", "join the two streams instead")

_UNSUPPORTED_FEATURES: dict[str, tuple[str, str]] = {
    "order": ("ORDER BY", _SORT_HINT),
    "sort": ("SORT BY", _SORT_HINT),
    "offset": ("OFFSET", ""),
    "fetch": ("FETCH", "use LIMIT"),
    "qualify": ("QUALIFY", ""),
    "except": ("EXCEPT", ""),
    "intersect": ("INTERSECT", ""),
    "select.distinct": ("SELECT DISTINCT", "GROUP BY the columns in a WINDOW"),
    "union.distinct": ("UNION DISTINCT", "UNION keeps duplicates"),
    "with.recursive": ("WITH RECURSIVE", ""),
    "join.using": ("USING", JOIN_HINT),
    "group.all": ("GROUP BY ALL or DISTINCT", "list the keys"),
    "rollup": ("GROUP BY ROLLUP", "list the keys"),
    "cube": ("GROUP BY CUBE", "list the keys"),
    "groupingsets": ("GROUP BY GROUPING SETS", "list the keys"),
    "star.except_": ("* EXCLUDE", "list the columns"),
    "star.replace": ("* REPLACE", "list the columns"),
    "star.rename": ("* RENAME", "list the columns"),
    "pivot": ("PIVOT or UNPIVOT", ""),
    "tablesample": ("TABLESAMPLE", ""),
    "matchrecognize": ("MATCH_RECOGNIZE", ""),
    "lateral": ("LATERAL", ""),
    "unnest": ("UNNEST", ""),
    "collate": ("COLLATE", ""),
    "window": ("OVER", "use a WINDOW clause"),
    "withingroup": ("WITHIN GROUP", "use a WINDOW clause"),
    "filter": ("FILTER", "use CASE in the argument"),
    "trycast": ("TRY_CAST", ""),
    "interval": ("the INTERVAL literal", TIME_HINT),
    "attimezone": ("AT TIME ZONE", "all times are UTC"),
    "regexplike": ("RLIKE or REGEXP", "use LIKE"),
    "glob": ("GLOB", "use LIKE"),
    "similarto": ("SIMILAR TO", "use LIKE"),
}
"""The name and hint of each feature that raises `UnsupportedQuery`, by `Expr.key` or "key.argument"."""

_INVALID_SYNTAX: dict[str, tuple[str, str]] = {
    **dict.fromkeys(("select", "subquery", "union", "in.query"), _SUBQUERY),
    "intdiv": ("the operator DIV", ""),
    "bitwiseand": ("the operator &", ""),
    "bitwiseor": ("the operator |", ""),
    "bitwisexor": ("the operator ^", ""),
    "bitwisenot": ("the operator ~", ""),
    "bitwiseleftshift": ("the operator <<", ""),
    "bitwiserightshift": ("the operator >>", ""),
    "jsonextract": ("the operator ->", ""),
    "bracket": ("the operator [", ""),
    "concat": ("a sequence of string literals", "join them with ||"),
    "tuple": ("a list in parentheses", ""),
    "star": ("* inside an expression", ""),
    "alias": ("an alias inside an expression", ""),
    "column.db": ("a name with two qualifiers", ""),
}
"""The name and hint of each construct that raises `InvalidQuerySyntax`, by `Expr.key` or "key.argument".

A construct in neither this table nor `_UNSUPPORTED_FEATURES` raises the same error with sqlglot's name.
"""

_EXPLICIT_FALSE_ARGUMENTS = frozenset({"all", "indexed", "materialized", "symmetric"})
"""The argument keys for which False denotes explicit syntax, such as NOT MATERIALIZED, not absence."""


def consume_arguments(node: exp.Expr, *keys: str) -> list[Any]:
    """Returns the arguments `keys` of `node`, and raises if `node` has any other argument."""
    for key, value in node.args.items():
        if key not in keys and (value or (value is False and key in _EXPLICIT_FALSE_ARGUMENTS)):
            child = value[0] if isinstance(value, list) else value
            name = f"{key.rstrip('_').replace('_', ' ')} in {node.key}"
            if isinstance(child, exp.Expr):
                location = get_location(child) or get_location(node)
                feature_keys = [f"{node.key}.{key}", *{child.key} & _UNSUPPORTED_FEATURES.keys()]
                raise _make_rejected_syntax_error(feature_keys, name, location)
            raise _make_rejected_syntax_error([f"{node.key}.{key}"], name, get_location(node))
    return [node.args.get(key) for key in keys]


def make_node_error(node: exp.Expr) -> NesError:
    """Returns the error for `node`, which is unsupported or invalid at its position in the tree."""
    return _make_rejected_syntax_error([node.key], node.key, get_location(node))


def make_feature_error(key: str, location: SourceLocation) -> NesError:
    """Returns the error for the unsupported feature `key`, such as "order"."""
    return make_unsupported_error(*_UNSUPPORTED_FEATURES[key], location)


def make_unsupported_error(
    name: str, hint: str, location: SourceLocation | None, code: Code = Code.UnsupportedQuery
) -> NesError:
    return NesError(code, f"{name} is not supported" + (f": {hint}" if hint else ""), location)


def _make_rejected_syntax_error(
    feature_keys: list[str], default_name: str, location: SourceLocation | None
) -> NesError:
    for key in feature_keys:
        if key in _UNSUPPORTED_FEATURES:
            return make_unsupported_error(*_UNSUPPORTED_FEATURES[key], location)
    name, hint = _INVALID_SYNTAX.get(feature_keys[0], (f"the syntax {default_name.upper()}", ""))
    return make_unsupported_error(name, hint, location, Code.InvalidQuerySyntax)


def get_location(node: exp.Expr) -> SourceLocation:
    """Returns the recorded location of `node`, or else of its first operand or its nearest ancestor."""
    operand: Any = node
    while isinstance(operand, exp.Expr) and LOCATION_KEY not in operand.meta:
        operand = operand.this
    while not (isinstance(operand, exp.Expr) and LOCATION_KEY in operand.meta):
        assert node.parent, "the parser gives a location to the root of every tree"
        operand = node = node.parent
    location: SourceLocation = operand.meta[LOCATION_KEY]
    return location


def build_identifier(node: exp.Expr) -> Identifier:
    if not isinstance(node, exp.Identifier):
        raise NesError(Code.InvalidQuerySyntax, "expected a name", get_location(node))
    text, is_quoted = consume_arguments(node, "this", "quoted")
    if not (is_quoted or text.isidentifier()):
        raise NesError(Code.InvalidQuerySyntax, "expected a name", get_location(node))
    return make_identifier(text, bool(is_quoted), get_location(node))


def make_identifier(text: str, is_quoted: bool, location: SourceLocation) -> Identifier:
    if not text or "." in text:
        hint = "; a file's path takes single quotes" if text else ""
        raise NesError(
            Code.InvalidIdentifier, f"a quoted name cannot be empty or contain a dot{hint}", location
        )
    return Identifier(text if is_quoted else text.upper(), is_quoted, location, text)
