"""Starts, inspects and removes a Compose cluster. All state is stored in Docker, by project name."""

from __future__ import annotations

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from docker import DockerClient
from docker.errors import NotFound
from docker.models.containers import Container
from docker.models.networks import Network

from nes_compose.engine import defer_signals, make_docker_error, run_compose_up
from nes_compose.records import ClusterRecord
from nes_compose.services import Service, create_services, render_compose_file
from nes_core.errors import Code, NesError, format_suggestion
from nes_core.topology import Topology

_PROJECT_LABEL = "com.docker.compose.project"
_SERVICE_LABEL = "com.docker.compose.service"
_STARTUP_TIMEOUT_SECONDS = 180
_POLL_SECONDS = 0.2
_ERROR_LOG_LINE_COUNT = 20


class ComposeCluster:
    """The containers of one topology. Workers are identified by their host, such as `sink-node:8080`."""

    def __init__(self, client: DockerClient, topology: Topology, name: str) -> None:
        self.name = name
        self.services = create_services(topology)
        self.labels = {_PROJECT_LABEL: name}
        """The project's Docker labels. Any container with these labels is removed with the cluster."""
        self._client = client
        self._topology = topology

    def up(self, image: str, token: str, *, publish: bool = True, shared: Path | None = None) -> None:
        """Starts the workers from `image` with the cluster `token`, and waits until all are healthy.

        If `publish` is true, their ports are published on loopback. `shared` is a host directory to mount as
        their working directory. Running containers with an unchanged configuration are not restarted.
        """
        compose_text = render_compose_file(
            self._topology, image, self._choose_ports() if publish else None, shared
        )
        run_compose_up(self.name, compose_text, {"NES_TOKEN": token})
        self.wait_until_healthy()

    def down(self) -> None:
        remove_cluster(self._client, self.name)

    def container(self, host: str) -> Container:
        """Returns the Docker container of the worker `host`. Raises `NesError` if there is none."""
        if container := self._find_container(host):
            return container
        raise make_docker_error(f'the worker "{host}" has no container; "nes cluster up" starts it')

    @property
    def network(self) -> Network:
        return self._client.networks.get(f"{self.name}_default")

    def disconnect(self, host: str) -> None:
        """Disconnects the container of `host` from the network, isolating it from its peers and clients."""
        self.network.disconnect(self.container(host))

    def reconnect(self, host: str) -> None:
        self.network.connect(self.container(host), aliases=list(self._get_service(host).aliases))

    def state(self, host: str) -> str:
        """Returns the state of the container of `host`, or `absent` if there is no container.

        The state is the health status if the container is running, and otherwise its Docker status, such as
        `exited`.
        """
        if not (container := self._find_container(host)):
            return "absent"
        return container.health if container.status == "running" else container.status

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        for host in self.services:
            while (state := self.state(host)) != "healthy":
                if state != "starting" or time.monotonic() > deadline:
                    log = self.logs(host, _ERROR_LOG_LINE_COUNT)
                    raise make_docker_error(
                        f"the container is {state}, and its log ends:\n{log}".strip()
                    ).with_worker(host)
                time.sleep(_POLL_SECONDS)

    def logs(self, host: str, lines: int | None = None) -> str:
        return self.container(host).logs(tail="all" if lines is None else lines).decode(errors="replace")

    def addresses(self) -> dict[str, str]:
        """Returns the loopback address of each published worker address. Restarts do not change it."""
        return {address: f"127.0.0.1:{port}" for address, port in self._get_published_ports().items()}

    def create_record(self) -> ClusterRecord:
        return ClusterRecord(self.addresses(), self.network.attrs["IPAM"]["Config"][0].get("Gateway"))

    def _get_service(self, host: str) -> Service:
        if host not in self.services:
            raise NesError(
                Code.UnknownWorker, f'no worker has the host "{host}"{format_suggestion(host, self.services)}'
            )
        return self.services[host]

    def _find_container(self, host: str) -> Container | None:
        labels = [f"{_PROJECT_LABEL}={self.name}", f"{_SERVICE_LABEL}={self._get_service(host).name}"]
        containers = self._client.containers.list(all=True, filters={"label": labels}, ignore_removed=True)
        return containers[0] if containers else None

    def _get_published_ports(self) -> dict[str, int]:
        ports = {}
        for host, service in self.services.items():
            container = self._find_container(host)
            bindings = (container and container.attrs["HostConfig"]["PortBindings"]) or {}
            for address, port in service.ports.items():
                if binding := bindings.get(f"{port}/tcp"):
                    ports[address] = int(binding[0]["HostPort"])
        return ports

    def _choose_ports(self) -> dict[str, int]:
        """Returns a host port for each worker address: its published port, or else a free one.

        A port that Docker chooses would change at each restart.
        """
        ports = {}
        with ExitStack() as listeners:
            for service in self.services.values():
                for address in service.ports:
                    listener = listeners.enter_context(socket.create_server(("127.0.0.1", 0)))
                    ports[address] = listener.getsockname()[1]
        return ports | self._get_published_ports()


def remove_cluster(client: DockerClient, name: str) -> None:
    """Removes the containers and the network of the Compose project `name`.

    The workers are first stopped gracefully, so that they flush their sinks.
    """
    label_filter: dict[str, str | list[str] | bool] = {"label": f"{_PROJECT_LABEL}={name}"}
    with defer_signals():
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    _remove_container,
                    client.containers.list(all=True, filters=label_filter, ignore_removed=True),
                )
            )
        for network in client.networks.list(filters=label_filter):
            network.remove()


def _remove_container(container: Container) -> None:
    with suppress(NotFound):
        container.stop()
        container.remove(force=True)
