"""A container's health check: `python -m nes_compose.health PORT` calls the gRPC health service."""

from __future__ import annotations

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

_TIMEOUT_SECONDS = 8
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
]


def _get_health_error(port: str) -> str | None:
    with grpc.insecure_channel(f"127.0.0.1:{port}", _OPTIONS) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            # Waiting for a worker that is still starting saves a whole interval between checks.
            reply = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS, wait_for_ready=True)
        except grpc.RpcError as error:
            return error.details()
    return None if reply.status == health_pb2.HealthCheckResponse.SERVING else "the worker is not serving"


if __name__ == "__main__":
    sys.exit(_get_health_error(sys.argv[1]))
