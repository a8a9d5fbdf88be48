"""The life cycle of a job: a sequence of attempts, which its restart policy creates.

A job has no thread of its own. `start` deploys the first attempt on the caller's thread. The last supervisor
thread of each attempt then either ends the job or deploys the next attempt.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from nes_coordinator.jobs.attempt import QueryAttempt
from nes_coordinator.jobs.restart_policy import RestartPolicy
from nes_coordinator.jobs.status import QueryStatus
from nes_core.control import State
from nes_core.errors import NesError

if TYPE_CHECKING:
    import pyarrow as pa


class Job:
    def __init__(self, restart_policy: RestartPolicy) -> None:
        self._restart_policy = restart_policy
        self._attempt: QueryAttempt | None = None
        self._restart_count = 0
        self._state = State.RUNNING
        self._error: NesError | None = None
        self._stop_requested = threading.Event()
        self._ended = threading.Event()

    def start(self) -> None:
        """Starts the first attempt, and blocks until its tasks run. Raises `NesError` if deployment fails."""
        self._start_attempt(previous_error=None)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to `timeout` seconds, or indefinitely if None, and returns whether the job has ended.

        Raises the job's error if it has failed.
        """
        if not self._ended.wait(timeout):
            return False
        if self._error:
            # Raising `_error` itself would add the caller's frames to its traceback, and leak them.
            raise copy(self._error).with_traceback(self._error.__traceback__) from self._error.__cause__
        return True

    def stop(self) -> None:
        """Stops the job without firing its open windows, and blocks until it has ended.

        The last checkpoint is retained, so that a later job can resume from it.
        """
        self._stop_requested.set()
        if attempt := self._attempt:
            attempt.request_stop()
        self._ended.wait()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def get_status(self) -> QueryStatus:
        # Read first, so that a final state is never combined with metrics from before the end.
        has_ended = self.has_ended
        status = self._attempt.get_status() if self._attempt else QueryStatus(State.RUNNING, None, {})
        if has_ended:
            state, error = self._state, self._error
        else:
            is_recovering = status.error is not None and self._restart_policy.is_recoverable(status.error)
            state, error = State.RUNNING, None if is_recovering else status.error
        return replace(
            status,
            state=state,
            error=error,
            checkpoint=self._restart_policy.last_checkpoint_id,
            recoveries=self._restart_count,
        )

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yields the non-empty batches from the result channel until it closes, or none without a channel."""
        channel = self._attempt.result_channel if self._attempt else None
        while channel and (message := channel.receive()):
            if message.batch is not None and message.batch.num_rows:
                yield message.batch

    def _start_attempt(self, previous_error: NesError | None) -> None:
        attempt = self._restart_policy.start_attempt(previous_error, self._stop_requested)
        if isinstance(attempt, State):
            self._set_final_state(attempt)
            return
        self._attempt = attempt
        # A concurrent `stop` may have seen only the previous attempt.
        if self._stop_requested.is_set():
            attempt.request_stop()
        attempt.start_supervision(on_end=self._handle_attempt_end)

    def _handle_attempt_end(self, attempt: QueryAttempt) -> None:
        try:
            self._restart_policy.finish_attempt(attempt)
            assert attempt.final_state is not None
            if attempt.error is None or not self._restart_policy.is_recoverable(attempt.error):
                self._set_final_state(attempt.final_state, attempt.error)
            elif self._stop_requested.is_set():
                self._set_final_state(State.STOPPED)
            else:
                self._restart_count += 1
                self._start_attempt(attempt.error)
        except Exception as error:
            self._set_final_state(State.FAILED, NesError.from_exception(error))

    def _set_final_state(self, state: State, error: NesError | None = None) -> None:
        self._state, self._error = state, error
        self._ended.set()
