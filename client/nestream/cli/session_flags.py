"""The flags that configure a session, for the subcommands that execute statements."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nes_core.system.cli import add_tls_flags, parse_assignments

if TYPE_CHECKING:
    from nestream.session import Session


def add_session_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--topology", metavar="T", help="a topology file, or the name of a shipped one (default: one worker)")
    add("--remote", action="store_true", help="use running workers; paths in queries are then theirs")
    add("--profile", metavar="P", help="a file of settings, or the name of a shipped one: nebulastream")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting; may be repeated")
    add_tls_flags(parser)


def add_format_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("table", "csv", "json"),
        help="of rows; json also applies to SHOW and EXPLAIN (default: table on a terminal, else csv)",
    )


def open_session(
    args: argparse.Namespace, defaults: Mapping[str, str] | None = None, **options: Any
) -> Session:
    """Creates a `Session` from the flags `args`, with `options` as additional keyword arguments.

    `defaults` are settings that `--profile` and `--set` override.
    """
    from nes_compose.records import ClusterRecord
    from nes_coordinator.session import DEFAULT_TOPOLOGY
    from nes_core.config.profiles import load_profile
    from nes_core.config.settings import merge_settings
    from nes_core.topology import load_topology
    from nes_proto.credentials import Credentials, TlsConfig
    from nestream.session import Session

    return Session(
        load_topology(args.topology) if args.topology else None,
        remote=args.remote,
        overrides=merge_settings(
            defaults or {}, load_profile(args.profile) if args.profile else {}, parse_assignments(args.set)
        ),
        credentials=Credentials(tls=TlsConfig.load(args.tls_ca, args.tls_cert, args.tls_key))
        if args.remote
        else None,
        addresses=ClusterRecord.load_for_topology(args.topology or DEFAULT_TOPOLOGY).addresses
        if args.remote
        else None,
        **options,
    )
