"""The gRPC server: the worker service, health checks and reflection."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nes_core.errors import Code, NesError
from nes_core.limits import MAX_PLAN_BYTES, MAX_RUNNING_QUERIES
from nes_core.system.version import get_version
from nes_proto import worker_pb2 as pb
from nes_proto import worker_pb2_grpc
from nes_proto.control_codec import decode_descriptor, encode_error, encode_status
from nes_proto.credentials import PROTOCOL_VERSION, Credentials
from nes_worker.query_manager import QueryManager
from nes_worker.server.leases import LeaseManager

log = logging.getLogger(__name__)

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Worker"].full_name
_MAX_LONG_POLL_SECONDS = 10.0
# Each running query may block a thread in Watch, so extra threads are reserved for health checks.
_THREAD_COUNT = MAX_RUNNING_QUERIES + 64
_SERVER_OPTIONS = [
    # With SO_REUSEPORT, a second worker could bind the same port without an error.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_PLAN_BYTES),
    # Clients send keepalive pings to detect a stalled connection.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
]

RequestT = TypeVar("RequestT")


def _encode_errors_in_reply(
    method: Callable[[Any, RequestT], pb.Reply | None],
) -> Callable[[Any, RequestT, grpc.ServicerContext], pb.Reply]:
    """Decorates the RPC handler `method` so that an exception is returned in `Reply.error`.

    Unlike a gRPC status, `Reply.error` preserves the error's code and source location, and has no length
    limit.
    """

    @functools.wraps(method)
    def handle_request(self: Any, request: RequestT, _context: grpc.ServicerContext) -> pb.Reply:
        try:
            return method(self, request) or pb.Reply()
        except Exception as error:
            if not isinstance(error, NesError):
                log.exception("query %s: %s failed", getattr(request, "query_id", "-"), method.__name__)
            return pb.Reply(error=encode_error(NesError.from_exception(error)))

    return handle_request


def _get_timeout(request: pb.WatchRequest | pb.WatchAllRequest | pb.CheckpointRequest) -> float:
    return min(_MAX_LONG_POLL_SECONDS, request.timeout_seconds)


class _WorkerService:
    """Implements the service `Worker` of worker.proto, which determines the method names."""

    def __init__(self, query_manager: QueryManager, lease_manager: LeaseManager) -> None:
        self._query_manager = query_manager
        self._lease_manager = lease_manager
        self._version_reply = pb.VersionReply(protocol=PROTOCOL_VERSION, release=get_version())

    def Version(self, _request: pb.VersionRequest, _context: grpc.ServicerContext) -> pb.VersionReply:
        return self._version_reply

    @_encode_errors_in_reply
    def Deploy(self, request: pb.DeployRequest) -> None:
        try:
            descriptor = decode_descriptor(request)
            lease_timeout = self._query_manager.resolve_settings(descriptor).network_timeout_ms / 1000
        except NesError as error:
            log.info("query %.200s: refused: %s", request.query_id, error)
            raise
        self._lease_manager.renew_lease(descriptor.client_id, lease_timeout)
        self._query_manager.deploy_task(descriptor)

    @_encode_errors_in_reply
    def Start(self, request: pb.QueryRequest) -> None:
        self._query_manager.start_query(request.query_id)

    @_encode_errors_in_reply
    def Stop(self, request: pb.QueryRequest) -> None:
        self._query_manager.stop_query(request.query_id)

    @_encode_errors_in_reply
    def Status(self, request: pb.QueryRequest) -> pb.Reply:
        return pb.Reply(status=encode_status(self._query_manager.get_status(request.query_id)))

    @_encode_errors_in_reply
    def Watch(self, request: pb.WatchRequest) -> pb.Reply:
        status = self._query_manager.wait_for_final_status(request.query_id, _get_timeout(request))
        return pb.Reply(status=encode_status(status))

    @_encode_errors_in_reply
    def WatchAll(self, request: pb.WatchAllRequest) -> pb.Reply:
        query_ids = self._query_manager.wait_for_ending_queries(request.query_ids, _get_timeout(request))
        return pb.Reply(ending=pb.QueryIds(query_ids=query_ids))

    @_encode_errors_in_reply
    def BeginCheckpoint(self, request: pb.CheckpointRequest) -> None:
        self._query_manager.begin_checkpoint(request.query_id, request.checkpoint_id)

    @_encode_errors_in_reply
    def SaveCheckpoint(self, request: pb.CheckpointRequest) -> pb.Reply:
        is_saved = self._query_manager.save_checkpoint(
            request.query_id, request.checkpoint_id, request.path, _get_timeout(request)
        )
        return pb.Reply(result=is_saved)

    @_encode_errors_in_reply
    def CommitCheckpoint(self, request: pb.CheckpointRequest) -> None:
        self._query_manager.commit_checkpoint(request.query_id, request.checkpoint_id)

    @_encode_errors_in_reply
    def WantsCheckpoint(self, request: pb.WatchRequest) -> pb.Reply:
        timeout = _get_timeout(request)
        return pb.Reply(result=self._query_manager.wait_for_checkpoint_request(request.query_id, timeout))

    @_encode_errors_in_reply
    def Renew(self, request: pb.ClientRequest) -> pb.Reply:
        return pb.Reply(scratch_directory=str(self._lease_manager.renew_lease(request.client_id)))

    @_encode_errors_in_reply
    def DeleteFile(self, request: pb.FileRequest) -> None:
        self._lease_manager.resolve_file(request.client_id, request.name).unlink(missing_ok=True)

    @_encode_errors_in_reply
    def Release(self, request: pb.ClientRequest) -> None:
        error = NesError(Code.DistributedFailure, "the client has disconnected")
        self._lease_manager.release_client(request.client_id, error)


class _AuthInterceptor(grpc.ServerInterceptor):
    """Rejects every call without a valid token and protocol version, except a unary health check."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        # The health service's Watch is not exempt, because an unauthenticated call could stay open.
        is_health_check = handler_call_details.method == f"/{health.SERVICE_NAME}/Check"
        error_message = self._credentials.validate_headers(dict(handler_call_details.invocation_metadata))
        if is_health_check or error_message is None:
            return continuation(handler_call_details)
        # A streaming handler rejects the call without waiting for the request's body.
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, error_message)
        )


class ControlPlane:
    """The worker's gRPC server, which binds `address` on construction and serves requests after `start`."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        mutual_tls: bool,
        query_manager: QueryManager,
        lease_manager: LeaseManager,
    ) -> None:
        executor = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="nes-grpc")
        interceptors: list[grpc.ServerInterceptor] = [_AuthInterceptor(credentials)]
        self._server = grpc.server(executor, interceptors=interceptors, options=_SERVER_OPTIONS)
        service: Any = _WorkerService(query_manager, lease_manager)
        worker_pb2_grpc.add_WorkerServicer_to_server(service, self._server)
        self._health_service = health.HealthServicer()
        self._health_service.set(_SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health_service, self._server)
        reflection.enable_server_reflection(
            [_SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        if (tls := credentials.tls) and tls.key and tls.cert:
            server_credentials = grpc.ssl_server_credentials(
                [(tls.key, tls.cert)], tls.ca if mutual_tls else None, mutual_tls
            )
            self._server.add_secure_port(address, server_credentials)
        else:
            self._server.add_insecure_port(address)

    def start(self) -> None:
        self._server.start()

    def report_unhealthy(self) -> None:
        self._health_service.enter_graceful_shutdown()

    def stop(self, grace_seconds: float) -> None:
        self._server.stop(grace_seconds).wait()
