"""A pipeline: a source that is polled sequentially, and steps that run on many elements in parallel.

A compute thread polls the source, appends the element to the reorder buffer, schedules the next poll on
another thread, and runs the steps. The consumer removes finished elements in the order of that buffer. The
source is not polled while the buffer contains `credit` elements, which is the only backpressure mechanism. No
thread ever blocks, so one thread and a credit of one cannot deadlock.

An error is stored in the element that caused it, so the first error in stream order is reported, independent
of thread scheduling.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

from nes_worker.runtime.metrics import OperatorMetricGroup, WaitTimer
from nes_worker.runtime.stream_element import StreamElement
from nes_worker.runtime.thread_pool import ComputeThreadPool

TIME_SLICE_SECONDS = 0.005
"""The time after which a suspendable computation yields its thread to the pool's other tasks."""

Step: TypeAlias = Callable[[StreamElement], Iterator[None] | None]
"""A function that updates a `StreamElement` in place.

It returns None or, if it is long-running, an iterator that yields at each suspension point.
"""


def do_nothing() -> None:
    """Serves as a no-op callback before a component's `start` and after its `cancel`."""


class Waker(Protocol):
    """A thread-safe handle that triggers a poll of a pipeline's source, if the pipeline has credit."""

    def wake(self) -> None:
        """Schedules a poll of the pipeline's source on the thread pool."""

    def poll_source_inline(self) -> None:
        """Polls the pipeline's source on the calling thread, which must be a compute thread."""


class PipelineSource(Protocol):
    """Produces the elements of one pipeline."""

    @property
    def is_unbounded(self) -> bool:
        """Whether the wait for the next element may be arbitrarily long."""

    @property
    def can_become_idle(self) -> bool:
        """Whether an upstream source can become idle. If false, `set_idle_watermark` may be skipped."""

    def start(self, waker: Waker) -> None:
        """Starts the source, which then notifies `waker` whenever `poll` may have a new element."""

    def poll(self) -> StreamElement | None:
        """Returns the next element, or None if none is available yet. Never called concurrently."""

    def set_idle_watermark(self, watermark: int) -> None:
        """Requests that the idle upstream sources advance to `watermark`. Thread-safe."""

    def cancel(self) -> None:
        """Releases the source's resources. Thread-safe and idempotent."""


@dataclass(frozen=True, eq=False)
class PipelineSpec:
    """The immutable description of a pipeline, from which its single consumer constructs the `Pipeline`."""

    source: PipelineSource
    thread_pool: ComputeThreadPool
    credit: int
    """The capacity of the reorder buffer, in elements."""
    backpressure_timer: WaitTimer
    """The timer that measures how long the reorder buffer is full."""
    source_metrics: OperatorMetricGroup
    """The metrics of the operator that `source` belongs to."""
    output_metrics: OperatorMetricGroup
    """The metrics of the last operator of the pipeline."""
    steps: tuple[Step, ...] = ()
    on_consumed: Callable[[StreamElement], None] | None = None
    """An optional callback that receives each element that `Pipeline.pop_element` removes."""
    snapshot_key: str = ""
    """The key of this pipeline's watermark in its consumer's snapshot. It is independent of placement."""

    def with_step(self, step: Step) -> PipelineSpec:
        return replace(self, steps=(*self.steps, step))


class Pipeline:
    def __init__(self, spec: PipelineSpec) -> None:
        self.source = spec.source
        self._steps = spec.steps
        self._thread_pool = spec.thread_pool
        self._credit = spec.credit
        self._backpressure_timer = spec.backpressure_timer
        self._on_consumed = spec.on_consumed
        self._on_ready: Callable[[], None] = do_nothing
        self._reorder_buffer: deque[StreamElement] = deque()
        self._lock = threading.Lock()
        self._is_polling = self._has_wakeup = False
        self._is_closed = self._is_cancelled = False

    def start(self, on_ready: Callable[[], None]) -> None:
        """Starts polling the source. Compute threads call `on_ready` after processing each element."""
        self._on_ready = on_ready
        self.source.start(self)
        self.wake()

    def peek_element(self) -> StreamElement | None:
        """Returns the next element in stream order, or None if it is not ready yet."""
        with self._lock:
            buffer = self._reorder_buffer
            return buffer[0] if buffer and buffer[0].is_ready else None

    @property
    def is_empty(self) -> bool:
        """Whether the reorder buffer contains no element, ready or not."""
        return not self._reorder_buffer

    def pop_element(self) -> None:
        """Removes the element that `peek_element` has returned, which frees one credit."""
        with self._lock:
            if not self._reorder_buffer:
                return  # Another thread has cancelled the pipeline.
            element = self._reorder_buffer.popleft()
            self._backpressure_timer.stop()
        if self._on_consumed:
            self._on_consumed(element)
        self.wake()

    def cancel(self) -> None:
        with self._lock:
            self._is_closed = self._is_cancelled = True
            self._reorder_buffer.clear()
            self._backpressure_timer.stop()
        # Breaks the reference cycles with the consumer, so that state is freed without the garbage collector.
        self._on_ready, self._steps = do_nothing, ()
        self.source.cancel()

    def wake(self) -> None:
        if self._try_begin_poll():
            self._thread_pool.submit(self._process_next_element)

    def poll_source_inline(self) -> None:
        if self._try_begin_poll():
            self._process_next_element()

    def _try_begin_poll(self) -> bool:
        """Records a wakeup and tries to set `_is_polling`. If it returns True, the caller must poll.

        Returns False if another thread is polling, or the pipeline is closed or has no credit.
        """
        with self._lock:
            self._has_wakeup = True
            if self._is_polling or self._is_closed or len(self._reorder_buffer) >= self._credit:
                return False
            self._is_polling = True
            return True

    def _process_next_element(self) -> None:
        steps, element = self._steps, self._poll_source()
        if element is not None:
            self._run_steps(element, iter(steps))

    def _run_steps(
        self, element: StreamElement, steps: Iterator[Step], suspended: Iterator[None] | None = None
    ) -> None:
        """Resumes the `suspended` step, if any, and then runs the remaining `steps` on `element`."""
        try:
            if suspended and not self._run_time_slice(element, steps, suspended):
                return
            for step in steps:
                if (computation := step(element)) and not self._run_time_slice(element, steps, computation):
                    return
        except BaseException as error:
            element.error = error
            element.decode_task = element.batch = element.prepared = None
        element.is_ready = True
        self._on_ready()

    def _run_time_slice(
        self, element: StreamElement, steps: Iterator[Step], computation: Iterator[None]
    ) -> bool:
        """Advances `computation` for about `TIME_SLICE_SECONDS`, and returns whether it has finished.

        Unless the pipeline is cancelled, an unfinished `computation` is resubmitted to the thread pool with
        `element` and its remaining `steps`.
        """
        deadline = time.monotonic() + TIME_SLICE_SECONDS
        for _ in computation:
            if self._is_cancelled:
                return False
            if time.monotonic() > deadline:
                self._thread_pool.submit(partial(self._run_steps, element, steps, computation))
                return False
        return True

    def _poll_source(self) -> StreamElement | None:
        """Polls `source`, appends the element to the reorder buffer, and clears `_is_polling`.

        Returns the element, or None if none is available or the pipeline is closed.
        """
        while not self._is_closed:
            self._has_wakeup = False
            try:
                element = self.source.poll()
            except BaseException as error:
                element = StreamElement(error, is_end=True)
            with self._lock:
                if element is None and self._has_wakeup:
                    continue
                self._is_polling = False
                if element is None or self._is_closed:
                    return None
                self._reorder_buffer.append(element)
                self._is_closed = element.is_end
                if len(self._reorder_buffer) >= self._credit:
                    self._backpressure_timer.start()
            self.wake()
            return element
        return None
