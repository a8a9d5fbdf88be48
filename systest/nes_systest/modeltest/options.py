"""Defines the `modeltest` options that affect results.

They select the project and the backend, and appear in the rerun command.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nes_coordinator.project.graph import Project
from nes_coordinator.project.layout import NESTREAM_FILE
from nes_coordinator.project.text import format_path
from nes_core.errors import Code, NesError
from nes_systest.modeltest.backend import ModelTestBackend
from nes_systest.modeltest.clickhouse.backend import open_clickhouse_backend
from nes_systest.modeltest.clickhouse.streambuild import StreamBuildProject, load_streambuild_project
from nes_systest.modeltest.parser import ParsedTest
from nes_systest.modeltest.project_files import find_project_file

_SERVER_FLAGS = ("host", "port", "username", "password")
_RERUN_FLAGS = ("target", "tolerance", "host", "port", "username", "database")


@dataclass(frozen=True)
class ModelTestOptions:
    project_dir: Path
    variables: Mapping[str, Any] | None = None
    target: str | None = None
    tolerance: float = 0.0
    topology: str | None = None
    remote: bool = False
    host: str | None = None
    port: int | None = None
    username: str | None = None
    password: str | None = None
    database: str | None = None

    def load_project(self) -> Project:
        file = find_project_file(self.project_dir)
        if file.name != NESTREAM_FILE:
            if self.topology or self.remote:
                raise NesError(Code.TestException, f"--clusterConfig and --remote require a {NESTREAM_FILE}")
            return load_streambuild_project(file.parent, self.variables or {}, self.target, self.database)
        if flags := self._get_set_options(*_SERVER_FLAGS, "database"):
            raise NesError(
                Code.TestException, f"--{next(iter(flags))} applies only to ClickHouse, not to {file}"
            )
        from nes_coordinator.project.loader import load_nestream_project

        return load_nestream_project(file.parent, self.variables or {}, self.target)

    def open_backend(self, project: Project) -> AbstractContextManager[ModelTestBackend]:
        if isinstance(project, StreamBuildProject):
            server_flags = (
                self._get_set_options(*_SERVER_FLAGS, "database")
                if self._get_set_options(*_SERVER_FLAGS)
                else None
            )
            return open_clickhouse_backend(project, server_flags, self.tolerance)
        from nes_systest.modeltest.nestream.backend import open_nestream_backend

        return open_nestream_backend(
            project, topology=self.topology, remote=self.remote, tolerance=self.tolerance
        )

    def format_rerun_command(self, project: Project, parsed_test: ParsedTest) -> str:
        """Returns the shell command that reruns `parsed_test` of `project` with these options.

        The command omits `password`.
        """
        arguments = ["modeltest", str(parsed_test.path.relative_to(project.root))]
        if name := parsed_test.declared_name:
            arguments += [f"-k={name}"] if name.startswith("-") else ["-k", name]
        flags = {name: getattr(self, name) for name in _RERUN_FLAGS} | {
            "project-dir": not Path.cwd().is_relative_to(project.root) and format_path(project.root),
            "vars": self.variables and json.dumps(self.variables),
            "clusterConfig": self.topology,
        }
        arguments += [
            argument for flag, value in flags.items() if value for argument in (f"--{flag}", str(value))
        ]
        return shlex.join(arguments + ["--remote"] * self.remote)

    def _get_set_options(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}
