"""Constructs the components of a worker process, runs them, and shuts them down."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa

from nes_core.config.settings import Settings
from nes_proto.credentials import Credentials
from nes_proto.transport.connection_manager import ConnectionManager
from nes_worker.query_manager import QueryManager
from nes_worker.runtime.thread_pool import ComputeThreadPool
from nes_worker.server.addresses import ListenAddress
from nes_worker.server.control_plane import ControlPlane
from nes_worker.server.data_plane import DataPlane
from nes_worker.server.leases import LeaseManager
from nes_worker.server.paths import PathPolicy
from nes_worker.server.scratch import ScratchSpace

log = logging.getLogger(__name__)

_LEASE_SWEEP_INTERVAL_SECONDS = 0.5
_SHUTDOWN_GRACE_SECONDS = 1.0


class Worker:
    """The gRPC server, Flight server, query manager and lease manager of a worker process.

    The constructor binds `control_address` and `data_address`. Queries are accepted during `serve_requests`.
    """

    def __init__(
        self,
        control_address: ListenAddress,
        data_address: ListenAddress,
        config: Mapping[str, str],
        credentials: Credentials,
        mutual_tls: bool,
        path_policy: PathPolicy,
        scratch_space: ScratchSpace,
    ) -> None:
        self._path_policy = path_policy
        settings = Settings.parse(config)
        self.query_manager = QueryManager(
            config,
            ComputeThreadPool(settings.thread_count),
            ConnectionManager(credentials).connect_channel,
            self._resolve_path,
        )
        lease_timeout = settings.network_timeout_ms / 1000
        self._lease_manager = LeaseManager(scratch_space, lease_timeout, self.query_manager.fail_queries)
        common_arguments = credentials, mutual_tls, self.query_manager, self._lease_manager
        with _translate_bind_errors(control_address):
            self._control_plane = ControlPlane(str(control_address), *common_arguments)
        with _translate_bind_errors(data_address):
            self._data_plane = DataPlane(str(data_address), *common_arguments, scratch_space)
        self._addresses = control_address, data_address

    def serve_requests(self, stop_event: threading.Event) -> None:
        """Serves requests until `stop_event` is set, and then fails the running queries.

        The Flight server runs until the process exits, because its shutdown would wait for its peers.
        """
        self._control_plane.start()
        directories = ", ".join(map(str, self._path_policy.allowed_directories)) or "no directory"
        log.info("listening on %s, data on %s; clients may use %s", *self._addresses, directories)
        with closing(self.query_manager):
            while not stop_event.wait(_LEASE_SWEEP_INTERVAL_SECONDS):
                self._lease_manager.sweep_leases()
            self._control_plane.report_unhealthy()
        self._control_plane.stop(_SHUTDOWN_GRACE_SECONDS)
        log.info("stopped")

    def _resolve_path(self, client_id: str, path: str) -> Path:
        return self._path_policy.resolve_path(path, self._lease_manager.get_scratch_directory(client_id))


@contextmanager
def _translate_bind_errors(address: ListenAddress) -> Iterator[None]:
    """Checks that `address` is bindable, and converts a server start failure to `InvalidConfigParameter`."""
    address.check_bindable()
    try:
        yield
    except (RuntimeError, pa.ArrowException):
        raise address.make_listen_error("the server did not start") from None
