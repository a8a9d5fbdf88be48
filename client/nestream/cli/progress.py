"""A progress line for long-running queries, drawn on standard error if that is a terminal."""

from __future__ import annotations

import logging
import math
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from nes_coordinator.script_runner import get_source_options
from nes_core.connectors.file import FileSource
from nes_core.plan import Sink

if TYPE_CHECKING:
    from nes_coordinator.jobs.handle import QueryHandle

_DISPLAY_DELAY_SECONDS = 1.0
"""The delay between the last output to the terminal and the display of the progress line."""
_REFRESH_SECONDS = 0.2
_BAR_WIDTH = 20


class ProgressLine:
    def __init__(self, local_files: bool) -> None:
        self._local_files = local_files
        self._enabled = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        # Output to a pipe may reach the same terminal through the next command.
        self._shares_terminal = self._enabled and not stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        self._lock = threading.Lock()
        self._visible = False
        self._hidden_until = 0.0
        for handler in logging.getLogger().handlers if self._enabled else ():
            handler.addFilter(self._hide_line_before_logging)

    def close(self) -> None:
        self._enabled = False
        self._hide_line(math.inf)
        for handler in logging.getLogger().handlers:
            handler.removeFilter(self._hide_line_before_logging)

    @contextmanager
    def track_query(self, query: QueryHandle) -> Iterator[None]:
        done = threading.Event()
        # A Print sink writes to the terminal without calling `suspend_progress`.
        if self._enabled and not (query.plan.config and query.plan.config.connector.upper() == "PRINT"):
            self._hide_line(_DISPLAY_DELAY_SECONDS)
            threading.Thread(
                target=self._run_refresh_loop, args=(query, done), name="nes-progress", daemon=True
            ).start()
        try:
            yield
        finally:
            done.set()
            self._hide_line(_DISPLAY_DELAY_SECONDS)

    @contextmanager
    def suspend_progress(self) -> Iterator[None]:
        """Hides the progress line while the `with` block writes to standard output."""
        if self._shares_terminal:
            self._hide_line(math.inf)
        yield
        if self._shares_terminal:
            self._hide_line(_DISPLAY_DELAY_SECONDS)

    def _hide_line_before_logging(self, _: logging.LogRecord) -> bool:
        self._hide_line(_DISPLAY_DELAY_SECONDS)
        return True

    def _hide_line(self, seconds: float) -> None:
        with self._lock:
            self._hidden_until = time.monotonic() + seconds
            if self._visible:
                self._draw_line("")

    def _run_refresh_loop(self, query: QueryHandle, done: threading.Event) -> None:
        start_time, total_bytes = (
            time.monotonic(),
            _compute_input_bytes(query.plan) if self._local_files else 0,
        )
        while not done.wait(_REFRESH_SECONDS):
            text = _format_progress(query, total_bytes, time.monotonic() - start_time)
            with self._lock:
                if self._enabled and not done.is_set() and time.monotonic() >= self._hidden_until:
                    self._draw_line(text)

    def _draw_line(self, text: str) -> None:
        # A closed terminal must not fail the query.
        with suppress(OSError):
            descriptor = sys.stderr.fileno()
            columns = os.get_terminal_size(descriptor).columns or 80
            os.write(descriptor, f"\r{text[: columns - 1]}\x1b[K".encode())
        self._visible = bool(text)


def _compute_input_bytes(plan: Sink) -> int:
    """Returns the total `bytes_in` that the sources of `plan` will report, or 0 if it is unknown."""
    total_bytes = 0
    for source in get_source_options(plan):
        if not isinstance(source, FileSource) or source.live or source.compression:
            return 0
        path = Path(source.path)
        if path.suffix.lower() in (".gz", ".parquet") or not path.is_file():
            return 0
        total_bytes += path.stat().st_size
    return total_bytes


def _format_progress(query: QueryHandle, total_bytes: int, seconds: float) -> str:
    from rich.filesize import decimal

    from nes_coordinator.diagnosis import OperatorGraph

    sources = OperatorGraph(query.status()).sources
    row_count, bytes_read = (
        sum(each["rows_out"] for each in sources),
        sum(each["bytes_in"] for each in sources),
    )
    elapsed = timedelta(seconds=int(seconds))
    text = f"{row_count:,} rows read, {decimal(bytes_read)}, {row_count / seconds:,.0f} rows/s, {elapsed}"
    if not total_bytes:
        return text
    fraction = min(bytes_read / total_bytes, 1)
    return f"{'█' * int(fraction * _BAR_WIDTH):░<{_BAR_WIDTH}} {fraction:4.0%} {text}"
