"""The `nes stop` subcommand, which stops detached jobs and waits for their supervisors to exit."""

from __future__ import annotations

import argparse
import time

from nes_core.errors import Code, NesError

HELP = "Stops started scripts, and waits until their sinks are flushed. Open windows do not fire."

_STOP_TIMEOUT_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help='as "nes start" printed it')
    parser.add_argument("--forget", action="store_true", help="also delete the status and the log")


def run(args: argparse.Namespace) -> None:
    from nestream.cli.detached.status_file import POLL_INTERVAL_SECONDS, JobStatusFile
    from nestream.cli.output import write_line

    status_files = [JobStatusFile.open_existing_job(name) for name in args.names]
    running = [status_file for status_file in status_files if status_file.is_alive()]
    for status_file in running:
        status_file.request_stop()
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    failures = []
    for status_file in status_files:
        while status_file.is_alive() and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
        report = status_file.read_report()
        if status_file.is_alive():
            failures.append(
                f"{status_file.name} (process {report['pid']}) still runs after {_STOP_TIMEOUT_SECONDS} s"
            )
            continue
        if status_file in running and report["error"]:
            failures.append(f"{status_file.name}: {report['error']}")
        if args.forget:
            status_file.delete_files()
        write_line(f"{status_file.name}: {report['state']}")
    if failures:
        raise NesError(Code.QueryStopFailed, "; ".join(failures))
