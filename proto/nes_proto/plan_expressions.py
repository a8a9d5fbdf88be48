"""Converts expressions to and from the flat `Expression` message of plan.proto."""

from __future__ import annotations

from typing import Any, assert_never

from nes_core.expressions import Call, Column, Expr, Literal, get_arguments
from nes_core.plan.validation import make_malformed_plan_error, validate_literal
from nes_core.traversal import iter_postorder
from nes_core.types import DataType
from nes_proto import plan_pb2 as pb
from nes_proto.enums import make_enum_decoder
from nes_proto.postorder_stack import PostorderStack

_decode_type = make_enum_decoder(DataType, pb.Type.DESCRIPTOR)


def encode_expression(root: Expr) -> pb.Expression:
    terms: list[Any] = list(map(_encode_term, iter_postorder(root, get_arguments, distinct=False)))
    return pb.Expression(terms=terms)


def decode_expression(message: pb.Expression) -> Expr:
    stack = PostorderStack[Expr]("an expression")
    for term in message.terms:
        match term.WhichOneof("kind"):
            case "column":
                stack.push(Column(term.column.name, _decode_type(term.column.type), term.column.nullable))
            case "literal":
                stack.push(decode_literal(term.literal))
            case "call":
                call = term.call
                stack.push(Call(call.function, stack.pop(call.arity), _decode_type(call.type), call.nullable))
            case _:
                raise make_malformed_plan_error("an expression has a term of an unknown kind")
    return stack.get_root()


def encode_literal(literal: Literal) -> pb.Literal:
    message = pb.Literal(type=pb.Type.Value(literal.type.name))
    match literal.value:
        case None:
            pass
        case bytes(value):
            message.text = value
        case int(value) | float(value) if literal.type.is_float:
            message.floating = value
        case int(value) if literal.type.is_signed:
            message.signed = int(value)
        case int(value) if literal.type.is_unsigned:
            message.unsigned = int(value)
        case bool(value):
            message.boolean = value
        case value:
            raise TypeError(f"the literal {value!r} is not of the type {literal.type}")
    return message


def decode_literal(message: pb.Literal) -> Literal:
    value_field = message.WhichOneof("value")
    literal = Literal(getattr(message, value_field) if value_field else None, _decode_type(message.type))
    validate_literal(literal)
    return literal


def _encode_term(expr: Expr) -> dict[str, Any]:
    match expr:
        case Column():
            return {"column": {"name": expr.name, "type": expr.type.name, "nullable": expr.nullable}}
        case Literal():
            return {"literal": encode_literal(expr)}
        case Call(function, args):
            call = {
                "function": function,
                "arity": len(args),
                "type": expr.type.name,
                "nullable": expr.nullable,
            }
            return {"call": call}
        case _:
            assert_never(expr)
