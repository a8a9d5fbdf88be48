"""The pipeline source of a VALUES node."""

from __future__ import annotations

import pyarrow as pa

from nes_worker.runtime.pipeline import Waker
from nes_worker.runtime.sources.barriers import BarrierInjector
from nes_worker.runtime.stream_element import StreamElement
from nes_worker.state.snapshots import OperatorStateHandle


class ValuesSource:
    """Emits `batch`, then the end of the stream. Emits no rows if restored after the end of the stream."""

    is_unbounded = can_become_idle = False

    def __init__(self, batch: pa.RecordBatch, state_handle: OperatorStateHandle | None) -> None:
        snapshot = state_handle and state_handle.take_restored_snapshot()
        self._batch = batch if batch.num_rows and not (snapshot and snapshot["ended"]) else None
        self._state_handle = state_handle
        self._barrier_injector = BarrierInjector(state_handle.coordinator) if state_handle else None

    def start(self, waker: Waker) -> None:
        pass

    def poll(self) -> StreamElement:
        if self._state_handle and self._barrier_injector:
            if barrier := self._barrier_injector.take_pending_barrier():
                self._state_handle.add_snapshot(barrier, {"ended": self._batch is None})
                return StreamElement(barrier=barrier)
            self._state_handle.add_final_snapshot({"ended": True})
        return StreamElement(batch=self._batch, is_end=True)

    def set_idle_watermark(self, watermark: int) -> None:
        pass

    def cancel(self) -> None:
        pass
