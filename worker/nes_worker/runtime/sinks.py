"""The sinks of fragments, which write to a connector or send over a channel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import pyarrow as pa

from nes_core.connectors.formats import OutputFormat
from nes_core.connectors.protocols import (
    Checkpointable,
    Context,
    Flushable,
    InterruptibleWriter,
    RestoreContext,
    Writer,
)
from nes_core.connectors.registry import open_connector, parse_sink_options
from nes_core.control import RESULTS_CHANNEL
from nes_core.errors import NesError
from nes_core.metrics import OperatorKind
from nes_core.plan import ConnectorConfig, ExchangeSink, Sink
from nes_core.watermarks import NO_WATERMARK
from nes_proto.transport.channel import OutputChannel
from nes_proto.transport.messages import ChannelMessage
from nes_worker.batch import Batch, materialize_batch
from nes_worker.runtime.metrics import Counters
from nes_worker.runtime.task_context import TaskContext

EncodedT = TypeVar("EncodedT")

FragmentRoot: TypeAlias = Sink | ExchangeSink


class FragmentSink(Protocol[EncodedT]):
    """The destination of a fragment's output.

    Only `encode_batch`, `interrupt_writes` and `read_metrics` may be called outside the fragment's thread.
    """

    metric_name: str

    def open(self) -> None: ...

    def encode_batch(self, batch: Batch, input_index: int) -> EncodedT:
        """Returns `batch` encoded for `write`. Stateless, since compute threads call it concurrently."""

    def write(self, encoded: EncodedT | None, watermark: int, is_end: bool) -> bool:
        """Writes `encoded` unless it is None, then `watermark`, and then the end of the stream if `is_end`.

        May block. Returns False if the sink accepts no further elements, which ends the fragment.
        """

    def handle_barrier(self, checkpoint_id: int) -> bool:
        """Forwards the barrier of `checkpoint_id` downstream, or makes the output before it durable.

        May block. Returns False if the sink accepts no further elements, which ends the fragment.
        """

    def interrupt_writes(self) -> None:
        """Unblocks `write` and `handle_barrier`. Thread-safe."""

    def close(self) -> None: ...

    def read_metrics(self) -> dict[str, int]: ...


def create_fragment_sink(root: FragmentRoot, task: TaskContext) -> FragmentSink[Any]:
    if isinstance(root, ExchangeSink):
        channel = task.channels.get_output_channel(root.channel_id)
        # The accumulator columns of partial aggregates are not in the schema, and must be sent too.
        column_names = None if root.has_partial_aggregates else root.schema.names
        return ChannelSink(f"{OperatorKind.SEND}({root.host})", column_names, channel, sends_watermarks=True)
    if root.config is None:
        channel = task.channels.get_output_channel(RESULTS_CHANNEL)
        return ChannelSink(OperatorKind.RESULTS.value, root.schema.names, channel, sends_watermarks=False)
    return ConnectorSink(root, root.config, task)


class ConnectorSink:
    """A `FragmentSink` that writes to a connector.

    `encode_batch` returns the writer's encoding of the batch, and the batch's Arrow size in bytes.
    """

    _writer: Writer

    def __init__(self, node: Sink, config: ConnectorConfig, task: TaskContext) -> None:
        self.metric_name = f"{OperatorKind.SINK}({node.name or config.connector})"
        self._column_names = node.schema.names
        self._location = config.location
        self._options = parse_sink_options(config)
        output_format = OutputFormat.parse(config.options, task.settings.format_defaults)
        self._connector_counters = Counters()
        self._state_handle = state_handle = task.create_state_handle(node)
        snapshot = state_handle.take_restored_snapshot() if state_handle else None
        self._is_restored = bool(snapshot)
        positions = {"": snapshot["position"]} if snapshot else None
        self._context = Context(
            node.schema,
            task.resolve_path,
            output_format,
            count=self._connector_counters.add,
            resumption=RestoreContext(state_handle.connector_id, positions) if state_handle else None,
            is_embedded=task.is_embedded,
        )
        self._is_open = self._is_interrupted = False
        self._input_bytes = self._output_bytes = 0

    def open(self) -> None:
        try:
            self._writer = open_connector(self._options, self._context)
        except NesError as error:
            raise error.with_position(self._location) from None
        self._is_open = True
        if self._is_interrupted:
            self.interrupt_writes()

    def encode_batch(self, batch: Batch, input_index: int) -> tuple[Any, int]:
        record_batch = materialize_batch(batch, self._column_names)
        return self._writer.encode(record_batch), record_batch.get_total_buffer_size()

    def write(self, encoded: tuple[Any, int] | None, watermark: int, is_end: bool) -> bool:
        state_handle = self._state_handle
        if encoded:
            # Without a committed checkpoint, a crash would leave output that recovery cannot roll back.
            if state_handle and not self._is_restored and not state_handle.coordinator.wait_for_commit():
                return False
            output, input_bytes = encoded
            self._input_bytes += input_bytes
            self._writer.write(output)
            self._output_bytes += _get_encoded_bytes(output)
        if is_end and state_handle:
            self._flush_writer()
        return True

    def handle_barrier(self, checkpoint_id: int) -> bool:
        assert self._state_handle
        self._flush_writer()
        position = self._writer.position() if isinstance(self._writer, Checkpointable) else None
        self._state_handle.add_snapshot(checkpoint_id, {"position": position})
        # An interrupted flush does not guarantee durability.
        return not self._is_interrupted

    def interrupt_writes(self) -> None:
        self._is_interrupted = True
        if self._is_open and isinstance(self._writer, InterruptibleWriter):
            self._writer.interrupt()

    def close(self) -> None:
        if self._is_open:
            self._writer.close()

    def read_metrics(self) -> dict[str, int]:
        return {
            "opened": int(self._is_open),
            "bytes_in": self._input_bytes,
            "bytes_out": self._output_bytes,
            **self._connector_counters.read_values(),
        }

    def _flush_writer(self) -> None:
        if isinstance(self._writer, Flushable):
            self._writer.flush()


def _get_encoded_bytes(encoded: Any) -> int:
    """Returns the size in bytes of `encoded`, a result of `Writer.encode`, or 0 if its type has no size."""
    return len(encoded) if isinstance(encoded, bytes | bytearray) else getattr(encoded, "nbytes", 0)


class ChannelSink:
    """A `FragmentSink` that sends to another worker or to the client."""

    def __init__(
        self,
        metric_name: str,
        column_names: Sequence[str] | None,
        channel: OutputChannel,
        *,
        sends_watermarks: bool,
    ) -> None:
        """Creates a sink that sends the columns `column_names`, and watermarks if `sends_watermarks`.

        If `column_names` is None, each batch must be an Arrow record batch, and is sent to `channel`
        unchanged.
        """
        self.metric_name = metric_name
        self._column_names = column_names
        self._channel = channel
        self._sends_watermarks = sends_watermarks
        self._last_watermark = NO_WATERMARK
        self._sent_bytes = 0

    def open(self) -> None:
        pass

    def encode_batch(self, batch: Batch, input_index: int) -> pa.RecordBatch:
        return batch if self._column_names is None else materialize_batch(batch, self._column_names)

    def write(self, encoded: pa.RecordBatch | None, watermark: int, is_end: bool) -> bool:
        has_new_watermark = self._sends_watermarks and not is_end and watermark > self._last_watermark
        if encoded is None and not has_new_watermark and not is_end:
            return True
        self._last_watermark = watermark
        self._sent_bytes += 0 if encoded is None else encoded.get_total_buffer_size()
        return self._channel.send(ChannelMessage(encoded, watermark if has_new_watermark else None, is_end))

    def handle_barrier(self, checkpoint_id: int) -> bool:
        return self._channel.send(ChannelMessage(barrier=checkpoint_id))

    def interrupt_writes(self) -> None:
        self._channel.close()

    def close(self) -> None:
        self._channel.close()

    def read_metrics(self) -> dict[str, int]:
        return {"bytes_in": self._sent_bytes, "bytes_out": self._sent_bytes}
