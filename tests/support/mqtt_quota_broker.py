"""A minimal MQTT 5 broker that returns "Quota exceeded" for selected packets, which Mosquitto cannot do."""

import socketserver
import threading
from contextlib import contextmanager, suppress

CONNECT, PUBLISH, SUBSCRIBE = 1, 3, 8
SUCCESS, GRANTED_QOS_1, QUOTA_EXCEEDED = b"\x00", b"\x01", b"\x97"


class _PacketHandler(socketserver.StreamRequestHandler):
    """Handles the CONNECT, PUBLISH and SUBSCRIBE packets of one connection.

    Supports only QoS 1, packet bodies of up to 127 bytes, and PUBLISH packets without properties.
    """

    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            while header := self.rfile.read(2):
                packet_type, body = header[0] >> 4, self.rfile.read(header[1])
                if packet_type == CONNECT:
                    self.wfile.write(b"\x20\x03\x00\x00\x00")
                elif packet_type == PUBLISH:
                    offset = 2 + int.from_bytes(body[:2])
                    reason = self.select_reason_code(body[offset + 3 :], SUCCESS)
                    self.wfile.write(b"\x40\x03" + body[offset : offset + 2] + reason)
                elif packet_type == SUBSCRIBE:
                    reason = self.select_reason_code("SUBSCRIBE", GRANTED_QOS_1)
                    self.wfile.write(b"\x90\x04" + body[:2] + b"\x00" + reason)
                else:
                    return

    def select_reason_code(self, request, success_code):
        broker = self.server
        is_rejected = len(broker.accepted) + len(broker.rejected) in broker.rejected_indices
        (broker.rejected if is_rejected else broker.accepted).append(request)
        return QUOTA_EXCEEDED if is_rejected else success_code


@contextmanager
def run_quota_broker(rejected_indices):
    """Yields a running broker that rejects the packets at `rejected_indices` with "Quota exceeded".

    The zero-based indices count the PUBLISH and SUBSCRIBE packets of all connections.
    """
    with socketserver.TCPServer(("127.0.0.1", 0), _PacketHandler) as broker:
        broker.address = f"127.0.0.1:{broker.server_address[1]}"
        broker.rejected_indices, broker.accepted, broker.rejected = rejected_indices, [], []
        threading.Thread(target=broker.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield broker
        finally:
            broker.shutdown()
