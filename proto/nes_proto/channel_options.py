"""The gRPC channel arguments that clients of the control plane and of the data plane share.

Importing this module selects the system's name resolver for the process. grpcio and the gRPC inside Flight
each read that choice once, when they create their first channel or server.
"""

from __future__ import annotations

import os

# The default, c-ares, bypasses the name service switch, so it cannot resolve mDNS names such as edge.local.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

CONNECTION_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # Despite its name, this is the timeout of one connection attempt.
    ("grpc.min_reconnect_backoff_ms", 5000),
    # An open channel must reconnect promptly to a restarted worker, also at a new IP address.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
