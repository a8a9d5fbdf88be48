"""Decides when event-time windows fire, and rejects rows whose window has already fired."""

from __future__ import annotations

from nes_core.errors import Code, NesError
from nes_core.watermarks import MAX_WATERMARK, NO_WATERMARK
from nes_core.windows import MAX_TIME, Window
from nes_worker.event_time import NO_TIMESTAMP
from nes_worker.state import StateSnapshot


class WindowTrigger:
    """Tracks the input watermark and the first open window of one window operator. Both are monotonic."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._watermark = NO_WATERMARK
        self._first_open_index = 0
        self._min_timestamp, self._max_timestamp = MAX_TIME, NO_TIMESTAMP

    @property
    def last_fired_end(self) -> int:
        """The end timestamp of the last fired window, or 0 if no window has fired.

        A row with an earlier timestamp is late, unless it is in a gap between windows.
        """
        return self._window.get_end(self._first_open_index - 1) if self._first_open_index else 0

    @property
    def output_watermark(self) -> int:
        """The start of the first open window, a lower bound on the window start of every future result."""
        return min(self._window.get_start(self._first_open_index), MAX_WATERMARK)

    def advance_watermark(self, watermark: int) -> range:
        """Advances the input watermark to `watermark`, and returns the indices of the newly fired windows."""
        first_open_index = max(self._first_open_index, self._window.find_first_open_window(watermark))
        fired_windows = range(self._first_open_index, first_open_index)
        self._watermark, self._first_open_index = max(self._watermark, watermark), first_open_index
        return fired_windows

    def register_batch(self, min_timestamp: int, max_timestamp: int) -> None:
        """Records the timestamp range of a batch. Raises `NesError` if `min_timestamp` is in a fired window.

        `min_timestamp` must not be in a gap between windows.
        """
        self._min_timestamp = min(self._min_timestamp, min_timestamp)
        self._max_timestamp = max(self._max_timestamp, max_timestamp)
        if min_timestamp < self.last_fired_end:
            raise self._make_late_row_error(min_timestamp)

    def snapshot_state(self) -> StateSnapshot:
        return {"watermark": self._watermark, "earliest": self._min_timestamp, "latest": self._max_timestamp}

    def restore_state(self, snapshot: StateSnapshot) -> None:
        self.advance_watermark(snapshot["watermark"])
        self._min_timestamp, self._max_timestamp = snapshot["earliest"], snapshot["latest"]

    def get_metrics(self) -> dict[str, int]:
        """Returns the counts of open and fired windows in the input's timestamp range, including empty ones.

        If a window is open, `fires_at` is the end of the first open window plus the watermark delay.
        """
        window = self._window
        first_index = window.find_first_ending_after(self._min_timestamp)
        all_windows = range(first_index, self._max_timestamp // window.slide + 1)
        open_windows = range(max(first_index, self._first_open_index), all_windows.stop)
        metrics = {"open_windows": len(open_windows), "fired_windows": len(all_windows) - len(open_windows)}
        if open_windows:
            metrics["fires_at"] = window.get_end(open_windows.start) + window.watermark_delay
        return metrics

    def _make_late_row_error(self, timestamp: int) -> NesError:
        window_index = self._window.find_first_ending_after(timestamp)
        start, end = self._window.get_start(window_index), self._window.get_end(window_index)
        lateness = self._watermark + 1 - timestamp
        return NesError(
            Code.WindowingError,
            f"a row with time {timestamp} arrived {lateness} ms late, after its window "
            f"[{start}, {end}) had fired; "
            f"WATERMARK(<time column>, {lateness} MS) after the window would admit it, "
            "and sql.late_rows = DROP would drop it if it comes straight from a source",
        )
