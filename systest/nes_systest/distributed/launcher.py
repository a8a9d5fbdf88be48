"""Starts a Nestream command as a new interpreter, or as a fork of a process that has imported the engine."""

from __future__ import annotations

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias


@dataclass(frozen=True)
class Command:
    package: str
    arguments: Sequence[str]
    working_directory: Path
    environment: Mapping[str, str]
    log_path: Path
    """The file that receives standard error. Standard output is discarded."""


class Process(Protocol):
    """The subset of `subprocess.Popen` that `ForkedProcess` also implements."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...

    def send_signal(self, signal_number: int, /) -> None: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


Launcher: TypeAlias = Callable[[Command], Process]


def build_environment(token: str, **changes: object) -> dict[str, str]:
    """Returns `os.environ` without NES_TLS_*, with NES_TOKEN=`token` and `changes` applied.

    A None in `changes` unsets the variable.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NES_TLS_")}
    variables = {**inherited, "NES_TOKEN": token, **changes}
    return {name: str(value) for name, value in variables.items() if value is not None}


def spawn_process(command: Command) -> Process:
    with command.log_path.open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-m", command.package, *command.arguments],
            cwd=command.working_directory,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
        )


class ForkedProcess:
    """A process forked from the fork server, so that it starts in milliseconds.

    It leads its own process group, and exits when the process that created this object exits.
    """

    def __init__(self, command: Command, prepare: Callable[[], None] | None = None) -> None:
        """Forks a process that calls `prepare`, if given, and then runs `command`.

        `prepare` must be an importable function.
        """
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([f"{__package__}.preload"])
        command.log_path.write_text("")
        self._process = context.Process(target=_run_command, args=(command, prepare))
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int:
        self._process.join()
        assert self._process.exitcode is not None
        return self._process.exitcode

    def send_signal(self, signal_number: int, /) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _run_command(command: Command, prepare: Callable[[], None] | None) -> None:
    os.setsid()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.chdir(command.working_directory)
    os.environ.clear()
    os.environ.update(command.environment)
    for descriptor, path in (1, Path(os.devnull)), (2, command.log_path):
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = [command.package, *command.arguments]
    if prepare:
        prepare()
    runpy.run_module(command.package, run_name="__main__")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)
