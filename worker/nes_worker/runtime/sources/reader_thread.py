"""Runs a blocking read on a dedicated thread, because compute threads must not block."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from nes_worker.runtime.stream_element import StreamElement


class ReaderThread:
    """A thread that prefetches one element at a time.

    It calls `read_element`, then `on_ready`, and then blocks until `poll` has returned the element.
    """

    def __init__(
        self, name: str, read_element: Callable[[], StreamElement], on_ready: Callable[[], None]
    ) -> None:
        self._elements: SimpleQueue[StreamElement] = SimpleQueue()
        self._read_requests: SimpleQueue[bool] = SimpleQueue()
        """The thread's command queue: True requests the next element, and False terminates the thread."""
        threading.Thread(
            target=self._read_elements, args=(read_element, on_ready), name=f"nes-{name}", daemon=True
        ).start()

    def poll(self) -> StreamElement | None:
        try:
            element = self._elements.get_nowait()
        except Empty:
            return None
        self._read_requests.put(not element.is_end)
        return element

    def cancel(self) -> None:
        """Terminates the thread after the current `read_element` call.

        The caller must close the resource on which that call is blocked.
        """
        self._read_requests.put(False)

    def _read_elements(self, read_element: Callable[[], StreamElement], on_ready: Callable[[], None]) -> None:
        while True:
            try:
                self._elements.put(read_element())
            except BaseException as error:
                self._elements.put(StreamElement(error, is_end=True))
            on_ready()
            if not self._read_requests.get():
                return
