"""The gRPC client for the control plane of one remote worker."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc

from nes_core.control import TaskDeploymentDescriptor, WorkerStatus, WorkerUnreachableError
from nes_core.errors import Code, NesError
from nes_core.limits import MAX_PLAN_BYTES
from nes_core.system.backoff import RETRY_INTERVAL_SECONDS
from nes_proto import worker_pb2 as pb
from nes_proto.channel_options import CONNECTION_OPTIONS, KEEPALIVE_OPTIONS
from nes_proto.control_codec import decode_error, decode_status, encode_descriptor
from nes_proto.credentials import Credentials, summarize_transport_error
from nes_proto.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

_WARNING_DELAY_SECONDS = 3.0
"""The time to wait for a worker's startup before logging a warning."""
_LEASE_RENEWAL_INTERVAL_SECONDS = 0.5
_RPC_TIMEOUT_SECONDS = 5.0
_RELEASE_TIMEOUT_SECONDS = 0.2
"""The timeout of the Release RPC after a failed RPC. If Release also fails, the lease expires."""
_OPEN_TIMEOUT_SECONDS = 600.0
"""The timeout of RPCs that may block on an external system, such as opening a source or sink.

Keepalive pings detect a failed worker sooner.
"""
_CHANNEL_OPTIONS = [
    *CONNECTION_OPTIONS,
    *KEEPALIVE_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", MAX_PLAN_BYTES),
]
_TRANSIENT_STATUS_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)


class WorkerClient:
    """Implements `WorkerControl`, and renews the client's lease on the worker until `close`."""

    def __init__(
        self,
        host: str,
        address: str,
        client_id: str,
        credentials: Credentials,
        startup_timeout_seconds: float | None,
    ) -> None:
        self._host = host
        self._credentials = credentials
        self._client_request = pb.ClientRequest(client_id=client_id)
        if tls := credentials.tls:
            channel_credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert)
            self._channel = grpc.secure_channel(f"dns:///{address}", channel_credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(f"dns:///{address}", _CHANNEL_OPTIONS)
        self._stub = WorkerStub(self._channel)
        self._last_call_succeeded = True
        try:
            if startup_timeout_seconds is not None:
                self._wait_until_reachable(startup_timeout_seconds)
        except BaseException:
            self._channel.close()
            raise
        self._closed = threading.Event()
        self._lease_thread = threading.Thread(
            target=self._renew_lease_periodically, name="nes-lease", daemon=True
        )
        self._lease_thread.start()

    def deploy_task(self, descriptor: TaskDeploymentDescriptor) -> None:
        self._call_rpc(self._stub.Deploy, encode_descriptor(descriptor), _OPEN_TIMEOUT_SECONDS)

    def start_query(self, query_id: str) -> None:
        self._call_rpc(self._stub.Start, pb.QueryRequest(query_id=query_id), _OPEN_TIMEOUT_SECONDS)

    def stop_query(self, query_id: str) -> None:
        self._call_rpc(self._stub.Stop, pb.QueryRequest(query_id=query_id))

    def get_status(self, query_id: str) -> WorkerStatus:
        return decode_status(self._call_rpc(self._stub.Status, pb.QueryRequest(query_id=query_id)).status)

    def wait_for_final_status(self, query_id: str, timeout: float) -> WorkerStatus:
        request = pb.WatchRequest(query_id=query_id, timeout_seconds=timeout)
        return decode_status(self._call_rpc(self._stub.Watch, request, timeout + _RPC_TIMEOUT_SECONDS).status)

    def wait_for_ending_queries(self, query_ids: Sequence[str], timeout: float) -> Sequence[str]:
        request = pb.WatchAllRequest(query_ids=query_ids, timeout_seconds=timeout)
        return self._call_rpc(self._stub.WatchAll, request, timeout + _RPC_TIMEOUT_SECONDS).ending.query_ids

    def begin_checkpoint(self, query_id: str, checkpoint_id: int) -> None:
        self._call_rpc(
            self._stub.BeginCheckpoint, pb.CheckpointRequest(query_id=query_id, checkpoint_id=checkpoint_id)
        )

    def save_checkpoint(self, query_id: str, checkpoint_id: int, path: str, timeout: float) -> bool:
        request = pb.CheckpointRequest(
            query_id=query_id, checkpoint_id=checkpoint_id, path=path, timeout_seconds=timeout
        )
        return self._call_rpc(self._stub.SaveCheckpoint, request, timeout + _OPEN_TIMEOUT_SECONDS).result

    def commit_checkpoint(self, query_id: str, checkpoint_id: int) -> None:
        self._call_rpc(
            self._stub.CommitCheckpoint, pb.CheckpointRequest(query_id=query_id, checkpoint_id=checkpoint_id)
        )

    def wait_for_checkpoint_request(self, query_id: str, timeout: float) -> bool:
        request = pb.WatchRequest(query_id=query_id, timeout_seconds=timeout)
        return self._call_rpc(self._stub.WantsCheckpoint, request, timeout + _RPC_TIMEOUT_SECONDS).result

    def renew_lease(self) -> str:
        """Renews the lease, and returns the client's scratch directory, which is new after lease expiry."""
        return self._call_rpc(self._stub.Renew, self._client_request).scratch_directory

    def delete_file(self, name: str) -> None:
        self._call_rpc(
            self._stub.DeleteFile, pb.FileRequest(client_id=self._client_request.client_id, name=name)
        )

    def close(self) -> None:
        self._closed.set()
        with suppress(NesError):
            self._call_rpc(
                self._stub.Release,
                self._client_request,
                _RPC_TIMEOUT_SECONDS if self._last_call_succeeded else _RELEASE_TIMEOUT_SECONDS,
            )
        self._channel.close()
        self._lease_thread.join()

    def _wait_until_reachable(self, timeout_seconds: float) -> None:
        start_time, has_warned = time.monotonic(), False
        while True:
            try:
                self.renew_lease()
                return
            except WorkerUnreachableError as error:
                if (elapsed_seconds := time.monotonic() - start_time) > timeout_seconds:
                    hint = "with TLS" if self._credentials.tls else "without TLS"
                    message = f"{error.message}; is nes-worker running there, {hint}?"
                    raise WorkerUnreachableError(error.code, message, worker=self._host) from None
                if elapsed_seconds > _WARNING_DELAY_SECONDS and not has_warned:
                    log.warning("waiting up to %g s for the worker %s", timeout_seconds, self._host)
                    has_warned = True
                time.sleep(RETRY_INTERVAL_SECONDS)

    def _renew_lease_periodically(self) -> None:
        while not self._closed.wait(_LEASE_RENEWAL_INTERVAL_SECONDS):
            # The next control call reports a lost worker. gRPC raises ValueError on a closed channel.
            with suppress(NesError, ValueError):
                self.renew_lease()

    def _call_rpc(
        self, method: Callable[..., pb.Reply], request: Any, timeout: float = _RPC_TIMEOUT_SECONDS
    ) -> pb.Reply:
        try:
            reply = method(request, timeout=timeout, metadata=self._credentials.build_headers())
        except grpc.RpcError as error:
            self._last_call_succeeded = False
            raise self._convert_rpc_error(
                error.code(), summarize_transport_error(error.details() or "")
            ) from None
        self._last_call_succeeded = True
        if reply.HasField("error"):
            raise decode_error(reply.error).with_worker(self._host)
        return reply

    def _convert_rpc_error(self, code: grpc.StatusCode, details: str) -> NesError:
        if code in _TRANSIENT_STATUS_CODES:
            return WorkerUnreachableError(
                Code.DistributedFailure, f"cannot reach the worker: {details}", worker=self._host
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            details = "the server is not a worker's control plane; is this its data address?"
        return NesError(Code.DistributedFailure, details, worker=self._host)
