"""Finds the `.test` files that the command line selects."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from nes_core.config.yaml_loader import load_yaml_file
from nes_core.errors import Code, NesError, SourceLocation, format_suggestion

SHIPPED_DISABLE_FILE = Path(str(files("nes_core") / "configs" / "systest-disable.yaml"))

_CASE_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_DISABLE_KEYS = ("exclude_groups", "disabled_test_files")


@dataclass(frozen=True)
class SelectedFile:
    path: Path
    case_ranges: tuple[range, ...] = ()
    """The numbers of the cases to run. An empty tuple selects all cases."""
    name: str = ""
    """The path relative to the common parent directory of all selected files, without the extension."""

    def has_case(self, case_number: int) -> bool:
        return not self.case_ranges or any(case_number in case_range for case_range in self.case_ranges)


@dataclass(frozen=True)
class FileFilter:
    """Selects the test files of a directory by group and path. All names are in lower case."""

    groups: frozenset[str] = frozenset()
    excluded_groups: frozenset[str] = frozenset()
    disabled_files: frozenset[str] = frozenset()

    @staticmethod
    def from_options(groups: Iterable[str], excluded: Iterable[str], disable_file: Path | None) -> FileFilter:
        """Returns a filter that selects `groups`, or all groups if empty, and excludes the groups `excluded`.

        `disable_file`, if not None, excludes more groups and files. `groups` overrides the groups excluded by
        `disable_file`, but does not override `excluded`.
        """
        excluded_by_file, disabled = (
            _read_disable_file(disable_file) if disable_file else (frozenset(), frozenset())
        )
        requested_groups = _to_lowercase_set(groups)
        return FileFilter(
            requested_groups, (excluded_by_file - requested_groups) | _to_lowercase_set(excluded), disabled
        )

    def is_selected(self, path: Path) -> bool:
        groups = _to_lowercase_set(read_groups(path))
        if (self.groups and not self.groups & groups) or self.excluded_groups & groups:
            return False
        absolute_path = path.resolve().as_posix().lower()
        return not any(
            absolute_path.endswith("/" + entry.removeprefix("./").lstrip("/"))
            for entry in self.disabled_files
        )


def is_test_file(path: Path) -> bool:
    return path.suffix.lower() == ".test"


def read_groups(path: Path) -> list[str]:
    return _read_header_list(path, "groups")


def get_skip_reason(path: Path) -> str | None:
    """Returns a skip message if a module in the `# requires:` header of `path` is missing, otherwise None."""
    missing = [name for name in _read_header_list(path, "requires") if not find_spec(name.partition(".")[0])]
    return f"requires {', '.join(missing)}, which is not installed" if missing else None


def _read_header_list(path: Path, key: str) -> list[str]:
    """Returns the items of the first line in `path` that has the form `# key: [a, b]`."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return []  # `load_script` reports the error.
    match = re.search(rf"^# {key}:[^\[\n]*\[([^\]\n]*)\]", text, re.MULTILINE)
    return [item for item in "".join(match[1].split()).split(",") if item] if match else []


def discover_test_files(locations: Sequence[str], file_filter: FileFilter) -> list[SelectedFile]:
    """Returns the test files at `locations`, each a directory or `FILE[:NUMBERS]`.

    `file_filter` applies only to the files that are found in directories.
    """
    files_by_path: dict[Path, SelectedFile] = {}
    for location in locations or [str(_get_default_directory())]:
        for file in _resolve_location(location, file_filter):
            if existing := files_by_path.get(key := file.path.parent.resolve() / file.path.name):
                merged_ranges = (
                    existing.case_ranges + file.case_ranges
                    if existing.case_ranges and file.case_ranges
                    else ()
                )
                file = replace(existing, case_ranges=merged_ranges)
            files_by_path[key] = file
    root = os.path.commonpath([path.parent for path in files_by_path]) if files_by_path else ""
    return [
        replace(file, name=path.relative_to(root).with_suffix("").as_posix())
        for path, file in files_by_path.items()
    ]


def _get_default_directory() -> Path:
    return suite if (suite := Path("tests/systests")).is_dir() else Path()


def _resolve_location(location: str, file_filter: FileFilter) -> list[SelectedFile]:
    if Path(location).is_dir():
        return [
            SelectedFile(path) for path in _walk_test_files(Path(location)) if file_filter.is_selected(path)
        ]
    name, colon, case_list = location.rpartition(":")
    if not colon or Path(location).exists():
        return [SelectedFile(_find_test_file(location))]
    return [
        SelectedFile(
            _find_test_file(name), tuple(_parse_case_range(text, location) for text in case_list.split(","))
        )
    ]


def _walk_test_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (path for name in sorted(names) if is_test_file(path := Path(directory, name)))


def _find_test_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    candidates = [] if os.sep in name else list(_walk_test_files(_get_default_directory()))
    matches = [path for path in candidates if name.lower() in (path.name.lower(), path.stem.lower())]
    if len(matches) == 1:
        return matches[0]
    if matches:
        message = f"several test files have this name: {', '.join(map(str, matches))}"
    else:
        hint = format_suggestion(name, (path.name for path in candidates))
        message = f"no such test file or directory{hint}"
    raise NesError(Code.TestException, message, SourceLocation(name))


def _parse_case_range(text: str, location: str) -> range:
    match = _CASE_RANGE.fullmatch(text.strip())
    if not match or not (case_range := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise NesError(Code.InvalidConfigParameter, f'expected case numbers such as 1,3-5 in "{location}"')
    return case_range


def _read_disable_file(path: Path) -> tuple[frozenset[str], frozenset[str]]:
    lists = load_yaml_file(path).get_fields((), _DISABLE_KEYS)
    groups, disabled = (
        _to_lowercase_set(item.get_text() for item in lists[key].get_items()) if key in lists else frozenset()
        for key in _DISABLE_KEYS
    )
    return groups, disabled


def _to_lowercase_set(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.lower() for name in names)
