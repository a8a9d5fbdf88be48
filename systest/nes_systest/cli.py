"""Argument parsing for `systest`. The engine is imported lazily, so that `--help` starts quickly."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nes_core.errors import Code
from nes_core.system.cli import add_version_flag
from nes_systest.cli_support import make_range_parser, run_with_error_handling
from nes_systest.defaults import DEFAULT_TIMEOUT, DEFAULT_TOPOLOGY

_DEFAULT_ROUND_COUNT = 10
_EPILOG = """Arguments after "--" are settings, such as --worker.query_engine.number_of_worker_threads=1.
The exit status is 0 if all cases pass, 1 if one fails, and 2 after a usage or load error."""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse_arguments(list(sys.argv[1:] if argv is None else argv))

    def dispatch_command() -> int:
        _configure_logging(args.log_path, args.debug)
        if args.chaos:
            from nes_systest.chaos.command import run_chaos

            return run_chaos(args.seed, args.rounds or _DEFAULT_ROUND_COUNT)
        from nes_systest.driver.command import run_command

        return run_command(args)

    return run_with_error_handling(dispatch_command, error_status=2)


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="systest",
        usage="%(prog)s [-t LOCATION] [options] [-- --SETTING=VALUE ...]",
        description="Runs the queries of .test files and checks their results.",
        epilog=_EPILOG,
    )
    add_version_flag(parser)
    _add_selection_flags(parser.add_argument_group("selecting tests").add_argument)
    _add_cluster_flags(parser.add_argument_group("cluster and settings").add_argument)
    _add_execution_flags(parser.add_argument_group("running").add_argument)
    _add_report_flags(parser.add_argument_group("reports").add_argument)
    _add_chaos_flags(parser.add_argument_group("chaos tests").add_argument)
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:separator_index])
    if args.chaos:
        _reject_non_chaos_options(parser, args, argv[separator_index + 1 :])
    elif args.rounds:
        parser.error("--rounds requires --chaos")
    args.argv, args.settings = argv, argv[separator_index + 1 :]
    args.remote |= args.docker
    if args.benchmark and (args.concurrency or 1) > 1:
        parser.error(f"-b runs one query at a time, so it cannot be combined with -n {args.concurrency}")
    if args.endless and (args.update or args.benchmark):
        parser.error("--endless cannot be combined with --update or -b")
    args.concurrency = args.concurrency or (1 if args.benchmark else 6)
    return args


def _reject_non_chaos_options(
    parser: argparse.ArgumentParser, args: argparse.Namespace, settings: list[str]
) -> None:
    changed_options = {
        name for name, default in vars(parser.parse_args([])).items() if getattr(args, name) != default
    }
    if settings or changed_options - {"chaos", "seed", "rounds"}:
        parser.error(
            "--chaos generates its own queries, cluster and settings, and takes only --seed and --rounds"
        )


def _add_selection_flags(add_argument: Callable[..., object]) -> None:
    list_options = {"action": "extend", "nargs": "+", "default": []}
    add_argument(
        "-t",
        "--testLocation",
        dest="locations",
        metavar="LOCATION",
        help="a directory, or FILE[:1,3-5] (default: tests/systests, else the working directory)",
        **list_options,
    )
    add_argument("-g", "--groups", metavar="GROUP", help="run only files in these groups", **list_options)
    add_argument(
        "-e", "--exclude-groups", metavar="GROUP", help="exclude files in these groups", **list_options
    )
    add_argument(
        "--disableConfigFile",
        type=_parse_file_path,
        metavar="FILE",
        help="YAML file of groups and files to exclude",
    )
    add_argument(
        "--ignoreDisableConfigFile", action="store_true", help="ignore all disable files, even the default"
    )
    add_argument(
        "-l", "--list", action="store_true", help="list the selected files and their groups, and run nothing"
    )
    add_argument(
        "--data",
        type=_parse_directory_path,
        metavar="DIR",
        help="the data directory (default: the nearest testdata directory)",
    )


def _add_cluster_flags(add_argument: Callable[..., object]) -> None:
    add_argument(
        "-c",
        "--clusterConfig",
        dest="topology",
        default=DEFAULT_TOPOLOGY,
        metavar="FILE",
        help="a topology file, or the name of a shipped one (default: %(default)s)",
    )
    add_argument(
        "-r", "--remote", action="store_true", help="use running workers at the topology's addresses"
    )
    add_argument(
        "--docker", action="store_true", help="with --remote: start the workers as containers, for this run"
    )
    add_argument(
        "--serveHost",
        dest="serve_host",
        metavar="HOST",
        help="this machine's address, on which attached data is served to TCP sources (default: loopback)",
    )
    add_argument(
        "--profile", metavar="NAME", help="a file of settings, or the name of a shipped one: nebulastream"
    )
    add_argument(
        "-w",
        "--workerConfig",
        dest="worker_config",
        type=_parse_file_path,
        metavar="FILE",
        help="YAML file of worker settings",
    )
    add_argument("--optimizer", action="append", default=[], metavar="KEY=VALUE", help="an optimizer setting")
    add_argument(
        "-q",
        "--queryCompilerConfig",
        type=_parse_file_path,
        metavar="FILE",
        help="accepted for compatibility, and ignored",
    )


def _add_execution_flags(add_argument: Callable[..., object]) -> None:
    add_argument(
        "-n",
        "--numberConcurrentQueries",
        dest="concurrency",
        type=make_range_parser(1, 1024),
        metavar="N",
        help="the number of concurrent queries (default: 6)",
    )
    add_argument("--sequential", dest="concurrency", action="store_const", const=1, help="the same as -n 1")
    add_argument(
        "--timeout",
        type=make_range_parser(0.0, 1e6),
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="fail a case that takes longer; 0 for no limit (default: %(default)g)",
    )
    add_argument("--shuffle", action="store_true", help="run in random order, and print the seed")
    add_argument(
        "--seed", type=int, metavar="N", help="shuffle with this seed; with --chaos, that of the first round"
    )
    add_argument("--endless", action="store_true", help="repeat, reshuffled, until a round has a failure")
    add_argument(
        "-b", "--benchmark", action="store_true", help="time each query, and write BenchmarkResults.json"
    )
    add_argument("--update", action="store_true", help="rewrite the expectations of failing cases")


def _add_chaos_flags(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--chaos", action="store_true", help="run random queries on random clusters with injected faults"
    )
    add_argument(
        "--rounds",
        type=make_range_parser(1, 10**9),
        metavar="N",
        help=f"the number of rounds (default: {_DEFAULT_ROUND_COUNT})",
    )


def _add_report_flags(add_argument: Callable[..., object]) -> None:
    add_argument("--junit", type=Path, metavar="FILE", help="write a JUnit XML report")
    add_argument("--show-query-performance", action="store_true", help="print the time of each case")
    add_argument(
        "--workingDir",
        type=Path,
        metavar="DIR",
        help="keep inline data, results and the benchmark report here",
    )
    add_argument("--log-path", type=Path, metavar="FILE", help="append a log to this file")
    add_argument(
        "-d", "--debug", action="store_true", help="log in detail, to the log file or else standard error"
    )


def _parse_file_path(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"error {Code.CannotLoadConfig.value}: there is no file {text!r}")
    return Path(text)


def _parse_directory_path(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(
            f"error {Code.CannotLoadConfig.value}: there is no directory {text!r}"
        )
    return Path(text)


def _configure_logging(path: Path | None, debug: bool) -> None:
    if not path and not debug:
        return
    handler = logging.FileHandler(path, encoding="utf-8") if path else logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    # The root logger stays unchanged, because at DEBUG level Numba logs every instruction that it compiles.
    for package in ("nes_systest", "nestream", "nes_coordinator", "nes_proto", "nes_worker"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(logging.DEBUG if debug else logging.INFO)
