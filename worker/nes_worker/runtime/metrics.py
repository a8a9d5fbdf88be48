"""Operator metrics, which are updated once per batch without reading any column."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from nes_core.metrics import OperatorMetrics
from nes_core.plan import ExchangeSink, ExchangeSource, Plan, Source
from nes_core.types import Schema
from nes_worker.batch import DeadLetter, DeadLetterCallback

_ESTIMATED_STRING_BYTES = 32
_GAUGES_RESET_ON_RELEASE = ("blocked_ms", "idle_ms", "state_bytes")

MetricReader: TypeAlias = Callable[[], Mapping[str, int]]
"""A thread-safe function that returns current metric values by metric name."""


class Counters:
    """A thread-safe set of named counters.

    A source's instance is also the `DecodeErrorReporter` of its decoders.
    """

    def __init__(self, *names: str, write_dead_letters: DeadLetterCallback | None = None) -> None:
        """Initializes the counters `names` to 0. Any other counter is created by its first `add`.

        `write_dead_letters` receives the rejected records. If it is None, they are discarded.
        """
        self._write_dead_letters = write_dead_letters
        self._lock = threading.Lock()
        self._values = Counter(dict.fromkeys(names, 0))

    def add(self, counter: str, amount: int) -> None:
        with self._lock:
            self._values[counter] += amount

    def write_dead_letters(self, dead_letters: Iterable[DeadLetter]) -> None:
        if self._write_dead_letters:
            self._write_dead_letters(dead_letters)

    def read_values(self) -> dict[str, int]:
        with self._lock:
            return dict(self._values)


class WaitTimes(NamedTuple):
    total_ms: int
    """The total duration of all waits in milliseconds, including the current wait."""
    current_ms: int
    """The duration of the current wait in milliseconds, or 0 if the timer is stopped."""


class WaitTimer:
    """Accumulates the time between `start` and `stop`.

    Only one thread at a time may call `start` or `stop`, but any thread may call `read_times`.
    """

    def __init__(self) -> None:
        # One tuple, so that a reader never counts a wait both as current and as completed.
        self._total_and_start_ns: tuple[int, int | None] = 0, None

    def start(self) -> None:
        self._total_and_start_ns = self._total_and_start_ns[0], time.monotonic_ns()

    def stop(self) -> None:
        total_ns, start_ns = self._total_and_start_ns
        if start_ns is not None:
            self._total_and_start_ns = total_ns + time.monotonic_ns() - start_ns, None

    def read_times(self) -> WaitTimes:
        total_ns, start_ns = self._total_and_start_ns
        current_ns = 0 if start_ns is None else time.monotonic_ns() - start_ns
        return WaitTimes((total_ns + current_ns) // 1_000_000, current_ns // 1_000_000)

    def read_backpressure_metrics(self) -> dict[str, int]:
        times = self.read_times()
        return {"backpressure_ms": times.total_ms, "blocked_ms": times.current_ms}


class InputMetrics(Protocol):
    """The metrics that an `InputGate` exposes about its inputs."""

    @property
    def row_counts(self) -> Sequence[int]:
        """The number of consumed rows by input index. The gate updates this sequence in place."""

    def get_slowest_metric_id(self) -> int | None:
        """Returns the metric id of the open input with the minimum watermark, or None if all have ended."""


class OperatorMetricGroup:
    """The metrics of one running operator, and its position in the graph of a worker's operators."""

    def __init__(
        self,
        metric_id: int,
        name: str,
        node: Plan,
        input_ids: Iterable[int],
        readers: Iterable[MetricReader],
        input_metrics: InputMetrics | None = None,
    ) -> None:
        """Creates the group `name`, which reports the values of `readers` for the operator of `node`.

        `metric_id` is unique within the query on this worker, and `input_ids` are the metric ids of the
        upstream operators. `node.operator_id` is not unique: an exchange shares it with the node whose output
        it transfers, and a stateful watermark assigner has one group per split. If `input_metrics` is None,
        one of `readers` must report `rows_in`.
        """
        self.id = metric_id
        self.name = str(name)  # An `OperatorKind` would reach the client of an embedded worker unconverted.
        self._operator_id = node.operator_id
        self._input_ids = tuple(input_ids)
        self._readers = tuple(readers)
        self._input_metrics = input_metrics
        self._input_row_counts = input_metrics.row_counts if input_metrics else None
        self._channel_id = node.channel_id if isinstance(node, ExchangeSink | ExchangeSource) else None
        self._declared_at = str(node.configs[0].location or "") if isinstance(node, Source) else ""
        self._input_row_bytes = [estimate_row_bytes(child.schema) for child in node.inputs]
        self._output_row_bytes = estimate_row_bytes(node.schema)

    def read_metrics(self) -> OperatorMetrics:
        """Returns the operator's current metrics.

        `bytes_in` and `bytes_out` are estimated from the row counts unless a reader reports them.
        """
        # Read before `rows_out`, or rows that pass in between would be reported as dropped.
        row_counts = list(self._input_row_counts or ())
        values = {"rows_out": 0, **self._call_readers()}
        if self._input_row_bytes:
            row_counts = row_counts or [values.get("rows_in", 0)]
            values["rows_in"] = sum(row_counts)
            sizes = zip(row_counts, self._input_row_bytes, strict=True)
            values.setdefault("bytes_in", sum(row_count * row_bytes for row_count, row_bytes in sizes))
        values.setdefault("bytes_out", values["rows_out"] * self._output_row_bytes)
        input_metrics = self._input_metrics
        return OperatorMetrics(
            self.name,
            values,
            self.id,
            self._input_ids,
            input_metrics.get_slowest_metric_id() if input_metrics else None,
            self._channel_id,
            self._declared_at,
            self._operator_id,
        )

    def release_operator(self) -> None:
        """Freezes the metric values, and drops all references to the operator to free its state."""
        values = self._call_readers()
        values.update({name: 0 for name in _GAUGES_RESET_ON_RELEASE if name in values})
        self._readers, self._input_metrics = (lambda: values,), None

    def _call_readers(self) -> dict[str, int]:
        return {name: value for reader in self._readers for name, value in reader().items()}


def estimate_row_bytes(schema: Schema) -> int:
    """Estimates the size in bytes of a row of `schema`, since measuring a lazy column would compute it."""
    return sum(_ESTIMATED_STRING_BYTES if field.type.is_string else 8 for field in schema)
