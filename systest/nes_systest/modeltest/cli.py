"""Argument parsing for `modeltest`. Backends are imported lazily, so that `--help` starts quickly."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from nes_core.system.cli import add_version_flag, parse_json_object
from nes_systest.cli_support import make_range_parser, run_with_error_handling

_EPILOG = "The exit status is 0 if all tests pass, 2 after a usage error, and otherwise 1."


def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_intermixed_args(argv)

    def dispatch_command() -> int:
        from nes_systest.modeltest.command import run_command

        return run_command(args)

    return run_with_error_handling(dispatch_command, error_status=1)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="modeltest",
        usage="%(prog)s [PATH ...] [options]",
        description="Runs the unit tests of a project's SQL models, on Nestream or on ClickHouse.",
        epilog=_EPILOG,
    )
    add_version_flag(parser)
    _add_selection_flags(parser.add_argument_group("selecting tests").add_argument)
    _add_project_flags(parser.add_argument_group("project and reports").add_argument)
    add_argument = parser.add_argument_group("a Nestream project (default: one embedded worker)").add_argument
    add_argument(
        "-c",
        "--clusterConfig",
        dest="topology",
        metavar="FILE",
        help="a topology file, or the name of a shipped one",
    )
    add_argument(
        "-r", "--remote", action="store_true", help="use running workers at the topology's addresses"
    )
    add_argument = parser.add_argument_group(
        "a StreamBuild project (default: embedded ClickHouse)"
    ).add_argument
    add_argument("--host", help="the server's host; this, --port, --username or --password selects a server")
    add_argument("--port", type=make_range_parser(1, 65535), help="the server's HTTP port")
    add_argument("--username")
    add_argument("--password", help="default: $STREAMBUILD_CLICKHOUSE_PASSWORD")
    add_argument("--database", help="the server's current database, and ctx.database in macros")
    return parser


def _add_selection_flags(add_argument: Callable[..., object]) -> None:
    add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="test files or directories, relative to the project",
    )
    add_argument(
        "-s",
        "--select",
        action="extend",
        nargs="+",
        default=[],
        metavar="SEL",
        help="the tests of MODEL or pipeline:NAME; a leading + adds upstream models, a trailing + downstream",
    )
    add_argument(
        "-k",
        dest="names",
        action="append",
        default=[],
        metavar="TEXT",
        help="run only tests whose name contains TEXT",
    )


def _add_project_flags(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--project-dir",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="a directory in the project (default: .)",
    )
    add_argument("--target", metavar="NAME", help="one of the project's targets")
    add_argument(
        "--vars",
        dest="variables",
        type=parse_json_object,
        metavar="JSON",
        help="variables that override the project's",
    )
    add_argument(
        "--tolerance",
        type=make_range_parser(0.0, 1.0),
        default=0.0,
        metavar="FRACTION",
        help="the relative difference within which floats are equal, such as 1e-9 (default: 0)",
    )
    add_argument("-v", "--verbose", action="store_true", help="show all differing rows, and errors in full")
    add_argument("--junit", type=Path, metavar="FILE", help="write a JUnit XML report")
    add_argument(
        "--target-dir",
        type=Path,
        default="target",
        metavar="DIR",
        help="the output directory for generated SQL (default: target, in the project)",
    )
