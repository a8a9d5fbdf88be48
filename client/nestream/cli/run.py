"""The `nes run` subcommand, which executes a script or a project in the foreground."""

from __future__ import annotations

import argparse

from nestream.cli.script_flags import (
    add_checkpoint_flags,
    add_script_flags,
    get_checkpoint_options,
    open_script,
    read_script,
)
from nestream.cli.session_flags import add_format_flag, add_session_flags

HELP = "Runs a SQL script, or a project's models, to the end. A SELECT without INTO prints its rows."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script_flags(parser)
    add_format_flag(parser)
    add_checkpoint_flags(parser)
    add_session_flags(parser)


def run(args: argparse.Namespace) -> None:
    from nes_coordinator.script_runner import run_script
    from nestream.cli.printing import ResultPrinter

    with (
        open_script(read_script(args), args, **get_checkpoint_options(args)) as (session, statements),
        ResultPrinter(args.format, session.settings, local_files=not args.remote) as printer,
    ):
        run_script(session, statements, printer.print_result)
