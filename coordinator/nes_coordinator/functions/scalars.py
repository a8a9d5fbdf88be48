"""The typing rule of every scalar function. `nes_worker.expressions.registry` has the implementations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nes_coordinator.functions import operators
from nes_coordinator.functions.aggregates import AGGREGATES
from nes_coordinator.functions.signatures import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    STRING,
    TIME,
    TypingRule,
    make_signature,
    make_variadic_signature,
)
from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.expressions import Expr
from nes_core.types import DataType

TYPING_RULES: dict[str, TypingRule] = {
    **dict.fromkeys(("+", "-", "*", "/", "%"), operators.bind_arithmetic),
    "NEG": operators.bind_negation,
    **dict.fromkeys(("=", "!=", "<", "<=", ">", ">=", "BETWEEN", "IN"), operators.bind_comparison),
    "IS_DISTINCT_FROM": operators.bind_is_distinct_from,
    "ISNULL": operators.bind_is_null,
    "ISNAN": make_signature(NUMBER, returns=DataType.BOOLEAN),
    "AND": make_variadic_signature(BOOLEAN, DataType.BOOLEAN),
    "OR": make_variadic_signature(BOOLEAN, DataType.BOOLEAN),
    "NOT": make_signature(replace(BOOLEAN, error_code=Code.CannotInferSchema)),
    "CASE": operators.bind_case,
    "COALESCE": operators.bind_coalesce,
    "NULLIF": operators.bind_null_if,
    "ABS": make_signature(NUMBER),
    "CEIL": make_signature(NUMBER),
    "FLOOR": make_signature(NUMBER),
    "ROUND": make_signature(NUMBER, INTEGER, optional=1),
    "SQRT": make_signature(NUMBER, returns=DataType.FLOAT64),
    "EXP": make_signature(NUMBER, returns=DataType.FLOAT64),
    "LN": make_signature(NUMBER, returns=DataType.FLOAT64),
    "LOG10": make_signature(NUMBER, returns=DataType.FLOAT64),
    "POW": make_signature(NUMBER, NUMBER, returns=DataType.FLOAT64),
    "CONCAT": make_variadic_signature(STRING, DataType.VARSIZED),
    "OCTET_LENGTH": make_signature(STRING, returns=DataType.UINT64),
    "CHAR_LENGTH": make_signature(STRING, returns=DataType.UINT64),
    "LOWER": make_signature(STRING),
    "UPPER": make_signature(STRING),
    **dict.fromkeys(
        ("TRIM", "LTRIM", "RTRIM"), make_signature(STRING, STRING, returns=DataType.VARSIZED, optional=1)
    ),
    "SUBSTRING": make_signature(STRING, INTEGER, INTEGER, returns=DataType.VARSIZED, optional=1),
    "LIKE": operators.bind_like,
    "ILIKE": operators.bind_like,
    "TO_BASE64": make_signature(STRING, returns=DataType.VARSIZED),
    "FROM_BASE64": make_signature(STRING, returns=DataType.VARSIZED),
    "CASTFROMUNIXTS": make_signature(TIME, returns=DataType.VARSIZED),
    "CASTTOUNIXTS": make_signature(STRING, returns=DataType.UINT64),
    **dict.fromkeys(("YEAR_OF", "MONTH_OF", "DAY_OF"), make_signature(TIME)),
}

ALIASES = {
    "ADD": "+",
    "SUB": "-",
    "MUL": "*",
    "MOD": "%",
    "CEILING": "CEIL",
    "POWER": "POW",
    "IFNULL": "COALESCE",
    "LENGTH": "CHAR_LENGTH",
    "CHARACTER_LENGTH": "CHAR_LENGTH",
    "SUBSTR": "SUBSTRING",
}


def bind_call(name: str, args: Sequence[Expr], settings: Settings) -> Expr:
    """Returns the typed call of the function or operator `name` on `args`."""
    function = ALIASES.get(name.upper(), name.upper())
    if function not in TYPING_RULES:
        hint = format_suggestion(name, [*TYPING_RULES, *ALIASES, *AGGREGATES])
        raise NesError(Code.InvalidQuerySyntax, f'unknown function "{name}"{hint}')
    return TYPING_RULES[function](function, args, settings)
