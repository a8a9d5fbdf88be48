"""Manages the life cycle of the fragments that one query runs on one worker."""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeAlias

from nes_core.config.settings import Settings
from nes_core.control import State, TaskDeploymentDescriptor, WorkerStatus
from nes_core.errors import NesError
from nes_core.plan import ExchangeSink, Plan, collect_secrets
from nes_proto.transport.channel import ChannelEndpoint
from nes_worker.runtime.channels import TaskChannels
from nes_worker.runtime.dead_letters import DeadLetterFile, open_dead_letter_file
from nes_worker.runtime.fragment import Fragment
from nes_worker.runtime.task_context import TaskContext
from nes_worker.runtime.thread_pool import ComputeThreadPool
from nes_worker.state.snapshots import SnapshotCoordinator

log = logging.getLogger(__name__)

ConnectChannel: TypeAlias = Callable[[ChannelEndpoint, str, str, int], Callable[[], None]]
"""A non-blocking function `(endpoint, data_address, query_id, channel_id)` that connects `endpoint`.

Its return value is a callback that disconnects `endpoint`.
"""


class Query:
    """Runs the fragments of one query on this worker, and ends when all of them have ended.

    The first error stops all fragments, and becomes the error of the query's status.
    """

    def __init__(
        self,
        descriptor: TaskDeploymentDescriptor,
        settings: Settings,
        resolve_path: Callable[[str], Path],
        on_end: Callable[[Query], None],
    ) -> None:
        """Creates the channel endpoints for `descriptor`, without opening any source or sink.

        `resolve_path` converts a path in the query to a local path. `on_end` is called with this query once
        its status is final.
        """
        roots = descriptor.fragments
        self.id = descriptor.query_id
        self.client_id = descriptor.client_id
        self.resolve_path = resolve_path
        self.channels = TaskChannels(roots, settings)
        config = descriptor.checkpoint_config
        self.snapshot_coordinator = SnapshotCoordinator(config.job_id, roots) if config else None
        self._restore_path = config.restore_path if config else None
        self._settings = settings
        self._on_end = on_end
        self._redactor = collect_secrets(roots)
        self._exchange_sinks = [root for root in roots if isinstance(root, ExchangeSink)]
        self._lock = threading.RLock()
        self._fragments: list[Fragment] = []
        self._dead_letter_file: DeadLetterFile | None = None
        self._disconnect_callbacks: list[Callable[[], None]] = []
        # `open` counts as one fragment, so that the query cannot end while `open` still creates fragments.
        self._unfinished_count = 1
        self._has_started = self._is_stopping = False
        self._error: NesError | None = None
        self._final_status: WorkerStatus | None = None
        self._ended_event = threading.Event()

    def open(self, roots: Sequence[Plan], thread_pool: ComputeThreadPool, *, is_embedded: bool) -> None:
        """Builds a `Fragment` for each of `roots`, which opens its sources. An exception fails the query.

        `is_embedded` is whether the worker runs in the client's process.
        """
        try:
            if file_name := self._settings.dead_letter_file:
                self._dead_letter_file = open_dead_letter_file(file_name, roots, self.resolve_path, self.id)
            if self.snapshot_coordinator:
                self.snapshot_coordinator.add_begin_listener(self._verify_dead_letter_file)
            task = TaskContext(
                self._settings,
                thread_pool,
                self.channels,
                self.resolve_path,
                is_embedded,
                self._dead_letter_file,
                self.snapshot_coordinator,
            )
            with self._restore_snapshots():
                for root in roots:
                    fragment = Fragment(root, task, self._on_fragment_done)
                    with self._lock:
                        self._fragments.append(fragment)
                        self._unfinished_count += 1
        except BaseException as error:
            redacted_error = self._redactor.redact_error(error)
            self.stop(redacted_error)
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, NesError):
                log.info("query %s: %s", self.id, self._redactor.redact_text(traceback.format_exc()))
            raise redacted_error from None
        finally:
            # A concurrent `stop` has missed the fragments that were created after it.
            if self._is_stopping:
                self.stop()
            self._on_fragment_done(None)

    def start(self, connect_channel: ConnectChannel) -> None:
        """Connects the output channels with `connect_channel`, and starts the fragments.

        Does nothing if the query has already started or is stopping.
        """
        with self._lock:
            if self._has_started or self._is_stopping:
                return
            self._has_started = True
            for sink in self._exchange_sinks:
                channel = self.channels.get_output_channel(sink.channel_id)
                disconnect = connect_channel(channel, sink.data_address, self.id, sink.channel_id)
                self._disconnect_callbacks.append(disconnect)
            fragments = list(self._fragments)
        log.info("query %s: started", self.id)
        for fragment in fragments:
            fragment.start()

    def stop(self, error: NesError | None = None) -> None:
        """Stops the fragments asynchronously.

        If `error` is not None, the query fails with `error`, unless the query is already stopping.
        """
        with self._lock:
            if not self._is_stopping:
                self._is_stopping, self._error = True, error
            fragments = list(self._fragments)
        for fragment in fragments:
            fragment.stop()
        if self.snapshot_coordinator:
            self.snapshot_coordinator.abort_checkpoints()

    def get_status(self) -> WorkerStatus:
        with self._lock:
            final_status, fragments = self._final_status, list(self._fragments)
        if final_status:
            return final_status
        metrics = tuple(operator for fragment in fragments for operator in fragment.read_metrics())
        return WorkerStatus(State.RUNNING if self._has_started else State.DEPLOYED, self._error, metrics)

    @property
    def is_ending(self) -> bool:
        """Whether the query is stopping or has ended."""
        return self._is_stopping or self._final_status is not None

    def wait_until_ended(self, timeout: float) -> bool:
        """Waits at most `timeout` seconds for the query to end, and returns whether it has ended."""
        return self._ended_event.wait(timeout)

    def _restore_snapshots(self) -> AbstractContextManager[None]:
        if not (self.snapshot_coordinator and self._restore_path):
            return nullcontext()
        return self.snapshot_coordinator.restore_snapshots(self.resolve_path(self._restore_path))

    def _verify_dead_letter_file(self) -> None:
        try:
            if self._dead_letter_file:
                self._dead_letter_file.verify_unchanged()
        except NesError as error:
            self.stop(error)

    def _on_fragment_done(self, error: NesError | None) -> None:
        if error:
            error = self._redactor.redact_error(error)
            self.stop(error)
        with self._lock:
            # A sink that fails to flush has lost rows, so its error counts even after a requested stop.
            self._error = self._error or error
            self._unfinished_count -= 1
            if self._unfinished_count:
                return
        self._finalize_query()

    def _finalize_query(self) -> None:
        """Closes the channels and the dead-letter file, publishes the final status, and calls `on_end`."""
        self.channels.close()
        if self.snapshot_coordinator:
            self.snapshot_coordinator.remove_listeners()
        try:
            if self._dead_letter_file:
                self._dead_letter_file.close()
        except NesError as close_error:
            self._error = self._error or close_error
        while self._disconnect_callbacks:
            self._disconnect_callbacks.pop()()
        state = State.FAILED if self._error else State.STOPPED if self._is_stopping else State.FINISHED
        # The copy has no traceback, whose frames would retain the operators' state.
        error = self._error.with_position(None) if self._error else None
        final_status = WorkerStatus(state, error, self.get_status().metrics)
        with self._lock:
            self._final_status, self._error = final_status, error
            self._fragments, self._exchange_sinks = [], []
        log.info("query %s: %s%s", self.id, state.name.lower(), f": {error}" if error else "")
        self._on_end(self)
        self._ended_event.set()
