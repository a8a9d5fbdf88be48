"""Operator factories, which turn one plan node and the pipelines of its inputs into its output pipelines."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from nes_core import plan
from nes_core.metrics import OperatorKind
from nes_worker.batch import Batch
from nes_worker.operators.base import Operator, OperatorContext
from nes_worker.operators.filter_project import create_values_batch
from nes_worker.operators.ingestion_time import IngestionTimeAssigner
from nes_worker.operators.watermarks import WatermarkGenerator
from nes_worker.runtime.fragment_context import FragmentContext, InputSpecs
from nes_worker.runtime.metrics import Counters, WaitTimer
from nes_worker.runtime.operator_driver import StatefulOperatorDriver, WatermarkGeneratorDriver
from nes_worker.runtime.pipeline import PipelineSource, PipelineSpec, Step
from nes_worker.runtime.sources.connector import ConnectorSource
from nes_worker.runtime.sources.exchange import ChannelSource
from nes_worker.runtime.sources.idleness import IdlenessDetector
from nes_worker.runtime.sources.processing_time import ProcessingTimeTrigger
from nes_worker.runtime.sources.values import ValuesSource
from nes_worker.runtime.steps import (
    assign_watermark,
    run_counted_step,
    transform_batch,
    transform_batch_suspendably,
)

NodeT = TypeVar("NodeT", bound=plan.Plan)

OperatorFactory: TypeAlias = Callable[[NodeT, InputSpecs, FragmentContext], list[PipelineSpec]]

_WATERMARK_ASSIGNER = "WATERMARK_ASSIGNER"


@dataclass(frozen=True)
class StatelessOperatorFactory(Generic[NodeT]):
    """Appends a step to each input pipeline, which applies the batch function from `create_function`."""

    metric_name: str
    create_function: Callable[[NodeT, OperatorContext], Callable[[Batch], Batch]]

    def __call__(self, node: NodeT, inputs: InputSpecs, context: FragmentContext) -> list[PipelineSpec]:
        function = self.create_function(node, OperatorContext(context.task.settings))
        return _append_step(self.metric_name, node, partial(transform_batch, function), inputs, context)


@dataclass(frozen=True)
class SuspendableOperatorFactory(Generic[NodeT]):
    """Appends a suspendable step to each input pipeline.

    `create_function` returns the step's generator function, which must not filter rows.
    """

    metric_name: str
    create_function: Callable[[NodeT, OperatorContext], Callable[[Batch], Generator[None, None, Batch]]]

    def __call__(self, node: NodeT, inputs: InputSpecs, context: FragmentContext) -> list[PipelineSpec]:
        function = self.create_function(node, OperatorContext(context.task.settings))
        step = partial(transform_batch_suspendably, function)
        return _append_step(self.metric_name, node, step, inputs, context)


@dataclass(frozen=True)
class StatefulOperatorFactory(Generic[NodeT]):
    """Merges all input pipelines into one `Operator`, which becomes the source of a new pipeline."""

    metric_name: str | Callable[[NodeT], str]
    create_operator: Callable[[NodeT, OperatorContext], Operator]
    is_windowed: bool = False
    """Whether the operator buffers rows until the watermark passes them. See `InputGate`."""

    def __call__(self, node: NodeT, inputs: InputSpecs, context: FragmentContext) -> list[PipelineSpec]:
        driver = StatefulOperatorDriver(
            self.create_operator(node, OperatorContext(context.task.settings)),
            inputs,
            context.memory_account,
            context.task.create_state_handle(node),
            is_windowed=self.is_windowed,
            # A partial aggregate receives only some of the sources of its window.
            sets_idle_watermark=self.is_windowed and not node.has_partial_aggregates,
        )
        name = self.metric_name if isinstance(self.metric_name, str) else self.metric_name(node)
        return [_create_driver_pipeline(name, node, driver, inputs, context)]


def build_source(node: plan.Source, inputs: InputSpecs, context: FragmentContext) -> list[PipelineSpec]:
    """Opens the connector of `node`, and returns one pipeline for each of its readers."""
    name = f"{OperatorKind.SOURCE}({node.name or node.configs[0].connector})"
    source = ConnectorSource(node, name, context.task, context.source_credit)
    context.register_cleanup(source.close)
    metric_group = context.create_metric_group(name, node, inputs, [source.read_metrics])
    idle_timeout_ms = context.task.settings.idle_timeout_ms
    specs = []
    for reader, backpressure_timer in zip(source.readers, source.backpressure_timers, strict=True):
        pipeline_source: PipelineSource = reader
        if idle_timeout_ms and reader.is_unbounded:
            detector = IdlenessDetector(reader, idle_timeout_ms, context.request_timer_call)
            context.register_timer(detector)
            pipeline_source = detector
        spec = replace(
            context.create_pipeline_spec(pipeline_source, metric_group, backpressure_timer),
            credit=source.credit_per_reader,
            steps=(source.decode_element,),
            on_consumed=reader.offset_tracker.on_consumed,
        )
        specs.append(spec)
    return specs


def build_exchange_source(
    node: plan.ExchangeSource, inputs: InputSpecs, context: FragmentContext
) -> list[PipelineSpec]:
    channel = context.task.channels.get_input_channel(node.channel_id)
    source = ChannelSource(channel, is_unbounded=node.is_unbounded)
    context.register_cleanup(source.cancel)
    backpressure_timer = WaitTimer()
    readers = source.read_metrics, backpressure_timer.read_backpressure_metrics
    metric_group = context.create_metric_group(f"{OperatorKind.RECEIVE}({node.host})", node, inputs, readers)
    return [context.create_pipeline_spec(source, metric_group, backpressure_timer)]


def build_values(node: plan.Values, inputs: InputSpecs, context: FragmentContext) -> list[PipelineSpec]:
    source = ValuesSource(create_values_batch(node), context.task.create_state_handle(node))
    metrics = {"rows_out": len(node.rows)}
    metric_group = context.create_metric_group("VALUES", node, inputs, [lambda: metrics])
    return [context.create_pipeline_spec(source, metric_group, WaitTimer())]


def build_union(node: plan.Union, inputs: InputSpecs, context: FragmentContext) -> list[PipelineSpec]:
    """Returns the pipelines of all `inputs`. The next stateful operator or sink merges them."""
    return [spec for specs in inputs for spec in specs]


def build_watermark_assigner(
    node: plan.AssignWatermark, inputs: InputSpecs, context: FragmentContext
) -> list[PipelineSpec]:
    """Returns one pipeline per input pipeline that derives watermarks from `node.time_column`.

    Uses a `WatermarkGenerator` if the settings have `needs_stateful_watermarks`, and otherwise a stateless
    step.
    """
    task = context.task
    if not task.settings.needs_stateful_watermarks:
        step = partial(assign_watermark, node.time_column)
        return _append_step(_WATERMARK_ASSIGNER, node, step, inputs, context)
    specs = []
    for split_index, input_spec in enumerate(inputs[0]):
        write_dead_letters = task.create_dead_letter_callback(input_spec.source_metrics.name)
        driver = WatermarkGeneratorDriver(
            WatermarkGenerator(node, OperatorContext(task.settings, write_dead_letters)),
            input_spec,
            context.memory_account,
            task.create_state_handle(node, f".{split_index}"),
            always_reports_status=task.settings.idle_timeout_ms is not None,
        )
        specs.append(_create_driver_pipeline(_WATERMARK_ASSIGNER, node, driver, [[input_spec]], context))
    return specs


def build_ingestion_time_assigner(
    node: plan.AssignIngestionTime, inputs: InputSpecs, context: FragmentContext
) -> list[PipelineSpec]:
    (spec,) = StatefulOperatorFactory(OperatorKind.INGESTION_TIME, IngestionTimeAssigner)(
        node, inputs, context
    )
    trigger = ProcessingTimeTrigger(spec.source, node.window)
    context.register_timer(trigger)
    return [replace(spec, source=trigger)]


def _append_step(
    metric_name: str, node: plan.Plan, step: Step, inputs: InputSpecs, context: FragmentContext
) -> list[PipelineSpec]:
    counters = Counters()
    metric_group = context.create_metric_group(metric_name, node, inputs, [counters.read_values])
    counted_step = partial(run_counted_step, step, counters)
    (specs,) = inputs
    return [replace(spec.with_step(counted_step), output_metrics=metric_group) for spec in specs]


def _create_driver_pipeline(
    metric_name: str,
    node: plan.Plan,
    driver: StatefulOperatorDriver,
    inputs: InputSpecs,
    context: FragmentContext,
) -> PipelineSpec:
    backpressure_timer = WaitTimer()
    readers = driver.read_metrics, backpressure_timer.read_backpressure_metrics
    metric_group = context.create_metric_group(metric_name, node, inputs, readers, driver.input_gate)
    return context.create_pipeline_spec(driver, metric_group, backpressure_timer)
