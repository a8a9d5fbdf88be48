"""The boundaries of tumbling and sliding windows."""

from __future__ import annotations

from dataclasses import dataclass

MAX_TIME = 1 << 62
"""The exclusive upper bound of a timestamp in milliseconds, so that adding a window size cannot overflow."""


@dataclass(frozen=True)
class Window:
    """A window definition. The window with index k >= 0 is [k * slide, k * slide + size) in milliseconds."""

    size: int
    slide: int
    watermark_delay: int = 0
    """The milliseconds by which the watermark must pass the end of a window to fire the window.

    This is the `n` of `WATERMARK(ts, n)`.
    """

    def get_start(self, window_index: int) -> int:
        return window_index * self.slide

    def get_end(self, window_index: int) -> int:
        return window_index * self.slide + self.size

    def find_first_ending_after(self, time: int) -> int:
        """Returns the index of the first window that ends after `time`.

        That window contains `time`, unless `time` is in a gap between two windows.
        """
        return max(0, (time - self.size) // self.slide + 1)

    def find_first_open_window(self, watermark: int) -> int:
        """Returns the index of the first window that `watermark` does not fire."""
        return self.find_first_ending_after(watermark - self.watermark_delay)
