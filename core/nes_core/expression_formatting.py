"""Formats expressions as text, for EXPLAIN and for the names of unaliased columns."""

from __future__ import annotations

from typing import assert_never

from nes_core.expressions import Call, Column, Expr, Literal

_INFIX_OPERATORS = {
    **{symbol: symbol for symbol in ("+", "-", "*", "/", "%", "=", "<", "<=", ">", ">=", "AND", "OR")},
    "IS_DISTINCT_FROM": "IS DISTINCT FROM",
}
_OPERATORS = {*_INFIX_OPERATORS, "NEG", "BETWEEN", "IN"}


def format_expression(expr: Expr, *, parentheses: bool = False) -> str:
    """Returns `expr` in NebulaStream's notation. Operands are parenthesized only if `parentheses` is true."""
    match expr:
        case Column(name):
            return name
        case Literal():
            return expr.sql_text or _format_literal_value(expr)
        case Call():
            return _format_call(expr, parentheses)
        case _:
            assert_never(expr)


def _format_literal_value(literal: Literal) -> str:
    match literal.value:
        case None:
            return "NULL"
        case bool(value):
            return str(value).upper()
        case bytes(value):
            return f"'{value.decode(errors='backslashreplace')}'"
        case int() | float():
            return str(literal.value)
        case _:
            assert_never(literal.value)


def _format_call(call: Call, parentheses: bool) -> str:
    args = [format_expression(arg, parentheses=parentheses) for arg in call.args]
    operands = [
        f"({arg_text})" if parentheses and isinstance(arg, Call) and arg.function in _OPERATORS else arg_text
        for arg, arg_text in zip(call.args, args, strict=True)
    ]
    match call.function:
        case operator if operator in _INFIX_OPERATORS:
            return f" {_INFIX_OPERATORS[operator]} ".join(operands)
        case "!=":
            return f"NOT({' = '.join(operands)})"
        case "NEG":
            return f"-{operands[0]}"
        case "BETWEEN":
            return f"{operands[0]} BETWEEN {operands[1]} AND {operands[2]}"
        case "IN":
            return f"{operands[0]} IN ({', '.join(args[1:])})"
        case "CAST":
            return f"CAST({args[0]} AS {call.type})"
        case "CASE":
            branches = (
                f"WHEN {condition} THEN {result}"
                for condition, result in zip(args[:-1:2], args[1::2], strict=True)
            )
            return f"CASE {' '.join(branches)} ELSE {args[-1]} END"
        case function_name:
            return f"{function_name}({', '.join(args)})"
