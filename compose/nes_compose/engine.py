"""Accesses Docker through its SDK, for images and containers, and through the Compose command."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import docker
from docker.errors import APIError, DockerException

from nes_core.errors import Code, NesError

_API_TIMEOUT_SECONDS = 600
_CONNECTION_POOL_SIZE = 32


def make_docker_error(message: str) -> NesError:
    return NesError(Code.DistributedFailure, message)


@contextmanager
def open_docker() -> Iterator[docker.DockerClient]:
    """Yields a client of the Docker engine at `DOCKER_HOST`, or else that of the Docker CLI's context.

    Converts a failure to connect, and an `APIError` in the `with` block, to `NesError`.
    """
    try:
        client = docker.from_env(timeout=_API_TIMEOUT_SECONDS, max_pool_size=_CONNECTION_POOL_SIZE)
    except DockerException as error:
        raise make_docker_error(
            f"cannot connect to the Docker engine; check that it is running, and your permissions ({error})"
        ) from None
    try:
        with closing(client):
            yield client
    except APIError as error:
        raise make_docker_error(f"Docker rejected the request: {error.explanation}") from error


def find_compose_command() -> list[str]:
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            return command
    raise make_docker_error(
        'Docker Compose is not installed: neither "docker compose" nor "docker-compose" runs'
    )


def run_compose_up(project: str, compose_text: str, variables: Mapping[str, str]) -> None:
    # The file goes through standard input, since a Docker installed as a snap has a private /tmp.
    command = [*find_compose_command(), "--project-name", project, "--file", "-"]
    with defer_signals():
        result = subprocess.run(
            [*command, "up", "--detach", "--remove-orphans"],
            # Compose would read a .env file in the user's working directory.
            cwd="/",
            env={**os.environ, **variables},
            input=compose_text,
            capture_output=True,
            encoding="utf-8",
            start_new_session=True,
        )
    if result.returncode:
        raise make_docker_error(f"Compose cannot start the cluster:\n{result.stderr.strip()}")


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defers SIGINT, SIGTERM and SIGHUP until the `with` block ends. Has an effect only on the main thread.

    Docker completes a request even after its client has exited, which would leak a container or a network.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    received: list[int] = []
    handlers = {
        signal_number: signal.signal(
            signal_number, lambda received_signal, _: received.append(received_signal)
        )
        for signal_number in signal_numbers
    }
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        if received:
            signal.raise_signal(received[0])
