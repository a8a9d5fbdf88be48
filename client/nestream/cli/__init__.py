"""The `nes` command. Each subcommand is a module with `HELP`, `add_arguments` and `run`.

A subcommand module imports the engine only inside `run`, so that `--help` starts quickly.
"""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from nes_core.errors import NesError
from nes_core.system.cli import add_version_flag, prepare_process
from nes_core.system.recursion import raised_recursion_limit
from nes_core.system.secrets import configure_redacted_logging
from nes_core.system.terminal import escape_control_characters
from nestream.cli import cluster, explain, repl, run, start, status, stop

_SUBCOMMANDS = {
    "run": run,
    "repl": repl,
    "explain": explain,
    "start": start,
    "status": status,
    "stop": stop,
    "cluster": cluster,
}
_EXAMPLES = """examples:
  nes run -c "SELECT * FROM 'readings.csv' WHERE value > 10"
  nes explain alerts.sql --topology two-node
  nes start alerts.sql && nes status alerts --watch

"nes COMMAND --help" lists a command's options."""


@raised_recursion_limit
def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    prepare_process()
    configure_redacted_logging("%(message)s")
    # Both signals unwind the stack, so that queries are stopped and sinks flushed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _SUBCOMMANDS[args.subcommand].run(args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        pass  # The reader of standard output has exited, as `head` does.
    except Exception as error:
        if args.debug:
            raise
        print(escape_control_characters(str(NesError.from_exception(error))), file=sys.stderr)
        return 1
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nes",
        description="Runs streaming SQL on one or many workers.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_version_flag(parser)
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, module in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(subparser)
        subparser.add_argument("--debug", action="store_true", help="show the traceback of a failure")
    return parser
