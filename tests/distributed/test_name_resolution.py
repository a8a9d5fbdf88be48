"""Tests gRPC's resolution of a worker's host name, using its trace of a failed connection to localhost."""

import os
import re
import subprocess
import sys

import pytest
from support.workers import find_free_addresses

CLIENT_SCRIPTS = {
    "control_plane": """
from nes_coordinator.cluster.worker_client import WorkerClient
WorkerClient("worker", address, "client", credentials, 60)
""",
    "data_plane": """
from nes_proto.transport import flight_calls
client = flight_calls.create_client(address, credentials)
for _ in range(600):
    with contextlib.suppress(*flight_calls.TRANSPORT_ERRORS):
        client.list_actions()
    time.sleep(0.1)
""",
}
SCRIPT_PREFIX = """
import contextlib, sys, time
import grpc, pyarrow.flight
from nes_proto.credentials import Credentials
address, credentials = sys.argv[1], Credentials("token")
"""
COOLDOWN_PATTERN = r"will resolve again in (\d+) ms"


@pytest.fixture(scope="module", params=CLIENT_SCRIPTS)
def resolver_trace(request):
    """Returns a client's gRPC trace, up to the line that schedules a resolution after a failed connection."""
    address = find_free_addresses(1)[0].replace("127.0.0.1", "localhost")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    environment |= {
        "GRPC_VERBOSITY": "INFO",
        "GRPC_TRACE": "event_engine_dns,event_engine_client_channel_resolver",
    }
    command = [sys.executable, "-c", SCRIPT_PREFIX + CLIENT_SCRIPTS[request.param], address]
    trace = ""
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as client:
        try:
            for line in client.stderr:
                trace += line
                if re.search(COOLDOWN_PATTERN, line):
                    return trace
        finally:
            client.kill()
    pytest.fail(f"gRPC scheduled no second resolution:\n{trace}")


def test_failed_connection_schedules_resolution_within_one_second(resolver_trace):
    assert int(re.search(COOLDOWN_PATTERN, resolver_trace)[1]) <= 1000


def test_host_name_is_resolved_by_system_resolver(resolver_trace):
    assert set(re.findall(r"creating (\w+Resolver)", resolver_trace)) == {"NativePosixDNSResolver"}
