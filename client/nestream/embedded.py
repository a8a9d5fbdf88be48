"""The `WorkerBackend` for workers in the client's process.

Embedded workers have the user's file permissions, exchange data through in-memory channels, and open no port.
"""

from __future__ import annotations

import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from nes_core.control import TaskDeploymentDescriptor, WorkerControl
from nes_core.errors import Code, NesError
from nes_core.topology import WorkerSpec
from nes_proto.control_codec import decode_descriptor, encode_descriptor
from nes_proto.transport import in_memory
from nes_proto.transport.channel import ChannelEndpoint
from nes_worker.query_manager import QueryManager
from nes_worker.runtime.thread_pool import ComputeThreadPool


class _EmbeddedWorker(QueryManager):
    def deploy_task(self, descriptor: TaskDeploymentDescriptor) -> None:
        # The round trip through the codec ensures that a plan which runs embedded also runs remotely.
        super().deploy_task(decode_descriptor(encode_descriptor(descriptor)))


class EmbeddedWorkers:
    def __init__(self) -> None:
        self.client_id = uuid.uuid4().hex
        self._resources = ExitStack()
        self._pool = ComputeThreadPool(None)
        self._resources.callback(self._pool.close)
        self._workers_by_data_address: dict[str, QueryManager] = {}
        self._scratch_directory: str | None = None
        self._scratch_lock = threading.Lock()

    def add_worker(self, spec: WorkerSpec) -> WorkerControl:
        worker = _EmbeddedWorker(
            spec.config, self._pool, self.connect_channel, lambda _client, path: Path(path), is_embedded=True
        )
        self._resources.callback(worker.close)
        self._workers_by_data_address[spec.data_address] = worker
        return worker

    def connect_channel(
        self, endpoint: ChannelEndpoint, data_address: str, query_id: str, channel_id: int
    ) -> Callable[[], None]:
        return in_memory.connect_in_memory(
            endpoint, self._workers_by_data_address[data_address].get_channel_endpoint(query_id, channel_id)
        )

    def share_file(self, host: str, local_path: Path) -> str:
        return str(local_path.absolute())

    def release_file(self, host: str, path: str) -> None:
        """Deletes `path` only if it is a scratch file, since `share_file` makes no copy."""
        if str(Path(path).parent) == self._scratch_directory:
            Path(path).unlink(missing_ok=True)

    def get_scratch_directory(self, host: str) -> str:
        with self._scratch_lock:
            if self._scratch_directory is None:
                self._scratch_directory = self._resources.enter_context(
                    tempfile.TemporaryDirectory(prefix="nestream-")
                )
            return self._scratch_directory

    def fetch_file(self, host: str, path: str) -> bytes:
        file = Path(path)
        try:
            content = file.read_bytes()
            file.unlink()
        except OSError as error:
            raise NesError(
                Code.CannotOpenSink, f"cannot fetch {path}: {error.strerror}", worker=host
            ) from None
        return content

    def close(self) -> None:
        self._resources.close()
