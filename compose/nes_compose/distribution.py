"""Reads the installed Nestream distribution and its dependency versions, from which the image is built."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import metadata
from importlib.resources import files
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_DISTRIBUTION_NAME = "nestream"
_PACKAGES = (
    "nes_core",
    "nes_proto",
    "nes_coordinator",
    "nes_worker",
    "nes_compose",
    "nestream",
    "nes_systest",
)
_SCRIPT = """#!/usr/local/bin/python
import sys
from {module} import {function}

sys.exit({function}())
"""


def list_pinned_requirements() -> list[str]:
    """Returns `name==version` for each installed dependency of Nestream and of its installed extras."""
    extras = set(metadata.metadata(_DISTRIBUTION_NAME).get_all("Provides-Extra", [])) - {"dev"}
    versions: dict[str, str] = {}
    pending = [(_DISTRIBUTION_NAME, extra) for extra in ("", *extras)]
    seen = set(pending)
    while pending:
        name, extra = pending.pop()
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        versions[name] = installed.version
        for requirement in map(Requirement, installed.requires or ()):
            if not requirement.marker or requirement.marker.evaluate(
                {"extra": extra, "sys_platform": "linux"}
            ):
                unseen = {
                    (canonicalize_name(requirement.name), required_extra)
                    for required_extra in ("", *requirement.extras)
                } - seen
                seen |= unseen
                pending += unseen
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != _DISTRIBUTION_NAME]


def read_package_files() -> dict[str, bytes]:
    """Returns the contents of Nestream's package and metadata files, by path relative to `sys.path`."""
    contents: dict[str, bytes] = {}
    for package in _PACKAGES:
        root = Path(str(files(package)))
        contents |= {
            f"{package}/{path.relative_to(root).as_posix()}": path.read_bytes() for path in _iter_files(root)
        }
    installed = metadata.distribution(_DISTRIBUTION_NAME)
    for name in ("METADATA", "entry_points.txt"):
        contents[f"{_DISTRIBUTION_NAME}-{installed.version}.dist-info/{name}"] = (
            installed.read_text(name) or ""
        ).encode()
    return contents


def render_console_scripts() -> dict[str, bytes]:
    commands = metadata.distribution(_DISTRIBUTION_NAME).entry_points.select(group="console_scripts")
    return {
        command.name: _SCRIPT.format(module=command.module, function=command.attr).encode()
        for command in commands
    }


def _iter_files(directory: Path) -> Iterator[Path]:
    """Yields the files below `directory`. Follows symbolic links, which a checkout uses for package data."""
    for path in directory.iterdir():
        if path.name != "__pycache__" and not path.name.startswith("."):
            yield from _iter_files(path) if path.is_dir() else [path]
