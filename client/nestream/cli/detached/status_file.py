"""The lock, report, stop and log files of a detached job, in the user's state directory.

The supervisor holds the lock until it exits, and stops when the stop file appears. Neither relies on a
process id, which could be stale. The script, which may contain passwords, is not stored.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import time
from typing import Any, TypeAlias

from nes_core.errors import Code, NesError, format_suggestion
from nes_core.system.filesystem import write_text_atomically
from nes_core.system.state_directory import get_state_directory

StatusReport: TypeAlias = dict[str, Any]
"""The JSON object that `nes status --format json` prints for one job."""

ACTIVE_STATES = ("STARTING", "RUNNING")
POLL_INTERVAL_SECONDS = 0.05

_NAME_PATTERN = re.compile(r"\w[\w.-]{0,59}")
_MAX_LOCK_ATTEMPTS = 10


class JobStatusFile:
    def __init__(self, name: str) -> None:
        if not _NAME_PATTERN.fullmatch(name):
            message = f'"{name}" is not a valid name: use up to 60 letters, digits, "_", "." and "-"'
            raise NesError(Code.InvalidConfigParameter, message)
        self.name = name
        directory = get_state_directory().absolute() / "started"
        self._lock_path, self._report_path, self._stop_path, self.log_path = (
            directory / f"{name}.{extension}" for extension in ("lock", "json", "stop", "log")
        )

    @staticmethod
    def list_names() -> list[str]:
        return sorted(path.stem for path in get_state_directory().glob("started/*.json"))

    @staticmethod
    def open_existing_job(name: str) -> JobStatusFile:
        if name not in (names := JobStatusFile.list_names()):
            raise NesError(
                Code.QueryNotFound, f'no started script has the name "{name}"{format_suggestion(name, names)}'
            )
        return JobStatusFile(name)

    def acquire_lock(self) -> int:
        """Acquires the job's exclusive file lock, and returns the lock's file descriptor.

        Deletes the report, stop and log files of any previous job with the same `name`.
        """
        try:
            self._lock_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            message = f"cannot write to {self._lock_path.parent}: {error.strerror}; set XDG_STATE_HOME"
            raise NesError(Code.CannotLoadConfig, message) from None
        # `is_alive` briefly acquires a shared lock, so a failed attempt is retried.
        for _ in range(_MAX_LOCK_ATTEMPTS):
            if _try_lock(descriptor, fcntl.LOCK_EX):
                for path in (self._report_path, self._stop_path, self.log_path):
                    path.unlink(missing_ok=True)
                return descriptor
            time.sleep(POLL_INTERVAL_SECONDS)
        os.close(descriptor)
        message = f'"{self.name}" is already running; stop it, or choose another --name'
        raise NesError(Code.QueryAlreadyRegistered, message)

    def delete_files(self) -> None:
        # The lock file is not deleted: another command may have opened it, and must lock the same inode.
        os.close(self.acquire_lock())

    def is_alive(self) -> bool:
        try:
            with self._lock_path.open("rb") as lock:
                return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def write_report(self, report: StatusReport) -> None:
        write_text_atomically(self._report_path, json.dumps(report))

    def read_report(self) -> StatusReport:
        # Test the lock first: otherwise a supervisor that exits between the two reads would be LOST.
        is_alive = self.is_alive()
        report = self.create_initial_report()
        try:
            report |= json.loads(self._report_path.read_bytes())
        except (FileNotFoundError, ValueError):
            # A crash of the machine may leave the file empty.
            report["started"] = None
        if report["state"] in ACTIVE_STATES and not is_alive:
            error = "its supervisor was killed, or the machine restarted; start it again"
            report |= {"state": "LOST", "error": error, "pid": None, "queries": []}
        return report

    def create_initial_report(self) -> StatusReport:
        return {
            "name": self.name,
            "state": "STARTING",
            "error": None,
            "started": time.strftime("%Y-%m-%d %H:%M:%S"),
            "pid": None,
            "log": str(self.log_path),
            "queries": [],
        }

    def request_stop(self) -> None:
        self._stop_path.touch()

    def is_stop_requested(self) -> bool:
        """Returns whether the stop file exists or the lock file is missing.

        Without the lock file, `nes stop` could no longer stop the job.
        """
        return self._stop_path.exists() or not self._lock_path.exists()


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
