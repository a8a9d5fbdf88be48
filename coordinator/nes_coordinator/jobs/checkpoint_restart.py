"""The restart policy of a job with checkpoints.

After a worker or connection failure, the next attempt starts from the last checkpoint as soon as enough
workers are reachable. Any other failure would recur in the next attempt, so it ends the job.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from nes_coordinator.checkpoints.fingerprint import compute_fingerprint
from nes_coordinator.checkpoints.saved_plan import deserialize_plan, serialize_plan
from nes_coordinator.checkpoints.storage import CheckpointStorage
from nes_coordinator.cluster.client import ClusterClient
from nes_coordinator.jobs.attempt import QueryAttempt
from nes_coordinator.jobs.checkpoint_coordinator import CheckpointCoordinator
from nes_coordinator.jobs.restart_policy import JobSpec
from nes_coordinator.placement import Placement, create_fragments
from nes_coordinator.placement.failover import place_with_existing_state
from nes_core.config.settings import Settings
from nes_core.control import CheckpointConfig, State, WorkerUnreachableError
from nes_core.errors import Code, NesError
from nes_core.plan import Boundedness
from nes_core.system.backoff import RETRY_INTERVAL_SECONDS

log = logging.getLogger(__name__)


class RestartFromCheckpoint:
    def __init__(
        self,
        job_id: str,
        spec: JobSpec,
        cluster: ClusterClient,
        storage: CheckpointStorage,
        interval_seconds: float,
    ) -> None:
        """Creates the policy for `job_id`, which saves a checkpoint to `storage` every `interval_seconds`.

        Raises `CannotRestoreCheckpoint` if the fingerprint in `storage` differs from the fingerprint of
        `spec`.
        """
        self._job_id = job_id
        self._spec = spec
        self._cluster = cluster
        self._storage = storage
        self._interval_seconds = interval_seconds
        planned = spec.planned
        settings_by_host = {
            host: Settings.parse(worker.config, spec.overrides)
            for host, worker in spec.topology.workers.items()
        }
        sink_settings = settings_by_host[planned.sink_host]
        self._network_timeout_seconds = sink_settings.network_timeout_ms / 1000
        self._recovery_timeout_seconds = sink_settings.recovery_timeout_ms / 1000
        self._checkpoint_timeout_seconds = sink_settings.checkpoint_timeout_ms / 1000
        storage.verify_fingerprint(
            compute_fingerprint(planned.logical, settings_by_host.values()),
            serialize_plan(planned.optimized, planned.pinned),
        )
        self._plan = deserialize_plan(storage.plan, planned.pinned)
        self._checkpoint_coordinator: CheckpointCoordinator | None = None
        self._attempt_count = 0
        self._attempt_start_time = 0.0
        self._recovery_deadline = 0.0
        """The monotonic time after which unreachable workers fail the job."""
        self._last_log_message = ""

    @property
    def last_checkpoint_id(self) -> int:
        return self._storage.manifest.checkpoint

    def start_attempt(
        self, previous_error: NesError | None, stop_requested: threading.Event
    ) -> QueryAttempt | State:
        if self._storage.manifest.finished:
            directory = self._storage.directory
            self._log_warning_once(
                f"has finished before, and is skipped; to run it again, delete {directory}"
            )
            return State.FINISHED
        failover_time = time.monotonic()
        if previous_error:
            self._wait_before_retry(previous_error, stop_requested)
        else:
            self._recovery_deadline = time.monotonic() + self._recovery_timeout_seconds
            # A worker that is unreachable before the first attempt may still be starting.
            failover_time += min(self._network_timeout_seconds, self._recovery_timeout_seconds / 2)
        # The checksums are verified once, and before any worker is contacted.
        state_files = self._storage.get_state_files()
        while not stop_requested.is_set():
            try:
                placement, scratch_directories = self._place_operators(time.monotonic() >= failover_time)
            except WorkerUnreachableError as error:
                self._wait_before_retry(error, stop_requested)
                continue
            try:
                attempt = self._deploy_attempt(placement, state_files)
            except NesError as error:
                if not self.is_recoverable(error) and not self._has_worker_restarted(scratch_directories):
                    raise
                self._wait_before_retry(error, stop_requested)
                continue
            if state_files:
                self._log_warning_once(f"resumes from checkpoint {self.last_checkpoint_id}")
            self._attempt_count += 1
            self._attempt_start_time = time.monotonic()
            self._start_checkpoint_coordinator(attempt, placement)
            return attempt
        return State.STOPPED

    def finish_attempt(self, attempt: QueryAttempt) -> None:
        assert self._checkpoint_coordinator is not None
        self._checkpoint_coordinator.stop()
        # Consecutive attempts without progress share one deadline. Otherwise a worker that crashes in every
        # attempt would keep the job restarting forever.
        was_stable = time.monotonic() - self._attempt_start_time > 2 * self._network_timeout_seconds
        if self._checkpoint_coordinator.has_made_progress or was_stable or self._attempt_count == 1:
            self._recovery_deadline = time.monotonic() + self._recovery_timeout_seconds
        if attempt.final_state is State.FINISHED:
            try:
                self._storage.mark_finished()
            except NesError as error:
                self._log_warning_once(f"has finished, but would resume if it were run again: {error}")

    def is_recoverable(self, error: NesError) -> bool:
        return error.code is Code.DistributedFailure

    def _place_operators(self, allow_failover: bool) -> tuple[Placement, dict[str, str]]:
        """Returns a placement on reachable workers, and their scratch directories by host.

        If `allow_failover`, stateless operators move away from unreachable workers. Raises
        `WorkerUnreachableError` if a worker that the placement needs is unreachable.
        """
        spec = self._spec
        hosts = self._storage.manifest.placement or spec.planned.hosts
        stateful_watermarks = Settings.parse(spec.resolved_overrides).needs_stateful_watermarks
        errors_by_host: dict[str, WorkerUnreachableError] = {}
        while placement := place_with_existing_state(
            self._plan, hosts, spec.topology, spec.planned.sink_host, errors_by_host, stateful_watermarks
        ):
            scratch_directories = {}
            try:
                for host in create_fragments(placement):
                    scratch_directories[host] = self._cluster.get_scratch_directory(host)
            except WorkerUnreachableError as error:
                if not allow_failover:
                    raise
                errors_by_host[host] = error
                continue
            if errors_by_host:
                self._log_warning_once(f"is placed around {', '.join(errors_by_host)}")
            return placement, scratch_directories
        if errors_by_host:
            raise errors_by_host.popitem()[1]
        raise self._storage.make_restore_error(
            f"it has sources, a sink or state on {', '.join(dict.fromkeys(hosts))}, "
            "and this topology cannot run them there"
        )

    def _deploy_attempt(self, placement: Placement, state_files: Mapping[str, Path]) -> QueryAttempt:
        spec, cluster = self._spec, self._cluster
        fragments = create_fragments(placement)
        attempt = QueryAttempt(
            self._job_id, cluster, fragments, spec.planned.sink_host, spec.resolved_overrides
        )
        # A worker reads its state file during deployment, so the uploaded copy is released afterwards.
        with ExitStack() as uploads:
            checkpoint_configs = {}
            for host in fragments:
                path = cluster.share_file(host, state_files[host]) if host in state_files else None
                if path:
                    uploads.callback(cluster.release_file, host, path)
                checkpoint_configs[host] = CheckpointConfig(self._storage.manifest.job, path)
            attempt.deploy_tasks(checkpoint_configs)
        attempt.start_tasks(with_checkpoint=not state_files)
        return attempt

    def _start_checkpoint_coordinator(self, attempt: QueryAttempt, placement: Placement) -> None:
        placed_tasks = zip(placement.problem.tasks, placement.hosts, strict=True)
        unbounded_source_hosts = {
            host
            for task, host in placed_tasks
            if not task.inputs and task.node.boundedness is Boundedness.UNBOUNDED
        }
        self._checkpoint_coordinator = CheckpointCoordinator(
            attempt,
            self._cluster,
            partial(self._storage.save_checkpoint, tuple(placement.hosts)),
            self._interval_seconds,
            self._checkpoint_timeout_seconds,
            has_initial_checkpoint=not self.last_checkpoint_id,
        )
        self._checkpoint_coordinator.start(unbounded_source_hosts)

    def _has_worker_restarted(self, scratch_directories: Mapping[str, str]) -> bool:
        """Returns whether a host in `scratch_directories` is unreachable or has a new scratch directory.

        Such a worker has lost the uploaded state file, and reports that as a corrupt checkpoint.
        """
        try:
            return any(
                self._cluster.get_scratch_directory(host) != directory
                for host, directory in scratch_directories.items()
            )
        except WorkerUnreachableError:
            return True

    def _wait_before_retry(self, error: NesError, stop_requested: threading.Event) -> None:
        """Logs `error`, and waits for `RETRY_INTERVAL_SECONDS` or until `stop_requested` is set.

        After `_recovery_deadline`, raises a DistributedFailure with the message of `error` instead.
        """
        if time.monotonic() > self._recovery_deadline:
            timeout = f"{self._recovery_timeout_seconds:g} s (recovery.timeout_ms)"
            message = f"gave up after {timeout}: {error.message}"
            raise NesError(Code.DistributedFailure, message, worker=error.worker)
        self._log_warning_once(f"waits for {error.worker or 'its workers'}: {error.message}")
        stop_requested.wait(RETRY_INTERVAL_SECONDS)

    def _log_warning_once(self, message: str) -> None:
        """Logs `message` as a warning, unless it equals the previously logged message."""
        if message != self._last_log_message:
            log.warning("query %s %s", self._job_id, message)
        self._last_log_message = message
