"""The addresses on which a worker listens."""

from __future__ import annotations

import errno
import socket
from dataclasses import dataclass

from nes_core.errors import NesError, format_value_for_error
from nes_core.options import make_option_error
from nes_core.topology import is_address

_ALL_INTERFACES = "[::]"


@dataclass(frozen=True)
class ListenAddress:
    flag: str
    """The command-line flag that sets this address, for error messages."""
    host: str
    port: int

    @staticmethod
    def parse(flag: str, text: str) -> ListenAddress:
        host, _, port = text.rpartition(":")
        if ":" not in text or not is_address(f"{host or _ALL_INTERFACES}:{port}"):
            raise make_option_error(
                f"{flag} cannot be {format_value_for_error(text)}: "
                "expected HOST:PORT, or :PORT for all interfaces"
            )
        return ListenAddress(flag, host or _ALL_INTERFACES, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def socket_host(self) -> str | None:
        """`host` without IPv6 brackets, for `socket.getaddrinfo`, or None for all interfaces."""
        return None if self.host == _ALL_INTERFACES else self.host.strip("[]")

    def check_bindable(self) -> None:
        """Raises `InvalidConfigParameter` if `port` is in use on any IP address of `host`.

        Also raises if no address of `host` can be bound. gRPC does not replace this check: it succeeds if it
        binds any one address, and otherwise reports no cause.
        """
        host = self.socket_host
        try:
            candidates = socket.getaddrinfo(host, self.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        except (OSError, UnicodeError):
            raise self.make_listen_error("the name does not resolve") from None
        error_messages = []
        for family, socket_type, _, _, socket_address in candidates:
            try:
                with socket.socket(family, socket_type) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(socket_address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise self.make_listen_error("the port is in use") from None
                error_messages.append(str(error.strerror))
        if len(error_messages) == len(candidates):
            raise self.make_listen_error(error_messages[0])

    def make_listen_error(self, reason: str) -> NesError:
        return make_option_error(f"cannot listen on {self} ({self.flag}): {reason}")
