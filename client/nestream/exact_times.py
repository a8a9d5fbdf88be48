"""Rewrites a bound plan to preserve the sub-millisecond precision of temporal columns in registered tables.

A native column (see `nestream.times`) is propagated through every operator that propagates its visible
column. Comparisons, keys, MIN, MAX, COUNT(DISTINCT) and the client's result read the native column. Windows
read the millisecond column: their bounds are whole milliseconds, so rounding down moves no row into another
window. Any other use is rejected if it could lose precision.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TypeAlias

from nes_coordinator import functions
from nes_coordinator.optimizer.expand_sources import expand_sources
from nes_core.config.settings import Settings
from nes_core.errors import Code, NesError
from nes_core.expressions import Call, Column, Expr, Literal
from nes_core.plan import (
    Aggregate,
    AggregateCall,
    AggregateFunction,
    ConnectorConfig,
    Filter,
    Join,
    NamedExpression,
    Plan,
    Project,
    Sink,
    Source,
    Union,
)
from nes_core.types import DataType, Field
from nestream.tables import InMemorySource
from nestream.times import get_native_column_name, get_units_per_millisecond

_COMPARISONS = ("=", "!=", "<", "<=", ">", ">=", "BETWEEN", "IN", "IS_DISTINCT_FROM")
_ADDITIVE_OPERATORS = ("+", "-")


@dataclass(frozen=True)
class _NativeUnit:
    """The unit of a native column, of which there are `scale` per millisecond.

    `origins` lists the (table, column name) pairs from which the column is derived.
    """

    scale: int
    origins: tuple[tuple[InMemorySource, str], ...]


_NativeUnits: TypeAlias = Mapping[str, _NativeUnit]


def preserve_time_precision(
    plan: Sink,
    temporal_outputs: Container[str],
    tables: Mapping[ConnectorConfig, InMemorySource],
    settings: Settings,
) -> Sink:
    """Returns `plan` with native columns added for the sources in `tables`.

    The columns named in `temporal_outputs` are returned to the client in their native unit, if they have one.
    """
    rewritten_input, native_units = _add_native_columns(plan.input, tables, settings)
    rewriter, items = _ExpressionRewriter(native_units, settings), []
    for column in map(Column.from_field, plan.schema):
        if column.name in temporal_outputs:
            items.append(
                NamedExpression(column.name, rewriter.convert_to_scale(column, rewriter.get_scale(column)))
            )
        else:
            items.append(
                NamedExpression(column.name, rewriter.rewrite_expression(column, "an output of type INT64"))
            )
    return plan.with_inputs([Project(rewritten_input, tuple(items)) if native_units else rewritten_input])


def _add_native_columns(
    node: Plan, tables: Mapping[ConnectorConfig, InMemorySource], settings: Settings
) -> tuple[Plan, _NativeUnits]:
    """Returns `node` with native columns added for `tables`, and their units by visible column name."""
    if isinstance(node, Source) and any(
        connector in tables and tables[connector].submillisecond_columns for connector in node.configs
    ):
        if len(node.configs) > 1:
            return _add_native_columns(expand_sources(node, settings), tables, settings)
        table = tables[node.configs[0]]
        source_units = {
            name: _NativeUnit(
                get_units_per_millisecond(table.arrow_schema.field(name).type), ((table, name),)
            )
            for name in table.submillisecond_columns
        }
        return replace(node, columns=table.physical_schema), source_units
    rewritten_inputs = [_add_native_columns(child, tables, settings) for child in node.inputs]
    node = node.with_inputs([child for child, _ in rewritten_inputs])
    native_units = {name: each for _, input_units in rewritten_inputs for name, each in input_units.items()}
    if not native_units:
        return node, {}
    rewriter = _ExpressionRewriter(native_units, settings)
    match node:
        case Filter() | Join():
            predicate = rewriter.rewrite_expression(node.predicate, "a condition")
            return replace(node, predicate=predicate), native_units
        case Project():
            return _rewrite_project(node, rewriter)
        case Aggregate():
            return _rewrite_aggregate(node, rewriter)
        case Union():
            return _rewrite_union(
                node, [_ExpressionRewriter(input_units, settings) for _, input_units in rewritten_inputs]
            )
    # Other operators pass all columns through, and read a time as whole milliseconds.
    return node, native_units


@dataclass(frozen=True)
class _ExpressionRewriter:
    """Rewrites the expressions over one input so that they preserve sub-millisecond precision.

    `native_units` maps each input column that has a native column to its unit.
    """

    native_units: _NativeUnits
    settings: Settings

    def rewrite_expression(self, expr: Expr, consumer: str) -> Expr:
        """Returns `expr` rewritten to read native columns, with the same result type.

        Raises an error if `expr` could lose precision. `consumer` names the reader of `expr` in that error.
        """
        match expr:
            case Column(name):
                self.require_whole_milliseconds(name, consumer)
            case Call("FLOOR" | "ISNULL", (Column(),)):
                pass
            case Call("CAST", (Column(),), data_type) if data_type.is_integer:
                pass
            case Call("CAST", (operand,), data_type) if (
                data_type.is_float and (scale := self.get_scale(operand)) > 1
            ):
                float_value = functions.cast_expression(
                    self.convert_to_scale(operand, scale), DataType.FLOAT64
                )
                return functions.cast_expression(
                    self._build_call("/", float_value, Literal(scale, DataType.INT64)), data_type
                )
            case Call(function, args) if function in _COMPARISONS:
                scale = max(map(self.get_scale, args))
                return replace(expr, args=tuple(self.convert_to_scale(arg, scale, function) for arg in args))
            case Call(function, args):
                return replace(expr, args=tuple(self.rewrite_expression(arg, function) for arg in args))
        return expr

    def get_scale(self, expr: Expr) -> int:
        """Returns the maximum units per millisecond among the terms of `expr`, or 1 if none is native."""
        if isinstance(expr, Call) and expr.function in _ADDITIVE_OPERATORS:
            return max(map(self.get_scale, expr.args))
        return (
            self.native_units[expr.name].scale
            if isinstance(expr, Column) and expr.name in self.native_units
            else 1
        )

    def convert_to_scale(self, expr: Expr, scale: int, consumer: str = "") -> Expr:
        """Returns `expr` converted from milliseconds to `scale` units per millisecond.

        `scale` must be at least `get_scale(expr)`. `consumer` names the reader of `expr` in errors.
        """
        input_scale = self.get_scale(expr)
        if input_scale == 1:
            expr = self.rewrite_expression(expr, consumer)
        elif isinstance(expr, Column):
            expr = replace(expr, name=get_native_column_name(expr.name))
        elif isinstance(expr, Call):
            return self._build_call(
                expr.function, *(self.convert_to_scale(arg, scale, consumer) for arg in expr.args)
            )
        if input_scale == scale:
            return expr
        if isinstance(expr, Literal) and expr.value is not None:
            # Multiply as decimals, because in floating point 1.001 * 1000 is not 1001.
            return functions.make_number_literal(f"{(Decimal(repr(expr.value)) * scale).normalize():f}")
        return self._build_call(
            "*", expr, Literal(scale // input_scale, DataType.INT64, str(scale // input_scale))
        )

    def require_whole_milliseconds(self, name: str, consumer: str) -> None:
        for table, column in self.native_units[name].origins if name in self.native_units else ():
            if table.can_have_submillisecond_values(column):
                message = (
                    f'{consumer} would drop the digits below a millisecond of "{column}" in "{table.name}"; '
                    f"write FLOOR({column}) for whole milliseconds, or CAST({column} AS FLOAT64)"
                )
                raise NesError(Code.DifferentFieldTypeExpected, message)

    def _build_call(self, function: str, *args: Expr) -> Expr:
        return functions.bind_call(function, args, self.settings)


def _rewrite_project(node: Project, rewriter: _ExpressionRewriter) -> tuple[Plan, _NativeUnits]:
    items, native_items, native_units = [], [], {}
    for item in node.items:
        if isinstance(item.expr, Column) and item.expr.name in rewriter.native_units:
            native_units[item.name] = rewriter.native_units[item.expr.name]
            native_items.append(
                NamedExpression(
                    get_native_column_name(item.name),
                    rewriter.convert_to_scale(item.expr, native_units[item.name].scale),
                )
            )
            items.append(item)
        else:
            items.append(NamedExpression(item.name, rewriter.rewrite_expression(item.expr, item.name)))
    return replace(node, items=(*items, *native_items)), native_units


def _rewrite_aggregate(node: Aggregate, rewriter: _ExpressionRewriter) -> tuple[Plan, _NativeUnits]:
    native_units = {key: rewriter.native_units[key] for key in node.keys if key in rewriter.native_units}
    keys = (*node.keys, *map(get_native_column_name, native_units))

    def rewrite_call(call: AggregateCall) -> Iterator[AggregateCall]:
        if (argument := call.argument) and argument.name in rewriter.native_units:
            match call.function:
                case AggregateFunction.MIN | AggregateFunction.MAX:
                    native_units[call.result.name] = rewriter.native_units[argument.name]
                    yield AggregateCall(
                        call.function, _get_native_field(argument), _get_native_field(call.result)
                    )
                case AggregateFunction.COUNT | AggregateFunction.COUNT_DISTINCT:
                    call = replace(call, argument=_get_native_field(argument))
                case _:
                    rewriter.require_whole_milliseconds(argument.name, call.function.name)
        yield call

    calls = tuple(each for call in node.calls for each in rewrite_call(call))
    return replace(node, keys=keys, calls=calls), native_units


def _get_native_field(field: Field) -> Field:
    return replace(field, name=get_native_column_name(field.name))


def _rewrite_union(node: Union, rewriters: Sequence[_ExpressionRewriter]) -> tuple[Plan, _NativeUnits]:
    """Projects all branches of `node` to the same native columns, each at its maximum scale.

    `rewriters` has one entry per branch. Returns the new union and the units of its native columns.
    """
    native_units: dict[str, _NativeUnit] = {}
    for name, branch_unit in (pair for rewriter in rewriters for pair in rewriter.native_units.items()):
        merged_unit = native_units.get(name, _NativeUnit(1, ()))
        native_units[name] = _NativeUnit(
            max(merged_unit.scale, branch_unit.scale), merged_unit.origins + branch_unit.origins
        )
    branches = []
    for branch, rewriter in zip(node.branches, rewriters, strict=True):
        replaced = set(map(get_native_column_name, rewriter.native_units))
        unchanged_items = (
            NamedExpression(field.name, Column.from_field(field))
            for field in branch.schema
            if field.name not in replaced
        )
        scaled = (
            NamedExpression(
                get_native_column_name(name),
                rewriter.convert_to_scale(Column.from_field(branch.schema[name]), each.scale),
            )
            for name, each in native_units.items()
        )
        branches.append(Project(branch, (*unchanged_items, *scaled)))
    return Union(tuple(branches)), native_units
