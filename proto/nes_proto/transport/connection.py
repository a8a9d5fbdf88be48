"""Multiplexes the channels between two peers over one Flight DoExchange call, with one stream per channel.

Threads and heartbeats are per connection, so an idle channel uses neither. There is no head-of-line blocking:
streams are written round-robin, and the reader never blocks on a channel, because a sender never exceeds its
credit. A Flight call has one schema and the streams have different schemas, so batches are sent as bytes in
Arrow's IPC format.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

import pyarrow as pa

from nes_core.errors import Code, NesError
from nes_core.watermarks import NO_WATERMARK
from nes_proto import worker_pb2 as pb
from nes_proto.control_codec import decode_error, encode_error
from nes_proto.transport.channel import ChannelEndpoint
from nes_proto.transport.flight_calls import BYTES_SCHEMA, TRANSPORT_ERRORS, unwrap_bytes, wrap_bytes
from nes_proto.transport.messages import Ack, ChannelMessage, Frame, Heartbeat, WatermarkStatus

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Stream:
    endpoint: ChannelEndpoint
    connection_id: int
    schema: pa.Schema | None = None
    """The schema of the stream's batches, which is transmitted with the first batch. None until then."""


class MultiplexedConnection:
    """The client side or the server side of one DoExchange call."""

    def __init__(
        self, heartbeat_interval: float, find_endpoint: Callable[[str, int], ChannelEndpoint] | None = None
    ) -> None:
        """Creates a connection that sends a heartbeat every `heartbeat_interval` seconds.

        `find_endpoint(query_id, channel_id)` returns the endpoint of a stream that the peer opens. It is None
        on the client side.
        """
        self.last_packet_time = time.monotonic()
        self._heartbeat_interval = heartbeat_interval
        self._find_endpoint = find_endpoint
        self._condition = threading.Condition()
        self._streams: dict[int, _Stream] = {}
        self._control_packets: deque[pb.Packet] = deque()
        self._scheduled_stream_ids: dict[int, None] = {}
        """An ordered set of the streams that may have a packet to write."""
        self._next_heartbeat_time = 0.0
        self._has_ended = False

    def open_stream(self, stream_id: int, endpoint: ChannelEndpoint, request: pb.Packet.Open) -> None:
        self._queue_control_packet(pb.Packet(stream_id=stream_id, open=request))
        self._attach_stream(stream_id, endpoint)

    def close_stream(self, stream_id: int, error: NesError | None = None) -> None:
        """Closes the stream `stream_id` on both sides, and fails the peer's endpoint with any `error`."""
        self._detach_stream(stream_id)
        close = pb.Packet.Close(error=encode_error(error) if error else None)
        self._queue_control_packet(pb.Packet(stream_id=stream_id, close=close))

    def exchange_packets(self, reader: Any, writer: Any) -> None:
        """Exchanges packets over Flight's `reader` and `writer` until the call ends. Raises if it fails."""
        writer_thread = threading.Thread(
            target=self._write_packets, args=(writer,), name="nes-connection-write", daemon=True
        )
        writer_thread.start()
        try:
            for flight_data in reader:
                self.last_packet_time = time.monotonic()
                metadata = flight_data.app_metadata
                packet = pb.Packet.FromString(metadata.to_pybytes() if metadata else b"")
                try:
                    self._dispatch_packet(packet, flight_data.data)
                except NesError as error:
                    self._fail_stream(packet.stream_id, error)
                    self.close_stream(packet.stream_id, error)
        finally:
            with self._condition:
                self._has_ended = True
                self._condition.notify()
            for stream_id in self._streams.copy():
                self._detach_stream(stream_id)
            writer_thread.join()

    def _attach_stream(self, stream_id: int, endpoint: ChannelEndpoint) -> None:
        connection_id = endpoint.connect(partial(self._schedule_write, stream_id))
        self._streams[stream_id] = _Stream(endpoint, connection_id)
        self._schedule_write(stream_id)

    def _detach_stream(self, stream_id: int) -> None:
        if stream := self._streams.pop(stream_id, None):
            stream.endpoint.disconnect(stream.connection_id)

    def _fail_stream(self, stream_id: int, cause: NesError) -> None:
        if stream := self._streams.get(stream_id):
            stream.endpoint.fail_permanently(cause)

    def _queue_control_packet(self, packet: pb.Packet) -> None:
        with self._condition:
            self._control_packets.append(packet)
            self._condition.notify()

    def _schedule_write(self, stream_id: int) -> None:
        with self._condition:
            self._scheduled_stream_ids[stream_id] = None
            self._condition.notify()

    def _dispatch_packet(self, packet: pb.Packet, data: pa.RecordBatch | None) -> None:
        stream_id = packet.stream_id
        stream = self._streams.get(stream_id)
        match packet.WhichOneof("kind"):
            case "heartbeat":
                for open_stream in self._streams.copy().values():
                    open_stream.endpoint.handle_packet(Heartbeat())
            case "open" if self._find_endpoint:
                self._attach_stream(stream_id, self._find_endpoint(packet.open.query_id, packet.open.channel))
            case "close":
                if packet.close.HasField("error"):
                    self._fail_stream(stream_id, decode_error(packet.close.error))
                self._detach_stream(stream_id)
            case "frame" if stream:
                stream.endpoint.handle_packet(_decode_frame(stream, packet.frame, data))
            case "ack" if stream:
                ack = packet.ack
                idle_watermark = ack.idle_watermark if ack.HasField("idle_watermark") else NO_WATERMARK
                stream.endpoint.handle_packet(Ack(ack.sequence, ack.is_closed, idle_watermark))
            case "frame" | "ack":
                pass  # The packet was in flight when its stream was closed.
            case kind:
                message = f"the packet for stream {stream_id} is of an unexpected kind ({kind or 'unknown'})"
                raise NesError(Code.CannotDeserialize, message)

    def _write_packets(self, writer: Any) -> None:
        try:
            writer.begin(BYTES_SCHEMA)
            while (next_write := self._wait_for_next_write()) is not None:
                if isinstance(next_write, pb.Packet):
                    writer.write_metadata(next_write.SerializeToString())
                elif not self._write_stream_packet(next_write, writer):
                    return
        except TRANSPORT_ERRORS as error:
            # The reader thread also sees the failure of the call, and with its cause.
            log.debug("cannot write to the connection: %s", error)

    def _wait_for_next_write(self) -> pb.Packet | int | None:
        """Blocks until a write is due, and returns a control packet or the id of the next scheduled stream.

        Returns None if the call has ended.
        """
        with self._condition:
            while not self._has_ended:
                now = time.monotonic()
                if now >= self._next_heartbeat_time:
                    self._next_heartbeat_time = now + self._heartbeat_interval
                    return pb.Packet(heartbeat=pb.Packet.Heartbeat())
                if self._control_packets:
                    return self._control_packets.popleft()
                if self._scheduled_stream_ids:
                    stream_id = next(iter(self._scheduled_stream_ids))
                    del self._scheduled_stream_ids[stream_id]
                    return stream_id
                self._condition.wait(self._next_heartbeat_time - now)
        return None

    def _write_stream_packet(self, stream_id: int, writer: Any) -> bool:
        """Writes the next pending packet of the stream `stream_id`, if any, to `writer`.

        Returns False if the stream's endpoint is now attached to another connection, and otherwise True.
        After False, the writer thread exits, and the missing heartbeats cause the peer to reconnect.
        """
        if not (stream := self._streams.get(stream_id)):
            return True
        match packet := stream.endpoint.take_packet(stream.connection_id):
            case None:
                return stream_id not in self._streams
            case Heartbeat():
                return True
            case Ack(sequence, is_closed, idle_watermark):
                ack = pb.Packet.Ack(sequence=sequence, is_closed=is_closed, idle_watermark=idle_watermark)
                writer.write_metadata(pb.Packet(stream_id=stream_id, ack=ack).SerializeToString())
            case Frame(message=ChannelMessage(batch=batch)):
                metadata = pb.Packet(stream_id=stream_id, frame=_encode_frame(stream, packet))
                if batch is None:
                    writer.write_metadata(metadata.SerializeToString())
                else:
                    writer.write_with_metadata(wrap_bytes(batch.serialize()), metadata.SerializeToString())
            case _:
                assert_never(packet)
        self._schedule_write(stream_id)
        return True


def _encode_frame(stream: _Stream, frame: Frame) -> pb.Packet.Frame:
    """Returns the protobuf message of `frame`, without its batch.

    For the first batch of `stream`, sets `stream.schema` and includes that schema in the message.
    """
    message = frame.message
    encoded = pb.Packet.Frame(
        sequence=frame.sequence, watermark=message.watermark, is_end=message.is_end, barrier=message.barrier
    )
    if status := message.watermark_status:
        encoded.watermark_status.watermark = status.watermark
        encoded.watermark_status.is_idle = status.is_idle
    if message.batch is not None and stream.schema is None:
        stream.schema = message.batch.schema
        encoded.schema = stream.schema.serialize().to_pybytes()
    return encoded


def _decode_frame(stream: _Stream, frame: pb.Packet.Frame, data: pa.RecordBatch | None) -> Frame:
    batch = None
    if data is not None:
        try:
            if stream.schema is None:
                stream.schema = pa.ipc.read_schema(pa.py_buffer(frame.schema))
            batch = _validate_and_align(pa.ipc.read_record_batch(unwrap_bytes(data), stream.schema))
        except (pa.ArrowException, OSError, EOFError) as error:
            raise NesError(Code.CannotDeserialize, f"frame {frame.sequence} is malformed: {error}") from None
    watermark = frame.watermark if frame.HasField("watermark") else None
    status = None
    if frame.HasField("watermark_status"):
        status = WatermarkStatus(frame.watermark_status.watermark, frame.watermark_status.is_idle)
    return Frame(frame.sequence, ChannelMessage(batch, watermark, frame.is_end, status, frame.barrier))


def _validate_and_align(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Validates `batch` and returns it, or a copy if any of its buffers is not 8-byte aligned.

    Kernels do not check offsets and assume aligned values, and gRPC guarantees neither.
    """
    batch.validate(full=True)
    buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer)
    if any(buffer.address % 8 for buffer in buffers):
        return batch.copy_to(pa.default_cpu_memory_manager())
    return batch
