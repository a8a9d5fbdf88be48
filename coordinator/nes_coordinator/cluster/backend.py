"""The operations whose implementation differs between embedded and remote workers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from nes_core.control import WorkerControl
from nes_core.topology import WorkerSpec
from nes_proto.transport.channel import ChannelEndpoint


class WorkerBackend(Protocol):
    """The interface to embedded or remote workers. `ClusterClient` documents the file operations."""

    client_id: str
    """Identifies this client to the workers, as the owner of its queries and scratch files."""

    def add_worker(self, spec: WorkerSpec) -> WorkerControl:
        """Starts (if embedded) or connects to (if remote) the worker `spec`, and returns its control API."""

    def connect_channel(
        self, endpoint: ChannelEndpoint, data_address: str, query_id: str, channel_id: int, /
    ) -> Callable[[], None]:
        """Connects `endpoint` to the channel `channel_id` of `query_id` at `data_address`.

        Returns a function that disconnects `endpoint`.
        """

    def share_file(self, host: str, local_path: Path) -> str: ...

    def release_file(self, host: str, path: str) -> None: ...

    def get_scratch_directory(self, host: str) -> str: ...

    def fetch_file(self, host: str, path: str) -> bytes: ...

    def close(self) -> None: ...
