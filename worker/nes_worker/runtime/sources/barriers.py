"""Injects checkpoint barriers at the sources of a query."""

from __future__ import annotations

from nes_worker.state.snapshots import SnapshotCoordinator


class BarrierInjector:
    """Tracks which barriers one pipeline source has emitted."""

    def __init__(self, coordinator: SnapshotCoordinator) -> None:
        self._coordinator = coordinator
        self._last_checkpoint_id = 0

    def take_pending_barrier(self) -> int:
        """Returns the id of the oldest begun checkpoint whose barrier is pending, and marks it as emitted.

        Returns 0 if no barrier is pending.
        """
        if self._coordinator.current_checkpoint_id <= self._last_checkpoint_id:
            return 0
        self._last_checkpoint_id += 1
        return self._last_checkpoint_id
