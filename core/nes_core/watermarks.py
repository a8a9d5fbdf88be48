"""The sentinel watermarks of a stream without a watermark and of a stream that has ended."""

from nes_core.windows import MAX_TIME

NO_WATERMARK = -1
"""The value of a stream's watermark before the first one is emitted. It is less than every timestamp."""

MAX_WATERMARK = MAX_TIME + (MAX_TIME >> 1)
"""The watermark of a stream that has ended. It fires every window, whatever its size and watermark delay."""
