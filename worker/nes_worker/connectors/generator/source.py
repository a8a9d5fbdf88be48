"""The Generator source: emits pseudorandom rows as CSV at a configured rate."""

from __future__ import annotations

import math
import threading
import time
from typing import Any, assert_never

from nes_core.connectors.formats import Format, Header, OutputFormat
from nes_core.connectors.generator import GeneratorSource, RateType
from nes_core.connectors.protocols import Context
from nes_core.options import make_option_error
from nes_worker.connectors.generator.rows import RowGenerator
from nes_worker.connectors.restore import get_saved_position
from nes_worker.formats.text_encoder import TextEncoder

_BATCH_BYTES = 1 << 20


def compute_due_row_count(options: GeneratorSource, start_time: float, seconds: float) -> float:
    """Returns the fractional number of rows due in the `seconds` after the Unix time `start_time`.

    The result is the integral of `options.rate` over that interval.
    """
    rate = dict(options.rate)
    match options.rate_type:
        case RateType.FIXED:
            return rate["emit_rate"] * seconds
        case RateType.SINUS:
            frequency = rate["frequency"]
            mid_phase, half_angle = frequency * (start_time + seconds / 2), frequency * seconds / 2
            sine_integral = 2 * math.sin(mid_phase) * math.sin(half_angle) / frequency
            return rate["amplitude"] * (seconds + sine_integral) / 2
        case _:
            assert_never(options.rate_type)


class GeneratorReader:
    live = True

    def __init__(self, options: GeneratorSource, context: Context) -> None:
        if len(options.fields) != len(context.schema):
            counts = f"{len(options.fields)} fields, but the source has {len(context.schema)} columns"
            raise make_option_error(f"SOURCE.GENERATOR_SCHEMA has {counts}")
        self._options = options
        self._row_generator = RowGenerator(options, context)
        self._encoder = TextEncoder(self._row_generator.schema, Format.CSV, OutputFormat(header=Header.NONE))
        self._max_row_count = math.inf if options.row_count is None else options.row_count
        self._max_runtime_seconds = math.inf if options.max_runtime_ms < 0 else options.max_runtime_ms / 1000
        self._peak_rate = next(value for key, value in options.rate if key != "frequency")
        self._monotonic_start_time: float | None = None
        self._unix_start_time: float | None = None
        self._elapsed_seconds = 0.0
        """The running time when the last batch was generated, excluding the time between attempts."""
        self._has_timed_out = False
        self._closed = threading.Event()
        self._pending_bytes = memoryview(b"")
        if saved_position := get_saved_position(context):
            self._row_generator.restore_state(saved_position["before"])
            self._unix_start_time = saved_position["unix_start"]
            self._elapsed_seconds = saved_position["seconds"]
            self._has_timed_out = (
                self._elapsed_seconds == self._max_runtime_seconds and self._unix_start_time is not None
            )
        self._state_before_batch, self._batch_row_count = self._row_generator.snapshot_state(), 0
        if saved_position and saved_position["pending"]:
            self._generate_batch(saved_position["rows"])
            self._pending_bytes = self._pending_bytes[-saved_position["pending"] :]

    def read_into(self, buffer: memoryview) -> int:
        if not self._pending_bytes and (row_count := self._wait_for_rows()):
            self._generate_batch(row_count)
        if self._closed.is_set():
            return 0
        count = min(len(buffer), len(self._pending_bytes))
        buffer[:count] = self._pending_bytes[:count]
        self._pending_bytes = self._pending_bytes[count:]
        return count

    def position(self) -> dict[str, Any]:
        """Returns the generator state, the elapsed time, and the unread byte count of the current batch.

        For a partly read batch, the state is from before that batch, so that a restore regenerates the batch.
        """
        state = self._state_before_batch if self._pending_bytes else self._row_generator.snapshot_state()
        return {
            "before": state,
            "rows": self._batch_row_count,
            "pending": len(self._pending_bytes),
            "unix_start": self._unix_start_time,
            "seconds": self._elapsed_seconds,
        }

    def close(self) -> None:
        self._closed.set()

    def _generate_batch(self, row_count: int) -> None:
        self._state_before_batch, self._batch_row_count = self._row_generator.snapshot_state(), row_count
        self._pending_bytes = self._encoder.encode(self._row_generator.generate_batch(row_count))

    def _wait_for_rows(self) -> int:
        """Blocks until rows are due and returns their count, which is 0 only at the end of the stream."""
        start_time = self._monotonic_start_time = (
            self._monotonic_start_time or time.monotonic() - self._elapsed_seconds
        )
        unix_time = self._unix_start_time = self._unix_start_time or time.time()
        generated_row_count = self._row_generator.generated_row_count
        batch_capacity = max(_BATCH_BYTES // self._row_generator.max_row_bytes, 1)
        max_batch_rows = int(min(batch_capacity, self._max_row_count - generated_row_count))
        flush_time = time.monotonic() - start_time + self._options.flush_interval_ms / 1000
        while max_batch_rows and not self._has_timed_out and not self._closed.is_set():
            now = self._elapsed_seconds = min(time.monotonic() - start_time, self._max_runtime_seconds)
            self._has_timed_out = now == self._max_runtime_seconds
            due_row_count = compute_due_row_count(self._options, unix_time, now) - generated_row_count
            if (
                due_row_count >= max_batch_rows
                or self._has_timed_out
                or (due_row_count >= 1 and now >= flush_time)
            ):
                return min(max(int(due_row_count), 0), max_batch_rows)
            seconds_to_next_row = (1 - due_row_count) / self._peak_rate
            seconds_to_full_batch = (max_batch_rows - due_row_count) / self._peak_rate
            delay_seconds = min(
                max(seconds_to_next_row, flush_time - now),
                seconds_to_full_batch,
                self._max_runtime_seconds - now,
            )
            self._closed.wait(min(delay_seconds, threading.TIMEOUT_MAX))
        return 0
