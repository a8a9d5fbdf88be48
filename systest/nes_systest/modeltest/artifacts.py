"""Writes the generated SQL of each test to `target/run/tests/`."""

from __future__ import annotations

import hashlib
import re
import shutil
from pathlib import Path

from nes_systest.modeltest.definitions import Expectation, MacroComparison, ModelTest

_UNSAFE_PATH_TEXT = re.compile(r"[/\\\x00-\x1f]|^\.+$|%(?=[0-9A-F]{2})")
_MAX_NAME_LENGTH = 200
"""The maximum length in bytes of a file name before its hash suffix. File systems allow 255."""


class ArtifactStore:
    def __init__(self, target_directory: Path) -> None:
        """Deletes the SQL files of the previous run from `target_directory`."""
        self._directory = target_directory / "run" / "tests"
        if self._directory.exists():
            shutil.rmtree(self._directory)

    def write_sql(self, test: ModelTest, sql: str) -> Path:
        path = self._directory.joinpath(
            *map(_escape_file_name, _get_directory_names(test)), f"{_escape_file_name(test.name)}.sql"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sql.encode())
        return path


def _get_directory_names(test: ModelTest) -> list[str]:
    models = sorted(case.model.name for case in test.cases if isinstance(case, Expectation))
    if len(models) > 1:
        return ["_chain_", "__".join(models)]
    return models or [test.cases[0].label if isinstance(test.cases[0], MacroComparison) else test.name]


def _escape_file_name(name: str) -> str:
    """Returns `name` as one safe path component. Distinct names map to distinct components."""
    escaped = _UNSAFE_PATH_TEXT.sub(
        lambda match: "".join(f"%{ord(char):02X}" for char in match[0]), name
    ).encode()
    if len(escaped) <= _MAX_NAME_LENGTH:
        return escaped.decode()
    return f"{escaped[:_MAX_NAME_LENGTH].decode(errors='ignore')}-{hashlib.sha256(escaped).hexdigest()[:16]}"
