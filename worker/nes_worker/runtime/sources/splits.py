"""One open split of a source, such as a file or a partition, and its checkpointed state."""

from __future__ import annotations

from nes_core.connectors.protocols import Checkpointable, OffsetCommitter, RestoreContext, SplitReader
from nes_worker.formats.base import DecodeTaskReader
from nes_worker.state import StateSnapshot
from nes_worker.state.snapshots import OperatorStateHandle

_SNAPSHOT_KEY_PREFIX = "stream "


class OpenSplit:
    def __init__(self, split_name: str, reader: SplitReader, task_reader: DecodeTaskReader) -> None:
        """Wraps the split `reader`, whose key in the connector is `split_name`.

        `task_reader` produces the decode tasks from `reader`.
        """
        self.snapshot_key = _SNAPSHOT_KEY_PREFIX + split_name
        self.reader = reader
        self.task_reader = task_reader
        self.committer = reader if isinstance(reader, OffsetCommitter) else None
        self.has_ended = False
        self._checkpointable = reader if isinstance(reader, Checkpointable) else None

    def snapshot_state(self) -> StateSnapshot:
        """Returns the split's position, the state of `task_reader`, and `has_ended`.

        If `reader` is not `Checkpointable`, it cannot resume, so the position is None and no partial record
        is stored.
        """
        if not self._checkpointable:
            return {"position": None, "ended": self.has_ended}
        return {
            "position": self._checkpointable.position(),
            "pieces": self.task_reader.snapshot_state(),
            "ended": self.has_ended,
        }

    def restore_state(self, source_snapshot: StateSnapshot) -> None:
        """Restores `has_ended` and `task_reader` from `source_snapshot[snapshot_key]`, if present."""
        if snapshot := source_snapshot.get(self.snapshot_key):
            self.has_ended = snapshot["ended"]
            if "pieces" in snapshot:
                self.task_reader.restore_state(snapshot["pieces"])


def create_restore_context(
    state_handle: OperatorStateHandle, source_snapshot: StateSnapshot | None
) -> RestoreContext:
    """Returns the `RestoreContext` of a source connector, with the split positions in `source_snapshot`.

    `source_snapshot` is None if there is no state to restore.
    """
    positions = source_snapshot and {
        key.removeprefix(_SNAPSHOT_KEY_PREFIX): snapshot["position"]
        for key, snapshot in source_snapshot.items()
    }
    return RestoreContext(state_handle.connector_id, positions, state_handle.coordinator.request_checkpoint)
