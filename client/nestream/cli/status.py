"""The `nes status` subcommand, which prints the status reports of detached jobs."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

HELP = "Shows the status of started scripts, and why a query produces no output."

_REFRESH_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="show this one with its operators (default: list all)")
    add("-w", "--watch", action="store_true", help="keep the view up to date, until Ctrl-C or NAME ends")
    add("--format", type=str.lower, choices=("text", "json"), default="text", help="(default: text)")


def run(args: argparse.Namespace) -> None:
    from nestream.cli.detached.status_file import ACTIVE_STATES, JobStatusFile
    from nestream.cli.detached.view import format_details, format_overview

    previous_text = None
    with _open_display(is_refreshing=args.watch and args.format == "text") as display_text:
        while True:
            report = JobStatusFile.open_existing_job(args.name).read_report() if args.name else None
            all_reports = (
                [] if report else [JobStatusFile(name).read_report() for name in JobStatusFile.list_names()]
            )
            if args.format == "json":
                text = json.dumps(report or all_reports)
            else:
                text = format_details(report) if report else format_overview(all_reports)
            if text != previous_text:
                display_text(previous_text := text)
            if not args.watch or (report and report["state"] not in ACTIVE_STATES):
                break
            time.sleep(_REFRESH_SECONDS)
    if report and report["error"]:
        sys.exit(1)


@contextmanager
def _open_display(is_refreshing: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that writes its text argument to standard output.

    If `is_refreshing` is true and standard output is a terminal, each call replaces the previous text.
    """
    from nestream.cli.output import write_line

    if not (is_refreshing and sys.stdout.isatty()):
        yield write_line
        return

    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as view:
        yield lambda text: view.update(Text(text), refresh=True)
