"""Expands glob patterns to file names.

`glob.glob` is unsuitable: a worker may list only the directories that its path policy allows, and an existing
name such as `data [2027]` must match literally.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePath

from nes_core.errors import NesError
from nes_core.limits import MAX_SOURCE_FILES
from nes_core.options import make_option_error

_WILDCARD_PATTERN = re.compile(r"[*?]|\[.+\]")


def has_wildcard(path: str) -> bool:
    return bool(_WILDCARD_PATTERN.search(path))


def find_matching_files(
    path: str, resolve_path: Callable[[str], Path], directory_pattern: str | None = None
) -> list[str]:
    """Returns the sorted names of the files that match the glob pattern `path`.

    If `path` is a directory and `directory_pattern` is given, returns the files in `path` that match
    `directory_pattern`. Any other `path` without wildcards is returned even if it does not exist.
    `resolve_path` maps a path in a query to a local path.
    """
    try:
        components = PurePath(path).parts
        if directory_pattern and resolve_path(path).is_dir():
            components = (*components, directory_pattern)
        elif not has_wildcard(path) or resolve_path(path).exists():
            return [path]
        matches = list(islice(_generate_matches(PurePath(), components, resolve_path), MAX_SOURCE_FILES + 1))
    except OSError as error:
        raise make_read_error(path, error) from None
    if not matches:
        raise make_option_error(f"cannot read {path}: no file matches it")
    if len(matches) > MAX_SOURCE_FILES:
        raise make_option_error(f"{path} matches more than the limit of {MAX_SOURCE_FILES:,} files")
    return sorted(set(matches))


def make_read_error(path: str, error: OSError) -> NesError:
    return make_option_error(f"cannot read {path}: {error.strerror or error}")


def _generate_matches(
    directory: PurePath, components: tuple[str, ...], resolve_path: Callable[[str], Path]
) -> Iterator[str]:
    """Yields the files under `directory` that match `components`, the remaining parts of a glob pattern.

    `resolve_path` maps a path in a query to a local path.
    """
    while components and (
        not has_wildcard(components[0]) or resolve_path(str(directory / components[0])).exists()
    ):
        directory, components = directory / components[0], components[1:]
    resolved_path = resolve_path(str(directory))
    if not components:
        if resolved_path.is_file():
            yield str(directory)
        return
    if not resolved_path.is_dir():
        return
    pattern, remaining_components = components[0], components[1:]
    with os.scandir(resolved_path) as listing:
        entries = [entry for entry in listing if pattern.startswith(".") or not entry.name.startswith(".")]
    if pattern == "**":
        yield from _generate_matches(directory, remaining_components or ("*",), resolve_path)
    for entry in entries:
        if pattern == "**":
            if entry.is_dir(follow_symlinks=False):
                yield from _generate_matches(directory / entry.name, components, resolve_path)
        elif fnmatchcase(entry.name, pattern) and (not remaining_components or entry.is_dir()):
            yield from _generate_matches(directory / entry.name, remaining_components, resolve_path)
