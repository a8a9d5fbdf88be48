"""Converts the data of an ATTACH directive into the options of its source."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nes_core.errors import Code, NesError
from nes_core.options import make_option_error
from nes_core.plan import ConnectorConfig
from nes_systest.driver.records import Attachment, Script
from nes_systest.driver.tcp_server import TcpDataServer


class AttachmentProvider:
    """Writes inline data to `data_directory`, and serves TCP data on `host` until `exit_stack` closes."""

    def __init__(self, data_directory: Path, host: str, exit_stack: ExitStack) -> None:
        self._data_directory = data_directory
        self._host = host
        self._exit_stack = exit_stack

    def attach_data(self, config: ConnectorConfig, attachment: Attachment, script: Script) -> ConnectorConfig:
        """Returns `config` with the options that make a File or TCP source read `attachment`.

        A file for inline data is named after `script`.
        """
        try:
            if config.connector == "FILE":
                _reject_options(config, "SOURCE.FILE_PATH")
                options = {"SOURCE.FILE_PATH": str(self._get_data_file(attachment, script))}
            elif config.connector == "TCP":
                _reject_options(config, "SOURCE.SOCKET_HOST", "SOURCE.SOCKET_PORT")
                options = self._start_tcp_server(attachment)
            else:
                raise make_option_error(f"ATTACH requires a File or TCP source, got {config.connector}")
        except OSError as error:
            message = f"cannot attach {error.filename}: {error.strerror}"
            raise NesError(Code.TestException, message, attachment.location) from None
        except NesError as error:
            raise error.with_position(attachment.location) from None
        return replace(config, options={**options, **config.options})

    def _get_data_file(self, attachment: Attachment, script: Script) -> Path:
        if isinstance(attachment.data, Path):
            return attachment.data
        # Decode errors report this path, so it includes the line number of the ATTACH directive.
        path = self._data_directory / f"{script.name}_line{attachment.location.line}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_read_content(attachment))
        return path

    def _start_tcp_server(self, attachment: Attachment) -> dict[str, str]:
        server = TcpDataServer(self._host, _read_content(attachment))
        self._exit_stack.callback(server.close)
        return {
            "SOURCE.SOCKET_HOST": self._host,
            "SOURCE.SOCKET_PORT": str(server.port),
            "SOURCE.FLUSH_INTERVAL_MS": "100",
            # The last record of attached data is complete even without a final line break.
            "SOURCE.UNFINISHED_RECORD": "KEEP",
        }


def _read_content(attachment: Attachment) -> bytes:
    if isinstance(attachment.data, Path):
        return attachment.data.read_bytes()
    return "".join(f"{line}\n" for line in attachment.data).encode()


def _reject_options(config: ConnectorConfig, *keys: str) -> None:
    for key in keys:
        if key in config.options:
            raise make_option_error(f"a source with ATTACH cannot also set {key}")
