"""The pipeline source that receives from another worker's fragment."""

from __future__ import annotations

from nes_core.watermarks import NO_WATERMARK
from nes_proto.transport.channel import InputChannel
from nes_worker.runtime.metrics import Counters, WaitTimer
from nes_worker.runtime.pipeline import Waker
from nes_worker.runtime.sources.reader_thread import ReaderThread
from nes_worker.runtime.stream_element import StreamElement


class InputClosedError(Exception):
    """Raised when an input channel is closed locally.

    The fragment then ends without reporting an error or emitting the end of the stream.
    """


class ChannelSource:
    """Converts the messages of `channel` to stream elements."""

    # Even a sender that was planned as bounded can become idle, if its file is a named pipe.
    can_become_idle = True

    def __init__(self, channel: InputChannel, *, is_unbounded: bool) -> None:
        self.is_unbounded = is_unbounded
        self._channel = channel
        self._reader_thread: ReaderThread | None = None
        self._counters = Counters("rows_out", "bytes_in", "ended")
        self._idle_timer = WaitTimer()

    def start(self, waker: Waker) -> None:
        self._reader_thread = ReaderThread("receive", self._receive_element, waker.wake)

    def poll(self) -> StreamElement | None:
        return self._reader_thread.poll() if self._reader_thread else None

    def set_idle_watermark(self, watermark: int) -> None:
        self._channel.set_idle_watermark(watermark)

    def cancel(self) -> None:
        self._channel.close()
        if self._reader_thread:
            self._reader_thread.cancel()

    def read_metrics(self) -> dict[str, int]:
        counters = self._counters.read_values()
        return {
            **counters,
            "rows_in": counters["rows_out"],
            "bytes_out": counters["bytes_in"],
            "idle_ms": self._idle_timer.read_times().current_ms,
        }

    def _receive_element(self) -> StreamElement:
        self._idle_timer.start()
        message = self._channel.receive()
        self._idle_timer.stop()
        if message is None:
            raise InputClosedError
        element = StreamElement(
            watermark=NO_WATERMARK if message.watermark is None else message.watermark,
            watermark_status=message.watermark_status,
            barrier=message.barrier,
            is_end=message.is_end,
        )
        if message.batch is not None and message.batch.num_rows:
            element.batch = message.batch
            self._counters.add("rows_out", message.batch.num_rows)
            self._counters.add("bytes_in", message.batch.get_total_buffer_size())
        if message.is_end:
            self._counters.add("ended", 1)
        return element
