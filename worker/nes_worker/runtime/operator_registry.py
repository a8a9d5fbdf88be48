"""Maps each plan node class to the factory of its operator.

A new stateful operator needs one `StatefulOperatorFactory` entry. The roots of fragments, `Sink` and
`ExchangeSink`, have no output pipeline, and are created by `sinks.create_fragment_sink`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nes_core import plan
from nes_core.errors import Code, NesError
from nes_core.metrics import OperatorKind
from nes_worker.operators.aggregate import create_aggregate_operator
from nes_worker.operators.filter_project import create_filter, create_projection
from nes_worker.operators.inference import ModelInference
from nes_worker.operators.join.window_join import WindowJoinOperator
from nes_worker.operators.limit import LimitOperator
from nes_worker.runtime.operator_factories import (
    OperatorFactory,
    StatefulOperatorFactory,
    StatelessOperatorFactory,
    SuspendableOperatorFactory,
    build_exchange_source,
    build_ingestion_time_assigner,
    build_source,
    build_union,
    build_values,
    build_watermark_assigner,
)


def _format_aggregate_name(node: plan.Aggregate) -> str:
    return "AGGREGATE" if node.mode is plan.AggregateMode.SINGLE else f"AGGREGATE({node.mode.value})"


OPERATOR_FACTORIES: Mapping[type[plan.Plan], OperatorFactory[Any]] = {
    plan.Source: build_source,
    plan.ExchangeSource: build_exchange_source,
    plan.Values: build_values,
    plan.Union: build_union,
    plan.AssignWatermark: build_watermark_assigner,
    plan.AssignIngestionTime: build_ingestion_time_assigner,
    plan.Filter: StatelessOperatorFactory(OperatorKind.SELECTION, create_filter),
    plan.Project: StatelessOperatorFactory("PROJECTION", create_projection),
    plan.Infer: SuspendableOperatorFactory(
        "INFER_MODEL", lambda node, context: ModelInference(node, context).append_outputs
    ),
    plan.Limit: StatefulOperatorFactory("LIMIT", LimitOperator),
    plan.Aggregate: StatefulOperatorFactory(
        _format_aggregate_name, create_aggregate_operator, is_windowed=True
    ),
    plan.Join: StatefulOperatorFactory(OperatorKind.JOIN, WindowJoinOperator, is_windowed=True),
}


def get_operator_factory(node: plan.Plan) -> OperatorFactory[Any]:
    """Returns the factory for the class of `node`, or raises `CannotDeserialize` if there is none."""
    if factory := OPERATOR_FACTORIES.get(type(node)):
        return factory
    message = f"the worker has no operator for a {type(node).__name__} node inside a fragment"
    raise NesError(Code.CannotDeserialize, message)
