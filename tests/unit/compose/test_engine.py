"""Tests the invocation of the Docker engine and Compose, without a running engine."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
from docker.context import ContextAPI
from support.workers import find_free_addresses

from nes_compose.engine import open_docker, run_compose_up
from nes_core.errors import NesError

FAKE_DOCKER_SCRIPT = """
import json, os, sys
from pathlib import Path
if "up" in sys.argv:
    invocation = {"arguments": sys.argv[1:], "stdin": sys.stdin.buffer.read().decode(), "cwd": os.getcwd()}
    Path(sys.argv[0]).with_suffix(".json").write_text(json.dumps(invocation))
"""


def test_compose_is_independent_of_temporary_and_working_directories(tmp_path, monkeypatch):
    # Docker installed as a snap cannot read the temporary directory, and Compose would load a .env file
    # from the working directory.
    executable = tmp_path / "docker"
    executable.write_text(f"#!{sys.executable}{FAKE_DOCKER_SCRIPT}")
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    compose_text = "services: {kühler: {}}\n"
    run_compose_up("project", compose_text, {})
    invocation = json.loads((tmp_path / "docker.json").read_text())
    arguments = invocation["arguments"]
    assert (arguments[arguments.index("--file") + 1], invocation["stdin"]) == ("-", compose_text)
    assert not any(Path(invocation["cwd"]).is_relative_to(each) for each in (tempfile.gettempdir(), tmp_path))


def test_sdk_connects_to_engine_of_current_cli_context(tmp_path, monkeypatch):
    for variable in "DOCKER_HOST", "DOCKER_CONTEXT":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"currentContext": "desktop"}))
    (closed_address,) = find_free_addresses(1)
    ContextAPI.create_context("desktop", host=f"tcp://{closed_address}")
    with pytest.raises(NesError, match=f"port={closed_address.partition(':')[2]}"), open_docker():
        pass
