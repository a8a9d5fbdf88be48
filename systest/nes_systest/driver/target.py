"""Defines the `systest` options that affect results, and builds the engine and rerun command from them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from nes_compose.records import ClusterRecord
from nes_core.config.profiles import load_profile
from nes_core.config.settings import Settings, merge_settings
from nes_core.config.yaml_loader import load_settings_file
from nes_core.system.cli import parse_assignments
from nes_core.topology import load_topology
from nes_systest.defaults import DEFAULT_SERVE_HOST, DEFAULT_TIMEOUT, DEFAULT_TOPOLOGY, DRIVER_HOST_VARIABLE
from nes_systest.driver.engine import Engine

_FLAGS = {
    "data": "--data",
    "topology": "--clusterConfig",
    "serve_host": "--serveHost",
    "profile": "--profile",
    "worker_config": "--workerConfig",
    "timeout": "--timeout",
}


@dataclass(frozen=True)
class Target:
    topology: str = DEFAULT_TOPOLOGY
    remote: bool = False
    docker: bool = False
    serve_host: str | None = None
    data: Path | None = None
    timeout: float = DEFAULT_TIMEOUT
    profile: str | None = None
    worker_config: Path | None = None
    optimizer: Sequence[str] = ()
    settings: Sequence[str] = ()
    """The `--KEY=VALUE` setting overrides that follow `--` on the command line."""

    def open(self, working_dir: Path | None = None) -> AbstractContextManager[Engine]:
        topology, overrides = load_topology(self.topology), self.load_overrides()
        from nes_systest.driver.cluster_engine import open_engine

        record = ClusterRecord.load_for_topology(self.topology) if self.remote else ClusterRecord()
        host = os.environ.get(DRIVER_HOST_VARIABLE) or self.serve_host or record.gateway or DEFAULT_SERVE_HOST
        return open_engine(topology, overrides, self.remote, record.addresses, host, working_dir)

    def format_command(self, location: str) -> str:
        """Returns the shell command that runs the test case at `location` with these options."""
        arguments = [
            "systest",
            "-t",
            location,
            *(f"--{flag}" for flag in ("remote", "docker") if getattr(self, flag)),
        ]
        for name, flag in _FLAGS.items():
            if (value := getattr(self, name)) != getattr(Target, name):
                arguments += [flag, str(value)]
        arguments += [f"--optimizer={setting}" for setting in self.optimizer]
        return shlex.join(arguments + (["--", *self.settings] if self.settings else []))

    def load_overrides(self) -> dict[str, str]:
        overrides = merge_settings(
            load_profile(self.profile) if self.profile else {},
            load_settings_file(self.worker_config, "worker.") if self.worker_config else {},
            parse_assignments(self.optimizer, "worker.default_query_optimization."),
            parse_assignments(self.settings),
        )
        Settings.parse(overrides)
        return overrides
