"""Runs the workers of a test cluster as containers of a Compose project, on a dedicated network."""

from __future__ import annotations

from pathlib import Path

from nes_compose.cluster import ComposeCluster
from nes_compose.engine import open_docker
from nes_compose.image import Image
from nes_compose.records import get_cluster_name
from nes_core.topology import Topology
from nes_systest.distributed.cluster import READY_LOG_MESSAGE, ClusterUnderTest
from nes_systest.distributed.polling import wait_until


class ContainerCluster(ClusterUnderTest):
    def __init__(
        self,
        topology: Topology | str | Path,
        directory: Path,
        *,
        image: Image | None = None,
        token: str | None = None,
    ) -> None:
        super().__init__(topology, directory, token)
        self._image = image or Image()
        self._log_offsets = dict.fromkeys(self.hosts, 0)

    def kill(self, name: str) -> None:
        container = self.compose.container(name)
        if container.status != "exited":
            container.kill()
            container.wait()

    def restart(self, name: str) -> None:
        self.kill(name)
        self._log_offsets[name] = len(self.compose.logs(name))
        self.compose.container(name).start()
        wait_until(lambda: READY_LOG_MESSAGE in self.log(name), description="a worker to start")

    def pause(self, name: str) -> None:
        self.compose.container(name).pause()

    def resume(self, name: str) -> None:
        self.compose.container(name).unpause()

    def partition(self, name: str) -> None:
        self.compose.disconnect(name)

    def heal(self, name: str) -> None:
        self.compose.reconnect(name)

    def log(self, name: str) -> str:
        return self.compose.logs(name)[self._log_offsets[name] :]

    def _start_workers(self) -> None:
        self._write_topology_file(self.topology)
        # If the test runs as root, the workers run as another user and need write access.
        self.shared.chmod(0o777)
        client = self._resources.enter_context(open_docker())
        self.compose = ComposeCluster(client, self.topology, get_cluster_name(self.file))
        self._resources.callback(self.compose.down)
        self.compose.up(self._image.ensure_built(client), self.token, shared=self.shared)
        record = self.compose.create_record()
        record.save_for_project(self.compose.name, self.directory / "state")
        self._addresses = record.addresses
