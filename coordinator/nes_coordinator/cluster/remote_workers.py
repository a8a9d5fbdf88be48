"""The `WorkerBackend` for workers in other processes, which share no file system with the client."""

from __future__ import annotations

import hashlib
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from pyarrow import flight

from nes_coordinator.cluster.worker_client import WorkerClient
from nes_core.control import WorkerControl
from nes_core.errors import NesError
from nes_core.system.globs import make_read_error
from nes_core.topology import WorkerSpec
from nes_proto import worker_pb2 as pb
from nes_proto.credentials import Credentials
from nes_proto.transport import flight_calls
from nes_proto.transport.channel import ChannelEndpoint
from nes_proto.transport.connection_manager import ConnectionManager

_UPLOAD_BASE_TIMEOUT_SECONDS = 60
_MIN_UPLOAD_BYTES_PER_SECOND = 100_000
_FETCH_TIMEOUT_SECONDS = 600


class RemoteWorkers:
    def __init__(
        self,
        credentials: Credentials | None,
        addresses: Mapping[str, str],
        startup_timeout_seconds: float | None,
    ) -> None:
        """Creates a backend that authenticates with `credentials`, or if None with those in the environment.

        `addresses` maps topology addresses that only workers can reach to the addresses that the client uses.
        `add_worker` waits up to `startup_timeout_seconds` for a worker to listen; None defers that check to
        the worker's first use.
        """
        self._startup_timeout_seconds = startup_timeout_seconds
        self.client_id = uuid.uuid4().hex
        self._credentials = credentials or Credentials.from_environment()
        self._addresses = addresses
        self._connection_manager = ConnectionManager(self._credentials)
        self._workers: dict[str, WorkerClient] = {}
        self._data_addresses: dict[str, str] = {}
        # The Flight clients are reused, so that a transfer needs no handshake or gRPC initialization.
        self._upload_clients: dict[str, flight.FlightClient] = {}
        self._download_clients: dict[str, flight.FlightClient] = {}
        self._reference_counts: Counter[tuple[str, str]] = Counter()
        """The number of `share_file` calls without a matching `release_file`, by host and path."""
        self._pending_deletions: dict[str, set[str]] = {}
        """By host, the released paths that the worker has not confirmed as deleted."""
        self._file_locks: dict[str, threading.Lock] = {}

    def add_worker(self, spec: WorkerSpec) -> WorkerControl:
        worker = WorkerClient(
            spec.host,
            self._resolve_address(spec.host),
            self.client_id,
            self._credentials,
            self._startup_timeout_seconds,
        )
        self._workers[spec.host] = worker
        self._pending_deletions[spec.host], self._file_locks[spec.host] = set(), threading.Lock()
        address = self._data_addresses[spec.host] = self._resolve_address(spec.data_address)
        self._upload_clients[spec.host] = flight_calls.create_client(address, self._credentials)
        self._download_clients[spec.host] = flight_calls.create_client(address, self._credentials, pings=True)
        return worker

    def connect_channel(
        self, endpoint: ChannelEndpoint, data_address: str, query_id: str, channel_id: int
    ) -> Callable[[], None]:
        return self._connection_manager.connect_channel(
            endpoint, self._resolve_address(data_address), query_id, channel_id
        )

    def share_file(self, host: str, local_path: Path) -> str:
        """Uploads `local_path` to `host`, and returns the remote path.

        The path includes the content hash, so a file is uploaded once and a remote copy is never stale.
        """
        try:
            with local_path.open("rb") as file:
                name = f"{hashlib.file_digest(file, 'sha256').hexdigest()[:24]}-{local_path.name[-50:]}"
                path = f"{self.get_scratch_directory(host)}/{name}"
                with self._file_locks[host]:
                    self._pending_deletions[host].discard(path)
                    self._delete_released_files(host)
                    if (host, path) not in self._reference_counts:
                        self._upload_file(host, name, file)
                    self._reference_counts[host, path] += 1
                return path
        except OSError as error:
            raise make_read_error(str(local_path), error) from None

    def release_file(self, host: str, path: str) -> None:
        with self._file_locks[host]:
            self._reference_counts[host, path] -= 1
            if self._reference_counts[host, path] <= 0:
                del self._reference_counts[host, path]
                self._pending_deletions[host].add(path)
                self._delete_released_files(host)

    def get_scratch_directory(self, host: str) -> str:
        return self._workers[host].renew_lease()

    def fetch_file(self, host: str, path: str) -> bytes:
        request = pb.FileRequest(client_id=self.client_id, name=PurePosixPath(path).name)
        options = flight_calls.build_call_options(self._credentials, _FETCH_TIMEOUT_SECONDS)
        with self._convert_flight_errors(host):
            reader = self._download_clients[host].do_get(flight.Ticket(request.SerializeToString()), options)
            return b"".join(flight_calls.read_file_buffers(reader))

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()
        self._connection_manager.close()
        for clients in self._upload_clients, self._download_clients:
            while clients:
                clients.popitem()[1].close()

    def _resolve_address(self, address: str) -> str:
        """Returns the address to connect to for `address`, which identifies a worker in the topology."""
        return self._addresses.get(address, address)

    def _delete_released_files(self, host: str) -> None:
        """Deletes the released files on `host`, ignoring errors.

        After an error, the next call or the expiry of the lease deletes the remaining files.
        """
        with suppress(NesError):
            for path in list(self._pending_deletions[host]):
                self._workers[host].delete_file(PurePosixPath(path).name)
                self._pending_deletions[host].remove(path)

    def _upload_file(self, host: str, name: str, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        request = pb.FileRequest(client_id=self.client_id, name=name, size=size)
        descriptor = flight.FlightDescriptor.for_command(request.SerializeToString())
        options = flight_calls.build_call_options(
            self._credentials, _UPLOAD_BASE_TIMEOUT_SECONDS + size / _MIN_UPLOAD_BYTES_PER_SECOND
        )
        with self._convert_flight_errors(host):
            writer, _ = self._upload_clients[host].do_put(descriptor, flight_calls.BYTES_SCHEMA, options)
            with writer:
                for batch in flight_calls.read_file_batches(file):
                    writer.write_batch(batch)

    @contextmanager
    def _convert_flight_errors(self, host: str) -> Iterator[None]:
        try:
            yield
        except flight_calls.TRANSPORT_ERRORS as error:
            decoded_error = flight_calls.decode_flight_error(error, self._data_addresses[host])
            raise decoded_error.with_worker(host) from None
