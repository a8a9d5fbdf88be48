"""The `nes-worker` command, which validates its arguments before it imports the engine."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from nes_core.errors import NesError
from nes_core.options import make_option_error, parse_option_value
from nes_core.system.cli import add_tls_flags, add_version_flag, parse_assignments, prepare_process
from nes_core.system.recursion import raised_recursion_limit
from nes_core.system.secrets import configure_redacted_logging

_EPILOG = """Any other --KEY=VALUE is a setting, such as --worker.query_engine.number_of_worker_threads=2.
Clients need the worker's token: $NES_TOKEN, or else the file ~/.config/nestream/token, which is created."""


def main() -> NoReturn:
    args, settings = _create_parser().parse_known_args()
    prepare_process()
    configure_redacted_logging("%(asctime)s %(levelname)s %(message)s")
    for package in "nes_worker", "nes_proto":
        logging.getLogger(package).setLevel(args.log_level)
    exit_code = 0
    try:
        _run_worker(args, parse_assignments(settings))
    except Exception as error:
        logging.getLogger("nes_worker").debug("the worker failed", exc_info=True)
        print(NesError.from_exception(error), file=sys.stderr)
        exit_code = 1
    sys.stdout.flush()
    # A normal exit would wait for the open Flight calls, which only their clients can cancel.
    os._exit(exit_code)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nes-worker",
        description="Runs the query fragments that clients deploy.",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    add_version_flag(parser)
    parser.add_argument(
        "--grpc",
        metavar="ADDRESS",
        help="the control address; :8080 is all interfaces (default: localhost:8080)",
    )
    parser.add_argument(
        "--data_address", "--data-address", metavar="ADDRESS", help="(default: the same host, port 9090)"
    )
    parser.add_argument(
        "--metrics", metavar="ADDRESS", help="the address of the Prometheus endpoint (default: none)"
    )
    parser.add_argument(
        "--configPath", type=Path, metavar="FILE", help="a YAML file of settings and addresses"
    )
    parser.add_argument(
        "--allow-path",
        type=Path,
        action="append",
        default=[],
        metavar="DIRECTORY",
        help="a directory that queries may read and write; may be repeated "
        "(default: the working directory except hidden files, unless it is / or the home directory)",
    )
    parser.add_argument(
        "--scratch-bytes",
        default=str(8 << 30),
        metavar="N",
        help="the size limit of client files (default: 8 GiB)",
    )
    parser.add_argument(
        "--log-level", type=str.upper, choices=["DEBUG", "INFO", "WARNING", "ERROR"], default="INFO"
    )
    tls_group = add_tls_flags(parser)
    tls_group.add_argument(
        "--tls-mutual", action="store_true", help="require a certificate that --tls-ca has signed"
    )
    return parser


@raised_recursion_limit
def _run_worker(args: argparse.Namespace, settings: dict[str, str]) -> None:
    from nes_core.config.settings import Settings, merge_settings
    from nes_core.config.yaml_loader import ADDRESS_KEYS, load_settings_file
    from nes_proto.credentials import Credentials, TlsConfig, ensure_token, get_token_path
    from nes_worker.server.addresses import ListenAddress
    from nes_worker.server.paths import PathPolicy
    from nes_worker.server.scratch import ScratchSpace

    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        # Set from a new thread: the handler may interrupt the main thread while it holds the event's lock.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())

    config = merge_settings(load_settings_file(args.configPath) if args.configPath else {}, settings)
    config |= {key: text for key in ADDRESS_KEYS if (text := getattr(args, key)) is not None}
    control_address = ListenAddress.parse("--grpc", config.pop("grpc", "localhost:8080"))
    default_data_address = f"{control_address.host}:9090"
    data_address = ListenAddress.parse("--data_address", config.pop("data_address", default_data_address))
    metrics_address = None if args.metrics is None else ListenAddress.parse("--metrics", args.metrics)
    Settings.parse(config)
    if (args.tls_ca and not args.tls_cert) or (args.tls_mutual and not args.tls_ca):
        raise make_option_error("TLS needs --tls-cert and --tls-key, and --tls-mutual needs --tls-ca too")
    tls = TlsConfig.load(args.tls_ca, args.tls_cert, args.tls_key)
    credentials = Credentials(ensure_token(), tls)
    scratch_bytes = parse_option_value("--scratch-bytes", args.scratch_bytes, int, {"range": (0, 1 << 62)})
    with closing(ScratchSpace(scratch_bytes)) as scratch_space:
        secret_paths = [get_token_path(), args.configPath, args.tls_ca, args.tls_cert, args.tls_key]
        path_policy = PathPolicy(args.allow_path, [scratch_space.root, *filter(None, secret_paths)])
        from nes_worker.server.worker import Worker

        worker = Worker(
            control_address, data_address, config, credentials, args.tls_mutual, path_policy, scratch_space
        )
        if metrics_address:
            from nes_worker.server.prometheus import serve_metrics

            client_ca = args.tls_ca if args.tls_mutual else None
            serve_metrics(metrics_address, worker.query_manager, args.tls_cert, args.tls_key, client_ca)
        worker.serve_requests(stop_event)
