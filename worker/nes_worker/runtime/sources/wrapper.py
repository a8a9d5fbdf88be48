"""The base class of pipeline sources that wrap another source and wake its pipeline from a timer."""

from __future__ import annotations

from collections.abc import Callable

from nes_worker.runtime.pipeline import PipelineSource, Waker, do_nothing


class SourceWrapper:
    """A base class that delegates every `PipelineSource` member except `poll` to `source`."""

    def __init__(self, source: PipelineSource) -> None:
        self._source = source
        self.is_unbounded = source.is_unbounded
        self.can_become_idle = source.can_become_idle
        self._wake: Callable[[], None] = do_nothing

    def start(self, waker: Waker) -> None:
        self._wake = waker.wake
        self._source.start(waker)

    def set_idle_watermark(self, watermark: int) -> None:
        self._source.set_idle_watermark(watermark)

    def cancel(self) -> None:
        self._source.cancel()
        self._wake = do_nothing
