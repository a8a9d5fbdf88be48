"""Implements `--docker`: starts a cluster for one run, and reruns the command in a container on its network.

The container mounts the run's files at their host paths, so reports and `--update` write to the host.
"""

from __future__ import annotations

import os
import secrets
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from docker import DockerClient
from docker.types import Mount

from nes_compose.cluster import ComposeCluster
from nes_compose.engine import defer_signals, open_docker
from nes_compose.image import Image
from nes_core.errors import NesError
from nes_core.topology import load_topology
from nes_systest.defaults import DRIVER_HOST_VARIABLE
from nes_systest.driver.discovery import SelectedFile
from nes_systest.driver.parser import load_script

_LOG_TAIL_LINE_COUNT = 40
# A mount at any of these directories would shadow the image's executables.
_SYSTEM_DIRECTORIES = frozenset(map(Path, ("/", "/opt", "/usr", "/usr/local", "/usr/local/bin", "/etc")))

_print_to_stderr = partial(print, file=sys.stderr)


def run_in_docker(args: Namespace, selected_files: Sequence[SelectedFile]) -> int:
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(signal_number, lambda received_signal, _: sys.exit(128 + received_signal))
    topology, token = load_topology(args.topology), secrets.token_urlsafe(32)
    with open_docker() as client:
        cluster = ComposeCluster(client, topology, f"nes-systest-{secrets.token_hex(4)}")
        image = Image().ensure_built(client, _print_to_stderr)
        try:
            _print_to_stderr(f"Starting the cluster {cluster.name}")
            cluster.up(image, token, publish=False)
            exit_status = _run_driver_container(
                client, cluster, image, token, args.argv, _build_mounts(args, selected_files)
            )
            if exit_status:
                _report_logs(cluster, args.workingDir)
            return exit_status
        finally:
            cluster.down()


def _run_driver_container(
    client: DockerClient,
    cluster: ComposeCluster,
    image: str,
    token: str,
    argv: list[str],
    mounts: list[Mount],
) -> int:
    name = f"{cluster.name}-driver"
    host, service = next(iter(cluster.services.items()))
    # A single worker that listens on loopback is reachable only from its own network namespace.
    network = cluster.network.name if service.aliases else f"container:{cluster.container(host).id}"
    with defer_signals():
        driver = client.containers.create(
            image,
            ["systest", *argv],
            name=name,
            labels=cluster.labels,
            network_mode=network,
            environment={"NES_TOKEN": token, DRIVER_HOST_VARIABLE: name if service.aliases else "127.0.0.1"},
            mounts=mounts,
            working_dir=str(Path.cwd()),
            user=f"{os.getuid()}:{os.getgid()}",
            stop_signal="SIGINT",
        )
        output = driver.attach(stdout=True, stderr=True, stream=True, demux=True)
        driver.start()
    for frame in output:
        for data, stream in zip(frame, (sys.stdout, sys.stderr), strict=True):
            stream.buffer.write(data or b"")
            stream.buffer.flush()
    return int(driver.wait()["StatusCode"])


def _build_mounts(args: Namespace, selected_files: Sequence[SelectedFile]) -> list[Mount]:
    """Returns the bind mounts for the paths in `args` and `selected_files`. Only outputs are writable."""
    test_directories = {path.parent for file in selected_files for path in (file.path, file.path.resolve())}
    config_files = (
        args.topology,
        args.profile,
        args.worker_config,
        args.disableConfigFile,
        args.queryCompilerConfig,
    )
    input_paths = {
        Path(),
        *test_directories,
        *map(Path, filter(None, (*config_files, *args.locations, args.data))),
    }
    for file in selected_files:
        with suppress(NesError):  # The driver container reports the error.
            input_paths.add(load_script(file.path, file.name, args.data).data_dir)
    output_paths = {args.junit, args.log_path, args.workingDir or (Path() if args.benchmark else None)}
    if args.update:
        output_paths |= test_directories
    writable = {
        mount_path: is_writable
        for paths, is_writable in ((input_paths, False), (output_paths, True))
        for path in paths
        if path and path.exists()
        for mount_path in {Path(os.path.normpath(path.absolute())), path.resolve()} - _SYSTEM_DIRECTORIES
    }
    return [
        Mount(str(path), str(path), type="bind", read_only=not is_writable)
        for path, is_writable in sorted(writable.items())
        if not any(writable[parent] >= is_writable for parent in path.parents if parent in writable)
    ]


def _report_logs(cluster: ComposeCluster, working_dir: Path | None) -> None:
    for host, service in cluster.services.items():
        _print_to_stderr(
            f"\nThe log of {host} ({cluster.state(host)}) ends:\n{cluster.logs(host, _LOG_TAIL_LINE_COUNT)}",
            end="",
        )
        if working_dir:
            (working_dir / "logs").mkdir(exist_ok=True)
            (working_dir / "logs" / f"{service.name}.log").write_text(cluster.logs(host), encoding="utf-8")
