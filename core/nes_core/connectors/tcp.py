"""Options of the TCP source and sink. Both are clients."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from nes_core.connectors.common import DAY_MS, DEFAULT_FLUSH_INTERVAL_MS, FormattedSink
from nes_core.connectors.protocols import SourceOptions
from nes_core.options import option

SocketDomain = Enum("SocketDomain", ["AF_INET", "AF_INET6"])
SocketType = Enum("SocketType", ["SOCK_STREAM"])
OnClose = Enum("OnClose", ["END", "RECONNECT"])
UnfinishedRecord = Enum("UnfinishedRecord", ["FAIL", "DROP", "KEEP"])


def _parse_host(text: str) -> str:
    # The IDNA codec rejects an empty or overlong label, as the resolver would.
    if text.split() != [text] or text.count(":") == 1 or "/" in text or b"\0" in text.encode("idna"):
        raise ValueError("expected a host's name or address, without a port")
    return text


@dataclass(frozen=True, kw_only=True)
class TcpOptions:
    socket_host: str = option(parse=_parse_host)
    socket_port: int = option(minimum=1, maximum=65535)
    socket_domain: SocketDomain | None = None
    """The address family in which `socket_host` is resolved, or None to try every family."""
    connect_timeout_seconds: float = option(10.0, minimum=0.001, maximum=DAY_MS // 1000)
    reconnect_timeout_seconds: float | None = option(None, minimum=0)
    """The time after which reconnection attempts stop and the query fails, or None for no limit."""
    wait_for_server: bool = False
    """Whether a failure of the first connection is retried like an outage instead of raising an error."""


@dataclass(frozen=True, kw_only=True)
class TcpSource(TcpOptions, SourceOptions):
    runtime = "nes_worker.connectors.tcp.source:TcpReader"
    may_have_splits = False

    socket_type: SocketType = SocketType.SOCK_STREAM
    flush_interval_ms: float = option(DEFAULT_FLUSH_INTERVAL_MS, minimum=0, maximum=DAY_MS)
    on_close: OnClose = OnClose.END
    unfinished_record: UnfinishedRecord = UnfinishedRecord.FAIL
    """The policy for a last record that has no delimiter at the end of the stream."""

    # Accepted for compatibility with NebulaStream, which also ignores these three options.
    tuple_delimiter: str = "\n"
    socket_buffer_size: int = 1024
    bytes_sed_for_socket_buffer_size_transfer: int = 0


@dataclass(frozen=True, kw_only=True)
class TcpSink(TcpOptions, FormattedSink):
    runtime = "nes_worker.connectors.tcp.sink:TcpWriter"

    wait_for_server: bool = True
