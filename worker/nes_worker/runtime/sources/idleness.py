"""Detects idle sources, so that they do not block the watermark of a window.

Excluding an idle input from the minimum watermark would violate the watermark's guarantee, because a partial
aggregate or another window between the source and that window may still buffer rows. So the source's own
watermark is advanced instead, and downstream operators behave as if a later row had arrived.

A `WatermarkStatus` is sent downstream along with the watermarks. From it, each window derives its *idle
watermark*: the minimum watermark of its active sources, or the maximum of all sources if all are idle or have
ended. The idle watermark is sent upstream, also over channels, and a source that is still idle advances
to it.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from nes_core.watermarks import NO_WATERMARK
from nes_proto.transport.messages import WatermarkStatus
from nes_worker.runtime.pipeline import PipelineSource, Waker
from nes_worker.runtime.sources.wrapper import SourceWrapper
from nes_worker.runtime.stream_element import StreamElement


class IdlenessDetector(SourceWrapper):
    """Wraps an unbounded `source`, and emits a `WatermarkStatus` when `source` becomes idle or active.

    `source` is idle after `idle_timeout_ms` without an element. Only an empty `poll` marks it as idle, and a
    pipeline under backpressure does not poll.
    """

    def __init__(
        self, source: PipelineSource, idle_timeout_ms: int, request_timer_call: Callable[[], None]
    ) -> None:
        """Wraps `source`. `request_timer_call` must cause the fragment's thread to call `on_timer`."""
        super().__init__(source)
        self._request_timer_call = request_timer_call
        self._idle_timeout = idle_timeout_ms / 1000
        self._idle_deadline = 0.0
        self._is_idle = self._is_timer_scheduled = False
        self._deferred_element: StreamElement | None = None

    def start(self, waker: Waker) -> None:
        self._idle_deadline = time.monotonic() + self._idle_timeout
        super().start(waker)

    def poll(self) -> StreamElement | None:
        element, self._deferred_element = self._deferred_element or self._source.poll(), None
        if element and element.barrier:
            return element
        if element:
            if self._is_idle:
                # The status is a separate element, so that it does not wait for the rows to be decoded.
                self._is_idle, self._deferred_element = False, element
                return StreamElement(watermark_status=WatermarkStatus(NO_WATERMARK, is_idle=False))
            self._idle_deadline = time.monotonic() + self._idle_timeout
            if not self._is_timer_scheduled:
                self._request_timer_call()
        elif not self._is_idle and time.monotonic() >= self._idle_deadline:
            self._is_idle = True
            return StreamElement(watermark_status=WatermarkStatus(NO_WATERMARK, is_idle=True))
        return element

    def on_timer(self) -> float | None:
        """Returns the seconds until `_idle_deadline`, or None if that deadline has passed.

        In the latter case, wakes the pipeline unless the source is already marked as idle.
        """
        # Cleared before the deadline is read, so that a concurrent poll requests another call.
        self._is_timer_scheduled = False
        if (remaining_seconds := self._idle_deadline - time.monotonic()) > 0:
            self._is_timer_scheduled = True
            return remaining_seconds
        if not self._is_idle:
            self._wake()
        return None
