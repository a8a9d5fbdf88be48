"""Tracks the offsets of a reader's splits, to store them in checkpoints and to commit them to a broker."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from nes_core.connectors.protocols import OffsetCommitter
from nes_worker.runtime.sources.barriers import BarrierInjector
from nes_worker.runtime.sources.splits import OpenSplit
from nes_worker.runtime.stream_element import StreamElement
from nes_worker.state import StateSnapshot
from nes_worker.state.snapshots import OperatorStateHandle


class OffsetTracker(Protocol):
    """Tracks split offsets as each element of a `SourceReader` is read, polled and consumed."""

    def on_read(self, split: OpenSplit, element: StreamElement) -> None:
        """Handles a read from `split`, which has either filled `element` or set `split.has_ended`."""

    def on_polled(self, element: StreamElement) -> None:
        """Handles the entry of `element` into the pipeline, where it precedes every later barrier."""

    def on_consumed(self, element: StreamElement) -> None:
        """Handles the removal of `element` from the pipeline by its consumer."""

    def poll_barrier(self) -> int:
        """Returns the id of the checkpoint whose barrier must be emitted now, or 0 if there is none."""


class CommitOnConsumeTracker:
    """The `OffsetTracker` for queries without checkpoints.

    Commits the offset of an element as soon as a stateful operator or the sink consumes that element.
    """

    def __init__(self) -> None:
        self._uncommitted: deque[tuple[StreamElement, OffsetCommitter, Any]] = deque()

    def on_read(self, split: OpenSplit, element: StreamElement) -> None:
        if split.committer and not split.has_ended:
            self._uncommitted.append((element, split.committer, split.committer.position()))

    def on_polled(self, element: StreamElement) -> None:
        pass

    def on_consumed(self, element: StreamElement) -> None:
        if self._uncommitted and self._uncommitted[0][0] is element:
            _, committer, position = self._uncommitted.popleft()
            committer.commit(position)

    def poll_barrier(self) -> int:
        return 0


class _PrefetchedState(NamedTuple):
    """The state of one split after `element` was read."""

    element: StreamElement
    snapshot_key: str
    snapshot: StateSnapshot


class CommitOnCheckpointTracker:
    """The `OffsetTracker` for queries with checkpoints. Commits offsets once their checkpoint is durable.

    An unbounded split is prefetched, so a barrier stores the offsets of the last polled element, and not the
    current offsets of `splits`.
    """

    def __init__(self, splits: Sequence[OpenSplit], state_handle: OperatorStateHandle) -> None:
        self._state_handle = state_handle
        self._barrier_injector = BarrierInjector(state_handle.coordinator)
        self._committers = {split.snapshot_key: split.committer for split in splits if split.committer}
        self._polled_states = {split.snapshot_key: split.snapshot_state() for split in splits}
        self._prefetched_states: deque[_PrefetchedState] = deque()
        self._last_checkpoint: tuple[int, StateSnapshot] = 0, {}
        # If a LIMIT cancels the reader, later checkpoints still list all splits, with these initial states.
        state_handle.add_final_snapshot(self._polled_states)
        state_handle.coordinator.add_commit_listener(self._commit_offsets)

    def on_read(self, split: OpenSplit, element: StreamElement) -> None:
        self._prefetched_states.append(_PrefetchedState(element, split.snapshot_key, split.snapshot_state()))

    def on_polled(self, element: StreamElement) -> None:
        while self._prefetched_states and self._prefetched_states[0].element is element:
            _, snapshot_key, snapshot = self._prefetched_states.popleft()
            self._polled_states[snapshot_key] = snapshot
        if element.is_end and not element.error:
            self._state_handle.add_final_snapshot(self._polled_states)

    def on_consumed(self, element: StreamElement) -> None:
        pass

    def poll_barrier(self) -> int:
        if checkpoint_id := self._barrier_injector.take_pending_barrier():
            self._last_checkpoint = checkpoint_id, dict(self._polled_states)
            self._state_handle.add_snapshot(*self._last_checkpoint)
        return checkpoint_id

    def _commit_offsets(self, checkpoint_id: int) -> None:
        last_checkpoint_id, states = self._last_checkpoint
        if last_checkpoint_id == checkpoint_id:
            for snapshot_key, committer in self._committers.items():
                committer.commit(states[snapshot_key]["position"])
