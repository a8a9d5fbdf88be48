from __future__ import annotations

from dataclasses import replace

from nes_coordinator.optimizer.analysis import build_union, split_union_branches
from nes_core.config.settings import Settings
from nes_core.expressions import (
    Call,
    Column,
    Expr,
    Literal,
    build_conjunction,
    split_conjuncts,
    substitute_columns,
)
from nes_core.plan import (
    AssignIngestionTime,
    AssignWatermark,
    Filter,
    Limit,
    NamedExpression,
    Partitioning,
    Plan,
    Project,
    Statefulness,
)
from nes_core.types import DataType, make_unique_name


def push_watermarks(plan: Plan, settings: Settings) -> Plan:
    """Pushes each watermark assigner in `plan` down to the sources.

    Above a union, the source that is ahead in event time would make the rows of the others late. Above a
    filter, the watermark would not advance while no row passes.
    """
    return plan.transform_up(_push_assigner)


def _push_assigner(node: Plan) -> Plan:
    if isinstance(node, AssignWatermark):
        return _push_event_time(node.input, node)
    if isinstance(node, AssignIngestionTime):
        return _push_ingestion_time(node.input, node)
    return node


def _push_event_time(node: Plan, assigner: AssignWatermark) -> Plan:
    """Returns `node` with copies of `assigner` as close to its sources as possible."""
    if node.has_window_watermarks:
        return node
    if node.statefulness is not Statefulness.STATELESS and not _is_limit_over_several_streams(node):
        return assigner.with_inputs([node])
    if column := node.passthrough_columns.get(assigner.time_column):
        input_assigner = replace(assigner, time_column=column.name)
        return node.with_inputs([_push_event_time(child, input_assigner) for child in node.inputs])
    # `node` computes the timestamp. A filter below may guard that computation, so the assigner stays above.
    return build_union(_assign_computed_time(branch, assigner) for branch in split_union_branches(node))


def _assign_computed_time(branch: Plan, assigner: AssignWatermark) -> Plan:
    if branch.has_window_watermarks:
        return branch
    descendant = branch
    while isinstance(descendant, Project | Filter):
        descendant = descendant.input
    if _is_limit_over_several_streams(descendant):
        return _push_assigner_below_limit(
            branch, Column.from_field(branch.schema[assigner.time_column]), assigner
        )
    return assigner.with_inputs([branch])


def _push_assigner_below_limit(node: Plan, timestamp: Expr, assigner: AssignWatermark) -> Plan:
    """Returns `node` with `assigner` pushed below its limit, where the input streams are still separate.

    `timestamp` is recomputed below the limit. A filter cannot move below the limit, so the rows that the
    filter will drop get a NULL timestamp.
    """
    if isinstance(node, Project):
        timestamp = substitute_columns(timestamp, {item.name: item.expr for item in node.items})
        return node.with_inputs([_push_assigner_below_limit(node.input, timestamp, assigner)])
    if isinstance(node, Filter):
        case_args = (_build_filter_guard(node), timestamp, Literal(None, timestamp.type))
        timestamp = Call("CASE", case_args, timestamp.type, nullable=True)
        return node.with_inputs([_push_assigner_below_limit(node.input, timestamp, assigner)])
    items = tuple(NamedExpression(field.name, Column.from_field(field)) for field in node.schema)
    time_column = make_unique_name(assigner.time_column, node.schema.names)
    timestamped = Project(node.inputs[0], (*items, NamedExpression(time_column, timestamp)))
    watermarked = _push_event_time(timestamped, replace(assigner, time_column=time_column))
    return node.with_inputs([Project(watermarked, items)])


def _build_filter_guard(node: Filter) -> Expr:
    """Returns a non-nullable predicate that is true for the rows that pass the filter `node`.

    A filter short-circuits at a NULL conjunct, whereas AND would evaluate the next conjunct, which may fail.
    """
    false = Literal(False, DataType.BOOLEAN)
    guard = build_conjunction(
        Call("COALESCE", (conjunct, false), DataType.BOOLEAN, nullable=False)
        for conjunct in split_conjuncts(node.predicate)
    )
    assert guard
    return guard


def _push_ingestion_time(node: Plan, assigner: AssignIngestionTime) -> Plan:
    """Returns `node` with `assigner` pushed below its stateless nodes, and the time column in its output."""
    if node.has_window_watermarks or node.statefulness is not Statefulness.STATELESS:
        return assigner.with_inputs([node])
    rewritten = node.with_inputs([_push_ingestion_time(child, assigner) for child in node.inputs])
    if isinstance(rewritten, Project):
        time_field = rewritten.input.schema[assigner.time_column]
        time_item = NamedExpression(time_field.name, Column.from_field(time_field))
        return replace(rewritten, items=(*rewritten.items, time_item))
    return rewritten


def _is_limit_over_several_streams(node: Plan) -> bool:
    """Returns whether `node` is a `Limit` whose input merges several streams.

    A watermark assigner must move below such a limit. Over a single stream the assigner stays above the
    limit, because otherwise dropping a late row would admit another row.
    """
    return isinstance(node, Limit) and any(
        descendant.partitioning is not Partitioning.SINGLE for descendant in node.iter_nodes()
    )
