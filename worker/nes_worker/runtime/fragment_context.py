"""Defines `FragmentContext`, the state and resources shared by the operator factories of one fragment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from nes_core.metrics import OperatorMetrics
from nes_core.plan import Plan, Source
from nes_worker.runtime.memory import MemoryAccount
from nes_worker.runtime.metrics import InputMetrics, MetricReader, OperatorMetricGroup, WaitTimer
from nes_worker.runtime.pipeline import PipelineSource, PipelineSpec
from nes_worker.runtime.task_context import TaskContext

_DEFAULT_CREDIT_PER_THREAD = 4

InputSpecs: TypeAlias = Sequence[Sequence[PipelineSpec]]
"""The pipelines of each input of a plan node."""


class Timer(Protocol):
    """A time-driven component, whose `on_timer` the fragment's thread calls in each loop iteration."""

    def on_timer(self) -> float | None:
        """Runs any work that is due, and returns the delay in seconds until the next call.

        Returns None if the timer will request its next call through `request_timer_call`.
        """


class FragmentContext:
    """Owns the metric groups, timers and open sources of the fragment with the root `root`."""

    def __init__(self, root: Plan, task: TaskContext, request_timer_call: Callable[[], None]) -> None:
        """Creates the context of the fragment `root`, and derives its credits from `task.settings`.

        `request_timer_call` must be thread-safe, and must cause the fragment's thread to call `run_timers`.
        """
        self.task = task
        self.request_timer_call = request_timer_call
        self.memory_account = MemoryAccount(task.settings.query_memory_bytes)
        configured_credit = task.settings.max_blocks_in_flight
        self.credit = configured_credit or _DEFAULT_CREDIT_PER_THREAD * task.thread_pool.thread_count
        """The credit of a pipeline that does not read from a connector."""
        source_count = sum(len(node.use_ids) for node in root.iter_nodes() if isinstance(node, Source))
        self.source_credit = configured_credit or -(-self.credit // max(source_count - 1, 1))
        """The credit of each connector source.

        By default it is a fraction of `credit`, so that memory use does not grow with the number of sources.
        """
        self._metric_groups: list[OperatorMetricGroup] = []
        self._timers: list[Timer] = []
        self._cleanup_callbacks: list[Callable[[], None]] = []

    def create_metric_group(
        self,
        name: str,
        node: Plan,
        inputs: InputSpecs,
        readers: Iterable[MetricReader],
        input_metrics: InputMetrics | None = None,
    ) -> OperatorMetricGroup:
        """Registers and returns the metric group `name` for `node`, whose input pipelines are `inputs`.

        `readers` supply the metric values. `input_metrics` is the operator's input gate, or None if it has
        none.
        """
        input_ids = dict.fromkeys(spec.output_metrics.id for specs in inputs for spec in specs)
        group = OperatorMetricGroup(next(self.task.metric_ids), name, node, input_ids, readers, input_metrics)
        self._metric_groups.append(group)
        return group

    def create_pipeline_spec(
        self, source: PipelineSource, metric_group: OperatorMetricGroup, backpressure_timer: WaitTimer
    ) -> PipelineSpec:
        """Returns a `PipelineSpec` for `source` with no steps and the default `credit`."""
        pool = self.task.thread_pool
        return PipelineSpec(source, pool, self.credit, backpressure_timer, metric_group, metric_group)

    def register_timer(self, timer: Timer) -> None:
        self._timers.append(timer)

    def register_cleanup(self, callback: Callable[[], None]) -> None:
        """Registers `callback` for `release_resources`, which runs even if the fragment never starts."""
        self._cleanup_callbacks.append(callback)

    def run_timers(self) -> float | None:
        """Calls each `on_timer`, and returns the minimum delay in seconds, or None if there is none."""
        return min(filter(None, (timer.on_timer() for timer in self._timers)), default=None)

    def read_metrics(self) -> list[OperatorMetrics]:
        return [group.read_metrics() for group in self._metric_groups]

    def release_resources(self) -> None:
        for callback in self._cleanup_callbacks:
            callback()
        for group in self._metric_groups:
            group.release_operator()
