"""Distributes the elements of one pipeline to several consumers, so that a shared subplan runs once.

The consumer that is ahead pulls from the pipeline, and the elements are queued for the others. In general
those queues must be unbounded: the consumers may be the inputs of one join, which pauses one input until the
other has advanced. Unbounded inputs are never paused for each other, so the queues of an unbounded source
can have a capacity, which propagates backpressure.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from nes_worker.runtime.memory import MemoryAccount
from nes_worker.runtime.pipeline import Pipeline, PipelineSpec, Waker, do_nothing
from nes_worker.runtime.stream_element import StreamElement


class Tee:
    def __init__(
        self, spec: PipelineSpec, memory_account: MemoryAccount, row_bytes: int, capacity: float = math.inf
    ) -> None:
        """Creates the shared pipeline from `spec`.

        `capacity` is the maximum number of elements in each branch's queue. Each queued row adds `row_bytes`
        to `memory_account`.
        """
        self._pipeline = Pipeline(spec)
        self.source = spec.source
        self.output_metrics = spec.output_metrics
        self._memory_account = memory_account
        self._row_bytes = row_bytes
        self._capacity = capacity
        self._lock = threading.Lock()
        self._queues: dict[TeeBranch, deque[StreamElement]] = {}
        self._has_started = False

    def add_branch(self) -> TeeBranch:
        """Creates and returns the `TeeBranch` of a new consumer. Must be called before `start`."""
        branch = TeeBranch(self)
        self._queues[branch] = deque()
        return branch

    def start(self) -> None:
        """Starts the shared pipeline. Thread-safe and idempotent, since each branch calls it."""
        with self._lock:
            had_started, self._has_started = self._has_started, True
        if not had_started:
            self._pipeline.start(self._wake_branches)

    def poll_branch(self, branch: TeeBranch) -> StreamElement | None:
        with self._lock:
            own_queue = self._queues.get(branch)
            was_full = self._is_full()
            can_pull = own_queue is not None and not own_queue and not was_full
            pulled = self._pipeline.peek_element() if can_pull else None
            if pulled:
                self._pipeline.pop_element()
                for queue in self._queues.values():
                    queue.append(replace(pulled, is_ready=False))
                    self._memory_account.add_bytes(self._estimate_bytes(pulled))
            element = own_queue.popleft() if own_queue else None
            self._memory_account.add_bytes(-self._estimate_bytes(element) if element else 0)
            has_regained_capacity = was_full and not self._is_full()
        if pulled or has_regained_capacity:
            self._wake_branches()
        return element

    def cancel_branch(self, branch: TeeBranch) -> None:
        """Discards the queue of `branch`. Cancelling the last branch cancels the shared pipeline."""
        with self._lock:
            self._memory_account.add_bytes(-sum(map(self._estimate_bytes, self._queues.pop(branch, ()))))
            has_branches = bool(self._queues)
        if not has_branches:
            self._pipeline.cancel()
        self._wake_branches()

    def _estimate_bytes(self, element: StreamElement) -> int:
        return 0 if element.batch is None else int(element.batch.num_rows) * self._row_bytes

    def _is_full(self) -> bool:
        return any(len(queue) >= self._capacity for queue in self._queues.values())

    def _wake_branches(self) -> None:
        for branch in list(self._queues):
            branch.wake()


class TeeBranch:
    """The `PipelineSource` of one consumer of a tee."""

    def __init__(self, tee: Tee) -> None:
        self._tee = tee
        self.is_unbounded = tee.source.is_unbounded
        self.can_become_idle = tee.source.can_become_idle
        self.wake: Callable[[], None] = do_nothing

    def start(self, waker: Waker) -> None:
        self.wake = waker.wake
        self._tee.start()

    def poll(self) -> StreamElement | None:
        return self._tee.poll_branch(self)

    def set_idle_watermark(self, watermark: int) -> None:
        self._tee.source.set_idle_watermark(watermark)

    def cancel(self) -> None:
        self.wake = do_nothing
        self._tee.cancel_branch(self)
