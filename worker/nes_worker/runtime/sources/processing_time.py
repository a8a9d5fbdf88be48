"""Advances the ingestion-time watermark while no rows arrive."""

from __future__ import annotations

import time

from nes_core.watermarks import NO_WATERMARK
from nes_core.windows import Window
from nes_worker.runtime.pipeline import PipelineSource
from nes_worker.runtime.sources.wrapper import SourceWrapper
from nes_worker.runtime.stream_element import StreamElement

_MAX_TIMER_INTERVAL_SECONDS = 60.0
"""The maximum timer interval, which bounds a window's firing delay if the wall clock jumps forward."""
_MIN_TIMER_INTERVAL_MS = 25


class ProcessingTimeTrigger(SourceWrapper):
    """Wraps the driver of an `IngestionTimeAssigner`, and emits a watermark only when a window ends.

    More frequent watermarks would fire no window. They would consume CPU time in an idle query, and the input
    gate would pause a file for being ahead of an idle stream.
    """

    def __init__(self, source: PipelineSource, window: Window) -> None:
        super().__init__(source)
        self._window = window
        self._first_open_index = 0
        self._next_wakeup_ms = 0

    def poll(self) -> StreamElement | None:
        while element := self._source.poll():
            first_open_index = self._window.find_first_open_window(element.watermark)
            element.watermark = NO_WATERMARK
            element.watermark_status = None  # Processing time is never idle.
            if first_open_index > self._first_open_index:
                self._first_open_index = first_open_index
                element.watermark = self._get_firing_time(first_open_index - 1)
                return element
            if element.batch is not None or element.barrier or element.is_end:
                return element
        return None

    def on_timer(self) -> float:
        """Wakes the pipeline if a window has ended, and returns the seconds until the next call."""
        now_ms = time.time_ns() // 1_000_000
        if now_ms >= self._next_wakeup_ms:
            firing_time = self._get_firing_time(self._window.find_first_open_window(now_ms))
            self._next_wakeup_ms = max(firing_time, now_ms + _MIN_TIMER_INTERVAL_MS)
            self._wake()
        return min((self._next_wakeup_ms - now_ms) / 1000, _MAX_TIMER_INTERVAL_SECONDS)

    def _get_firing_time(self, window_index: int) -> int:
        return self._window.get_end(window_index) + self._window.watermark_delay
