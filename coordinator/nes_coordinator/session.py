"""Executes SQL statements against a catalog, a topology and settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from nes_coordinator.catalog import Catalog
from nes_coordinator.explain import explain_query
from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.jobs.manager import CheckpointOptions, JobManager
from nes_coordinator.jobs.restart_policy import JobSpec
from nes_coordinator.planner import PlannedQuery, PlanningOptions, plan_query
from nes_coordinator.sql.statements import CreateWorker, Drop, Explain, ObjectType, Query, Show, Statement
from nes_coordinator.worker_statements import build_worker_spec, describe_worker
from nes_core.config.settings import Settings, merge_settings
from nes_core.config.yaml_loader import get_shipped_file
from nes_core.errors import locate_errors
from nes_core.system.version import get_version
from nes_core.topology import Topology, load_topology

if TYPE_CHECKING:
    from nes_coordinator.cluster.backend import WorkerBackend
    from nes_coordinator.cluster.client import ClusterClient

DEFAULT_TOPOLOGY = str(get_shipped_file("single-node", "topologies"))


@dataclass(frozen=True)
class ShowResult:
    """The records that a SHOW statement returns, and its FORMAT."""

    records: list[dict[str, Any]]
    format: str


StatementResult: TypeAlias = QueryHandle | ShowResult | str | None
"""The result of a statement: a query's handle, SHOW's records, EXPLAIN's text, or otherwise None."""


class SqlSession:
    """Executes SQL statements. Connects to the workers at the first query, and stops all jobs on `close`."""

    def __init__(
        self,
        create_backend: Callable[[float | None], WorkerBackend],
        topology: Topology | None = None,
        overrides: Mapping[str, str] | None = None,
        checkpoint_options: CheckpointOptions | None = None,
        catalog: Catalog | None = None,
    ) -> None:
        """Creates a session in which the settings `overrides` take precedence over the workers' settings.

        `create_backend` receives the worker startup timeout in seconds, or None to connect lazily. If
        `topology` is None there is one worker, unless CREATE WORKER declares others before the first query.
        """
        self.catalog = Catalog() if catalog is None else catalog
        self.topology = topology or _load_default_topology()
        self._overrides = merge_settings(overrides or {})
        self._resolved_overrides = self.topology.resolve_overrides(self._overrides)
        self.settings = Settings.parse(self._resolved_overrides)
        self.job_manager = JobManager(checkpoint_options)
        self._is_default_topology = topology is None
        self._has_checkpoints = checkpoint_options is not None
        self._create_backend = create_backend
        self._cluster: ClusterClient | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        cluster, self._cluster = self._cluster, None
        try:
            self.job_manager.close()
        finally:
            if cluster:
                cluster.close()

    def execute(self, statement: Statement) -> StatementResult:
        """Executes `statement` and returns its result. For a query, returns a handle without waiting."""
        with locate_errors(statement.location):
            match statement:
                case Query():
                    return self.submit_query(self.plan_query(statement), statement.id)
                case Explain(query, stages, format):
                    return explain_query(self.plan_query(query), stages, format)
                case Show():
                    return ShowResult(self._list_objects(statement), statement.format)
                case Drop(ObjectType.QUERY, id=str(query_id)):
                    self.job_manager.stop_job(query_id)
                case CreateWorker():
                    self._create_worker(statement)
                case _:
                    self.catalog.apply_statement(statement)
        return None

    def plan_query(self, query: Query, options: PlanningOptions | None = None) -> PlannedQuery:
        return plan_query(query, self.topology, self.settings, self.catalog, options)

    def submit_query(self, planned: PlannedQuery, query_id: str | None = None) -> QueryHandle:
        """Submits `planned` as the job `query_id` with this session's settings. None generates an id."""
        spec = JobSpec(planned, self.topology, self._overrides, self._resolved_overrides)
        return self.job_manager.submit_job(spec, self.get_cluster(), query_id)

    def get_cluster(self) -> ClusterClient:
        """Returns the cluster client. The first call connects to the workers."""
        if self._cluster is None:
            # Imported on demand, because it loads Arrow, which EXPLAIN and SHOW do not need.
            from nes_coordinator.cluster.client import ClusterClient

            # A job with checkpoints waits for its workers itself, and may not need all of them.
            timeout_seconds = None if self._has_checkpoints else self.settings.network_timeout_ms / 1000
            cluster = ClusterClient(self._create_backend(timeout_seconds))
            cluster.connect(self.topology.workers.values())
            self._cluster = cluster
        return self._cluster

    def _create_worker(self, statement: CreateWorker) -> None:
        replaces_default = self._is_default_topology and not self._cluster
        base_topology = Topology({}, (), ()) if replaces_default else self.topology
        spec = build_worker_spec(statement, base_topology)
        topology = base_topology.with_worker(spec)
        if self._cluster:
            self._cluster.add_worker(spec)
        self.topology, self._is_default_topology = topology, False

    def _list_objects(self, statement: Show) -> list[dict[str, Any]]:
        match statement.object_type:
            case ObjectType.QUERY:
                handles = self.job_manager.list_jobs()
                return [_describe_query(handle) for handle in handles if statement.id in (None, handle.id)]
            case ObjectType.WORKER:
                return [describe_worker(spec) for spec in self.topology.workers.values()]
            case ObjectType.VERSION:
                return [{"version": get_version()}]
        return self.catalog.list_objects(statement)


@cache
def _load_default_topology() -> Topology:
    return load_topology(DEFAULT_TOPOLOGY)


def _describe_query(query: QueryHandle) -> dict[str, Any]:
    status = query.status()
    error = str(status.error) if status.error else None
    return {"id": query.id, "state": status.state.name, "workers": list(status.metrics), "error": error}
