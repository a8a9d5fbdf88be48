"""The API through which a coordinator controls an embedded or a remote worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from nes_core.errors import NesError
from nes_core.metrics import OperatorMetrics
from nes_core.plan import Plan

RESULTS_CHANNEL = -1
"""The id of the channel from a sink without a connector to the client."""


@dataclass(frozen=True)
class CheckpointConfig:
    """The checkpoint configuration of one worker's task of a query."""

    job_id: str
    """The id that all attempts of the query share.

    A worker stops an earlier attempt with this id before it opens a new attempt.
    """
    restore_path: str | None = None
    """The path, on the worker, of the snapshot file to restore, or None to start without state."""


@dataclass(frozen=True)
class TaskDeploymentDescriptor:
    """One worker's task of a query: the fragments that it runs, and their settings."""

    query_id: str
    """The id of one attempt. It is unique, so that no message of an earlier attempt reaches a later one."""
    client_id: str
    """The id of the client that owns the query. A remote worker stops the query if the lease expires."""
    fragments: tuple[Plan, ...]
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The settings that take precedence over the worker's configuration."""
    checkpoint_config: CheckpointConfig | None = None


class State(Enum):
    DEPLOYED = "DEPLOYED"
    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    STOPPED = "STOPPED"
    FAILED = "FAILED"

    @property
    def is_final(self) -> bool:
        """Whether the query has ended and released its resources."""
        return self not in (State.DEPLOYED, State.RUNNING)


@dataclass(frozen=True)
class WorkerStatus:
    """The status of one worker's task of a query."""

    state: State
    error: NesError | None = None
    metrics: tuple[OperatorMetrics, ...] = ()


class WorkerUnreachableError(NesError):
    """Raised if a worker does not respond. Unlike an error that a worker returns, it may be transient."""


class WorkerControl(Protocol):
    """The control interface of one worker. Timeouts are in seconds.

    A rejected call raises `NesError`, such as error 5000 for an unknown `query_id`.
    """

    def deploy_task(self, descriptor: TaskDeploymentDescriptor) -> None:
        """Opens the sources and channel endpoints of `descriptor`, without reading rows or opening a sink."""

    def start_query(self, query_id: str) -> None:
        """Starts the task of `query_id`. The query's tasks on all other workers must have been deployed."""

    def stop_query(self, query_id: str) -> None:
        """Stops `query_id` asynchronously, without firing its open windows. Valid in any `State`."""

    def get_status(self, query_id: str) -> WorkerStatus: ...

    def wait_for_final_status(self, query_id: str, timeout: float) -> WorkerStatus:
        """Returns the status of `query_id` as soon as its state is final, or after `timeout` seconds."""

    def wait_for_ending_queries(self, query_ids: Sequence[str], timeout: float) -> Sequence[str]:
        """Waits up to `timeout` seconds for any of `query_ids` to end.

        Returns the subset of `query_ids` whose queries are ending or unknown.
        """

    def begin_checkpoint(self, query_id: str, checkpoint_id: int) -> None:
        """Makes the sources of `query_id` emit the barrier of `checkpoint_id`.

        In each attempt, checkpoint ids start at 1 and checkpoints do not overlap. An attempt that restores no
        state must begin its first checkpoint before `start_query`. Its sink writes no row until that
        checkpoint is committed, so that recovery always has a checkpoint to roll back to.
        """

    def save_checkpoint(self, query_id: str, checkpoint_id: int, path: str, timeout: float) -> bool:
        """Waits for the barrier of `checkpoint_id` to pass, and writes the task's snapshots to `path`.

        Returns True on success, and False after `timeout` seconds. A task that has finished upstream of the
        sink writes its final state. Raises error 5005 if `query_id` has ended in any other way, because the
        checkpoint can then never complete.
        """

    def commit_checkpoint(self, query_id: str, checkpoint_id: int) -> None:
        """Notifies `query_id` that `checkpoint_id` is durable, so that its sources commit their offsets."""

    def wait_for_checkpoint_request(self, query_id: str, timeout: float) -> bool:
        """Returns whether a source of `query_id` requests a checkpoint within `timeout` seconds.

        A source requests one if it cannot continue reading until its offsets are committed.
        """
