from dataclasses import replace

import grpc
import pyarrow as pa
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from pyarrow import flight
from support.certificates import issue_certificate
from support.queries import format_file_sink, format_file_source, iter_first_column, plan_sql
from support.workers import CREDENTIALS, TOKEN, run_command, run_topology, run_worker

from nes_core.errors import Code, NesError
from nes_core.limits import MAX_PLAN_BYTES
from nes_proto import worker_pb2 as pb
from nes_proto.credentials import Credentials, TlsConfig
from nes_proto.transport import flight_calls
from nes_proto.worker_pb2_grpc import WorkerStub
from nestream.cluster import Cluster

AUTHORIZATION_HEADER = ("authorization", f"Bearer {TOKEN}")
INVALID_HEADERS = {
    "no token": ([], "token"),
    "wrong token": ([("authorization", "Bearer another")], "token"),
    "other version": (
        [AUTHORIZATION_HEADER, ("nes-protocol", "999")],
        "protocol version 2, and its caller 999",
    ),
}


@pytest.fixture
def worker(two_nodes):
    """Yields the source worker. Teardown asserts that it still runs queries and never logged `TOKEN`."""
    worker = two_nodes.workers["source-node:8080"]
    yield worker
    with Cluster(worker.topology, True, credentials=CREDENTIALS) as cluster:
        (worker.working_directory / "alive.csv").write_text("1\n")
        query = cluster.submit(
            plan_sql(f"SELECT n FROM {format_file_source('alive.csv')}", worker.topology), {}
        )
        assert list(iter_first_column(query)) == [1]
    assert TOKEN not in worker.log


@pytest.fixture
def channel(worker):
    with grpc.insecure_channel(worker.host, [("grpc.enable_http_proxy", 0)]) as grpc_channel:
        yield grpc_channel


@pytest.fixture
def data_plane(worker):
    with flight_calls.create_client(worker.data_address, CREDENTIALS) as client:
        yield client


def list_services(channel, metadata):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    (reply,) = stub.ServerReflectionInfo(iter([request]), metadata=metadata)
    return [service.name for service in reply.list_services_response.service]


def call_do_exchange(client, command, options):
    _, reader = client.do_exchange(flight.FlightDescriptor.for_command(command), options)
    reader.read_chunk()


def call_do_put(client, command, options, schema=flight_calls.BYTES_SCHEMA):
    writer, _ = client.do_put(flight.FlightDescriptor.for_command(command), schema, options)
    writer.close()


def call_do_get(client, command, options):
    client.do_get(flight.Ticket(command), options).read_all()


@pytest.mark.parametrize(("headers", "expected_message"), INVALID_HEADERS.values(), ids=INVALID_HEADERS)
def test_every_grpc_and_flight_call_rejects_invalid_headers(channel, data_plane, headers, expected_message):
    for method in pb.DESCRIPTOR.services_by_name["Worker"].methods:
        with pytest.raises(grpc.RpcError, match=expected_message):
            channel.unary_unary(f"/nestream.Worker/{method.name}")(b"", metadata=headers)
    with pytest.raises(grpc.RpcError, match=expected_message):
        list_services(channel, headers)
    options = flight.FlightCallOptions(headers=[(name.encode(), value.encode()) for name, value in headers])
    for call in (call_do_exchange, call_do_put, call_do_get):
        with pytest.raises(flight.FlightUnauthenticatedError, match=expected_message):
            call(data_plane, b"", options)


def test_health_check_needs_no_token_and_version_header_is_optional(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    assert "nestream.Worker" in list_services(channel, [AUTHORIZATION_HEADER])
    assert WorkerStub(channel).Version(pb.VersionRequest(), metadata=[AUTHORIZATION_HEADER]).protocol == 2


def test_wrong_token_error_names_worker_and_omits_token(worker):
    with pytest.raises(NesError, match="set NES_TOKEN") as raised:
        Cluster(worker.topology, True, credentials=Credentials("hunter2")).__enter__()
    assert raised.value.worker == worker.host and "hunter2" not in str(raised.value)


def test_control_plane_rejects_malformed_requests(channel):
    stub, metadata = WorkerStub(channel), [AUTHORIZATION_HEADER]
    malformed_request = pb.DeployRequest(
        query_id="q", fragments=[{"operators": [{"limit": {"row_count": 1}}]}]
    )
    assert stub.Deploy(malformed_request, metadata=metadata).error.code == Code.CannotDeserialize
    assert stub.Start(pb.QueryRequest(query_id="q"), metadata=metadata).error.code == Code.QueryNotFound
    for body, expected_message in (
        (b"\xff\xff", "deserializing"),
        (bytes(MAX_PLAN_BYTES + 1), "larger than max"),
    ):
        with pytest.raises(grpc.RpcError, match=expected_message):
            channel.unary_unary("/nestream.Worker/Deploy")(body, metadata=metadata)


def test_data_plane_rejects_malformed_requests(data_plane):
    traversal_request = pb.FileRequest(client_id="c", name="../locked").SerializeToString()
    for call, command, code in [
        (
            call_do_exchange,
            pb.ConnectionRequest(heartbeat_seconds=0).SerializeToString(),
            Code.CannotDeserialize,
        ),
        (call_do_exchange, b"\xff\xff", Code.CannotDeserialize),
        (call_do_get, traversal_request, Code.InvalidConfigParameter),
        (call_do_put, traversal_request, Code.InvalidConfigParameter),
        (call_do_put, pb.FileRequest(name="a", size=1 << 60).SerializeToString(), Code.CannotAllocateBuffer),
        (lambda *args: call_do_put(*args, pa.schema({"a": pa.string()})), b"", Code.CannotDeserialize),
    ]:
        with pytest.raises(flight.FlightError) as raised:
            call(data_plane, command, flight_calls.build_call_options(CREDENTIALS, 60))
        assert flight_calls.decode_flight_error(raised.value, "").code is code


@pytest.mark.parametrize(
    ("packet", "code"),
    [({"open": {"query_id": "unknown"}}, Code.DistributedFailure), ({}, Code.CannotDeserialize)],
)
def test_invalid_packet_closes_stream_but_not_connection(data_plane, packet, code):
    command = pb.ConnectionRequest(heartbeat_seconds=60).SerializeToString()
    options = flight_calls.build_call_options(CREDENTIALS, 60)
    writer, reader = data_plane.do_exchange(flight.FlightDescriptor.for_command(command), options)
    replies = (pb.Packet.FromString(flight_data.app_metadata.to_pybytes()) for flight_data in reader)
    with writer:
        for stream_id in 1, 2:
            writer.write_metadata(pb.Packet(stream_id=stream_id, **packet).SerializeToString())
            reply = next(reply for reply in replies if reply.HasField("close"))
            assert (reply.stream_id, reply.close.error.code) == (stream_id, code)


def test_query_cannot_access_file_outside_allowed_directory(worker, tmp_path):
    outside_path = worker.working_directory.parent / "outside.csv"
    outside_path.write_text("7\n")
    (worker.working_directory / "link.csv").symlink_to(outside_path)
    (worker.working_directory / "in.csv").write_text("1\n")
    with (
        Cluster(worker.topology, True, credentials=CREDENTIALS) as cluster,
        Cluster(worker.topology, True, credentials=CREDENTIALS) as other_client,
    ):
        for path in (
            "../outside.csv",
            outside_path,
            "link.csv",
            other_client.share_file(worker.host, outside_path),
        ):
            for source, sink in (path, "out.csv"), ("in.csv", path):
                query = plan_sql(
                    f"SELECT n FROM {format_file_source(source)} INTO {format_file_sink(sink)}",
                    worker.topology,
                )
                with pytest.raises(NesError, match="--allow-path"):
                    cluster.submit(query, {}).wait()
    assert outside_path.read_text() == "7\n"


def test_generated_token_authenticates_local_client_and_is_unreadable_by_queries(tmp_path):
    variables = {"NES_TOKEN": None, "XDG_CONFIG_HOME": tmp_path / "config"}
    (tmp_path / "in.csv").write_text("4\n")
    with run_worker(tmp_path, ["--allow-path", tmp_path], **variables) as worker:
        script = f"""CREATE WORKER '{worker.host}' SET ('{worker.data_address}' AS DATA);
            SELECT n FROM {format_file_source("../in.csv")};
            SELECT n FROM {format_file_source("../config/nestream/token")};"""
        result = run_command("nestream", "run", "-", "--remote", input=script, **variables)
    assert result.stdout == "N\n4\n" and "outside what the worker allows" in result.stderr


def test_mutual_tls_runs_query_and_rejects_untrusted_clients(tmp_path):
    ca, ca_key = issue_certificate(tmp_path, "authority")
    cert, key = issue_certificate(
        tmp_path, "member", "-CA", ca, "-CAkey", ca_key, "-addext", "subjectAltName=IP:127.0.0.1"
    )
    trusted_credentials = Credentials(TOKEN, TlsConfig.load(ca, cert, key))
    untrusted_tls_configs = [
        None,
        TlsConfig.load(ca, None, None),
        TlsConfig.load(ca, *issue_certificate(tmp_path, "stranger")),
    ]
    (tmp_path / "in.csv").write_text("1\n2\n")
    flags = ["--tls-ca", ca, "--tls-cert", cert, "--tls-key", key, "--tls-mutual"]
    with run_topology("two-node", tmp_path, flags) as process_cluster:
        topology, worker = process_cluster.topology, process_cluster.workers["source-node:8080"]
        with Cluster(topology, True, credentials=trusted_credentials) as cluster:
            source = format_file_source(cluster.share_file(worker.host, tmp_path / "in.csv"))
            assert list(
                iter_first_column(cluster.submit(plan_sql(f"SELECT n FROM {source}", topology), {}))
            ) == [1, 2]
        for untrusted_credentials in (replace(trusted_credentials, tls=tls) for tls in untrusted_tls_configs):
            with pytest.raises(NesError, match="cannot reach"):
                Cluster(
                    topology, True, credentials=untrusted_credentials, startup_timeout_seconds=0
                ).__enter__()
            with (
                flight_calls.create_client(worker.data_address, untrusted_credentials) as client,
                pytest.raises(flight.FlightUnavailableError),
            ):
                call_do_get(client, b"", flight_calls.build_call_options(untrusted_credentials, 60))
