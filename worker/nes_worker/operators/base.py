"""The interface between the runtime and operators."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from nes_core.config.settings import Settings
from nes_worker.batch import Batch, DeadLetterCallback
from nes_worker.state import StateSnapshot

EMPTY_BATCH: Batch = pa.record_batch({})
"""A batch without rows, which a long computation yields so that the runtime can cancel or preempt it."""


def _get_wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


@dataclass(frozen=True)
class OperatorContext:
    """The settings and runtime services that an operator receives with its plan node."""

    settings: Settings
    write_dead_letters: DeadLetterCallback | None = None
    """Receives the rows that the operator rejects. None if the query has no dead-letter file."""
    clock: Callable[[], int] = _get_wall_clock_ms
    """Returns the processing time in milliseconds since the Unix epoch."""


class Operator:
    """A stateful operator.

    The runtime calls `prepare_batch` concurrently for many batches. It calls all other methods from one
    thread at a time, in stream order, and exhausts each returned iterable before the next call.
    """

    is_finished = False
    """Whether the operator needs no further input."""

    def prepare_batch(self, batch: Batch, input_index: int) -> Any:
        """Runs the stateless processing of `batch`, and returns the `prepared` argument of `on_batch`.

        `batch` is non-empty, and comes from the input with index `input_index`.
        """
        return batch

    def on_batch(self, prepared: Any, input_index: int) -> Iterable[Batch]:
        """Updates the state with `prepared`, a result of `prepare_batch`, and returns any output."""
        raise NotImplementedError

    def on_watermark(self, watermark: int) -> Iterable[Batch]:
        """Returns the output batches that become final when all inputs have reached `watermark`.

        No input delivers a row with a timestamp before `watermark` after this call.
        """
        return ()

    def get_output_watermark(self, input_watermark: int) -> int:
        """Returns the watermark of the output, after `on_watermark` has handled `input_watermark`."""
        return input_watermark

    def snapshot_state(self) -> StateSnapshot:
        """Returns a snapshot of the state. Later calls on the operator must not modify the snapshot."""
        raise NotImplementedError

    def restore_state(self, snapshot: StateSnapshot) -> None:
        """Restores the state from `snapshot`. The runtime calls this before any other method.

        An incompatible `snapshot` raises an exception such as ValueError or KeyError.
        """
        raise NotImplementedError

    @property
    def state_bytes(self) -> int:
        """The size of the operator state in bytes, which counts towards the query's memory limit."""
        return 0

    def get_metrics(self) -> dict[str, int]:
        """Returns the operator's own counters and gauges by name."""
        return {}
