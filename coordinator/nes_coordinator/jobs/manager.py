"""Defines `JobManager`, which manages jobs, their attempts and their checkpoints."""

from __future__ import annotations

import itertools
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nes_coordinator.checkpoints.storage import CheckpointDirectory
from nes_coordinator.jobs.handle import QueryHandle
from nes_coordinator.jobs.job import Job
from nes_coordinator.jobs.restart_policy import JobSpec, NeverRestart, RestartPolicy
from nes_coordinator.jobs.status import QueryStatus
from nes_core.errors import Code, NesError, format_suggestion

if TYPE_CHECKING:
    from nes_coordinator.cluster.client import ClusterClient


@dataclass(frozen=True)
class CheckpointOptions:
    directory: Path
    interval_seconds: float


class JobManager:
    """Submits, lists and stops jobs.

    It is thread-safe, except for concurrent submission of jobs with checkpoints or the same explicit id.
    """

    def __init__(
        self,
        checkpoint_options: CheckpointOptions | None = None,
        *,
        retain_ended_jobs: bool = True,
    ) -> None:
        """Creates a manager whose jobs restart from checkpoints, or never if `checkpoint_options` is None.

        If `retain_ended_jobs` is false, each submission removes the jobs that have ended.
        """
        self._checkpoint_options = checkpoint_options
        self._retain_ended_jobs = retain_ended_jobs
        self._checkpoint_directory: CheckpointDirectory | None = None
        self._lock = threading.Lock()
        self._handles: dict[str, QueryHandle] = {}
        self._generated_ids = map(str, itertools.count(1))

    def submit_job(self, spec: JobSpec, cluster: ClusterClient, job_id: str | None = None) -> QueryHandle:
        """Starts the job `spec` on `cluster`, and returns its handle.

        A failed deployment raises its error and leaves no task running. `job_id` defaults to the next unused
        integer. The id of a job that has ended may be reused.
        """
        with self._lock:
            if not self._retain_ended_jobs:
                self._handles = {key: handle for key, handle in self._handles.items() if not handle.has_ended}
            job_id = job_id or next(each for each in self._generated_ids if each not in self._handles)
            if job_id in self._handles and not self._handles[job_id].has_ended:
                raise NesError(Code.QueryAlreadyRegistered, f'the query "{job_id}" is already running')
        job = Job(self._create_restart_policy(job_id, spec, cluster))
        job.start()
        with self._lock:
            handle = self._handles[job_id] = QueryHandle(job_id, spec.planned.logical, job)
        return handle

    def list_jobs(self) -> list[QueryHandle]:
        """Returns the jobs that were submitted and not removed."""
        with self._lock:
            return list(self._handles.values())

    def get_status(self, job_id: str) -> QueryStatus:
        return self._get_handle(job_id).status()

    def stop_job(self, job_id: str) -> None:
        """Stops the job `job_id` without firing its open windows, waits for its end, and removes it."""
        handle = self._get_handle(job_id)
        handle.stop()
        with self._lock:
            # Another thread may already have submitted a job with the same id.
            if self._handles.get(job_id) is handle:
                del self._handles[job_id]

    def close(self) -> None:
        """Stops all jobs and unlocks the checkpoint directory. The jobs' final statuses stay available."""
        with ExitStack() as cleanup:
            if self._checkpoint_directory:
                cleanup.callback(self._checkpoint_directory.close)
                self._checkpoint_directory = None
            for handle in self.list_jobs():
                cleanup.callback(handle.stop)

    def _get_handle(self, job_id: str) -> QueryHandle:
        with self._lock:
            if job_id not in self._handles:
                suggestion = format_suggestion(job_id, self._handles)
                raise NesError(Code.QueryNotFound, f'unknown query "{job_id}"{suggestion}')
            return self._handles[job_id]

    def _create_restart_policy(self, job_id: str, spec: JobSpec, cluster: ClusterClient) -> RestartPolicy:
        options = self._checkpoint_options
        if options is None:
            return NeverRestart(job_id, spec, cluster)
        # Imported on demand, because it loads protobuf and Arrow, which EXPLAIN and SHOW do not need.
        from nes_coordinator.jobs.checkpoint_restart import RestartFromCheckpoint

        if spec.planned.logical.config is None:
            message = "a query with checkpoints needs INTO, because printed rows cannot be rolled back"
            raise NesError(Code.UnsupportedQuery, message)
        if self._checkpoint_directory is None:
            self._checkpoint_directory = CheckpointDirectory(options.directory)
        storage = self._checkpoint_directory.open_storage(job_id)
        return RestartFromCheckpoint(job_id, spec, cluster, storage, options.interval_seconds)
