"""Restricts which of the worker's files a remote client may access."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from nes_core.errors import Code, NesError, format_value_for_error
from nes_core.options import make_option_error


class PathPolicy:
    """Checks a path against the allowed directories after resolving `..` and symbolic links."""

    def __init__(self, allowed_directories: Sequence[Path], private_paths: Sequence[Path]) -> None:
        """Allows access to `allowed_directories`, except for the files and directories `private_paths`.

        If `allowed_directories` is empty, the working directory is allowed except for its hidden files,
        unless it is the root or the home directory.
        """
        for directory in allowed_directories:
            if not directory.is_dir():
                raise make_option_error(f"--allow-path: there is no directory {directory}")
        self.allowed_directories = [_resolve_symlinks(directory) for directory in allowed_directories]
        self._allows_hidden_files = bool(allowed_directories)
        self._private_paths = [_resolve_symlinks(path) for path in private_paths]
        working_directory = _resolve_symlinks(Path())
        if not (allowed_directories or _is_root_or_home(working_directory)):
            self.allowed_directories = [working_directory]

    def resolve_path(self, path: str, scratch_directory: Path | None) -> Path:
        """Returns the real path of `path`, or raises `InvalidConfigParameter` if access is denied.

        `scratch_directory` is the calling client's directory, which is always allowed, or None if the client
        has no lease.
        """
        if "\0" in path:
            raise make_option_error(f"the path {format_value_for_error(path)} contains a NUL character")
        real_path = _resolve_symlinks(path)
        if (scratch_directory and real_path.is_relative_to(scratch_directory)) or self._is_allowed(real_path):
            return real_path
        allowed_text = ", ".join(map(str, self.allowed_directories)) or "none"
        if self.allowed_directories and not self._allows_hidden_files:
            allowed_text += ", except hidden files and directories"
        raise NesError(
            Code.InvalidConfigParameter,
            f'"{path}" is outside what the worker allows its clients ({allowed_text}); see --allow-path',
        )

    def _is_allowed(self, real_path: Path) -> bool:
        if any(real_path.is_relative_to(path) for path in self._private_paths):
            return False
        return any(
            self._allows_hidden_files or not _is_hidden(real_path.relative_to(directory))
            for directory in self.allowed_directories
            if real_path.is_relative_to(directory)
        )


def _is_root_or_home(real_path: Path) -> bool:
    return real_path in (Path(real_path.anchor), _resolve_symlinks(Path.home()))


def _is_hidden(relative_path: Path) -> bool:
    return any(component.startswith(".") for component in relative_path.parts)


def _resolve_symlinks(path: str | Path) -> Path:
    # At a symlink loop, realpath leaves the remaining components unresolved. A second pass detects that.
    real_path = os.path.realpath(path)
    if os.path.realpath(real_path) != real_path:
        raise make_option_error(f'"{path}" leads through a loop of symbolic links')
    return Path(real_path)
