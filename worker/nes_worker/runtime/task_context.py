"""The settings and services that all fragments of one query share on one worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nes_core.config.settings import Settings
from nes_core.plan import Plan
from nes_worker.batch import DeadLetterCallback
from nes_worker.runtime.channels import TaskChannels
from nes_worker.runtime.dead_letters import DeadLetterFile
from nes_worker.runtime.thread_pool import ComputeThreadPool
from nes_worker.state.snapshots import OperatorStateHandle, SnapshotCoordinator


@dataclass(frozen=True)
class TaskContext:
    settings: Settings
    thread_pool: ComputeThreadPool
    channels: TaskChannels
    resolve_path: Callable[[str], Path]
    """A function that converts a path in the query to a local path, or raises if access is denied."""
    is_embedded: bool
    """Whether the worker runs in the client's process."""
    dead_letter_file: DeadLetterFile | None
    snapshot_coordinator: SnapshotCoordinator | None
    """The coordinator of the query's snapshots on this worker, or None if the query has no checkpoints."""
    metric_ids: Iterator[int] = field(default_factory=itertools.count)
    """The iterator that yields a unique id for each `OperatorMetricGroup` of the task."""

    def create_state_handle(
        self, node: Plan, key_suffix: str = "", *, is_stateful: bool = True
    ) -> OperatorStateHandle | None:
        """Returns the state handle of `node`, or None if the query has no checkpoints.

        `key_suffix` and `is_stateful` are passed to `SnapshotCoordinator.create_state_handle`.
        """
        if not self.snapshot_coordinator:
            return None
        return self.snapshot_coordinator.create_state_handle(node, key_suffix, is_stateful=is_stateful)

    def create_dead_letter_callback(self, source_name: str) -> DeadLetterCallback | None:
        """Returns a callback that appends to `dead_letter_file`, or None if there is no such file.

        `source_name` is written for each record whose `RecordOrigin.source` is unknown.
        """
        return partial(self.dead_letter_file.write, source_name) if self.dead_letter_file else None
