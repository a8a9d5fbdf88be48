"""The interface between a job's life cycle and its restart policy, and the policy that never restarts."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from nes_coordinator.jobs.attempt import QueryAttempt
from nes_coordinator.planner import PlannedQuery
from nes_core.control import State
from nes_core.errors import NesError
from nes_core.topology import Topology

if TYPE_CHECKING:
    from nes_coordinator.cluster.client import ClusterClient


@dataclass(frozen=True)
class JobSpec:
    """A planned query, and the configuration that its attempts are deployed with."""

    planned: PlannedQuery
    topology: Topology
    overrides: Mapping[str, str]
    """The client's settings. With each worker's `config`, they are part of the checkpoint fingerprint."""
    resolved_overrides: Mapping[str, str]
    """The settings that the workers receive: the result of `Topology.resolve_overrides(overrides)`."""


class RestartPolicy(Protocol):
    """Creates the attempts of one job. `Job` alternates `start_attempt` and `finish_attempt`."""

    @property
    def last_checkpoint_id(self) -> int:
        """The id of the last completed checkpoint, or 0 if there is none."""

    def start_attempt(
        self, previous_error: NesError | None, stop_requested: threading.Event
    ) -> QueryAttempt | State:
        """Returns an attempt whose tasks have started, or the job's final state if no attempt is needed.

        `previous_error` is the error of the previous attempt, or None for the first attempt. Setting
        `stop_requested` cancels the wait for unreachable workers.
        """

    def finish_attempt(self, attempt: QueryAttempt) -> None:
        """Releases the resources of `attempt`, all of whose tasks have ended."""

    def is_recoverable(self, error: NesError) -> bool:
        """Returns whether the job restarts after an attempt fails with `error`."""


class NeverRestart:
    """The restart policy of a job without checkpoints, which runs one attempt with the planned placement."""

    last_checkpoint_id = 0

    def __init__(self, job_id: str, spec: JobSpec, cluster: ClusterClient) -> None:
        self._job_id = job_id
        self._spec = spec
        self._cluster = cluster

    def start_attempt(self, previous_error: NesError | None, stop_requested: threading.Event) -> QueryAttempt:
        planned = self._spec.planned
        attempt = QueryAttempt(
            self._job_id, self._cluster, planned.fragments, planned.sink_host, self._spec.resolved_overrides
        )
        attempt.deploy_tasks({})
        attempt.start_tasks()
        if planned.logical.config is None:
            attempt.connect_result_channel()
        return attempt

    def finish_attempt(self, attempt: QueryAttempt) -> None:
        pass

    def is_recoverable(self, error: NesError) -> bool:
        return False
