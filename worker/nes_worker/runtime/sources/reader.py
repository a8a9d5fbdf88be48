"""The pipeline source that reads the splits of a connector."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence

from nes_core.errors import NesError, SourceLocation
from nes_worker.formats.base import DecodeTask
from nes_worker.runtime.metrics import WaitTimer
from nes_worker.runtime.pipeline import Waker
from nes_worker.runtime.sources.offsets import (
    CommitOnCheckpointTracker,
    CommitOnConsumeTracker,
    OffsetTracker,
)
from nes_worker.runtime.sources.read_budget import ReadBudget
from nes_worker.runtime.sources.reader_thread import ReaderThread
from nes_worker.runtime.sources.splits import OpenSplit
from nes_worker.runtime.stream_element import StreamElement
from nes_worker.state.snapshots import OperatorStateHandle


class SourceReader:
    """Reads one blocking split on a `ReaderThread`, or non-blocking `splits` in order on compute threads."""

    def __init__(
        self,
        splits: Sequence[OpenSplit],
        read_budget: ReadBudget,
        location: SourceLocation | None,
        state_handle: OperatorStateHandle | None,
    ) -> None:
        """Creates a reader for `splits`, whose read sizes `read_budget` determines.

        `location` is the position of the source's declaration, which is added to read errors. `state_handle`
        is None without checkpoints.
        """
        self.is_unbounded = self.can_become_idle = splits[0].reader.live
        self.idle_timer = WaitTimer()
        self.has_ended = False
        self.offset_tracker: OffsetTracker = (
            CommitOnCheckpointTracker(splits, state_handle) if state_handle else CommitOnConsumeTracker()
        )
        self._remaining_splits = deque(split for split in splits if not split.has_ended)
        self._split_readers = [split.reader for split in splits]
        self._snapshot_coordinator = state_handle.coordinator if state_handle else None
        self._read_budget = read_budget
        self._initial_read_sizes = deque([] if self.is_unbounded else read_budget.initial_read_sizes)
        self._location = location
        self._reader_thread: ReaderThread | None = None
        # If a file were closed during a read, that read could use a reassigned file descriptor.
        self._read_lock = threading.Lock()

    def start(self, waker: Waker) -> None:
        if self._snapshot_coordinator:
            self._snapshot_coordinator.add_begin_listener(waker.wake)
        if self.is_unbounded:
            self._reader_thread = ReaderThread("source", self._read_element, waker.wake)

    def poll(self) -> StreamElement | None:
        if barrier := self.offset_tracker.poll_barrier():
            return StreamElement(barrier=barrier)
        if self.is_unbounded:
            element = self._reader_thread.poll() if self._reader_thread else None
        else:
            with self._read_lock:
                element = self._read_element()
        if element:
            self.offset_tracker.on_polled(element)
        return element

    def set_idle_watermark(self, watermark: int) -> None:
        """Does nothing: the `WatermarkGeneratorDriver` downstream of the reader applies `watermark`."""

    def cancel(self) -> None:
        with self._read_lock:
            for split_reader in self._split_readers:
                split_reader.close()
        if self._reader_thread:
            self._reader_thread.cancel()

    def _read_element(self) -> StreamElement:
        initial_sizes = self._initial_read_sizes
        read_bytes = initial_sizes.popleft() if initial_sizes else self._read_budget.allocate_read_size(self)
        element = StreamElement()
        if not read_bytes:
            return element
        while self._remaining_splits:
            split = self._remaining_splits[0]
            element.decode_task = self._read_task(split, read_bytes)
            split.has_ended = element.decode_task is None
            self.offset_tracker.on_read(split, element)
            if not split.has_ended:
                return element
            self._remaining_splits.popleft()
            # A split that commits offsets stays open for its last commit.
            if not split.committer:
                split.reader.close()
        self.has_ended = element.is_end = True
        self._read_budget.remove_reader(self)
        return element

    def _read_task(self, split: OpenSplit, read_bytes: int) -> DecodeTask | None:
        self.idle_timer.start()
        try:
            return split.task_reader.read_task(read_bytes)
        except NesError as error:
            raise error.with_position(self._location) from None
        finally:
            self.idle_timer.stop()
