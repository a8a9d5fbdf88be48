"""The `nes cluster` subcommand, which manages the workers of a topology as Docker containers."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nes_core.errors import Code, NesError

if TYPE_CHECKING:
    from docker import DockerClient

    from nes_compose.cluster import ComposeCluster

HELP = "Runs the workers of a topology as containers, through Docker Compose."

_print_to_stderr = partial(print, file=sys.stderr)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(
        name: str, function: Callable[[argparse.Namespace], None], summary: str
    ) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=function)
        subparser.add_argument(
            "--debug", action="store_true", default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )
        return subparser

    generate = add_action("generate", _print_compose_file, "print the Compose file")
    up = add_action(
        "up", _start_cluster, "build the image if needed, start the workers, and wait until they are healthy"
    )
    down = add_action("down", _remove_cluster, "stop the workers, and remove their containers and network")
    status = add_action("status", _show_status, "list the workers, and fail unless all are healthy")
    logs = add_action("logs", _print_logs, "print the workers' logs")
    build = add_action("build", _build_image, "build the image if needed, and print its tag")
    add_action("requirements", _print_requirements, "print the image's dependencies, for pip download")
    for each in (generate, up, down, status, logs):
        each.add_argument(
            "topology", metavar="TOPOLOGY", help="a topology file, or the name of a shipped one"
        )
    for each in (generate, up, build):
        each.add_argument(
            "--base-image", metavar="IMAGE", help="(default: $NES_BASE_IMAGE, or official Python)"
        )
    for each in (up, build):
        each.add_argument(
            "--wheels", type=Path, metavar="DIR", help="install from here (default: $NES_WHEELS)"
        )
    for each in (generate, up):
        each.add_argument("--image", metavar="IMAGE", help="run this image, and build none")
        each.add_argument(
            "--share", type=Path, metavar="DIR", help="make this the workers' working directory"
        )
    logs.add_argument("hosts", nargs="*", metavar="HOST", help="such as sink-node:8080 (default: all)")
    logs.add_argument("--tail", type=int, metavar="N", help="only the last lines of each")


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _print_compose_file(args: argparse.Namespace) -> None:
    from nes_compose.image import Image
    from nes_compose.services import render_compose_file
    from nes_core.topology import load_topology

    topology = load_topology(args.topology)
    ephemeral_ports = {
        address: 0 for each in topology.workers.values() for address in (each.host, each.data_address)
    }
    print(
        render_compose_file(topology, args.image or Image(args.base_image).tag, ephemeral_ports, args.share),
        end="",
    )


def _start_cluster(args: argparse.Namespace) -> None:
    from nes_compose.image import Image
    from nes_proto.credentials import ensure_token

    with _open_cluster(args) as (client, cluster):
        token = ensure_token()
        image = args.image or Image(args.base_image, args.wheels).ensure_built(client, _print_to_stderr)
        cluster.up(image, token, shared=args.share)
        cluster.create_record().save_for_project(cluster.name)
        _print_status(cluster)


def _remove_cluster(args: argparse.Namespace) -> None:
    from nes_compose.cluster import remove_cluster
    from nes_compose.engine import open_docker
    from nes_compose.records import delete_cluster_record, get_cluster_name

    name = get_cluster_name(args.topology)
    # Delete the record first, so that clients stop using the published ports even if Docker is unreachable.
    delete_cluster_record(name)
    with open_docker() as client:
        remove_cluster(client, name)


def _show_status(args: argparse.Namespace) -> None:
    with _open_cluster(args) as (_, cluster):
        _print_status(cluster)


def _print_logs(args: argparse.Namespace) -> None:
    with _open_cluster(args) as (_, cluster):
        for host in args.hosts or cluster.services:
            for line in cluster.logs(host, args.tail).splitlines():
                print(f"{host} | {line}")


def _build_image(args: argparse.Namespace) -> None:
    from nes_compose.engine import open_docker
    from nes_compose.image import Image

    with open_docker() as client:
        print(Image(args.base_image, args.wheels).ensure_built(client, _print_to_stderr))


def _print_requirements(_: argparse.Namespace) -> None:
    from nes_compose.distribution import list_pinned_requirements

    print(*list_pinned_requirements(), sep="\n")


@contextmanager
def _open_cluster(args: argparse.Namespace) -> Iterator[tuple[DockerClient, ComposeCluster]]:
    from nes_compose.cluster import ComposeCluster
    from nes_compose.engine import open_docker
    from nes_compose.records import get_cluster_name
    from nes_core.topology import load_topology

    topology = load_topology(args.topology)
    with open_docker() as client:
        yield client, ComposeCluster(client, topology, get_cluster_name(args.topology))


def _print_status(cluster: ComposeCluster) -> None:
    states = {host: cluster.state(host) for host in cluster.services}
    addresses = cluster.addresses()
    width = max(map(len, ["WORKER", *states]))
    print(f"{'WORKER':{width}}  {'STATE':10}  {'CONTROL':15}  DATA")
    for host, service in cluster.services.items():
        control, data = (addresses.get(address, "-") for address in service.ports)
        print(f"{host:{width}}  {states[host]:10}  {control:15}  {data}")
    if unhealthy_hosts := [host for host, state in states.items() if state != "healthy"]:
        raise NesError(Code.DistributedFailure, f"not healthy: {', '.join(unhealthy_hosts)}")
