"""Drives a stateful operator. A driver consumes its input pipelines, and is the source of the next one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from nes_core.watermarks import NO_WATERMARK
from nes_proto.transport.messages import WatermarkStatus
from nes_worker.batch import Batch
from nes_worker.operators.base import Operator
from nes_worker.operators.watermarks import WatermarkGenerator
from nes_worker.runtime.input_gate import InputGate
from nes_worker.runtime.memory import MemoryAccount
from nes_worker.runtime.pipeline import TIME_SLICE_SECONDS, PipelineSpec, Waker, do_nothing
from nes_worker.runtime.stream_element import StreamElement
from nes_worker.state import StateSnapshot
from nes_worker.state.snapshots import OperatorStateHandle


class StatefulOperatorDriver:
    """A `PipelineSource` that passes the elements of an input gate to `operator`, and emits its output."""

    can_become_idle = True

    def __init__(
        self,
        operator: Operator,
        inputs: Sequence[Sequence[PipelineSpec]],
        memory_account: MemoryAccount,
        state_handle: OperatorStateHandle | None,
        *,
        is_windowed: bool = False,
        sets_idle_watermark: bool = False,
    ) -> None:
        """Creates the input gate for `inputs`, and restores `operator` if `state_handle` has a snapshot.

        `state_handle` is None without checkpoints. `is_windowed` is passed to `InputGate`. If
        `sets_idle_watermark` is true, idle upstream sources advance to the watermark of the gate's
        `watermark_status`.
        """
        self.input_gate = InputGate(inputs, operator.prepare_batch, is_windowed=is_windowed)
        self.is_unbounded = self.input_gate.is_unbounded
        self._sets_idle_watermark = sets_idle_watermark
        self._memory_account = memory_account
        self._accounting_lock = threading.Lock()
        self._is_cancelled = False
        self._state_handle = state_handle
        if state_handle and (snapshot := state_handle.take_restored_snapshot()):
            operator.restore_state(snapshot["operator"])
            self.input_gate.restore_watermarks(snapshot["watermarks"])
        self._output_elements = self._generate_output(operator)
        self._time_slice_deadline = 0.0
        self._output_row_count = self._state_bytes = 0
        self._operator_metrics = operator.get_metrics()

    def start(self, waker: Waker) -> None:
        # Poll inline: the thread that has processed an input element still has it in its CPU cache.
        self.input_gate.start(waker.poll_source_inline)

    def poll(self) -> StreamElement | None:
        self._time_slice_deadline = time.monotonic() + TIME_SLICE_SECONDS
        return next(self._output_elements, None)

    def set_idle_watermark(self, watermark: int) -> None:
        self.input_gate.set_idle_watermark(watermark)

    def cancel(self) -> None:
        self.input_gate.cancel()
        self._output_elements, self._is_cancelled = iter(()), True
        self._set_state_bytes(0)

    def read_metrics(self) -> dict[str, int]:
        return {
            **self.input_gate.read_metrics(),
            "rows_out": self._output_row_count,
            "state_bytes": self._state_bytes,
            **self._operator_metrics,
        }

    def _handle_idleness(self) -> Iterable[Batch]:
        """Sends the idle watermark upstream if `sets_idle_watermark`. Runs after each poll of `input_gate`.

        Returns the batches to emit as a result of idleness, which only an override produces.
        """
        if self._sets_idle_watermark and (status := self.input_gate.watermark_status):
            self.set_idle_watermark(status.watermark)
        return ()

    def _get_output_status(self, output_watermark: int) -> WatermarkStatus | None:
        return self.input_gate.watermark_status

    def _set_state_bytes(self, state_bytes: int) -> None:
        with self._accounting_lock:
            # A compute thread may still be inside the operator when another thread cancels the driver.
            state_bytes = 0 if self._is_cancelled else state_bytes
            self._memory_account.add_bytes(state_bytes - self._state_bytes)
            self._state_bytes = state_bytes

    def _generate_output(self, operator: Operator) -> Iterator[StreamElement | None]:
        """Runs `operator` and yields its output elements, or None whenever `input_gate` has no element."""
        gate = self.input_gate
        input_watermark = emitted_watermark = NO_WATERMARK
        emitted_status = None
        while not (gate.has_ended or operator.is_finished):
            polled = gate.poll()
            if polled and polled[0].row_count:
                yield from self._emit_batches(operator.on_batch(polled[0].prepared, polled[1]))
            if gate.watermark > input_watermark:
                input_watermark = gate.watermark
                yield from self._emit_batches(operator.on_watermark(input_watermark))
            yield from self._emit_batches(self._handle_idleness())
            self._operator_metrics = operator.get_metrics()
            self._set_state_bytes(operator.state_bytes)
            self._memory_account.check_limit()
            # Emit the watermark after the batches that it has fired, which would otherwise be late.
            watermark = emitted_watermark
            if not gate.has_ended:
                watermark = max(operator.get_output_watermark(input_watermark), emitted_watermark)
            status = self._get_output_status(watermark)
            if status != emitted_status or watermark > emitted_watermark:
                emitted_watermark, emitted_status = watermark, status
                yield StreamElement(watermark=watermark, watermark_status=status)
            elif not polled:
                yield None
            if self._state_handle and (barrier := gate.take_aligned_barrier()):
                self._state_handle.add_snapshot(barrier, self._snapshot_state(operator))
                yield StreamElement(barrier=barrier)
        if self._state_handle:
            self._state_handle.add_final_snapshot(self._snapshot_state(operator))
        gate.cancel()
        self._set_state_bytes(0)
        yield StreamElement(is_end=True)

    def _snapshot_state(self, operator: Operator) -> StateSnapshot:
        return {"operator": operator.snapshot_state(), "watermarks": self.input_gate.snapshot_watermarks()}

    def _emit_batches(self, batches: Iterable[Batch]) -> Iterator[StreamElement]:
        for batch in batches:
            if batch.num_rows:
                self._output_row_count += batch.num_rows
                yield StreamElement(batch=batch)
            elif time.monotonic() > self._time_slice_deadline:
                # An empty element returns the thread to the pool, and lets a cancellation take effect.
                yield StreamElement()


class WatermarkGeneratorDriver(StatefulOperatorDriver):
    """Drives the `WatermarkGenerator` of one split.

    The emitted `WatermarkStatus` contains the split's watermark. While the split is idle, the driver advances
    `generator` to the idle watermark.
    """

    def __init__(
        self,
        generator: WatermarkGenerator,
        input_spec: PipelineSpec,
        memory_account: MemoryAccount,
        state_handle: OperatorStateHandle | None,
        *,
        always_reports_status: bool,
    ) -> None:
        """Creates a driver that passes the elements of the pipeline `input_spec` to `generator`.

        If `always_reports_status` is true, it emits a `WatermarkStatus` even if the split never becomes idle.
        """
        super().__init__(generator, [[input_spec]], memory_account, state_handle)
        self.can_become_idle = input_spec.source.can_become_idle
        self._generator = generator
        self._always_reports_status = always_reports_status
        self._idle_watermark = NO_WATERMARK
        self._idle_watermark_lock = threading.Lock()
        self._wake: Callable[[], None] = do_nothing

    def start(self, waker: Waker) -> None:
        self._wake = waker.wake
        super().start(waker)

    def set_idle_watermark(self, watermark: int) -> None:
        with self._idle_watermark_lock:
            self._idle_watermark = max(self._idle_watermark, watermark)
        if self.input_gate.is_idle:
            self._wake()

    def cancel(self) -> None:
        super().cancel()
        self._wake = do_nothing

    def _handle_idleness(self) -> Iterable[Batch]:
        # Rows that were read before this idle watermark arrived precede it, even if still being decoded.
        idle_watermark = self._idle_watermark
        if self.input_gate.is_idle and not self.input_gate.has_elements_in_flight:
            return self._generator.advance_watermark(idle_watermark)
        return ()

    def _get_output_status(self, output_watermark: int) -> WatermarkStatus | None:
        if not (self._always_reports_status or self.input_gate.watermark_status):
            return None
        return WatermarkStatus(
            self._generator.get_output_watermark(output_watermark), self.input_gate.is_idle
        )
