"""One execution attempt of a job: deploys a task to each worker, and supervises the tasks until they end.

Deployment has two phases. First every worker opens its sources and channel endpoints; if one fails, the
others are stopped and no sink has been opened. Then all tasks start, beginning with the sink's.

One supervisor thread per worker then waits for its task. The first of these events sets the final state and
stops all tasks: a failure, a stop request, a worker that is unresponsive for the network timeout, or the end
of the sink. The last event is needed after a LIMIT, because an idle upstream source would never terminate.

While a task's state is unchanged, its supervisor thread sleeps and the `WorkerMonitor` polls the worker.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from nes_coordinator.cluster.worker_monitor import LONG_POLL_SECONDS
from nes_coordinator.jobs.status import QueryStatus
from nes_core.config.settings import Settings
from nes_core.control import (
    CheckpointConfig,
    State,
    TaskDeploymentDescriptor,
    WorkerStatus,
    WorkerUnreachableError,
)
from nes_core.errors import Code, NesError
from nes_core.plan import Plan
from nes_core.system.backoff import RETRY_INTERVAL_SECONDS

if TYPE_CHECKING:
    from nes_coordinator.cluster.client import ClusterClient
    from nes_proto.transport.channel import InputChannel


class QueryAttempt:
    """Deploys and supervises the tasks of one execution attempt of a job.

    The caller must call `deploy_tasks`, `start_tasks` and `start_supervision`, in this order.
    """

    def __init__(
        self,
        job_id: str,
        cluster: ClusterClient,
        fragments: Mapping[str, tuple[Plan, ...]],
        sink_host: str,
        overrides: Mapping[str, str],
    ) -> None:
        """Creates an attempt from `fragments`, keyed by host. All tasks receive the settings `overrides`."""
        self.id = f"{job_id}-{uuid.uuid4().hex[:16]}"
        """The query id on the workers. It is unique, so that no message can reach a later attempt."""
        hosts = sorted((host for host in fragments if fragments[host]), key=lambda host: host != sink_host)
        self._monitors = {host: cluster.get_monitor(host) for host in hosts}
        self.workers = {host: monitor.worker for host, monitor in self._monitors.items()}
        """The workers that run a task, by host. The sink's worker is first."""
        settings = Settings.parse(cluster.get_worker_spec(sink_host).config, overrides)
        self.network_timeout_seconds = settings.network_timeout_ms / 1000
        self.final_state: State | None = None
        """The state set by the first terminating event, or None before that. Tasks may still be stopping."""
        self.error: NesError | None = None
        self.result_channel: InputChannel | None = None
        self._cluster = cluster
        self._fragments = fragments
        self._sink_host = sink_host
        self._overrides = overrides
        self._status_changed = {host: threading.Event() for host in hosts}
        self._resources = ExitStack()
        self._lock = threading.Lock()
        self._task_statuses: dict[str, WorkerStatus] = {}
        self._active_hosts: set[str] = set()
        self._termination_time = 0.0

    def deploy_tasks(self, checkpoint_configs: Mapping[str, CheckpointConfig]) -> None:
        """Deploys each worker's fragments with its entry in `checkpoint_configs`, which is keyed by host.

        `checkpoint_configs` is empty for a job without checkpoints.
        """
        for host, worker in self.workers.items():
            descriptor = TaskDeploymentDescriptor(
                self.id,
                self._cluster.client_id,
                self._fragments[host],
                self._overrides,
                checkpoint_configs.get(host),
            )
            self._active_hosts.add(host)
            with self._stop_tasks_on_error(host):
                worker.deploy_task(descriptor)

    def start_tasks(self, *, with_checkpoint: bool = False) -> None:
        """Starts all tasks. If `with_checkpoint`, the barrier of checkpoint 1 precedes all rows."""
        for host, worker in self.workers.items() if with_checkpoint else ():
            with self._stop_tasks_on_error(host):
                worker.begin_checkpoint(self.id, 1)
        for host, worker in self.workers.items():
            with self._stop_tasks_on_error(host):
                worker.start_query(self.id)

    def connect_result_channel(self) -> None:
        """Opens `result_channel`, for a sink without a connector. It is closed when the attempt ends."""
        with self._stop_tasks_on_error(self._sink_host):
            self.result_channel = self._resources.enter_context(
                self._cluster.open_result_channel(self._sink_host, self.id, self.network_timeout_seconds)
            )

    def start_supervision(self, on_end: Callable[[QueryAttempt], None]) -> None:
        """Starts one supervisor thread per worker. The last thread to exit calls `on_end(self)`."""
        for host in self.workers:
            threading.Thread(
                target=self._supervise_task, args=(host, on_end), name="nes-watch", daemon=True
            ).start()

    def request_stop(self) -> None:
        self._begin_termination(State.STOPPED)

    def report_failure(self, error: NesError) -> None:
        """Stops all tasks and fails the attempt with `error`, unless it is already terminating."""
        self._begin_termination(State.FAILED, error)

    def get_finished_hosts(self) -> list[str]:
        """Returns the hosts whose task has reported the state FINISHED."""
        with self._lock:
            return [host for host, status in self._task_statuses.items() if status.state is State.FINISHED]

    def get_status(self) -> QueryStatus:
        """Returns the status of this attempt, after fetching the current metrics of all active tasks."""
        active_hosts = self._list_active_hosts()
        unresponsive_hosts = []
        for host in active_hosts:
            try:
                self._record_task_status(host, self.workers[host].get_status(self.id))
            except NesError:
                unresponsive_hosts.append(host)
        statuses = self._task_statuses
        state = self.final_state if self.final_state and not active_hosts else State.RUNNING
        metrics = {host: statuses[host].metrics for host in self.workers if host in statuses}
        return QueryStatus(state, self.error, metrics, tuple(unresponsive_hosts))

    def _supervise_task(self, host: str, on_end: Callable[[QueryAttempt], None]) -> None:
        try:
            status = self._wait_for_final_status(host)
        except Exception as error:
            status = WorkerStatus(State.FAILED, NesError.from_exception(error))
        if status.error:
            self._begin_termination(State.FAILED, status.error.with_worker(host), ended_host=host)
        elif status.state is State.STOPPED or host == self._sink_host:
            self._begin_termination(status.state, ended_host=host)
        with self._lock:
            self._active_hosts.remove(host)
            if self._active_hosts:
                return
        self._resources.close()
        on_end(self)

    def _wait_for_final_status(self, host: str) -> WorkerStatus:
        worker, monitor, status_changed = self.workers[host], self._monitors[host], self._status_changed[host]
        timeout_seconds = self.network_timeout_seconds
        last_response_time = time.monotonic()
        while not self.final_state or time.monotonic() - self._termination_time < timeout_seconds:
            status_changed.clear()
            try:
                if self.final_state:
                    # The first stop request may have been lost on a broken connection.
                    worker.stop_query(self.id)
                else:
                    # The long poll below covers the time until the monitor's next poll includes this query.
                    monitor.register_query(self.id, status_changed)
                status = worker.wait_for_final_status(self.id, LONG_POLL_SECONDS)
            except WorkerUnreachableError as error:
                # During termination there is no retry: the worker stops the task when the lease expires.
                if self.final_state or time.monotonic() - last_response_time > timeout_seconds:
                    raise NesError(error.code, f"lost the worker during the query: {error.message}") from None
                time.sleep(RETRY_INTERVAL_SECONDS)
                continue
            self._record_task_status(host, status)
            if status.state.is_final:
                return status
            if status.error:
                self._begin_termination(State.FAILED, status.error.with_worker(host))
            last_response_time = time.monotonic()
            if not self.final_state:
                status_changed.wait()
                last_response_time = max(last_response_time, monitor.last_response_time)
        raise NesError(Code.QueryStopFailed, f"the query did not stop within {timeout_seconds:g} s")

    def _record_task_status(self, host: str, status: WorkerStatus) -> None:
        with self._lock:
            if host not in self._task_statuses or not self._task_statuses[host].state.is_final:
                self._task_statuses[host] = status

    def _begin_termination(
        self, state: State, error: NesError | None = None, ended_host: str | None = None
    ) -> None:
        """Records `state` and `error` as the outcome and stops all active tasks, unless already terminating.

        `ended_host` is a host whose task has ended and needs no stop request. An `error` from the sink's
        ended task overrides an earlier STOPPED outcome.
        """
        error = error and _normalize_error(error)
        with self._lock:
            if self.final_state is State.STOPPED and error and ended_host == self._sink_host:
                # A stop succeeds only if the sink is known to have flushed.
                self.final_state, self.error = state, error
            if self.final_state:
                return
            self._termination_time = time.monotonic()
            self.final_state, self.error = state, error
        for status_changed in self._status_changed.values():
            status_changed.set()
        for host in self._list_active_hosts():
            if host != ended_host:
                with suppress(NesError):
                    self.workers[host].stop_query(self.id)

    def _list_active_hosts(self) -> list[str]:
        return [host for host in self.workers if host in self._active_hosts]

    @contextmanager
    def _stop_tasks_on_error(self, host: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.request_stop()
            if isinstance(error, Exception):
                raise _normalize_error(NesError.from_exception(error).with_worker(host)) from error
            raise


def _normalize_error(error: NesError) -> NesError:
    """Returns `error` with QueryNotFound mapped to DistributedFailure, since the worker lost the query.

    The error code is then the same whether a control call or a channel detects the loss first.
    """
    if error.code is Code.QueryNotFound:
        return NesError(Code.DistributedFailure, error.message, error.position, error.worker)
    return error
