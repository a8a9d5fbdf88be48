"""A cluster client with a job manager, for callers that plan their queries without a session."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from nes_coordinator.cluster.client import ClusterClient
from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.jobs.manager import JobManager
from nes_coordinator.jobs.restart_policy import JobSpec
from nes_coordinator.planner import PlannedQuery
from nes_core.topology import Topology
from nestream.backends import create_worker_backend

if TYPE_CHECKING:
    from nes_proto.credentials import Credentials


class Cluster(ClusterClient):
    """A context manager that connects to all workers on entry, and stops its jobs on exit."""

    def __init__(
        self,
        topology: Topology,
        remote: bool = False,
        *,
        credentials: Credentials | None = None,
        addresses: Mapping[str, str] | None = None,
        startup_timeout_seconds: float | None = 3.0,
    ) -> None:
        """Creates a client for the workers of `topology`, which are embedded unless `remote` is true.

        `credentials`, `addresses` and `startup_timeout_seconds` are passed to `RemoteWorkers`.
        """
        super().__init__(create_worker_backend(remote, credentials, addresses, startup_timeout_seconds))
        self._topology = topology
        self._job_manager = JobManager(retain_ended_jobs=False)

    def __enter__(self) -> Self:
        self.connect(self._topology.workers.values())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self, planned: PlannedQuery, overrides: Mapping[str, str], query_id: str | None = None
    ) -> QueryHandle:
        """Submits `planned` as a job without checkpoints, and returns its handle.

        The workers receive the settings `overrides` unchanged. If `query_id` is None, an id is generated.
        """
        spec = JobSpec(planned, self._topology, overrides, overrides)
        return self._job_manager.submit_job(spec, self, query_id)

    def close(self) -> None:
        try:
            self._job_manager.close()
        finally:
            super().close()
