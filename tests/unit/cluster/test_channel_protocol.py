import math
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nes_core.errors import Code, NesError
from nes_proto.transport.channel import InputChannel, OutputChannel
from nes_proto.transport.in_memory import connect_in_memory
from nes_proto.transport.messages import Ack, ChannelMessage, Frame, Heartbeat

SENDER, RECEIVER = 0, 1
"""The indices of the two endpoints that `create_endpoints` returns."""


def create_endpoints(capacity_bytes=1 << 30, heartbeat_timeout=math.inf):
    return (
        OutputChannel("the channel to b", heartbeat_timeout, capacity_bytes),
        InputChannel("the channel from a", heartbeat_timeout),
    )


def take_pending_packets(endpoint, connection_id):
    packets = []
    while isinstance(packet := endpoint.take_packet(connection_id), Frame | Ack):
        packets.append(packet)
    return packets


class FakeConnection:
    """A connection that queues packets until `deliver_packet` is called, even after a reconnect."""

    def __init__(self, sender, receiver):
        self._endpoints = sender, receiver
        self._connection_ids = sender.connect(), receiver.connect()
        self._packets_in_flight = deque(), deque()

    def deliver_packet(self, origin):
        """Delivers the oldest pending packet, if any, from `origin` (`SENDER` or `RECEIVER`) to its peer."""
        packets = self._packets_in_flight[origin]
        packets.extend(take_pending_packets(self._endpoints[origin], self._connection_ids[origin]))
        if packets:
            self._endpoints[1 - origin].handle_packet(packets.popleft())


def drain_watermarks(receiver):
    receiver.abort()
    return [message.watermark for message in iter(receiver.receive, None)]


def simulate_events(events):
    """Applies `events` (names from `EVENTS`) to a new channel, then delivers all remaining frames.

    Returns the list of received watermarks and the list of sent watermarks.
    """
    sender, receiver = create_endpoints()
    connections, sent, received = [FakeConnection(sender, receiver)], [], []
    for event in events:
        if event == "send":
            sent.append(len(sent))
            sender.send(ChannelMessage(watermark=sent[-1]))
        elif event == "consume" and receiver._messages:
            received.append(receiver.receive().watermark)
        elif event == "reconnect":
            connections.append(FakeConnection(sender, receiver))
        elif event in ("frame", "ack", "stale frame", "stale ack"):
            connection = connections[-2 if "stale" in event and len(connections) > 1 else -1]
            connection.deliver_packet(RECEIVER if event.endswith("ack") else SENDER)
    for _ in sent:
        connections[-1].deliver_packet(SENDER)
    return received + drain_watermarks(receiver), sent


EVENTS = ["send", "send", "frame", "frame", "ack", "consume", "reconnect", "stale frame", "stale ack"]


@given(st.lists(st.sampled_from(EVENTS), min_size=20, max_size=120))
def test_messages_arrive_exactly_once_and_in_order_across_reconnects(events):
    received, sent = simulate_events(events)
    assert received == sent


def test_reconnect_duplicates_message_without_duplicate_suppression(monkeypatch):
    monkeypatch.setattr(InputChannel, "_is_duplicate", lambda *_: False)
    assert simulate_events(["send", "frame", "reconnect"]) == ([0, 0], [0])


@given(st.lists(st.integers(0, 3000), max_size=30), st.integers(1, 40_000))
def test_in_memory_transport_delivers_all_messages_at_any_capacity(row_counts, capacity_bytes):
    sender, receiver = create_endpoints(capacity_bytes)
    connect_in_memory(sender, receiver)
    messages = [ChannelMessage(pa.record_batch({"n": pa.repeat(n, n)}), n) for n in row_counts]
    messages.append(ChannelMessage(is_end=True))
    with ThreadPoolExecutor(1) as executor:
        send_results = executor.map(sender.send, messages)
        assert list(iter(receiver.receive, None)) == messages
        assert all(send_results)


def test_send_without_credit_times_out_with_channel_name_in_error():
    sender, _ = create_endpoints(capacity_bytes=20_000, heartbeat_timeout=0.01)
    message = ChannelMessage(pa.record_batch({"n": pa.repeat(1, 1000)}))
    assert sender.send(message) and sender.send(message)
    with pytest.raises(NesError, match=r"the channel to b timed out after 0\.01 s") as raised:
        sender.send(message)
    assert raised.value.code is Code.DistributedFailure


def test_receiver_acknowledges_on_consumption_and_not_on_arrival():
    _, receiver = create_endpoints()
    connection_id = receiver.connect()
    receiver.handle_packet(Frame(1, ChannelMessage(watermark=1)))
    assert take_pending_packets(receiver, connection_id) == [Ack(0)]
    receiver.receive()
    assert take_pending_packets(receiver, connection_id) == [Ack(1)]
    assert receiver.take_packet(connection_id) == Heartbeat()


def test_closing_sender_does_not_signal_end_of_stream():
    sender, receiver = create_endpoints()
    connect_in_memory(sender, receiver)
    sender.send(ChannelMessage(watermark=1))
    sender.close()
    receiver.heartbeat_timeout = 0.01
    assert receiver.receive() == ChannelMessage(watermark=1)
    with pytest.raises(NesError, match="the channel from a"):
        receiver.receive()


@pytest.mark.parametrize("closed_index", [SENDER, RECEIVER])
def test_closing_either_endpoint_unblocks_send(closed_index):
    sender, receiver = endpoints = create_endpoints(capacity_bytes=1)
    connect_in_memory(sender, receiver)
    sender.send(ChannelMessage(watermark=1))
    with ThreadPoolExecutor(1) as executor:
        blocked_send = executor.submit(sender.send, ChannelMessage(watermark=2))
        endpoints[closed_index].close()
        assert blocked_send.result() is False


@pytest.mark.parametrize(
    ("endpoint_index", "packet", "expected_message"),
    [
        (SENDER, Ack(1), "to b: expected a sequence number of at most 0, received 1"),
        (SENDER, Frame(1, ChannelMessage()), "to b: expected an acknowledgement, received a frame"),
        (RECEIVER, Frame(2, ChannelMessage()), "from a: expected sequence number 1, received 2"),
        (RECEIVER, Ack(0), "from a: expected a frame, received an acknowledgement"),
    ],
)
def test_unexpected_packet_fails_channel_with_protocol_error(endpoint_index, packet, expected_message):
    sender, receiver = endpoints = create_endpoints()
    endpoints[endpoint_index].handle_packet(packet)
    with pytest.raises(NesError, match=f"protocol error on the channel {expected_message}"):
        receiver.receive() if endpoint_index == RECEIVER else sender.send(ChannelMessage())
