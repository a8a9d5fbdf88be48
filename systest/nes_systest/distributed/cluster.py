"""The base class of test clusters, whose workers are processes or containers."""

from __future__ import annotations

import itertools
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import yaml

from nes_core.errors import Code, NesError, format_suggestion
from nes_core.topology import Topology, load_topology
from nes_proto.credentials import Credentials
from nes_systest.distributed.launcher import Command, Launcher, build_environment, spawn_process
from nes_systest.distributed.layout import Layout
from nes_systest.distributed.polling import DEFAULT_TIMEOUT_SECONDS, wait_until
from nestream.session import Session

READY_LOG_MESSAGE = "listening on"
"""The text that a worker logs once it accepts queries."""


class ScriptRun:
    """A `nes run` process. As a context manager, it kills the process on exit."""

    def __init__(self, launch: Launcher, command: Command) -> None:
        self._log_path = command.log_path
        self.process = launch(command)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    @property
    def error_code(self) -> Code | None:
        """The last error code in `log`, or None if there is none or the process has not failed."""
        codes = re.findall(r"\berror (\d+) \(", self.log)
        return Code(int(codes[-1])) if codes and self.process.poll() else None

    def wait(self, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> int:
        """Waits up to `timeout_seconds` for the process to exit, and returns its exit status."""
        wait_until(lambda: not self.running, timeout_seconds, "nes run to end")
        return self.process.wait()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class ClusterUnderTest(ABC):
    """A context manager that starts the workers of `topology` on entry, and removes them on exit.

    Methods identify a worker by `name`, which is its host in the given topology, such as `sink-node:8080`.
    """

    def __init__(
        self,
        topology: Topology | str | Path,
        directory: Path,
        token: str | None,
        launch: Launcher = spawn_process,
    ) -> None:
        self.topology = topology if isinstance(topology, Topology) else load_topology(topology)
        """The cluster's topology. After `__enter__`, it contains the actual addresses of the workers."""
        self.hosts = {name: name for name in self.topology.workers}
        """Maps each worker name to the worker's actual host address, which appears in SQL and in errors."""
        self.directory = directory.resolve()
        self.file = self.directory / "topology.yaml"
        self.shared = self.directory / "shared"
        """A directory that the test and all workers may read and write."""
        self.token = token or secrets.token_urlsafe(32)
        self.credentials = Credentials(self.token)
        self._launch = launch
        self._addresses: Mapping[str, str] = {}
        self._resources = ExitStack()
        self._run_numbers = itertools.count(1)

    def __enter__(self) -> Self:
        self.shared.mkdir(parents=True, exist_ok=True)
        try:
            self._start_workers()
        except BaseException:
            self._resources.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def session(self, overrides: Mapping[str, str] | None = None, **keywords: Any) -> Session:
        """Returns an in-process client session for this cluster, with the setting overrides `overrides`.

        `keywords` are passed to `Session`.
        """
        keywords = {"credentials": self.credentials, "addresses": self._addresses, **keywords}
        return Session(self.topology, remote=True, overrides=overrides, **keywords)

    def run(self, script: str, *flags: object) -> ScriptRun:
        """Starts `nes run --remote` with the SQL text `script` and `flags`, and returns its process handle.

        The working directory of the process is `shared`.
        """
        path = self.directory / f"run-{next(self._run_numbers)}.sql"
        path.write_text(script, encoding="utf-8")
        arguments = ["run", str(path), "--remote", "--topology", str(self.file), *map(str, flags)]
        variables = build_environment(self.token, XDG_STATE_HOME=self.directory / "state")
        command = Command("nestream", arguments, self.shared, variables, path.with_suffix(".log"))
        return ScriptRun(self._launch, command)

    def layout(self, script: str, overrides: Mapping[str, str] | None = None) -> Layout:
        """Returns the operator placement of the final query in `script`, under the settings `overrides`."""
        with self.session(overrides) as session:
            return Layout.from_script(session, script, {host: name for name, host in self.hosts.items()})

    @abstractmethod
    def kill(self, name: str) -> None:
        """Kills the worker `name` with SIGKILL."""

    @abstractmethod
    def restart(self, name: str) -> None:
        """Kills the worker `name` if running, and restarts it at the same addresses. Waits for startup."""

    @abstractmethod
    def pause(self, name: str) -> None:
        """Suspends the worker `name`. Its connections stay open."""

    @abstractmethod
    def resume(self, name: str) -> None: ...

    @abstractmethod
    def partition(self, name: str) -> None:
        """Isolates the worker `name` from its peers and clients, without closing their connections."""

    @abstractmethod
    def heal(self, name: str) -> None:
        """Ends the partition of the worker `name`."""

    @abstractmethod
    def log(self, name: str) -> str:
        """Returns the log of the worker `name` since its last start."""

    @abstractmethod
    def _start_workers(self) -> None: ...

    def _validate_name(self, name: str) -> str:
        if name not in self.hosts:
            raise NesError(
                Code.UnknownWorker, f'no worker has the name "{name}"{format_suggestion(name, self.hosts)}'
            )
        return name

    def _write_topology_file(self, topology: Topology) -> None:
        self.topology = topology
        workers = [
            {"host": spec.host, "data_address": spec.data_address, "downstream": list(spec.downstream)}
            | ({} if spec.max_operators is None else {"max_operators": spec.max_operators})
            | ({"config": dict(spec.config)} if spec.config else {})
            for spec in topology.workers.values()
        ]
        document = {
            "workers": workers,
            "allow_source_placement": list(topology.source_hosts),
            "allow_sink_placement": list(topology.sink_hosts),
        }
        self.file.write_text(yaml.safe_dump(document), encoding="utf-8")
