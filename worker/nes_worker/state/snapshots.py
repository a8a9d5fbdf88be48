"""Collects the operator snapshots of one query on one worker.

Each source injects a barrier into its stream. An operator with several inputs blocks each input that has
delivered the barrier until all other inputs have delivered it or have ended. The operator then snapshots its
state, and forwards the barrier. So once the barrier has reached the sink, every operator has a snapshot that
covers exactly the rows before the barrier.

An operator that has ended receives no further barrier, and its final snapshot is used instead. An operator
that a LIMIT has cancelled has no snapshot, and is cancelled again after a restore.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from nes_core.errors import Code, NesError
from nes_core.plan import Plan, Statefulness
from nes_worker.state import StateSnapshot
from nes_worker.state.snapshot_file import read_snapshot_file, write_snapshot_file

_FINAL_CHECKPOINT_ID = math.inf
"""The sentinel id that represents all checkpoints after the end of an operator or a fragment."""
_STATEFUL_IDS_KEY = "stateful"


class SnapshotCoordinator:
    """The worker's side of the checkpoint protocol of `WorkerControl`, for the fragments `roots`."""

    def __init__(self, job_id: str, roots: Sequence[Plan]) -> None:
        self.job_id = job_id
        self.current_checkpoint_id = 0
        """The id of the latest checkpoint that has begun, or 0 before the first checkpoint."""
        self._committed_checkpoint_id = 0
        self._begin_listeners: list[Callable[[], None]] = []
        self._commit_listeners: list[Callable[[int], None]] = []
        self._restored_snapshots: Mapping[str, Any] = {}
        self._stateful_ids: set[int] = set()
        self._settings_dependent_ids = {
            node.operator_id
            for root in roots
            for node in root.iter_nodes()
            if node.statefulness is Statefulness.SETTINGS_DEPENDENT
        }
        self._condition = threading.Condition()
        self._snapshots: defaultdict[float, dict[str, StateSnapshot]] = defaultdict(dict)
        """The collected snapshots, indexed by checkpoint id and then by state key."""
        self._delivered_barriers: dict[Plan, float] = dict.fromkeys(roots, 0)
        """Maps each fragment root to the checkpoint id of the last barrier that its sink has handled."""
        self._is_aborted = self._is_checkpoint_requested = False

    @contextmanager
    def restore_snapshots(self, path: Path) -> Iterator[None]:
        """Provides the snapshots in the file `path` to the state handles created in the `with` block.

        Raises `CannotRestoreCheckpoint` if an operator rejects its snapshot, or if the stored operator ids do
        not match this worker's stateful operators.
        """
        self._restored_snapshots = read_snapshot_file(path)
        try:
            yield
        except (LookupError, ValueError, TypeError, pa.ArrowException) as error:
            message = f"{path.name} is incompatible with the query's operators: {error}"
            raise NesError(Code.CannotRestoreCheckpoint, message) from error
        stored_ids = set(self._restored_snapshots.get(_STATEFUL_IDS_KEY, ()))
        # An operator has no snapshot if only another worker had the settings that make it stateful.
        if not self._stateful_ids - self._settings_dependent_ids <= stored_ids <= self._stateful_ids:
            raise NesError(
                Code.CannotRestoreCheckpoint,
                f"{path.name} holds the state of other operators than this worker runs: expected the "
                f"operator ids {sorted(self._stateful_ids)}, found {sorted(stored_ids, key=str)}",
            )
        self._restored_snapshots = {}

    def create_state_handle(
        self, node: Plan, key_suffix: str = "", *, is_stateful: bool = True
    ) -> OperatorStateHandle:
        """Returns the state handle whose key is the operator id of `node`, followed by `key_suffix`.

        If `is_stateful` is false, recovery may place `node` on another worker, where it starts without state.
        """
        if is_stateful:
            self._stateful_ids.add(node.operator_id)
        key = f"{node.operator_id}{key_suffix}"
        return OperatorStateHandle(self, key, self._restored_snapshots.get(key))

    def add_begin_listener(self, listener: Callable[[], None]) -> None:
        self._begin_listeners.append(listener)

    def add_commit_listener(self, listener: Callable[[int], None]) -> None:
        """Registers `listener` to be called with the id of each committed checkpoint."""
        self._commit_listeners.append(listener)

    def remove_listeners(self) -> None:
        """Removes all begin and commit listeners, which would retain the operators of an ended query."""
        self._begin_listeners, self._commit_listeners = [], []

    def add_snapshot(self, checkpoint_id: float, key: str, snapshot: StateSnapshot) -> None:
        """Merges the entries of `snapshot` into the state `key` of the checkpoint `checkpoint_id`."""
        with self._condition:
            if not self._is_aborted:
                self._snapshots[checkpoint_id].setdefault(key, {}).update(snapshot)

    def report_barrier_delivered(self, root: Plan, checkpoint_id: float) -> None:
        with self._condition:
            self._delivered_barriers[root] = checkpoint_id
            self._condition.notify_all()

    def report_fragment_finished(self, root: Plan) -> None:
        """Records that no later checkpoint has to wait for the fragment `root`."""
        self.report_barrier_delivered(root, _FINAL_CHECKPOINT_ID)

    def request_checkpoint(self) -> None:
        with self._condition:
            self._is_checkpoint_requested = True
            self._condition.notify_all()

    def wait_for_checkpoint_request(self, timeout: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: self._is_checkpoint_requested, timeout)

    def begin_checkpoint(self, checkpoint_id: int) -> None:
        with self._condition:
            if checkpoint_id > self.current_checkpoint_id:
                self.current_checkpoint_id, self._is_checkpoint_requested = checkpoint_id, False
                self._discard_snapshots_before(checkpoint_id)
        for listener in self._begin_listeners:
            listener()

    def save_checkpoint(self, checkpoint_id: int, path: Path, timeout: float) -> bool:
        """Writes all snapshots to `path` once each fragment has delivered the barrier `checkpoint_id`.

        Returns True after writing, or False if the barrier is not delivered within `timeout` seconds.
        """
        with self._condition:
            if not self._condition.wait_for(
                lambda: self._is_aborted or min(self._delivered_barriers.values()) >= checkpoint_id, timeout
            ):
                return False
            is_in_progress = self._committed_checkpoint_id < checkpoint_id == self.current_checkpoint_id
            if self._is_aborted or not is_in_progress:
                raise NesError(Code.QueryStatusFailed, f"checkpoint {checkpoint_id} is not in progress")
            final, at_barrier = self._snapshots[_FINAL_CHECKPOINT_ID], self._snapshots[checkpoint_id]
            snapshots = {key: {**final.get(key, {}), **at_barrier.get(key, {})} for key in final | at_barrier}
        write_snapshot_file(path, {_STATEFUL_IDS_KEY: sorted(self._stateful_ids), **snapshots})
        return True

    def commit_checkpoint(self, checkpoint_id: int) -> None:
        with self._condition:
            self._committed_checkpoint_id = max(self._committed_checkpoint_id, checkpoint_id)
            self._discard_snapshots_before(checkpoint_id + 1)
            self._condition.notify_all()
        for listener in self._commit_listeners:
            listener(checkpoint_id)

    def wait_for_commit(self) -> bool:
        """Blocks until the first `commit_checkpoint` or until `abort_checkpoints`.

        Returns whether this attempt has committed a checkpoint.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._committed_checkpoint_id or self._is_aborted)
            return bool(self._committed_checkpoint_id)

    def abort_checkpoints(self) -> None:
        """Discards all snapshots, and fails the current checkpoint and all later ones."""
        with self._condition:
            self._is_aborted = True
            self._snapshots.clear()
            self._condition.notify_all()

    def _discard_snapshots_before(self, checkpoint_id: int) -> None:
        for older_id in [stored_id for stored_id in self._snapshots if stored_id < checkpoint_id]:
            del self._snapshots[older_id]


@dataclass(slots=True)
class OperatorStateHandle:
    """The handle through which one operator, source or sink saves and restores its state under `key`.

    Several snapshots for one checkpoint are merged, as when each reader of a source adds its own splits.
    """

    coordinator: SnapshotCoordinator
    key: str
    _restored_snapshot: StateSnapshot | None

    @property
    def connector_id(self) -> str:
        """The unique `RestoreContext.job` of this handle's connector, which is stable across attempts."""
        return f"{self.coordinator.job_id}-{self.key}"

    def take_restored_snapshot(self) -> StateSnapshot | None:
        """Returns the snapshot to restore, or None if there is none. Later calls return None."""
        snapshot, self._restored_snapshot = self._restored_snapshot, None
        return snapshot

    def add_snapshot(self, checkpoint_id: int, snapshot: StateSnapshot) -> None:
        self.coordinator.add_snapshot(checkpoint_id, self.key, snapshot)

    def add_final_snapshot(self, snapshot: StateSnapshot) -> None:
        """Stores `snapshot` for every checkpoint to which the operator adds no other snapshot."""
        self.coordinator.add_snapshot(_FINAL_CHECKPOINT_ID, self.key, snapshot)
