"""Merges several pipelines into one stream: combines their watermarks and aligns their barriers."""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from nes_core.watermarks import MAX_WATERMARK, NO_WATERMARK
from nes_proto.transport.messages import WatermarkStatus
from nes_worker.batch import Batch
from nes_worker.runtime.pipeline import Pipeline, PipelineSpec
from nes_worker.runtime.steps import prepare_input
from nes_worker.runtime.stream_element import StreamElement


@dataclass(slots=True, eq=False)
class _Input:
    """The state of one pipeline in an input gate."""

    pipeline: Pipeline
    input_index: int
    """The index of the operator input that `pipeline` feeds. Several pipelines may share an index."""
    is_unbounded: bool
    snapshot_key: str
    metric_id: int
    watermark: int = NO_WATERMARK
    watermark_status: WatermarkStatus | None = None
    barrier: int = 0
    """The checkpoint id of the barrier on which `pipeline` is blocked, or 0 if it is not blocked."""
    rank: tuple[int, int] = (NO_WATERMARK, 0)
    """The sort key (`watermark`, sequence number), which polls inputs with equal watermarks round-robin."""
    source_watermark: int = NO_WATERMARK
    """`watermark_status.watermark`, or `watermark` if `watermark_status` is None."""
    ready_list: list[_Input] | None = None
    """The gate's list of ready inputs that contains this input, or None if this input is not ready."""

    @property
    def is_idle(self) -> bool:
        return bool(self.watermark_status and self.watermark_status.is_idle)


_get_rank = attrgetter("rank")


class InputGate:
    """Merges the input pipelines of a stateful operator or a sink, and tracks their minimum watermark.

    A pipeline that is ahead in event time only fills windows that cannot fire yet, so it is paused while a
    slower bounded pipeline catches up. If the slowest pipeline is unbounded, that wait has no bound, so then
    only bounded pipelines are paused, and only if `is_windowed` is true. The slowest pipeline is never
    paused, nor is a pipeline that determines the idle watermark.

    A pipeline that has delivered a barrier is blocked until all open pipelines have delivered that barrier.
    No pipeline is paused during this alignment.

    A source may have thousands of splits, so an element costs a binary search and no scan of the pipelines.
    """

    def __init__(
        self,
        inputs: Sequence[Sequence[PipelineSpec]],
        prepare_batch: Callable[[Batch, int], object],
        *,
        is_windowed: bool,
    ) -> None:
        """Creates a `Pipeline` for each spec in `inputs`, which lists the specs by input index.

        `prepare_batch(batch, input_index)` runs as the last step of every pipeline. `is_windowed` is whether
        the consumer buffers rows until the watermark passes them.
        """
        self._all_inputs = [
            _Input(
                Pipeline(spec.with_step(partial(prepare_input, prepare_batch, input_index))),
                input_index,
                spec.source.is_unbounded,
                spec.snapshot_key,
                spec.source_metrics.id,
            )
            for input_index, specs in enumerate(inputs)
            for spec in specs
        ]
        self._open_inputs = self._all_inputs.copy()
        """The inputs that have not ended, sorted by rank."""
        sources = (entry.pipeline.source for entry in self._all_inputs)
        self._idle_watermark_targets = [source for source in sources if source.can_become_idle]
        self._sequence_numbers = itertools.count()
        self._rank_inputs()
        self._notified_inputs = deque(self._open_inputs)
        """The inputs that may have an element ready. Any thread may append to this queue."""
        self._ready_bounded_inputs: list[_Input] = []
        """The bounded inputs with a ready element and `source_watermark >= watermark`, sorted by `rank`."""
        self._ready_other_inputs: list[_Input] = []
        """The inputs with a ready element that are not in `_ready_bounded_inputs`, sorted by `rank`."""
        self._active_watermarks: list[int] = []
        """The sorted `source_watermark`s of the open, non-idle inputs, once `watermark_status` is set."""
        self._blocked_inputs: list[_Input] = []
        self._is_windowed = is_windowed
        self._max_source_watermark = self._idle_watermark = NO_WATERMARK
        self._pending_barrier = 0
        self.is_unbounded = any(entry.is_unbounded for entry in self._all_inputs)
        self.watermark = NO_WATERMARK
        """The non-decreasing minimum watermark of the open pipelines, or `MAX_WATERMARK` if none is open."""
        self.watermark_status: WatermarkStatus | None = None
        """The combined status of all pipelines, or None until a pipeline reports a status."""
        self.row_counts = [0] * len(inputs)

    @property
    def has_ended(self) -> bool:
        return not self._open_inputs

    @property
    def is_idle(self) -> bool:
        return bool(self.watermark_status and self.watermark_status.is_idle)

    @property
    def has_elements_in_flight(self) -> bool:
        """Whether the reorder buffer of any pipeline contains an element, ready or not."""
        return not all(entry.pipeline.is_empty for entry in self._all_inputs)

    def start(self, on_ready: Callable[[], None]) -> None:
        """Starts the pipelines. Compute threads call `on_ready` whenever `poll` may have a new element."""
        for entry in self._all_inputs:
            entry.pipeline.start(partial(self._on_element_ready, entry, on_ready))

    def cancel(self) -> None:
        for entry in self._all_inputs:
            entry.pipeline.cancel()

    def set_idle_watermark(self, watermark: int) -> None:
        if watermark > self._idle_watermark:
            self._idle_watermark = watermark
            for source in self._idle_watermark_targets:
                source.set_idle_watermark(watermark)

    def poll(self) -> tuple[StreamElement, int] | None:
        """Removes and returns the next element with its input index, or returns None if none is ready.

        Also updates `watermark`, which takes effect after the rows of that element.
        """
        self._collect_ready_inputs()
        if not (entry := self._select_input()) or not (element := entry.pipeline.peek_element()):
            return None
        entry.pipeline.pop_element()
        assert entry.ready_list
        entry.ready_list.remove(entry)
        entry.ready_list = None
        self._notified_inputs.append(entry)
        self._apply_element(entry, element)
        return element, entry.input_index

    def take_aligned_barrier(self) -> int:
        """Returns the checkpoint id of the barrier that all open pipelines have delivered, and unblocks them.

        Returns 0 if no barrier is aligned. The consumer must call this method after handling each element.
        """
        if not self._pending_barrier or len(self._blocked_inputs) < len(self._open_inputs):
            return 0
        for entry in self._blocked_inputs:
            entry.barrier = 0
        self._notified_inputs += self._blocked_inputs
        barrier, self._pending_barrier, self._blocked_inputs = self._pending_barrier, 0, []
        return barrier

    def snapshot_watermarks(self) -> dict[str, int]:
        return {entry.snapshot_key: entry.watermark for entry in self._open_inputs}

    def restore_watermarks(self, watermarks: Mapping[str, int]) -> None:
        for entry in self._open_inputs:
            entry.watermark = entry.source_watermark = watermarks.get(entry.snapshot_key, NO_WATERMARK)
        self._rank_inputs()

    def get_slowest_metric_id(self) -> int | None:
        return next((entry.metric_id for entry in self._open_inputs[:1]), None)

    def read_metrics(self) -> dict[str, int]:
        watermark = self.watermark
        metrics = {"watermark": watermark} if NO_WATERMARK < watermark < MAX_WATERMARK else {}
        if self.watermark_status:
            metrics["idle"] = int(self.is_idle and not self.has_ended)
        return metrics

    def _rank_inputs(self) -> None:
        for entry in self._open_inputs:
            entry.rank = entry.watermark, next(self._sequence_numbers)
        self._open_inputs.sort(key=_get_rank)

    def _on_element_ready(self, entry: _Input, on_ready: Callable[[], None]) -> None:
        self._notified_inputs.append(entry)
        on_ready()

    def _collect_ready_inputs(self) -> None:
        """Moves each entry of `_notified_inputs` that has a ready element and no barrier to a ready list.

        Raises the `error` of that element, even if its input is paused.
        """
        while self._notified_inputs:
            entry = self._notified_inputs.popleft()
            if entry.ready_list or not (element := entry.pipeline.peek_element()):
                continue
            if element.error:
                raise element.error
            if not entry.barrier:
                is_other = entry.is_unbounded or entry.source_watermark < entry.watermark
                entry.ready_list = self._ready_other_inputs if is_other else self._ready_bounded_inputs
                insort(entry.ready_list, entry, key=_get_rank)

    def _select_input(self) -> _Input | None:
        """Returns the ready, unpaused input with the lowest `rank`, or None if there is none."""
        selected, status = None, self.watermark_status
        for ready_list in self._ready_bounded_inputs, self._ready_other_inputs:
            for entry in ready_list:
                if self._pending_barrier or not self._is_paused(entry):
                    selected = entry if selected is None or entry.rank < selected.rank else selected
                    break
                # All inputs after a paused one are paused too, unless one may determine the idle watermark.
                if not status or (
                    ready_list is self._ready_bounded_inputs and entry.watermark > status.watermark
                ):
                    break
        return selected

    def _is_paused(self, entry: _Input) -> bool:
        if self.watermark_status and entry.source_watermark <= self.watermark_status.watermark:
            return False
        slowest = self._open_inputs[0]
        return entry.watermark > slowest.watermark and (
            not slowest.is_unbounded or (self._is_windowed and not entry.is_unbounded)
        )

    def _apply_element(self, entry: _Input, element: StreamElement) -> None:
        self.row_counts[entry.input_index] += element.row_count
        if element.barrier:
            self._pending_barrier = entry.barrier = element.barrier
            self._blocked_inputs.append(entry)
        entry.watermark = max(entry.watermark, element.watermark)
        if self.watermark_status or element.watermark_status:
            self._update_watermark_status(entry, element)
        else:
            entry.source_watermark = entry.watermark
            self._max_source_watermark = max(self._max_source_watermark, entry.watermark)
        # Status calls read the list concurrently, so the new entry is inserted before the old is deleted.
        open_inputs = self._open_inputs
        old_index = bisect_left(open_inputs, entry.rank, key=_get_rank)
        entry.rank = entry.watermark, next(self._sequence_numbers)
        if not element.is_end:
            insort(open_inputs, entry, lo=old_index + 1, key=_get_rank)
        del open_inputs[old_index]
        self.watermark = max(self.watermark, open_inputs[0].watermark) if open_inputs else MAX_WATERMARK

    def _update_watermark_status(self, entry: _Input, element: StreamElement) -> None:
        if not self.watermark_status:
            self._active_watermarks = sorted(other.source_watermark for other in self._open_inputs)
        active_watermarks = self._active_watermarks
        if not entry.is_idle:
            del active_watermarks[bisect_left(active_watermarks, entry.source_watermark)]
        status = entry.watermark_status = element.watermark_status or entry.watermark_status
        entry.source_watermark = status.watermark if status else entry.watermark
        self._max_source_watermark = max(self._max_source_watermark, entry.source_watermark)
        if not (element.is_end or entry.is_idle):
            insort(active_watermarks, entry.source_watermark)
        watermark = active_watermarks[0] if active_watermarks else self._max_source_watermark
        self.watermark_status = WatermarkStatus(watermark, is_idle=not active_watermarks)
