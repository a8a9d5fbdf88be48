"""Converts sqlglot's scalar expressions and types to the nodes of `ast`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from sqlglot import exp

from nes_coordinator.sql import ast
from nes_coordinator.sql.sqlglot_nodes import (
    LOCATION_KEY,
    SPELLING_KEY,
    TIME_HINT,
    build_identifier,
    consume_arguments,
    get_location,
    make_node_error,
    make_unsupported_error,
)
from nes_coordinator.sql.type_names import DATA_TYPES_BY_NAME, find_data_type
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.types import DataType

EXPECTED_TYPE = "a type such as INT64, FLOAT64, BOOLEAN or VARSIZED"

_BINARY_OPERATORS: dict[type[exp.Expr], str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "%",
    exp.EQ: "=",
    exp.NEQ: "!=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.NullSafeNEQ: "IS_DISTINCT_FROM",
}
_CALLS: dict[type[exp.Expr], tuple[str, tuple[str, ...]]] = {
    **{node_class: (name, ("this", "expression")) for node_class, name in _BINARY_OPERATORS.items()},
    exp.Neg: ("NEG", ("this",)),
    exp.Not: ("NOT", ("this",)),
    exp.Between: ("BETWEEN", ("this", "low", "high")),
}
"""Maps a sqlglot node class to its function name and the keys of its arguments, in order."""

_Factory: TypeAlias = Callable[[tuple[ast.Expression, ...]], ast.Expression]
_Decomposition: TypeAlias = tuple[_Factory, Sequence[exp.Expr]]
"""A factory that creates an `ast` node from converted operands, and the sqlglot operands to convert."""


def build_expression(root: exp.Expr) -> ast.Expression:
    """Converts the sqlglot expression `root` to an `ast.Expression`.

    The conversion is iterative, since only the binder limits the length of an operator chain.
    """
    factory, operands = _decompose_node(root)
    stack: list[tuple[_Factory, Sequence[exp.Expr], list[ast.Expression]]] = [(factory, operands, [])]
    while True:
        factory, operands, converted = stack[-1]
        if len(converted) < len(operands):
            stack.append((*_decompose_node(operands[len(converted)]), []))
            continue
        stack.pop()
        result = factory(tuple(converted))
        if not stack:
            return result
        stack[-1][2].append(result)


def build_star(node: exp.Expr) -> ast.Star | None:
    """Returns an `ast.Star` if `node` is `*` or `name.*`, or else None."""
    if isinstance(node, exp.Star):
        consume_arguments(node)
        return ast.Star(get_location(node), None)
    if isinstance(node, exp.Column) and isinstance(node.this, exp.Star):
        star, table = consume_arguments(node, "this", "table")
        consume_arguments(star)
        return ast.Star(get_location(node), build_identifier(table))
    return None


def build_data_type(node: exp.Expr) -> DataType:
    """Returns the `DataType` of the type `node` by its spelling, since sqlglot's type synonyms differ."""
    name, *parameters = re.split(" [(<]", node.meta[SPELLING_KEY])
    if data_type := find_data_type(name):
        if parameters:
            raise make_unsupported_error("a length or precision after a type", "", get_location(node))
        return data_type
    hint = f"expected {EXPECTED_TYPE}{format_suggestion(name, DATA_TYPES_BY_NAME)}"
    raise make_unsupported_error(f"the type {name}", hint, get_location(node), Code.InvalidQuerySyntax)


def _decompose_node(node: exp.Expr) -> _Decomposition:
    node = _skip_parentheses(node)
    match node:
        case exp.Column() | exp.Literal() | exp.Boolean() | exp.Null() | exp.Star():
            leaf = _build_leaf(node)
            return lambda _: leaf, ()
        case _ if type(node) in _CALLS:
            name, keys = _CALLS[type(node)]
            return _decompose_call(node, name, consume_arguments(node, *keys))
        case exp.Anonymous():
            return _decompose_function(node)
        case exp.And() | exp.Or():
            return _decompose_call(node, node.key.upper(), list(_flatten_chain(node, _skip_parentheses)))
        case exp.DPipe():
            return _decompose_call(node, "CONCAT", list(_flatten_chain(node, lambda operand: operand)))
        case exp.In():
            subject, values = consume_arguments(node, "this", "expressions")
            return _decompose_call(node, "IN", [subject, *values])
        case exp.NullSafeEQ():
            operands = consume_arguments(node, "this", "expression")
            return _decompose_call(node, "IS_DISTINCT_FROM", operands, is_negated=True)
        case exp.Is():
            subject, value = consume_arguments(node, "this", "expression")
            if isinstance(value, exp.Boolean):
                return _decompose_call(node, "IS_DISTINCT_FROM", [subject, value], is_negated=True)
            if isinstance(value, exp.Null | exp.Var):
                return _decompose_call(node, "ISNULL" if isinstance(value, exp.Null) else "ISNAN", [subject])
            raise make_node_error(value)
        case exp.Like() | exp.ILike() | exp.Escape():
            like, *escape = consume_arguments(node, "this", "expression") if node.key == "escape" else [node]
            if not isinstance(like, exp.Like | exp.ILike):
                raise make_node_error(like)
            subject, pattern, is_negated = consume_arguments(like, "this", "expression", "negate")
            return _decompose_call(node, like.key.upper(), [subject, pattern, *escape], is_negated=is_negated)
        case exp.Cast() if not isinstance(node, exp.TryCast):
            return _decompose_cast(node)
        case exp.Case():
            return _decompose_case(node)
    raise make_node_error(node)


def _skip_parentheses(node: exp.Expr) -> exp.Expr:
    while isinstance(node, exp.Paren):
        [node] = consume_arguments(node, "this")
    return node


def _flatten_chain(chain: exp.Expr, unwrap: Callable[[exp.Expr], exp.Expr]) -> Iterator[exp.Expr]:
    """Yields the operands of `chain`, a tree of one binary operator, applying `unwrap` to each node."""
    pending = [chain]
    while pending:
        if type(node := unwrap(pending.pop())) is type(chain):
            pending += consume_arguments(node, "expression", "this")
        else:
            yield node


def _build_leaf(node: exp.Expr) -> ast.Expression:
    location = get_location(node)
    match node:
        case exp.Column() if not isinstance(node.this, exp.Star):
            name, table = consume_arguments(node, "this", "table")
            return ast.ColumnReference(location, build_identifier(name), table and build_identifier(table))
        case exp.Literal():
            text, is_string = consume_arguments(node, "this", "is_string")
            return ast.Constant(location, text) if is_string else ast.Number(location, text)
        case exp.Boolean() | exp.Null():
            return ast.Constant(location, *consume_arguments(node, "this"))
        case exp.Star() if isinstance(node.parent, exp.Anonymous) and (star := build_star(node)):
            return star
    raise make_node_error(node.this if isinstance(node, exp.Column) else node)


def _decompose_call(
    node: exp.Expr, name: str, operands: Sequence[exp.Expr], *, is_negated: bool = False
) -> _Decomposition:
    def create_call(arguments: tuple[ast.Expression, ...]) -> ast.Expression:
        call = ast.Call(node.meta.get(LOCATION_KEY) or arguments[0].location, name, arguments)
        return ast.Call(call.location, "NOT", (call,)) if is_negated else call

    return create_call, operands


def _decompose_function(node: exp.Anonymous) -> _Decomposition:
    name, operands = consume_arguments(node, "this", "expressions")
    name = (name if isinstance(name, str) else build_identifier(name).text).upper()
    is_distinct = len(operands) == 1 and isinstance(operands[0], exp.Distinct)
    if is_distinct:
        [operands] = consume_arguments(operands[0], "expressions")
        if not operands:
            raise NesError(
                Code.InvalidQuerySyntax, "expected an expression after DISTINCT", get_location(node)
            )
    return partial(ast.Call, get_location(node), name, is_distinct=is_distinct), operands


def _decompose_cast(node: exp.Cast) -> _Decomposition:
    operand, type_node = consume_arguments(node, "this", "to")
    if SPELLING_KEY not in type_node.meta:
        raise make_unsupported_error(f"the {type_node.this.name} literal", TIME_HINT, get_location(node))
    data_type, location = build_data_type(type_node), node.meta.get(LOCATION_KEY)
    return lambda operands: ast.Cast(location or operands[0].location, operands[0], data_type), [operand]


def _decompose_case(node: exp.Case) -> _Decomposition:
    subject, branches, default = consume_arguments(node, "this", "ifs", "default")
    location = get_location(node)

    def create_case(operands: tuple[ast.Expression, ...]) -> ast.Expression:
        values = iter(operands)
        case_subject = next(values) if subject else None
        pairs = tuple((next(values), next(values)) for _ in branches)
        return ast.Case(location, case_subject, pairs, next(values, ast.Constant(location, None)))

    branch_operands = [each for branch in branches for each in consume_arguments(branch, "this", "true")]
    return create_case, [each for each in (subject, *branch_operands, default) if each]
