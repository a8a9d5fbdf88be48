"""Diagnoses from a `QueryStatus` why a query produces no output.

The operators of all workers form one graph, in which a RECEIVE consumes the SEND of its channel. The
diagnosis traverses that graph from the sink to the sources, and reports where rows are dropped or stalled.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nes_coordinator.jobs.status import QueryStatus
from nes_core.control import State
from nes_core.metrics import OperatorKind, OperatorMetrics
from nes_core.traversal import iter_preorder

MIN_REPORTED_WAIT_MS = 1000
"""The minimum blocked or idle time that is reported. Shorter waits are normal in stream processing."""

_BLOCKING_CONSUMERS: Mapping[str, str] = {
    OperatorKind.SINK: "its connector",
    OperatorKind.RESULTS: "the client to read the results",
    OperatorKind.SEND: "its receiver",
}
"""Maps the operator kind of a fragment's root to a description of the consumer that can block it."""


@dataclass(frozen=True, eq=False)
class PlacedOperatorMetrics:
    """The `metrics` of an operator, and the `host` that runs it."""

    host: str
    metrics: OperatorMetrics

    @property
    def kind(self) -> str:
        return self.metrics.kind

    def __getitem__(self, counter: str) -> int:
        return self.metrics.counters.get(counter, 0)

    def __str__(self) -> str:
        location = f" (declared at {self.metrics.declared_at})" if self.metrics.declared_at else ""
        return f"{self.metrics.operator} on {self.host}{location}"


class OperatorGraph:
    """The operators of a query on all workers. Traversals end at a worker that has reported no status."""

    def __init__(self, status: QueryStatus) -> None:
        self.operators = [
            PlacedOperatorMetrics(host, metrics)
            for host, worker_metrics in status.metrics.items()
            for metrics in worker_metrics
        ]
        self._operators_by_id = {
            (operator.host, operator.metrics.id): operator for operator in self.operators
        }
        self._senders_by_channel = {
            sender.metrics.channel: sender for sender in self._filter_by_kind(OperatorKind.SEND)
        }

    @property
    def sink(self) -> PlacedOperatorMetrics | None:
        return next(iter(self._filter_by_kind(OperatorKind.SINK, OperatorKind.RESULTS)), None)

    @property
    def sources(self) -> list[PlacedOperatorMetrics]:
        return self._filter_by_kind(OperatorKind.SOURCE)

    def get_inputs(self, operator: PlacedOperatorMetrics) -> list[PlacedOperatorMetrics]:
        if operator.kind == OperatorKind.RECEIVE:
            return [sender] if (sender := self._senders_by_channel.get(operator.metrics.channel)) else []
        return [self._operators_by_id[operator.host, input_id] for input_id in operator.metrics.inputs]

    def count_sources(self, operator: PlacedOperatorMetrics) -> int:
        """Returns the number of distinct sources upstream of `operator`."""
        upstream_operators = iter_preorder(operator, self.get_inputs, distinct=True)
        return sum(upstream.kind == OperatorKind.SOURCE for upstream in upstream_operators)

    def find_watermark_origin(self, operator: PlacedOperatorMetrics) -> PlacedOperatorMetrics | None:
        """Returns the source or ingestion-time assigner that determines the watermark of `operator`.

        If the chain of `held_by` references ends earlier, returns the last operator of that chain.
        """
        origin = None
        while operator.kind != OperatorKind.INGESTION_TIME:
            if operator.metrics.held_by is not None:
                origin = operator = self._operators_by_id[operator.host, operator.metrics.held_by]
            elif operator.kind == OperatorKind.RECEIVE and (senders := self.get_inputs(operator)):
                origin = operator = senders[0]
            else:
                break
        return origin

    def _filter_by_kind(self, *kinds: OperatorKind) -> list[PlacedOperatorMetrics]:
        return [operator for operator in self.operators if operator.kind in kinds]


def why_no_output(status: QueryStatus) -> list[str]:
    """Returns one sentence per cause of missing output in `status`, the one nearest to the sink first.

    The list is empty if no rows are dropped or stalled.
    """
    if status.error:
        return [f"the query has failed: {status.error}"]
    reasons = [f"the worker {host} does not respond" for host in status.unresponsive_hosts]
    if status.state is State.STOPPED:
        reasons.append("the query was stopped, which fires no open window")
    elif status.state is State.FINISHED:
        reasons.append("the query has finished")
    graph = OperatorGraph(status)
    stack = [(graph.sink, not status.state.is_final)] if graph.sink else []
    visited = set()
    while stack:
        operator, reports_stall = stack.pop()
        if operator not in visited:
            visited.add(operator)
            stall = _describe_stall(operator, graph) if reports_stall else None
            reasons += filter(None, [*_describe_missing_rows(operator), stall])
            # A stall explains the stalls upstream of it, so those are not reported.
            stack += (
                (upstream, reports_stall and not stall) for upstream in reversed(graph.get_inputs(operator))
            )
    return reasons


def _describe_missing_rows(operator: PlacedOperatorMetrics) -> Iterator[str]:
    has_no_output = not operator["rows_out"]
    if operator.kind == OperatorKind.SELECTION and has_no_output and operator["rows_in"]:
        yield f"{operator} has dropped all of its {_format_count(operator['rows_in'], 'row')}"
    if operator.kind == OperatorKind.JOIN and has_no_output and operator["fired_windows"]:
        yield f"{operator} has found no matching rows in the windows that have fired"
    if operator["late_rows"]:
        yield f"{operator} has dropped {_format_count(operator['late_rows'], 'late row')}"
    if operator["outlying_rows"]:
        rows = _format_count(operator["outlying_rows"], "row")
        yield f"{operator} has dropped {rows} whose time jumped ahead"
    if operator["held_rows"]:
        rows = _format_count(operator["held_rows"], "row")
        yield f"{operator} holds {rows} until more show whether a jump in time is real (sql.time_jump_rows)"
    if operator["skipped_records"]:
        yield f"{operator} has skipped {_format_count(operator['skipped_records'], 'malformed record')}"
    if operator["qos0_messages"]:
        messages = _format_count(operator["qos0_messages"], "message")
        yield f"{operator} has received {messages} at QoS 0, which the broker delivers at most once"
    if (
        operator.kind == OperatorKind.SOURCE
        and has_no_output
        and operator["ended"]
        and not operator["skipped_records"]
    ):
        yield f"{operator} has ended without a row"


def _describe_stall(operator: PlacedOperatorMetrics, graph: OperatorGraph) -> str | None:
    if operator.kind in _BLOCKING_CONSUMERS and operator["blocked_ms"] >= MIN_REPORTED_WAIT_MS:
        consumer = _BLOCKING_CONSUMERS[operator.kind]
        return f"{operator} has waited {operator['blocked_ms'] // 1000} s for {consumer}"
    if operator["open_windows"]:
        return _describe_open_windows(operator, graph)
    if operator.kind == OperatorKind.SOURCE and (idleness := _describe_idleness(operator)):
        return f"{operator} {idleness}"
    return None


def _describe_open_windows(operator: PlacedOperatorMetrics, graph: OperatorGraph) -> str:
    origin = graph.find_watermark_origin(operator)
    has_watermark = "watermark" in operator.metrics.counters
    current_watermark = f"it is at {operator['watermark']}" if has_watermark else "there is none yet"
    sentence = (
        f"{operator} has {_format_count(operator['open_windows'], 'open window')}, and fires none before the "
        f"watermark reaches {operator['fires_at']}; {current_watermark}"
    )
    if not origin:
        return sentence
    if origin.kind == OperatorKind.INGESTION_TIME:
        return f"{sentence}, and follows the clock of {origin.host}"
    idleness = _describe_idleness(origin) if origin.kind == OperatorKind.SOURCE else None
    sentence += f", determined by {origin}" + (f", which {idleness}" if idleness else "")
    if operator["idle"]:
        return f"{sentence}; all its sources are idle, and only a later row advances the watermark"
    if idleness and "idle" not in operator.metrics.counters and graph.count_sources(operator) > 1:
        return f"{sentence}; with sql.idle_timeout_ms, windows do not wait for an idle source"
    return sentence


def _describe_idleness(source: PlacedOperatorMetrics) -> str | None:
    if source["ended"]:
        return None
    if not source["bytes_in"]:
        return "has received nothing"
    if not source["rows_out"] and not source["skipped_records"]:
        return f"has received {_format_count(source['bytes_in'], 'byte')}, but no complete record"
    if source["idle_ms"] >= MIN_REPORTED_WAIT_MS:
        return f"has been idle for {source['idle_ms'] // 1000} s"
    return None


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
