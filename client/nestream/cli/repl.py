"""The `nes repl` subcommand, which executes statements from a terminal or a pipe."""

from __future__ import annotations

import argparse
import sys

from nestream.cli.session_flags import add_format_flag, add_session_flags, open_session

HELP = "Runs statements as they are typed, or as they come from a pipe."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_format_flag(parser)
    add_session_flags(parser)


def run(args: argparse.Namespace) -> None:
    from nestream.cli.printing import ResultPrinter

    with (
        open_session(args) as session,
        ResultPrinter(args.format, session.settings, local_files=not args.remote) as printer,
    ):
        if sys.stdin.isatty():
            from nestream.cli.shell.repl import Repl

            Repl(session, printer).run_loop()
        else:
            from nes_coordinator.script_runner import run_script
            from nestream.cli.shell.statement_reader import read_statements

            run_script(session, read_statements(sys.stdin.buffer), printer.print_result)
