"""Implements `nes_core.control.WorkerControl`, which manages the queries of one worker."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from nes_core.config.settings import Settings
from nes_core.control import State, TaskDeploymentDescriptor, WorkerStatus
from nes_core.errors import Code, NesError
from nes_core.limits import MAX_RUNNING_QUERIES
from nes_core.options import make_option_error
from nes_core.plan import ExchangeSink, ExchangeSource
from nes_proto.transport.channel import ChannelEndpoint
from nes_worker.query import ConnectChannel, Query
from nes_worker.runtime.thread_pool import ComputeThreadPool
from nes_worker.state.snapshots import SnapshotCoordinator

MAX_RETAINED_QUERIES = 256
"""The maximum number of ended queries that are retained for late requests from clients and peers."""
_STOP_TIMEOUT_SECONDS = 5


class QueryManager:
    """A thread-safe registry of the running queries and the last `MAX_RETAINED_QUERIES` ended queries."""

    def __init__(
        self,
        config: Mapping[str, str],
        thread_pool: ComputeThreadPool,
        connect_channel: ConnectChannel,
        resolve_path: Callable[[str, str], Path],
        *,
        is_embedded: bool = False,
    ) -> None:
        """Creates a manager without queries, for a worker with the settings `config`.

        `resolve_path(client_id, path)` converts a path in a client's query to a local path. `is_embedded` is
        whether the worker runs in the client's process.
        """
        self._config = config
        self._thread_pool = thread_pool
        self._connect_channel = connect_channel
        self._resolve_path = resolve_path
        self._is_embedded = is_embedded
        self._lock = threading.Lock()
        self._query_ended = threading.Condition(self._lock)
        self._queries: dict[str, Query] = {}
        self._ended_query_ids: deque[str] = deque()
        self._final_state_counts = Counter({state: 0 for state in State if state.is_final})
        self._shutdown_error: NesError | None = None

    def resolve_settings(self, descriptor: TaskDeploymentDescriptor) -> Settings:
        """Returns the worker's settings with `descriptor.overrides` applied.

        Raises `InvalidConfigParameter` if the query runs on several workers, and this worker's `config`
        changes a setting that affects the result.
        """
        settings = Settings.parse(self._config, descriptor.overrides)
        nodes = (node for root in descriptor.fragments for node in root.iter_nodes())
        if self._config and any(isinstance(node, ExchangeSink | ExchangeSource) for node in nodes):
            planned_values = Settings.parse(descriptor.overrides).get_query_wide_values()
            for key, value in settings.get_query_wide_values().items():
                if value != planned_values[key]:
                    raise make_option_error(
                        f"the worker was started with {key}, which must be equal on all workers of a query; "
                        "give the setting to the client, or put it into the topology's config"
                    )
        return settings

    def deploy_task(self, descriptor: TaskDeploymentDescriptor) -> None:
        resolve_path = partial(self._resolve_path, descriptor.client_id)
        query = Query(descriptor, self.resolve_settings(descriptor), resolve_path, self._on_query_end)
        if query.snapshot_coordinator:
            self._stop_earlier_attempts(query.snapshot_coordinator.job_id)
        self._register_query(query)
        query.open(descriptor.fragments, self._thread_pool, is_embedded=self._is_embedded)

    def start_query(self, query_id: str) -> None:
        self._get_query(query_id).start(self._connect_channel)

    def stop_query(self, query_id: str) -> None:
        self._get_query(query_id).stop()

    def get_status(self, query_id: str) -> WorkerStatus:
        return self._get_query(query_id).get_status()

    def wait_for_final_status(self, query_id: str, timeout: float) -> WorkerStatus:
        query = self._get_query(query_id)
        query.wait_until_ended(timeout)
        return query.get_status()

    def wait_for_ending_queries(self, query_ids: Sequence[str], timeout: float) -> Sequence[str]:
        def find_ending_ids() -> list[str]:
            queries = self._queries
            return [
                query_id for query_id in query_ids if query_id not in queries or queries[query_id].is_ending
            ]

        with self._query_ended:
            return self._query_ended.wait_for(find_ending_ids, timeout)

    def begin_checkpoint(self, query_id: str, checkpoint_id: int) -> None:
        self._get_snapshot_coordinator(query_id).begin_checkpoint(checkpoint_id)

    def save_checkpoint(self, query_id: str, checkpoint_id: int, path: str, timeout: float) -> bool:
        local_path = self._get_query(query_id).resolve_path(path)
        return self._get_snapshot_coordinator(query_id).save_checkpoint(checkpoint_id, local_path, timeout)

    def commit_checkpoint(self, query_id: str, checkpoint_id: int) -> None:
        self._get_snapshot_coordinator(query_id).commit_checkpoint(checkpoint_id)

    def wait_for_checkpoint_request(self, query_id: str, timeout: float) -> bool:
        return self._get_snapshot_coordinator(query_id).wait_for_checkpoint_request(timeout)

    def list_running_queries(self) -> list[Query]:
        """Returns the queries that have not ended, in order of deployment."""
        with self._lock:
            ended_ids = set(self._ended_query_ids)
            return [query for query in self._queries.values() if query.id not in ended_ids]

    def count_final_states(self) -> dict[State, int]:
        """Returns the number of queries that have ended in each final state since the worker started."""
        with self._lock:
            return dict(self._final_state_counts)

    def get_channel_endpoint(self, query_id: str, channel_id: int) -> ChannelEndpoint:
        """Returns the endpoint of channel `channel_id` in query `query_id`, for an incoming connection.

        Raises the non-retryable `DistributedFailure` if the query or the channel is unknown.
        """
        query = self._get_query(query_id, Code.DistributedFailure)
        if endpoint := query.channels.find_passive_endpoint(channel_id):
            return endpoint
        raise NesError(
            Code.DistributedFailure, f"query {query_id} has no channel {channel_id} on this worker"
        )

    def fail_queries(self, error: NesError, client_id: str | None = None) -> list[Query]:
        """Stops the queries of `client_id` with `error`, and returns those queries.

        A `client_id` of None selects the queries of all clients.
        """
        with self._lock:
            queries = [query for query in self._queries.values() if client_id in (None, query.client_id)]
        for query in queries:
            query.stop(error)
        return queries

    def close(self) -> None:
        """Fails the running queries, and waits at most `_STOP_TIMEOUT_SECONDS` for their sinks to flush."""
        self._shutdown_error = NesError(Code.DistributedFailure, "the worker is shutting down")
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for query in self.fail_queries(self._shutdown_error):
            query.wait_until_ended(deadline - time.monotonic())

    def _get_snapshot_coordinator(self, query_id: str) -> SnapshotCoordinator:
        if coordinator := self._get_query(query_id).snapshot_coordinator:
            return coordinator
        raise NesError(Code.QueryStatusFailed, f"query {query_id} has no checkpoints")

    def _stop_earlier_attempts(self, job_id: str) -> None:
        """Fails the running attempts of `job_id`, and waits at most `_STOP_TIMEOUT_SECONDS` for each.

        The attempt of a killed client would otherwise write to its sink until the client's lease expires.
        """
        for query in self.list_running_queries():
            if query.snapshot_coordinator and query.snapshot_coordinator.job_id == job_id:
                query.stop(NesError(Code.DistributedFailure, "a later attempt of the query has replaced it"))
                if not query.wait_until_ended(_STOP_TIMEOUT_SECONDS):
                    message = f"the earlier attempt {query.id} has not ended within {_STOP_TIMEOUT_SECONDS} s"
                    raise NesError(Code.DistributedFailure, message)

    def _register_query(self, query: Query) -> None:
        with self._lock:
            if self._shutdown_error:
                raise self._shutdown_error.with_position(None)
            if query.id in self._queries:
                raise NesError(Code.QueryAlreadyRegistered, f"query {query.id} is already deployed")
            if len(self._queries) - len(self._ended_query_ids) >= MAX_RUNNING_QUERIES:
                raise NesError(
                    Code.QueryStartFailed, f"the worker already runs {MAX_RUNNING_QUERIES} queries"
                )
            self._queries[query.id] = query

    def _get_query(self, query_id: str, error_code: Code = Code.QueryNotFound) -> Query:
        if query := self._queries.get(query_id):
            return query
        raise NesError(error_code, f"the worker does not know query {query_id}; was it restarted?")

    def _on_query_end(self, query: Query) -> None:
        final_state = query.get_status().state
        with self._lock:
            self._final_state_counts[final_state] += 1
            self._ended_query_ids.append(query.id)
            self._query_ended.notify_all()
            if len(self._ended_query_ids) > MAX_RETAINED_QUERIES:
                del self._queries[self._ended_query_ids.popleft()]
