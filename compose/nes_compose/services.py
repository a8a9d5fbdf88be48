"""Generates the Compose file of a topology, without contacting Docker."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nes_core.errors import Code, NesError, SourceLocation
from nes_core.topology import Topology, WorkerSpec

_USER = "10001:10001"
_SINGLE_SERVICE_NAME = "worker"


@dataclass(frozen=True)
class Service:
    name: str
    worker: WorkerSpec
    aliases: tuple[str, ...]
    """The host names in the worker's addresses. Empty for a single worker on loopback."""

    @property
    def ports(self) -> dict[str, int]:
        """The container port of the worker's control address and of its data address, by address."""
        addresses = (self.worker.host, self.worker.data_address)
        return {address: int(address.rpartition(":")[2]) for address in addresses}


def create_services(topology: Topology) -> dict[str, Service]:
    """Returns the Compose service of each worker of `topology`, by host.

    Raises error 2301 unless each address can resolve to exactly one container and has its own port there.
    """
    services = {}
    owners: dict[str, str] = {}
    for host, worker in topology.workers.items():
        names = tuple(
            dict.fromkeys(address.rpartition(":")[0].lower() for address in (host, worker.data_address))
        )
        if len(topology.workers) == 1 and all(map(_is_loopback, names)):
            names = ()
        for name in names:
            if name == "localhost" or _parse_ip_address(name):
                raise _make_topology_error(
                    host, f'"{name}" cannot name a container; use a name such as "sink-node"'
                )
            if owners.setdefault(name, host) != host:
                raise _make_topology_error(
                    host, f'it shares the name "{name}" with "{owners[name]}"; give each its own'
                )
        services[host] = Service(names[0] if names else _SINGLE_SERVICE_NAME, worker, names)
        if len(set(services[host].ports.values())) == 1:
            raise _make_topology_error(
                host, f"its addresses {host} and {worker.data_address} need different ports"
            )
    return services


def render_compose_file(
    topology: Topology, image: str, published: Mapping[str, int] | None = None, shared: Path | None = None
) -> str:
    """Returns the YAML text of the Compose file that runs `topology` on `image`.

    `published` maps worker addresses to loopback ports, where 0 is any port. If given, it also enables
    automatic restarts. `shared` is a host directory that becomes each worker's working directory.
    """
    if shared and not shared.is_dir():
        raise NesError(
            Code.CannotLoadConfig, "the directory to share does not exist", SourceLocation(str(shared))
        )
    services = {}
    for service in create_services(topology).values():
        definition = _define_service(service, image)
        if published:
            definition["restart"] = "unless-stopped"
            definition["ports"] = [
                f"127.0.0.1:{published[address] or ''}:{port}" for address, port in service.ports.items()
            ]
        if shared:
            definition |= _define_shared_volume(shared.resolve())
        token = "${NES_TOKEN:?set NES_TOKEN to the token of the cluster}"
        services[service.name] = _escape_variables(definition) | {"environment": {"NES_TOKEN": token}}
    return yaml.safe_dump({"services": services}, sort_keys=False, width=1 << 20)


def _define_service(service: Service, image: str) -> dict[str, Any]:
    control_port, data_port = service.ports.values()
    settings = [f"--{key}={value}" for key, value in service.worker.config.items()]
    return {
        "image": image,
        "command": ["nes-worker", f"--grpc=:{control_port}", f"--data_address=:{data_port}", *settings],
        "user": _USER,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "networks": {"default": {"aliases": list(service.aliases)}},
        "healthcheck": {
            "test": ["CMD", "python", "-m", "nes_compose.health", str(control_port)],
            "interval": "5s",
            "timeout": "15s",
            "retries": 3,
            "start_period": "60s",
        },
    }


def _define_shared_volume(directory: Path) -> dict[str, Any]:
    """Returns the service keys that mount `directory` at its host path, as the working directory.

    The paths in a query are then valid for both the client and the workers.
    """
    return {
        "volumes": [{"type": "bind", "source": str(directory), "target": str(directory)}],
        "working_dir": str(directory),
        "user": f"{os.getuid()}:{os.getgid()}" if os.getuid() else _USER,
    }


def _escape_variables(value: Any) -> Any:
    """Escapes `$` in every string of `value`, since Compose would substitute `$NAME`."""
    match value:
        case str():
            return value.replace("$", "$$")
        case list():
            return [_escape_variables(item) for item in value]
        case dict():
            return {key: _escape_variables(item) for key, item in value.items()}
    return value


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return address.is_loopback if (address := _parse_ip_address(name)) else name == "localhost"


def _make_topology_error(host: str, reason: str) -> NesError:
    return NesError(Code.InvalidTopology, f'the worker "{host}" cannot run in a container: {reason}')
