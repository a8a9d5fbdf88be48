"""The typing rules of literals, operators, functions and aggregates.

The binder adds source locations to the errors that these rules raise.
"""

from nes_coordinator.functions.aggregates import bind_aggregate, is_aggregate
from nes_coordinator.functions.coercion import cast_expression, unify_types
from nes_coordinator.functions.literals import (
    make_boolean_literal,
    make_null_literal,
    make_number_literal,
    make_string_literal,
    make_typed_literal,
)
from nes_coordinator.functions.scalars import bind_call

__all__ = [
    "bind_aggregate",
    "bind_call",
    "cast_expression",
    "is_aggregate",
    "make_boolean_literal",
    "make_null_literal",
    "make_number_literal",
    "make_string_literal",
    "make_typed_literal",
    "unify_types",
]
