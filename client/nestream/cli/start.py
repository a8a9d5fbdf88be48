"""The `nes start` subcommand, which launches a script or a project as a detached job."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
from pathlib import Path

from nes_core.errors import Code, NesError
from nestream.cli.script_flags import (
    add_checkpoint_flags,
    add_script_flags,
    get_checkpoint_options,
    parse_source,
    read_source,
)
from nestream.cli.session_flags import add_session_flags

HELP = "Starts a script that outlives this command, and prints its name once it runs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_flags(parser)
    parser.add_argument("--name", help='for "nes status" and "nes stop" (default: that of the script)')
    add_checkpoint_flags(parser)
    add_session_flags(parser)


def run(args: argparse.Namespace) -> None:
    from nes_coordinator.sql.statements import Query
    from nestream.cli.detached.launch import StartRequest, launch_supervisor
    from nestream.cli.detached.status_file import JobStatusFile
    from nestream.cli.output import print_to_stderr, write_line

    source = read_source(args)
    script = parse_source(source)
    get_checkpoint_options(args)  # Invalid flags are rejected before a process is started.
    for statement in () if isinstance(script, Path) else script:
        if isinstance(statement, Query) and statement.tree.sink is None:
            message = 'a started query needs INTO, because its rows would be discarded; "nes run" prints them'
            raise NesError(Code.UnsupportedQuery, message, statement.location)
    name = args.name or _choose_default_name(args.script, JobStatusFile.list_names())
    report = launch_supervisor(StartRequest(name, source, args))
    if report["error"]:
        print_to_stderr(report["error"])
        sys.exit(1)
    write_line(name)


def _choose_default_name(script: str | None, existing_names: list[str]) -> str:
    if script and (words := re.findall(r"\w+", Path(script).stem or Path(script).resolve().name)):
        return "-".join(words)[:60]
    return next(name for number in itertools.count(1) if (name := f"query-{number}") not in existing_names)
