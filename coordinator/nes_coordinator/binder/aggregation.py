"""Binds a windowed aggregation.

The select list and HAVING are bound over the input row, with a placeholder column for each aggregate and
window bound. Then each placeholder, and each subexpression that equals a key, is replaced by an output column
of the aggregation. An input column that remains is neither grouped nor aggregated, which is an error.
"""

from __future__ import annotations

from dataclasses import replace

from nes_coordinator import functions
from nes_coordinator.binder.context import BindContext, make_limit_error, make_numbered_name
from nes_coordinator.binder.event_time import assign_ingestion_time, assign_watermarks, bind_time, bind_window
from nes_coordinator.binder.expressions import ExpressionBinder
from nes_coordinator.binder.scope import BoundRelation, Scope, ScopeColumn, append_columns
from nes_coordinator.sql import ast
from nes_core.errors import Code, NesError, locate_errors
from nes_core.expression_formatting import format_expression
from nes_core.expressions import Call, Column, Expr, collect_column_names
from nes_core.limits import MAX_KEYS
from nes_core.plan import WINDOW_END, WINDOW_START, Aggregate, AggregateCall, Plan
from nes_core.types import Field

_WINDOW_BOUNDS = {field.name: field for field in (WINDOW_START, WINDOW_END)}


class AggregationBinder(ExpressionBinder):
    """Binds expressions over the output of a window, and collects the aggregate calls in them."""

    def __init__(
        self, source: BoundRelation, select: ast.Select, clause: ast.WindowClause, context: BindContext
    ) -> None:
        super().__init__(source.scope, context)
        self._input_plan = source.plan
        self._window_clause = clause
        self._computed_columns: dict[Expr, str] = {}
        """Maps each expression that a projection below the window computes to its column name."""
        self._key_columns: dict[Expr, Column] = {}
        self._calls: dict[tuple[str, Expr | None, bool], AggregateCall] = {}
        self._outputs_by_placeholder: dict[Expr, Expr] = {}
        self._input_names = {*source.plan.schema.names, *_WINDOW_BOUNDS}
        self._result_names: set[str] = set()
        self._argument_names: dict[Expr, str] = {}
        self._select_items: dict[str, Expr] = {}
        for key in select.keys:
            with locate_errors(key.location):
                self._add_key(self._resolve_key(key, select.items))

    def bind(self, node: ast.Expression) -> Expr:
        with locate_errors(node.location):
            return self._context.count_terms(self._substitute_output_columns(self._bind_operand(node, 0)))

    def make_star_scope(self) -> Scope:
        """Returns the columns to which `*` expands: the window bounds and the keys."""
        columns = [ScopeColumn(name, Column.from_field(field)) for name, field in _WINDOW_BOUNDS.items()]
        for key, output in self._key_columns.items():
            column = self._find_scope_column(key) or ScopeColumn(format_expression(key), output)
            columns.append(replace(column, column=output))
        return Scope(columns)

    def get_key_inputs(self) -> list[ScopeColumn]:
        """Returns the input columns that the keys read."""
        names = collect_column_names(*self._key_columns)
        return [each for each in self._scope if each.column.name in names]

    def expose_select_items(self, items: dict[str, Expr]) -> None:
        """Makes the names in `items` visible to HAVING, shadowing input columns outside aggregates."""
        self._select_items = {name: self._add_placeholder(expr) for name, expr in items.items()}

    def build_plan(self) -> Aggregate:
        """Returns the `Aggregate` node. All expressions over its output must already be bound."""
        clause = self._window_clause
        if len(clause.times) > 1:
            message = "this window takes one time column; only that of a join, right after ON, takes two"
            raise NesError(Code.InvalidQuerySyntax, message, clause.location)
        times = [bind_time(node, self._scope, self._context) for node in clause.times]
        window = bind_window(clause, times, [self._scope], self._context)
        time_column = self._ensure_input_column(times[0], "NES.TIME").name if times else None
        input_plan: Plan = append_columns(self._input_plan, self._computed_columns)
        if time_column is None:
            input_plan = assigner = assign_ingestion_time(input_plan, window)
            time_column = assigner.time_column
        else:
            input_plan = assign_watermarks(input_plan, time_column, window)
        keys = tuple(column.name for column in self._key_columns.values())
        return Aggregate(input_plan, window, time_column, keys, tuple(self._calls.values()))

    def _resolve_key(self, node: ast.Expression, items: tuple[ast.SelectItem, ...]) -> ast.Expression:
        """Returns the select item that `node` refers to by ordinal or alias, or else `node`."""
        if isinstance(node, ast.Number):
            by_ordinal = {str(ordinal): item.expr for ordinal, item in enumerate(items, 1)}
            if node.text not in by_ordinal or any(isinstance(item.expr, ast.Star) for item in items):
                message = f"GROUP BY {node.text} names no item of the select list"
                raise NesError(Code.CannotInferSchema, message)
            return by_ordinal[node.text]
        if name := self._get_unresolved_name(node):
            matches = (
                item.expr for item in items if item.alias and name.resolve_candidates([item.alias.text])
            )
            return next(matches, node)
        return node

    def _get_unresolved_name(self, node: ast.Expression) -> ast.Identifier | None:
        """Returns the name of `node` if it is an unqualified reference to an unknown column, else None."""
        if isinstance(node, ast.ColumnReference) and not (
            node.qualifier or self._scope.find_columns(node.name)
        ):
            return node.name
        return None

    def _add_key(self, node: ast.Expression) -> None:
        if (name := self._get_unresolved_name(node)) and name.text in _WINDOW_BOUNDS:
            return  # Rows are always grouped by their window.
        key = ExpressionBinder(self._scope, self._context, "GROUP BY").bind(node)
        if key in self._key_columns or not collect_column_names(key):
            return
        if isinstance(key, Column) and key.name in _WINDOW_BOUNDS:
            self._add_computed_column(key, "NES.KEY")
        self._key_columns[key] = self._ensure_input_column(key, "NES.KEY")
        if len(self._key_columns) > MAX_KEYS:
            raise make_limit_error("keys in one GROUP BY", MAX_KEYS)

    def _ensure_input_column(self, expr: Expr, base_name: str) -> Column:
        """Returns the input column for `expr`, adding one named after `base_name` if necessary."""
        if expr not in self._computed_columns:
            if isinstance(expr, Column):
                return expr
            self._add_computed_column(expr, base_name)
        return Column(self._computed_columns[expr], expr.type, expr.nullable)

    def _add_computed_column(self, expr: Expr, base_name: str) -> None:
        name = self._computed_columns[expr] = make_numbered_name(base_name, self._input_names)
        self._input_names.add(name)

    def _find_scope_column(self, expr: Expr) -> ScopeColumn | None:
        return next((each for each in self._scope if each.column == expr), None)

    def _add_placeholder(self, output: Expr) -> Column:
        placeholder = Column(f"NES.OUTPUT.{len(self._outputs_by_placeholder)}", output.type, output.nullable)
        self._outputs_by_placeholder[placeholder] = output
        return placeholder

    def _bind_column(self, reference: ast.ColumnReference) -> Expr:
        name = reference.name
        if not reference.qualifier and (candidates := name.resolve_candidates(self._select_items)):
            return self._select_items[candidates[0]]
        if not reference.qualifier and name.text in _WINDOW_BOUNDS:
            return self._add_placeholder(Column.from_field(_WINDOW_BOUNDS[name.text]))
        return super()._bind_column(reference)

    def _bind_aggregate(self, call: ast.Call) -> Expr:
        if len(call.arguments) != 1:
            raise NesError(Code.CannotDeserialize, f"{call.name} takes 1 argument, not {len(call.arguments)}")
        [argument] = call.arguments
        binder = ExpressionBinder(self._scope, self._context, "another aggregate")
        value = None if isinstance(argument, ast.Star) else binder.bind(argument)
        signature = (call.name, value, call.is_distinct)
        if signature not in self._calls:
            self._calls[signature] = self._create_call(*signature)
        return self._add_placeholder(Column.from_field(self._calls[signature].result))

    def _create_call(self, function: str, value: Expr | None, is_distinct: bool) -> AggregateCall:
        argument, argument_name = None, "*"
        if value is not None:
            if not isinstance(value, Column):
                self._argument_names.setdefault(value, f"_AGG_INPUT_{len(self._argument_names)}")
            argument_name = self._argument_names.get(value) or self._get_display_name(value)
            column = self._ensure_input_column(value, argument_name)
            argument = Field(column.name, column.type, column.nullable)
        key_names = {column.name for column in self._key_columns.values()}
        base_name = f"{argument_name}_{function}{'_DISTINCT' if is_distinct else ''}"
        name = make_numbered_name(base_name, key_names, self._result_names)
        self._result_names.add(name)
        with self._scope.add_inference_hint(*filter(None, [value])):
            return functions.bind_aggregate(function, argument, name, self._context.settings, is_distinct)

    def _get_display_name(self, expr: Expr) -> str:
        column = self._find_scope_column(expr)
        return column.name if column else format_expression(expr)

    def _substitute_output_columns(self, expr: Expr) -> Expr:
        """Replaces the placeholders and keys in `expr` by output columns of the aggregation."""
        if output := self._outputs_by_placeholder.get(expr) or self._key_columns.get(expr):
            return output
        if isinstance(expr, Call):
            return replace(expr, args=tuple(map(self._substitute_output_columns, expr.args)))
        if isinstance(expr, Column):
            message = f'the column "{self._get_display_name(expr)}" must be in GROUP BY or in an aggregate'
            raise NesError(Code.CannotInferSchema, message)
        return expr
