"""Typing rules for functions that have a fixed signature and return NULL if any argument is NULL."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nes_coordinator.functions.literals import coerce_literal
from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Expr
from nes_core.types import DataType

TypingRule: TypeAlias = Callable[[str, Sequence[Expr], Settings], Expr]
"""A function from a SQL function's name, arguments and settings to the typed call.

It raises `NesError` for invalid arguments.
"""


@dataclass(frozen=True)
class Parameter:
    description: str
    accepts_type: Callable[[DataType], bool]
    literal_type: DataType
    """The type to which an untyped literal, such as NULL, is coerced if its own type is not accepted."""
    error_code: Code

    def check_argument(self, function: str, argument: Expr) -> Expr:
        if not self.accepts_type(argument.type):
            argument = coerce_literal(argument, self.literal_type)
        if not self.accepts_type(argument.type):
            hint = f"convert it with CAST(... AS {self.literal_type})"
            raise NesError(
                self.error_code, f"{function} needs {self.description}, not {argument.type}; {hint}"
            )
        return argument


NUMBER = Parameter(
    "a number", lambda data_type: data_type.is_numeric, DataType.FLOAT64, Code.CannotInferStamp
)
INTEGER = Parameter(
    "an integer", lambda data_type: data_type.is_integer, DataType.INT64, Code.CannotInferStamp
)
BOOLEAN = Parameter(
    "a BOOLEAN", lambda data_type: data_type is DataType.BOOLEAN, DataType.BOOLEAN, Code.CannotInferStamp
)
STRING = Parameter(
    "text", lambda data_type: data_type.is_string, DataType.VARSIZED, Code.DifferentFieldTypeExpected
)
TIME = Parameter(
    "milliseconds as UINT64",
    lambda data_type: data_type is DataType.UINT64,
    DataType.UINT64,
    Code.DifferentFieldTypeExpected,
)


def make_signature(*parameters: Parameter, returns: DataType | None = None, optional: int = 0) -> TypingRule:
    """Returns the typing rule for a function with `parameters`, the last `optional` of which may be omitted.

    The result type is `returns`, or the type of the first argument if `returns` is None.
    """

    def bind_arguments(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
        check_argument_count(name, args, len(parameters) - optional, len(parameters))
        checked_args = [
            parameter.check_argument(name, arg) for parameter, arg in zip(parameters, args, strict=False)
        ]
        return make_null_propagating_call(name, checked_args, returns or checked_args[0].type)

    return bind_arguments


def make_variadic_signature(parameter: Parameter, returns: DataType) -> TypingRule:
    """Returns the rule for a function of two or more arguments that all match `parameter`."""

    def bind_arguments(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
        check_argument_count(name, args, 2, math.inf)
        return make_null_propagating_call(
            name, [parameter.check_argument(name, arg) for arg in args], returns
        )

    return bind_arguments


def make_null_propagating_call(name: str, args: Sequence[Expr], result_type: DataType) -> Call:
    return Call(name, tuple(args), result_type, any(arg.nullable for arg in args))


def check_argument_count(name: str, args: Sequence[Expr], min_count: int, max_count: float) -> None:
    if not min_count <= len(args) <= max_count:
        expected_count = {min_count: f"{min_count}", math.inf: f"at least {min_count}"}.get(
            max_count, f"{min_count} or {max_count}"
        )
        noun = "argument" if expected_count.endswith("1") else "arguments"
        raise NesError(Code.CannotDeserialize, f"{name} takes {expected_count} {noun}, not {len(args)}")
