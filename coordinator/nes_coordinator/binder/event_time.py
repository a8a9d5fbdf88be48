"""Binds the time expressions of a window, and assigns watermarks to its inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nes_coordinator import functions
from nes_coordinator.binder.context import BindContext, make_numbered_name
from nes_coordinator.binder.expressions import ExpressionBinder
from nes_coordinator.binder.scope import Scope
from nes_coordinator.sql import ast
from nes_core.errors import Code, NesError
from nes_core.expressions import Expr
from nes_core.plan import INGESTION_TIME, AssignIngestionTime, AssignWatermark, Plan
from nes_core.types import DataType
from nes_core.windows import Window


def bind_time(node: ast.Expression, scope: Scope, context: BindContext) -> Expr:
    """Binds `node`, an integer or an ISO 8601 string, to an expression in milliseconds."""
    time = ExpressionBinder(scope, context, "a window's time").bind(node)
    if hint := scope.get_inference_hint(time):
        message = f"a time must be whole milliseconds or ISO 8601 text; {hint}"
        raise NesError(Code.CannotInferStamp, message, node.location)
    if time.type is DataType.VARSIZED:
        return functions.bind_call("CASTTOUNIXTS", [time], context.settings)
    if not time.type.is_integer:
        message = f"a time must be whole milliseconds or ISO 8601 text, not {time.type}; convert it with CAST"
        raise NesError(Code.CannotInferStamp, message, node.location)
    return time


def bind_window(
    clause: ast.WindowClause, times: Sequence[Expr], scopes: Sequence[Scope], context: BindContext
) -> Window:
    """Returns the `Window` for `clause`, with the largest delay of its WATERMARK clauses.

    `times` and `scopes` are the bound time expressions and the scopes of the window's inputs.
    """
    for watermark in clause.watermarks:
        if not any(time in times for time in bind_time_in_scopes(watermark.time, scopes, context)):
            message = "WATERMARK is supported only for a time column of its window"
            raise NesError(Code.UnsupportedQuery, message, watermark.location)
    delay_ms = max((watermark.delay_ms for watermark in clause.watermarks), default=0)
    return Window(clause.size_ms, clause.slide_ms, delay_ms)


def bind_time_in_scopes(node: ast.Expression, scopes: Sequence[Scope], context: BindContext) -> list[Expr]:
    """Returns the time expression `node` bound in each of `scopes` in which binding succeeds.

    Raises the first error if binding fails in all `scopes`.
    """
    times, errors = [], []
    for scope in scopes:
        try:
            times.append(bind_time(node, scope, context))
        except NesError as error:
            errors.append(error)
    if not times:
        raise errors[0]
    return times


def assign_watermarks(plan: Plan, time_column: str, window: Window) -> Plan:
    """Returns `plan` with a watermark assigner on `time_column` for `window`.

    Returns `plan` unchanged if it already forwards the watermarks of upstream windows.
    """
    return plan if plan.has_window_watermarks else AssignWatermark(plan, time_column, window)


def assign_ingestion_time(
    plan: Plan, window: Window, reserved_names: Collection[str] = ()
) -> AssignIngestionTime:
    name = make_numbered_name(INGESTION_TIME.name, plan.schema.names, reserved_names)
    return AssignIngestionTime(plan, window, name)
