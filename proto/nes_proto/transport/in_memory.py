"""The transport for a channel within one process. It needs no thread, and cannot fail."""

from __future__ import annotations

import threading
from collections.abc import Callable

from nes_proto.transport.channel import ChannelEndpoint
from nes_proto.transport.messages import Ack, Frame


def connect_in_memory(first: ChannelEndpoint, second: ChannelEndpoint) -> Callable[[], None]:
    """Connects the endpoints `first` and `second`, and returns the function that disconnects them."""
    # Without the lock, two threads that have each taken a packet could deliver them out of order.
    delivery_lock = threading.RLock()

    def start_forwarding(source: ChannelEndpoint, target: ChannelEndpoint) -> int:
        def deliver_packets() -> None:
            with delivery_lock:
                while isinstance(packet := source.take_packet(connection_id), Frame | Ack):
                    target.handle_packet(packet)

        source.disable_heartbeat_timeout()
        # The lock keeps other threads from running deliver_packets before connection_id is assigned.
        with delivery_lock:
            connection_id = source.connect(deliver_packets)
        deliver_packets()
        return connection_id

    first_connection_id = start_forwarding(first, second)
    second_connection_id = start_forwarding(second, first)

    def disconnect_endpoints() -> None:
        first.disconnect(first_connection_id)
        second.disconnect(second_connection_id)

    return disconnect_endpoints
