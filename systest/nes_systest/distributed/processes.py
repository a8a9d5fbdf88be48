"""A cluster of worker processes, each with its own directory and free loopback ports."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

from nes_core.errors import Code, NesError
from nes_core.topology import Topology, WorkerSpec
from nes_systest.distributed.cluster import READY_LOG_MESSAGE, ClusterUnderTest
from nes_systest.distributed.launcher import (
    Command,
    ForkedProcess,
    Launcher,
    build_environment,
    spawn_process,
)
from nes_systest.distributed.polling import wait_until
from nes_systest.fault_proxy import FaultProxy


def find_free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


class WorkerProcess:
    """A worker process that runs in `directory`/work with TMPDIR `directory`/tmp, killed on context exit.

    `addresses` are its gRPC address and its data address. `variables` override environment variables.
    """

    def __init__(
        self,
        directory: Path,
        addresses: Sequence[str],
        token: str,
        flags: Sequence[object] = (),
        launch: Launcher = spawn_process,
        **variables: object,
    ) -> None:
        self.host, self.data_address = addresses
        self.working_directory, self.temporary_directory = directory / "work", directory / "tmp"
        for path in (self.working_directory, self.temporary_directory):
            path.mkdir(parents=True, exist_ok=True)
        arguments = [f"--grpc={self.host}", f"--data_address={self.data_address}", *map(str, flags)]
        variables = {"TMPDIR": self.temporary_directory, **variables}
        self._command = Command(
            "nes_worker",
            arguments,
            self.working_directory,
            build_environment(token, **variables),
            directory / "log",
        )
        self._launch = launch
        self.process = launch(self._command)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def log(self) -> str:
        return self._command.log_path.read_text(errors="replace")

    @property
    def topology(self) -> Topology:
        """A topology that contains only this worker."""
        return Topology({self.host: WorkerSpec(self.host, self.data_address)}, (self.host,), (self.host,))

    def wait_until_listening(self) -> Self:
        wait_until(
            lambda: READY_LOG_MESSAGE in self.log or self.process.poll() is not None,
            description="a worker to start",
        )
        if self.process.poll() is not None:
            raise NesError(Code.TestException, f"the worker did not start: {self.log}", worker=self.host)
        return self

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def restart(self) -> None:
        self.kill()
        self.process = self._launch(self._command)
        self.wait_until_listening()


class ProcessCluster(ClusterUnderTest):
    def __init__(
        self,
        topology: Topology | str | Path,
        directory: Path,
        flags: Sequence[object] = (),
        *,
        proxied: bool = False,
        forked: bool = False,
        prepare: Callable[[], None] | None = None,
        token: str | None = None,
    ) -> None:
        """Configures one worker process per host of `topology`, with `flags` and files under `directory`.

        `proxied` adds a `FaultProxy` for each port. `forked` starts each process as a `ForkedProcess`, which
        calls `prepare` if given. A `token` of None generates a random token.
        """
        if prepare and not forked:
            raise ValueError("prepare requires forked=True")
        super().__init__(
            topology, directory, token, partial(ForkedProcess, prepare=prepare) if forked else spawn_process
        )
        self.workers: dict[str, WorkerProcess] = {}
        self._named_topology = self.topology
        self._flags = flags
        self._is_proxied = proxied
        self._proxies: dict[str, FaultProxy] = {}
        self._data_addresses: dict[str, str] = {}

    def link(self, name: str, plane: Literal["data", "control"] = "data") -> FaultProxy:
        """Returns the proxy for the worker `name`. `plane` selects its data port or its control port."""
        if not self._is_proxied:
            raise ValueError(f"link({name!r}) requires a cluster with proxied=True")
        worker = self.workers[self._validate_name(name)]
        return self._proxies[worker.data_address if plane == "data" else worker.host]

    def rewire(self, topology: Topology) -> None:
        """Applies the links and capacities of `topology` to subsequent queries.

        Every worker in `topology` must belong to this cluster.
        """
        hosts = self.hosts
        specs = {
            hosts[self._validate_name(name)]: replace(
                spec,
                host=hosts[name],
                data_address=self._data_addresses[name],
                downstream=tuple(hosts[downstream_name] for downstream_name in spec.downstream),
            )
            for name, spec in topology.workers.items()
        }
        placement_hosts = (
            tuple(hosts[name] for name in names) for names in (topology.source_hosts, topology.sink_hosts)
        )
        self._write_topology_file(Topology(specs, *placement_hosts))
        self._named_topology = topology

    def kill(self, name: str) -> None:
        self.workers[self._validate_name(name)].kill()

    def restart(self, name: str) -> None:
        self.workers[self._validate_name(name)].restart()

    def pause(self, name: str) -> None:
        self.workers[self._validate_name(name)].process.send_signal(signal.SIGSTOP)

    def resume(self, name: str) -> None:
        self.workers[self._validate_name(name)].process.send_signal(signal.SIGCONT)

    def partition(self, name: str) -> None:
        """Stalls the proxies of the worker `name`, and the data proxies of its downstream workers.

        This also stalls all other senders to those downstream workers.
        """
        for link in self._get_adjacent_links(name):
            link.partition()

    def heal(self, name: str) -> None:
        for link in self._get_adjacent_links(name):
            link.heal()

    def log(self, name: str) -> str:
        return self.workers[self._validate_name(name)].log

    def _get_adjacent_links(self, name: str) -> list[FaultProxy]:
        inbound_links = [self.link(name, "control"), self.link(name)]
        return [*inbound_links, *map(self.link, self._named_topology.workers[name].downstream)]

    def _start_workers(self) -> None:
        port_count = 2 * len(self.hosts)
        # Bind the proxies first, so that no proxy binds a port that was chosen for a worker.
        proxies = [
            self._resources.enter_context(FaultProxy("")) for _ in range(port_count) if self._is_proxied
        ]
        # Assign addresses in worker name order, so that placement breaks ties as in the given topology.
        proxies.sort(key=lambda proxy: proxy.address, reverse=True)
        addresses = sorted(find_free_addresses(port_count), reverse=True)
        for address, proxy in zip(addresses, proxies, strict=False):
            proxy.target, self._proxies[address] = address, proxy
        for name, spec in sorted(self._named_topology.workers.items()):
            worker_addresses = addresses.pop(), addresses.pop()
            directory = self.directory / name.replace(":", "-")
            flags = [
                *(f"--allow-path={path}" for path in (directory / "work", self.shared)),
                *self._flags,
                *(f"--{key}={value}" for key, value in spec.config.items()),
            ]
            worker = WorkerProcess(directory, worker_addresses, self.token, flags, self._launch)
            self.workers[name] = self._resources.enter_context(worker)
            self.hosts[name], self._data_addresses[name] = (
                self._proxies[address].address if self._is_proxied else address
                for address in worker_addresses
            )
        for worker in self.workers.values():
            worker.wait_until_listening()
        self.rewire(self._named_topology)
