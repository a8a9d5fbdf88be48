"""The thread pool that runs all of a worker's computation."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np

from nes_worker.runtime.cpu_count import get_cpu_count


def _raise_mmap_threshold() -> None:
    """Makes glibc reuse freed blocks of up to 31 MiB, instead of faulting in new pages for each allocation.

    Freeing a large block raises glibc's dynamic mmap threshold to its size, up to 32 MiB. With another
    allocator this has no effect.
    """
    np.empty(31 << 20, np.uint8)


class ComputeThreadPool:
    """A fixed-size thread pool that starts tasks in submission order. A task must neither block nor raise.

    `ThreadPoolExecutor` is not used because its futures cost more than processing a small block.
    """

    def __init__(self, thread_count: int | None = None) -> None:
        """Starts `thread_count` threads, or `get_cpu_count()` threads if `thread_count` is None."""
        _raise_mmap_threshold()
        self.thread_count = thread_count or get_cpu_count()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.submit: Callable[[Callable[[], None]], None] = self._tasks.put
        self._threads = [
            threading.Thread(target=self._run_tasks, name=f"nes-pool-{index}", daemon=True)
            for index in range(self.thread_count)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Waits for all previously submitted tasks to finish, and joins the threads."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # Otherwise an idle thread would keep a finished query's state alive.
