"""Coordinates the checkpoints of one attempt, sequentially.

All workers begin a checkpoint, and each saves its state once the barrier has passed its operators. When the
states are durable in storage, the workers commit: only then may a source acknowledge its input.

A source that cannot acknowledge stalls, so the time without a checkpoint is bounded. The attempt fails when a
checkpoint waits for a sink that has been blocked for the timeout, or when every checkpoint within the timeout
fails. A checkpoint that waits for a long computation or a slow sink will complete, and has no timeout.
"""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from nes_coordinator.checkpoints.storage import CheckpointRemovedError
from nes_coordinator.cluster.client import ClusterClient
from nes_coordinator.jobs.attempt import QueryAttempt
from nes_core.errors import Code, NesError
from nes_core.system.backoff import RETRY_INTERVAL_SECONDS

log = logging.getLogger(__name__)

_LONG_POLL_SECONDS = 0.5

WorkerStates: TypeAlias = Mapping[str, bytes | None]
"""Maps each host to its serialized state, or to None if unchanged since the previous checkpoint."""


class _CheckpointTimeoutError(NesError):
    """Raised if a barrier times out. A retry is impossible, since no later barrier can overtake it."""


class CheckpointCoordinator:
    def __init__(
        self,
        attempt: QueryAttempt,
        cluster: ClusterClient,
        save_states: Callable[[WorkerStates], None],
        interval_seconds: float,
        timeout_seconds: float,
        *,
        has_initial_checkpoint: bool,
    ) -> None:
        """Creates a coordinator that checkpoints `attempt` every `interval_seconds`.

        `save_states` makes a checkpoint durable. `timeout_seconds` limits how long the sink may block a
        checkpoint, and how long checkpoints may fail. `has_initial_checkpoint` means that `attempt` restored
        no state, and began checkpoint 1 at its start.
        """
        self.has_made_progress = False
        """Whether a periodic checkpoint of this attempt has completed."""
        self._attempt = attempt
        self._cluster = cluster
        self._save_states = save_states
        self._interval_seconds = interval_seconds
        self._timeout_seconds = timeout_seconds
        self._has_initial_checkpoint = has_initial_checkpoint
        self._checkpoint_requested = threading.Event()
        self._checkpoint_begun = threading.Event()
        self._attempt_ended = threading.Event()
        self._finished_hosts: set[str] = set()
        """The hosts whose final state is in storage. Later checkpoints do not contact them."""
        self._last_error_message = ""
        self._first_failure_time: float | None = None
        self._thread = threading.Thread(target=self._take_checkpoints, name="nes-checkpoint", daemon=True)

    def start(self, unbounded_source_hosts: Iterable[str]) -> None:
        """Starts periodic checkpoints. The workers at `unbounded_source_hosts` may request earlier ones."""
        for host in unbounded_source_hosts:
            threading.Thread(
                target=self._poll_checkpoint_requests, args=(host,), name="nes-checkpoint", daemon=True
            ).start()
        self._thread.start()

    def stop(self) -> None:
        """Stops checkpointing, and blocks until no checkpoint is being written.

        Must be called once the attempt has ended.
        """
        self._attempt_ended.set()
        self._checkpoint_requested.set()
        self._thread.join()

    def _take_checkpoints(self) -> None:
        try:
            if self._has_initial_checkpoint:
                # The sink writes nothing before this checkpoint commits, so its failure fails the attempt.
                self._take_checkpoint(1, finished_hosts=())
            for checkpoint_id in itertools.count(2 if self._has_initial_checkpoint else 1):
                if not self._attempt_ended.is_set():
                    self._checkpoint_requested.wait(self._interval_seconds)
                if self._attempt_ended.is_set():
                    break
                self._take_periodic_checkpoint(checkpoint_id)
        except Exception as error:
            self._attempt.report_failure(NesError.from_exception(error))

    def _poll_checkpoint_requests(self, host: str) -> None:
        """Triggers an early checkpoint whenever a source on `host` is blocked until the next commit."""
        worker = self._attempt.workers[host]
        while not self._attempt_ended.is_set():
            try:
                self._checkpoint_begun.clear()
                if worker.wait_for_checkpoint_request(self._attempt.id, _LONG_POLL_SECONDS):
                    self._checkpoint_requested.set()
                    self._checkpoint_begun.wait(_LONG_POLL_SECONDS)
            except Exception:
                # The attempt's supervisor thread handles an unresponsive worker.
                self._attempt_ended.wait(_LONG_POLL_SECONDS)

    def _take_periodic_checkpoint(self, checkpoint_id: int) -> None:
        """Runs the checkpoint `checkpoint_id`, and logs write errors.

        Write errors are raised once they have persisted for `_timeout_seconds`. A barrier timeout or deleted
        checkpoint files are raised immediately.
        """
        try:
            # Read before any barrier is sent, so that the states which these hosts save are final.
            if self._take_checkpoint(checkpoint_id, self._attempt.get_finished_hosts()):
                self.has_made_progress = True
                if self._last_error_message:
                    log.warning("checkpoints are being written again")
                self._last_error_message, self._first_failure_time = "", None
        except (CheckpointRemovedError, _CheckpointTimeoutError):
            raise
        except NesError as error:
            if error.code is not Code.CannotWriteCheckpoint:
                raise
            if self._first_failure_time is None:
                self._first_failure_time = time.monotonic()
            elif time.monotonic() - self._first_failure_time > self._timeout_seconds:
                message = f"checkpoints have failed for {self._format_timeout()}: {error.message}"
                raise NesError(error.code, message, worker=error.worker) from None
            if self._last_error_message != error.message:
                log.warning(
                    "%s; the previous checkpoint is kept, and the query fails if this lasts for %s",
                    error,
                    self._format_timeout(),
                )
            self._last_error_message = error.message
            self._attempt_ended.wait(RETRY_INTERVAL_SECONDS)

    def _take_checkpoint(self, checkpoint_id: int, finished_hosts: Collection[str]) -> bool:
        """Begins, stores and commits `checkpoint_id`. Returns False if the attempt ends before it is stored.

        The states that `finished_hosts` save in this checkpoint are final, and later checkpoints reuse them.
        """
        query_id, workers = self._attempt.id, self._attempt.workers
        hosts = [host for host in workers if host not in self._finished_hosts]
        states: dict[str, bytes | None] = dict.fromkeys(workers)

        def begin_checkpoint(host: str) -> bool:
            workers[host].begin_checkpoint(query_id, checkpoint_id)
            return True

        def fetch_state(host: str) -> bool:
            path = self._cluster.allocate_output_path(host, "state.arrow")
            try:
                is_saved = workers[host].save_checkpoint(query_id, checkpoint_id, path, _LONG_POLL_SECONDS)
                if is_saved:
                    states[host] = self._cluster.fetch_file(host, path)
            except NesError:
                self._cluster.release_file(host, path)
                raise
            return is_saved

        def commit_checkpoint(host: str) -> bool:
            workers[host].commit_checkpoint(query_id, checkpoint_id)
            return True

        if not all(self._retry_worker_call(begin_checkpoint, host) for host in hosts):
            return False
        self._checkpoint_requested.clear()
        self._checkpoint_begun.set()
        # The sink's host is first, so the barrier has passed every operator even if a later save fails.
        if not all(self._retry_worker_call(fetch_state, host) for host in hosts):
            return False
        self._save_states(states)
        self._finished_hosts.update(finished_hosts)
        for host in hosts:
            self._retry_worker_call(commit_checkpoint, host)
        return True

    def _retry_worker_call(self, step: Callable[[str], bool], host: str) -> bool:
        """Calls `step(host)` until it returns True. Returns False if the attempt ends first."""
        last_response_time = time.monotonic()
        while not self._attempt_ended.is_set():
            try:
                if step(host):
                    return True
            except NesError as error:
                if error.code is Code.QueryStatusFailed:
                    # The task is terminating, and its final status will report the cause.
                    self._attempt_ended.wait()
                elif error.code in (Code.QueryNotFound, Code.CannotWriteCheckpoint):
                    raise error.with_worker(host) from None
                elif time.monotonic() - last_response_time > self._attempt.network_timeout_seconds:
                    # Recoverable whatever `error.code` is, because the client's lease may have expired.
                    raise NesError(Code.DistributedFailure, error.message, worker=host) from None
                self._attempt_ended.wait(RETRY_INTERVAL_SECONDS)
                continue
            if self._get_sink_blocked_seconds() > self._timeout_seconds:
                message = (
                    f"a checkpoint waits for the sink, which has been blocked for {self._format_timeout()}"
                )
                raise _CheckpointTimeoutError(Code.CannotWriteCheckpoint, message, worker=host)
            last_response_time = time.monotonic()
        return False

    def _get_sink_blocked_seconds(self) -> float:
        """Returns the duration in seconds of the sink's current write or flush, or 0 if there is none."""
        operators = (each for metrics in self._attempt.get_status().metrics.values() for each in metrics)
        return sum(each.counters.get("blocked_ms", 0) for each in operators if each.kind == "SINK") / 1000

    def _format_timeout(self) -> str:
        return f"{self._timeout_seconds:g} s (recovery.checkpoint_timeout_ms)"
