"""Starts a supervisor process, and waits until its script is running or has ended."""

from __future__ import annotations

import argparse
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nestream.cli.detached.status_file import POLL_INTERVAL_SECONDS, JobStatusFile, StatusReport
from nestream.cli.output import print_to_stderr
from nestream.cli.script_flags import ScriptText


@dataclass(frozen=True)
class StartRequest:
    name: str
    source: ScriptText | Path
    args: argparse.Namespace


def launch_supervisor(request: StartRequest) -> StatusReport:
    """Starts a supervisor for `request`, and returns its first report whose state is not STARTING.

    `request` may contain passwords, so it is sent through a pipe to a new interpreter. A forked process would
    inherit this process's command line, which every user of the machine can read.
    """
    status_file = JobStatusFile(request.name)
    lock_descriptor = status_file.acquire_lock()
    status_file.log_path.touch(mode=0o600)
    with status_file.log_path.open("ab") as log:
        # With -P, a file in the working directory cannot shadow a module. The job name is only for `ps`.
        command = [sys.executable, "-P", "-m", "nestream.cli.detached", status_file.name]
        supervisor = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[lock_descriptor],
            start_new_session=True,
        )
    os.close(lock_descriptor)
    assert supervisor.stdin
    try:
        # If the supervisor has already exited, its log and report contain the cause.
        with suppress(BrokenPipeError), supervisor.stdin as pipe:
            pickle.dump(request, pipe)
        return _wait_for_startup(status_file)
    except BaseException:
        status_file.request_stop()
        raise


def _wait_for_startup(status_file: JobStatusFile) -> StatusReport:
    """Polls `status_file`, and returns its first report whose state is not STARTING.

    Meanwhile, copies the supervisor's log to standard error, since it may report a wait for a worker.
    """
    with status_file.log_path.open(encoding="utf-8", errors="backslashreplace") as log:
        while True:
            report = status_file.read_report()
            if text := log.read():
                print_to_stderr(text.removesuffix("\n"))
            if report["state"] != "STARTING":
                return report
            time.sleep(POLL_INTERVAL_SECONDS)
