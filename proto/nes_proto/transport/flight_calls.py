"""Helpers for all Flight calls to a worker: clients, headers, coded errors, and bytes as record batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
from pyarrow import flight

from nes_core.control import WorkerUnreachableError
from nes_core.errors import Code, NesError
from nes_proto import worker_pb2 as pb
from nes_proto.channel_options import CONNECTION_OPTIONS, KEEPALIVE_OPTIONS
from nes_proto.control_codec import decode_error, encode_error
from nes_proto.credentials import Credentials, summarize_transport_error

BYTES_SCHEMA = pa.schema([pa.field("byte", pa.uint8(), nullable=False)])
TRANSPORT_ERRORS = (flight.FlightError, pa.ArrowException, OSError)

_FILE_READ_BYTES = 1 << 20
_MAX_ERROR_MESSAGE_LENGTH = 1000
"""The maximum length of an error message in characters. It is sent in a header, and gRPC drops large ones."""


def format_location(address: str, credentials: Credentials) -> str:
    return f"{'grpc+tls' if credentials.tls else 'grpc'}://{address}"


def create_client(address: str, credentials: Credentials, *, pings: bool = False) -> flight.FlightClient:
    """Returns a Flight client with its own TCP connection to `address`, which opens at the first call.

    If `pings` is true, keepalive pings fail the calls to an unresponsive worker. A Flight server accepts such
    pings only while it sends data.
    """
    tls = credentials.tls
    tls_arguments = {"tls_root_certs": tls.ca, "cert_chain": tls.cert, "private_key": tls.key} if tls else {}
    options = CONNECTION_OPTIONS + KEEPALIVE_OPTIONS if pings else CONNECTION_OPTIONS
    location = format_location(address, credentials)
    return flight.FlightClient(location, generic_options=options, **tls_arguments)


def build_call_options(credentials: Credentials, timeout: float) -> flight.FlightCallOptions:
    headers = [(name.encode(), value.encode()) for name, value in credentials.build_headers()]
    return flight.FlightCallOptions(timeout=timeout, headers=headers)


def encode_flight_error(
    error: NesError, error_class: type[flight.FlightError] = flight.FlightServerError
) -> flight.FlightError:
    """Returns an `error_class` exception for a server to raise, with the code and message of `error`.

    The client decodes it with `decode_flight_error`.
    """
    truncated_error = NesError(error.code, error.message[:_MAX_ERROR_MESSAGE_LENGTH])
    return error_class(truncated_error.message, encode_error(truncated_error).SerializeToString())


def decode_flight_error(error: Exception, address: str) -> NesError:
    """Returns the `NesError` encoded in `error`, or else a `WorkerUnreachableError` for `address`."""
    if encoded_error := getattr(error, "extra_info", None):
        return decode_error(pb.Error.FromString(encoded_error))
    return WorkerUnreachableError(
        Code.DistributedFailure, f"cannot reach {address}: {summarize_transport_error(str(error))}"
    )


def wrap_bytes(data: bytes | pa.Buffer) -> pa.RecordBatch:
    """Returns `data` as a batch of `BYTES_SCHEMA`, without a copy."""
    column = pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)])
    return pa.RecordBatch.from_arrays([column], schema=BYTES_SCHEMA)


def unwrap_bytes(batch: pa.RecordBatch) -> pa.Buffer:
    return batch.column(0).buffers()[1].slice(0, len(batch))


def read_file_batches(file: BinaryIO) -> Iterator[pa.RecordBatch]:
    while data := file.read(_FILE_READ_BYTES):
        yield wrap_bytes(data)


def read_file_buffers(reader: flight.MetadataRecordBatchReader) -> Iterator[pa.Buffer]:
    """Yields the bytes of each batch in `reader`, a stream of batches from `read_file_batches`."""
    for flight_data in reader:
        if flight_data.data is not None and len(flight_data.data):
            yield unwrap_bytes(flight_data.data)
