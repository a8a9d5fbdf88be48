"""The dead-letter file, to which a query appends the records that it rejects, as JSON Lines."""

from __future__ import annotations

import io
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from nes_core.connectors.registry import parse_sink_options, parse_source_options
from nes_core.errors import NesError
from nes_core.options import make_option_error
from nes_core.plan import AssignWatermark, Plan, Sink, Source
from nes_worker.batch import DeadLetter
from nes_worker.connectors.file.verified_output import VerifiedOutput, translate_write_errors

_LINE_PREFIX = b'{"reason": '
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


class DeadLetterFile:
    """A JSON Lines file of one query's dead letters.

    Each `write` appends whole lines in one system call, so threads, queries and workers can share the file.
    """

    def __init__(self, file_name: str, path: Path, query_id: str) -> None:
        """Opens `path` for appending the dead letters of the query `query_id`.

        `file_name` is the unresolved value of `sql.dead_letter_file`, for error messages.
        """
        self._query_id = query_id
        self._lock = threading.Lock()
        with translate_write_errors(file_name):
            if path.exists() and not _is_dead_letter_file(path):
                raise _make_conflict_error(file_name, "exists and is not a dead-letter file")
            self._file = VerifiedOutput(file_name, path, io.FileIO(path, "a+"), exclusive=False)

    def write(self, source_name: str, dead_letters: Iterable[DeadLetter]) -> None:
        """Appends one line for each of `dead_letters`. Thread-safe.

        `source_name` is the `source` field of each line whose `RecordOrigin.source` is unknown.
        """
        lines = "".join(self._format_line(source_name, dead_letter) for dead_letter in dead_letters)
        with self._lock:
            # Compute threads may still be decoding after the query has been stopped.
            if not self._file.closed:
                self._file.write(lines.encode(errors="replace"))

    def verify_unchanged(self) -> None:
        """Raises `CannotOpenSink` if the file no longer contains the lines that `write` has appended."""
        with self._lock:
            if not self._file.closed:
                self._file.verify_unchanged()

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _format_line(self, source_name: str, dead_letter: DeadLetter) -> str:
        reason, origin, detail = dead_letter
        fields = {
            "reason": reason,
            "query": self._query_id,
            "source": origin.source or source_name,
            "line": origin.line,
            "detail": detail,
            "record": None if origin.text is None else origin.text.decode(errors="backslashreplace"),
        }
        return _encode_json(fields) + "\n"


def open_dead_letter_file(
    file_name: str, roots: Sequence[Plan], resolve_path: Callable[[str], Path], query_id: str
) -> DeadLetterFile | None:
    """Opens the dead-letter file `file_name`, or returns None if `roots` cannot produce dead letters.

    Raises `InvalidConfigParameter` if a source or a sink of `roots` uses the file. This check always runs,
    because this worker may share a file system with a worker that writes dead letters.
    """
    nodes = [node for root in roots for node in root.iter_nodes()]
    for node in nodes:
        if isinstance(node, Source):
            pattern, role = parse_source_options(node.configs[0]).path, "an input"
        elif isinstance(node, Sink) and node.config:
            pattern, role = parse_sink_options(node.config).path, "the output"
        else:
            continue
        if pattern and _matches_file(pattern, file_name, resolve_path):
            raise _make_conflict_error(file_name, f"is {role} of the query")
    if any(isinstance(node, Source | AssignWatermark) for node in nodes):
        return DeadLetterFile(file_name, resolve_path(file_name), query_id)
    return None


def _matches_file(pattern: str, file_name: str, resolve_path: Callable[[str], Path]) -> bool:
    """Returns whether a connector's path or glob `pattern` matches `file_name`, which need not exist."""
    with suppress(NesError, OSError):
        pattern_path, file_path = resolve_path(pattern), resolve_path(file_name)
        if "**" in pattern_path.parts:
            is_glob_match = fnmatchcase(str(file_path), str(pattern_path).replace("**/", "*"))
        else:
            is_glob_match = file_path.match(str(pattern_path))
        return pattern_path == file_path or is_glob_match or pattern_path.samefile(file_path)
    return False


def _is_dead_letter_file(path: Path) -> bool:
    """Returns whether `path` is a regular file that is empty or starts with a dead letter.

    A pipe is rejected because writing to it could block a compute thread.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _LINE_PREFIX.startswith(file.read(len(_LINE_PREFIX)))


def _make_conflict_error(file_name: str, conflict: str) -> NesError:
    return make_option_error(f'sql.dead_letter_file: "{file_name}" {conflict}; name another file')
