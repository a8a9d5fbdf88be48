"""The Flight server: channels, and uploads to and downloads from a client's scratch directory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from pyarrow import flight

from nes_core.errors import Code, NesError, format_value_for_error
from nes_proto import worker_pb2 as pb
from nes_proto.credentials import Credentials
from nes_proto.transport.connection import MultiplexedConnection
from nes_proto.transport.flight_calls import (
    BYTES_SCHEMA,
    encode_flight_error,
    format_location,
    read_file_batches,
    read_file_buffers,
)
from nes_worker.query_manager import QueryManager
from nes_worker.server.leases import LeaseManager
from nes_worker.server.scratch import ScratchSpace


class _AuthMiddleware(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    """Rejects every call without a valid token and protocol version."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def start_call(self, info: Any, headers: Mapping[str, Sequence[str]]) -> None:
        first_values = {name: values[0] for name, values in headers.items()}
        if error_message := self._credentials.validate_headers(first_values):
            error = NesError(Code.DistributedFailure, error_message)
            raise encode_flight_error(error, flight.FlightUnauthenticatedError)


class DataPlane(flight.FlightServerBase):  # type: ignore[misc]
    """The worker's Flight server, which binds `address` and starts serving requests on construction."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        mutual_tls: bool,
        query_manager: QueryManager,
        lease_manager: LeaseManager,
        scratch_space: ScratchSpace,
    ) -> None:
        self._query_manager = query_manager
        self._lease_manager = lease_manager
        self._scratch_space = scratch_space
        tls = credentials.tls
        super().__init__(
            format_location(address, credentials),
            middleware={"auth": _AuthMiddleware(credentials)},
            tls_certificates=[(tls.cert, tls.key)] if tls else None,
            verify_client=mutual_tls,
            root_certificates=tls.ca if tls and mutual_tls else None,
        )

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        with _encode_errors():
            interval = pb.ConnectionRequest.FromString(descriptor.command or b"").heartbeat_seconds
            if not 0.001 <= interval <= 60:
                message = f"heartbeat_seconds is {interval:g}; expected a value from 0.001 to 60"
                raise NesError(Code.CannotDeserialize, message)
            MultiplexedConnection(interval, self._query_manager.get_channel_endpoint).exchange_packets(
                reader, writer
            )

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        with _encode_errors(), _translate_os_errors(Code.CannotOpenSource, "cannot store the upload"):
            request = pb.FileRequest.FromString(descriptor.command or b"")
            if reader.schema != BYTES_SCHEMA:
                schema_text = format_value_for_error(str(reader.schema))
                message = f"the upload has the schema {schema_text}; expected {str(BYTES_SCHEMA)!r}"
                raise NesError(Code.CannotDeserialize, message)
            path = self._lease_manager.resolve_file(request.client_id, request.name)
            self._scratch_space.store_file(path, request.size, map(memoryview, read_file_buffers(reader)))

    def do_get(self, context: Any, ticket: Any) -> Any:
        with _encode_errors(), _translate_os_errors(Code.CannotOpenSink, "cannot fetch the file"):
            request = pb.FileRequest.FromString(ticket.ticket)
            path = self._lease_manager.resolve_file(request.client_id, request.name)
            file = path.open("rb")
            path.unlink()
        return flight.GeneratorStream(BYTES_SCHEMA, _stream_file_batches(file))


def _stream_file_batches(file: BinaryIO) -> Iterator[Any]:
    with file:
        yield from read_file_batches(file)


@contextmanager
def _encode_errors() -> Iterator[None]:
    """Converts a `NesError` or a protobuf `DecodeError` to a Flight error that includes the error code."""
    try:
        yield
    except NesError as error:
        raise encode_flight_error(error) from None
    except DecodeError:
        raise encode_flight_error(NesError(Code.CannotDeserialize, "the request is malformed")) from None


@contextmanager
def _translate_os_errors(code: Code, message_prefix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NesError(code, f"{message_prefix}: {error.strerror or error}") from None
