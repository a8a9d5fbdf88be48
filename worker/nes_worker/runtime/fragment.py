"""Defines `Fragment`, which executes one plan fragment from its sources to its sink."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from nes_core.errors import Code, NesError
from nes_core.metrics import OperatorMetrics
from nes_core.plan import ExchangeSink, Plan
from nes_proto.transport.messages import ChannelMessage, WatermarkStatus
from nes_worker.runtime.fragment_context import FragmentContext
from nes_worker.runtime.input_gate import InputGate
from nes_worker.runtime.metrics import Counters, WaitTimer
from nes_worker.runtime.pipeline_builder import PipelineBuilder
from nes_worker.runtime.sinks import FragmentRoot, create_fragment_sink
from nes_worker.runtime.sources.exchange import InputClosedError
from nes_worker.runtime.stream_element import StreamElement
from nes_worker.runtime.task_context import TaskContext
from nes_worker.runtime.thread_pool import ComputeThreadPool


class Fragment:
    """Runs the pipelines of `root` on the thread pool, and its sink and its cleanup on a dedicated thread.

    The constructor opens the sources, and may raise. The sink is opened only after `start`, so a query that
    cannot read its input does not modify an existing output. `on_done` is called once, with the first error
    or None, after all resources have been released.
    """

    def __init__(self, root: Plan, task: TaskContext, on_done: Callable[[NesError | None], None]) -> None:
        if not isinstance(root, FragmentRoot):
            message = f"the root of a fragment is a {type(root).__name__}; expected a Sink or an ExchangeSink"
            raise NesError(Code.CannotDeserialize, message)
        self._root = root
        self._snapshot_coordinator = task.snapshot_coordinator
        self._on_done = on_done
        self._private_pool = None
        if task.settings.thread_count not in (None, task.thread_pool.thread_count):
            self._private_pool = ComputeThreadPool(task.settings.thread_count)
            task = replace(task, thread_pool=self._private_pool)
        self._wakeup_event = threading.Event()
        self._context = FragmentContext(root, task, self._wakeup_event.set)
        try:
            inputs = [PipelineBuilder(self._context).build_pipelines(root.input)]
            self._sink = create_fragment_sink(root, task)
            self._input_gate = InputGate(inputs, self._sink.encode_batch, is_windowed=False)
            self._state_handle = task.create_state_handle(root, " out", is_stateful=False)
            if self._state_handle and (snapshot := self._state_handle.take_restored_snapshot()):
                self._input_gate.restore_watermarks(snapshot["watermarks"])
        except BaseException:
            self._release_resources()
            raise
        self._counters = Counters()
        self._sink_timer = WaitTimer()
        metric_readers = (
            self._counters.read_values,
            self._sink.read_metrics,
            self._sink_timer.read_backpressure_metrics,
            self._input_gate.read_metrics,
        )
        self._context.create_metric_group(
            self._sink.metric_name, root, inputs, metric_readers, self._input_gate
        )
        self._exchange_channel = (
            task.channels.get_output_channel(root.channel_id) if isinstance(root, ExchangeSink) else None
        )
        self._sent_status: WatermarkStatus | None = None
        self._start_lock = threading.Lock()
        self._is_stopping = False

    def start(self) -> None:
        """Starts the fragment's thread. Thread-safe and idempotent."""
        if self._start_lock.acquire(blocking=False):
            threading.Thread(target=self._run_fragment, name="nes-fragment", daemon=True).start()

    def stop(self) -> None:
        """Ends the fragment without an error, and without firing its open windows. Thread-safe."""
        self._is_stopping = True
        self._wakeup_event.set()
        self._sink.interrupt_writes()
        self.start()

    def read_metrics(self) -> list[OperatorMetrics]:
        return self._context.read_metrics()

    def _run_fragment(self) -> None:
        first_error = None
        for action in self._run_sink, self._input_gate.cancel, self._release_resources, self._sink.close:
            try:
                action()
            except InputClosedError:
                pass
            except BaseException as error:
                first_error = first_error or NesError.from_exception(error)
                # Otherwise closing a sink whose peer is down would block, and delay the error report.
                self._sink.interrupt_writes()
        # The copy has no traceback, whose frames would keep the query's state alive.
        self._on_done(first_error and first_error.with_position(None))

    def _run_sink(self) -> None:
        """Runs `_run_sink_loop`, and reports its termination to the snapshot coordinator.

        A fragment that ends normally in an `ExchangeSink` counts as having delivered all later barriers. Any
        other termination, including the normal end of the query's `Sink`, aborts all further checkpoints.
        """
        has_ended_normally = False
        try:
            self._run_sink_loop()
            has_ended_normally = not self._is_stopping
        finally:
            if self._snapshot_coordinator and has_ended_normally and self._exchange_channel:
                self._snapshot_coordinator.report_fragment_finished(self._root)
            elif self._snapshot_coordinator:
                self._snapshot_coordinator.abort_checkpoints()

    def _run_sink_loop(self) -> None:
        if self._is_stopping:
            return
        self._sink_timer.start()
        self._sink.open()
        self._sink_timer.stop()
        gate, channel = self._input_gate, self._exchange_channel
        if channel:
            channel.subscribe_to_idle_watermark(self._wakeup_event.set)
        gate.start(self._wakeup_event.set)
        while not gate.has_ended:
            self._wakeup_event.clear()
            if self._is_stopping:
                return
            if channel:
                gate.set_idle_watermark(channel.idle_watermark)
            seconds_to_next_timer = self._context.run_timers()
            if not (polled := gate.poll()):
                self._wakeup_event.wait(seconds_to_next_timer)
            elif not (self._write_element(polled[0]) and self._handle_aligned_barrier()):
                return

    def _write_element(self, element: StreamElement) -> bool:
        """Writes `element` to the sink, and returns whether the sink accepts further elements."""
        gate = self._input_gate
        self._sink_timer.start()
        if self._exchange_channel and gate.watermark_status != self._sent_status:
            self._sent_status = gate.watermark_status
            self._exchange_channel.send(ChannelMessage(watermark_status=self._sent_status))
        is_sink_open = self._sink.write(element.prepared, gate.watermark, gate.has_ended)
        self._sink_timer.stop()
        if is_sink_open:
            self._counters.add("rows_out", element.row_count)
        return is_sink_open

    def _handle_aligned_barrier(self) -> bool:
        """Snapshots the input watermarks and passes the barrier to the sink, if a barrier is aligned.

        Returns whether the sink accepts further elements.
        """
        if not (self._state_handle and (checkpoint_id := self._input_gate.take_aligned_barrier())):
            return True
        self._state_handle.add_snapshot(checkpoint_id, {"watermarks": self._input_gate.snapshot_watermarks()})
        self._sink_timer.start()
        is_sink_open = self._sink.handle_barrier(checkpoint_id)
        self._sink_timer.stop()
        if is_sink_open:
            self._state_handle.coordinator.report_barrier_delivered(self._root, checkpoint_id)
        return is_sink_open

    def _release_resources(self) -> None:
        self._context.release_resources()
        if self._private_pool:
            self._private_pool.close()
