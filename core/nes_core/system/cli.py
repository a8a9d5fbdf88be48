"""Process setup and command-line flags that all commands share."""

from __future__ import annotations

import argparse
import atexit
import gc
import json
import os
import resource
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nes_core.options import make_option_error
from nes_core.system.version import get_version

TLS_VARIABLES = {"ca": "NES_TLS_CA", "cert": "NES_TLS_CERT", "key": "NES_TLS_KEY"}
_TLS_HELP = {
    "ca": "trust the certificates that this authority has signed",
    "cert": "this side's certificate chain",
    "key": "the private key of --tls-cert",
}


def prepare_process() -> None:
    """Configures the interpreter and the libraries for a command. Call it before importing the engine."""
    # gRPC would also log the failures that the engine reports as a NesError.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # The engine uses no BLAS routine, and the OpenBLAS threads would spin on every core after import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports create many long-lived objects, which frequent collections and the one at exit scan needlessly.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    # Each query holds file descriptors, and the usual soft limit of 1,024 is too low for a worker.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(parser.prog, get_version())
        parser.exit()


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")


def add_tls_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("TLS, for both planes (PEM files)")
    for name, variable in TLS_VARIABLES.items():
        group.add_argument(
            f"--tls-{name}",
            type=Path,
            metavar="FILE",
            default=os.environ.get(variable) or None,
            help=f"{_TLS_HELP[name]} (default: ${variable})",
        )
    return group


def parse_json_object(text: str) -> dict[str, Any]:
    """Parses `text` as a JSON object. It is the argparse type of flags such as --vars."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('expected a JSON object, such as {"limit": 10}')
    return value


def parse_assignments(assignments: Iterable[str], prefix: str = "") -> dict[str, str]:
    """Returns `assignments` of the form `key=value` or `--key=value` as a dict, with `prefix` on each key."""
    settings = {}
    for text in assignments:
        key, separator, value = text.removeprefix("--").partition("=")
        if not separator:
            raise make_option_error(f'"{text}" is neither a known flag nor a setting of the form KEY=VALUE')
        settings[prefix + key.strip()] = value
    return settings
