"""Binds scalar expressions: resolves their columns and infers their types."""

from __future__ import annotations

from typing import TypeGuard, assert_never

from nes_coordinator import functions
from nes_coordinator.binder.context import BindContext
from nes_coordinator.binder.scope import Scope
from nes_coordinator.sql import ast
from nes_coordinator.sql.type_names import find_data_type
from nes_core.errors import Code, NesError
from nes_core.expressions import Expr, Literal
from nes_core.limits import MAX_EXPRESSION_HEIGHT
from nes_core.types import DataType


def is_aggregate(node: object) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and functions.is_aggregate(node.name)


class ExpressionBinder:
    """Binds expressions that are evaluated on one row of `scope`."""

    def __init__(self, scope: Scope, context: BindContext, clause_name: str | None = None) -> None:
        """Creates a binder for the clause `clause_name`, which appears in the error for an aggregate.

        `clause_name` is None if the clause would allow aggregates in a query with a window.
        """
        self._scope = scope
        self._context = context
        self._clause_name = clause_name

    def bind(self, node: ast.Expression) -> Expr:
        return self._context.count_terms(self._bind_operand(node, 0))

    def bind_condition(self, node: ast.Expression) -> Expr:
        predicate = self.bind(node)
        if isinstance(predicate, Literal) and predicate.value is None:
            return Literal(None, DataType.BOOLEAN, predicate.sql_text)
        if predicate.type is not DataType.BOOLEAN:
            message = f"a condition must be BOOLEAN, not {predicate.type}"
            raise NesError(Code.CannotInferSchema, message, node.location)
        return predicate

    def _bind_column(self, reference: ast.ColumnReference) -> Expr:
        return self._scope.resolve_column(reference.name, reference.qualifier).column

    def _bind_aggregate(self, call: ast.Call) -> Expr:
        if self._clause_name:
            hint = ": use HAVING" if self._clause_name == "WHERE" else ""
            message = f"the aggregate {call.name} is not allowed in {self._clause_name}{hint}"
        else:
            message = f"{call.name} needs a window, such as WINDOW TUMBLING(ts, SIZE 1 MIN)"
        raise NesError(Code.CannotInferSchema, message)

    def _bind_operand(self, node: ast.Expression, depth: int) -> Expr:
        """Binds `node` at nesting level `depth`. Errors without a location get `node.location`."""
        try:
            if depth > MAX_EXPRESSION_HEIGHT:
                message = f"the expression chains more operators than the limit of {MAX_EXPRESSION_HEIGHT}"
                raise NesError(Code.UnsupportedQuery, message)
            return self._bind_node(node, depth + 1)
        except NesError as error:
            if error.position:
                raise
            raise error.with_position(node.location) from None

    def _bind_node(self, node: ast.Expression, depth: int) -> Expr:
        match node:
            case ast.ColumnReference():
                return self._bind_column(node)
            case ast.Number():
                return functions.make_number_literal(node.text)
            case ast.Constant():
                return _bind_constant(node.value)
            case ast.Cast():
                operand = self._bind_operand(node.operand, depth)
                return functions.cast_expression(operand, node.data_type)
            case ast.Case():
                return self._bind_case(node, depth)
            case ast.Call():
                return self._bind_aggregate(node) if is_aggregate(node) else self._bind_call(node, depth)
            case ast.Star():
                raise NesError(Code.InvalidQuerySyntax, "* is allowed only in an aggregate, such as COUNT")
        assert_never(node)

    def _bind_call(self, call: ast.Call, depth: int) -> Expr:
        if call.is_distinct:
            message = f"DISTINCT is allowed only in an aggregate, such as COUNT, and not in {call.name}"
            raise NesError(Code.InvalidQuerySyntax, message)
        arguments = [self._bind_operand(argument, depth) for argument in call.arguments]
        data_type = find_data_type(call.name)
        if data_type is None:
            return self._apply_function(call.name, *arguments)
        if len(arguments) == 1 and isinstance(arguments[0], Literal):
            return functions.make_typed_literal(data_type, arguments[0])
        message = f"{call.name}(...) takes one literal; to convert a value, write CAST(x AS {call.name})"
        raise NesError(Code.InvalidQuerySyntax, message)

    def _bind_case(self, case: ast.Case, depth: int) -> Expr:
        subject = self._bind_operand(case.subject, depth) if case.subject else None
        arguments = []
        for when, then in case.branches:
            condition = self._bind_operand(when, depth)
            if subject:
                condition = self._apply_function("=", self._context.count_terms(subject), condition)
            arguments += [condition, self._bind_operand(then, depth)]
        return self._apply_function("CASE", *arguments, self._bind_operand(case.default, depth))

    def _apply_function(self, name: str, *arguments: Expr) -> Expr:
        with self._scope.add_inference_hint(*arguments):
            return functions.bind_call(name, arguments, self._context.settings)


def _bind_constant(value: str | bool | None) -> Literal:
    if isinstance(value, str):
        return functions.make_string_literal(value)
    return functions.make_null_literal() if value is None else functions.make_boolean_literal(value)
