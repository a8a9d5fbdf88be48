"""Defines `ClusterClient`, the coordinator's common interface to embedded and remote workers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from nes_coordinator.cluster.backend import WorkerBackend
from nes_coordinator.cluster.worker_monitor import WorkerMonitor
from nes_core.control import RESULTS_CHANNEL
from nes_core.system.recursion import raised_recursion_limit
from nes_core.topology import WorkerSpec
from nes_proto.transport.channel import InputChannel


class ClusterClient:
    """A thread-safe client for all workers, with one `WorkerBackend` and a `WorkerMonitor` per worker."""

    def __init__(self, backend: WorkerBackend) -> None:
        self.client_id = backend.client_id
        self._backend = backend
        self._specs: dict[str, WorkerSpec] = {}
        self._monitors: dict[str, WorkerMonitor] = {}
        self._file_ids = itertools.count(1)
        self._resources = ExitStack()
        # The plan codec and embedded workers recurse over plans, on any thread, until `close`.
        self._resources.enter_context(raised_recursion_limit)

    def connect(self, specs: Iterable[WorkerSpec]) -> None:
        """Adds the initial workers in `specs`, and closes this client if one cannot be added."""
        try:
            for spec in specs:
                self.add_worker(spec)
        except BaseException:
            self.close()
            raise

    def add_worker(self, spec: WorkerSpec) -> None:
        self._monitors[spec.host] = WorkerMonitor(self._backend.add_worker(spec))
        self._specs[spec.host] = spec

    def get_worker_spec(self, host: str) -> WorkerSpec:
        return self._specs[host]

    def get_monitor(self, host: str) -> WorkerMonitor:
        return self._monitors[host]

    @contextmanager
    def open_result_channel(self, host: str, query_id: str, timeout_seconds: float) -> Iterator[InputChannel]:
        """Connects to the sink of `query_id` on `host`. `timeout_seconds` is the heartbeat timeout."""
        channel = InputChannel(f"the channel from {host}", timeout_seconds)
        data_address = self._specs[host].data_address
        with ExitStack() as cleanup:
            cleanup.callback(channel.abort)
            cleanup.callback(self._backend.connect_channel(channel, data_address, query_id, RESULTS_CHANNEL))
            yield channel

    def get_scratch_directory(self, host: str) -> str:
        """Returns this client's scratch directory on `host`, which changes after the lease expires."""
        return self._backend.get_scratch_directory(host)

    def share_file(self, host: str, local_path: Path) -> str:
        """Returns the path at which the worker `host` can read `local_path`. A remote worker gets a copy."""
        return self._backend.share_file(host, local_path)

    def release_file(self, host: str, path: str) -> None:
        """Releases one reference to `path` on `host`.

        `path` is from `share_file`, or is from `allocate_output_path` and has not been fetched.
        """
        self._backend.release_file(host, path)

    def allocate_output_path(self, host: str, name: str) -> str:
        """Returns an unused path in the scratch directory on `host`, which ends in the base name `name`."""
        return f"{self.get_scratch_directory(host)}/{next(self._file_ids)}-{PurePosixPath(name).name}"

    def fetch_file(self, host: str, path: str) -> bytes:
        """Returns the content of `path` on `host`, and deletes the file.

        `path` must be a result of `allocate_output_path`.
        """
        return self._backend.fetch_file(host, path)

    def close(self) -> None:
        with self._resources:
            self._backend.close()
