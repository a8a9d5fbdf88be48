"""Locates the project file of a Nestream or StreamBuild project."""

from __future__ import annotations

from pathlib import Path

from nes_coordinator.project.layout import NESTREAM_FILE, make_config_error

STREAMBUILD_FILE = "streambuild_project.toml"


def get_project_file(directory: Path) -> Path | None:
    """Returns the project file in `directory`, preferring Nestream's to StreamBuild's, or None if absent."""
    candidates = (directory / NESTREAM_FILE, directory / STREAMBUILD_FILE)
    return next((path for path in candidates if path.is_file()), None)


def find_project_file(start_directory: Path) -> Path:
    """Returns the nearest project file in `start_directory` or one of its parents."""
    if not start_directory.is_dir():
        raise make_config_error("no such directory", start_directory)
    start_directory = start_directory.resolve()
    for directory in (start_directory, *start_directory.parents):
        if project_file := get_project_file(directory):
            return project_file
        if (yaml_file := directory / "streambuild_project.yml").is_file():
            raise make_config_error(f"a project file must be TOML, and named {STREAMBUILD_FILE}", yaml_file)
    message = f"found no {NESTREAM_FILE} or {STREAMBUILD_FILE} in this directory or its parents"
    raise make_config_error(message, start_directory)
