"""Options of the Kafka source and sink.

No option passes through to librdkafka, some of whose properties load libraries, run commands or read files.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from nes_core.connectors.brokers import BrokerSecurityOptions
from nes_core.connectors.common import DEFAULT_FLUSH_INTERVAL_MS, FormattedSink
from nes_core.connectors.protocols import SourceOptions
from nes_core.options import make_option_error, option

StartAt = Enum("StartAt", ["EARLIEST", "LATEST"])
Compression = Enum("Compression", ["NONE", "GZIP", "SNAPPY", "LZ4", "ZSTD"])

_SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def _parse_servers(text: str) -> str:
    servers = [server.strip() for server in text.split(",")]
    for server in servers:
        match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", server, re.ASCII)
        if not match or not 0 < int(match[1] or 9092) < 65536:
            raise ValueError("expected a comma-separated list of HOST[:PORT]")
    return ",".join(servers)


def _parse_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,249}", text, re.ASCII):
        raise ValueError("expected 1 to 249 letters, digits, dots, dashes and underscores")
    return text


def _parse_sasl_mechanism(text: str) -> str:
    if text.upper() not in _SASL_MECHANISMS:
        raise ValueError(f"expected one of {', '.join(_SASL_MECHANISMS)}")
    return text.upper()


@dataclass(frozen=True, kw_only=True)
class KafkaOptions(BrokerSecurityOptions):
    bootstrap_servers: str = option(parse=_parse_servers)
    topic: str = option(parse=_parse_name)
    tls: bool = False
    sasl_mechanism: str = option("PLAIN", parse=_parse_sasl_mechanism)

    def __post_init__(self) -> None:
        self.validate_security(self.tls, "set TLS to TRUE")
        if self.username and not self.password:
            raise make_option_error("USERNAME requires a PASSWORD")


@dataclass(frozen=True, kw_only=True)
class KafkaSource(KafkaOptions, SourceOptions):
    runtime = "nes_worker.connectors.kafka.source:open_kafka_source"

    start_at: StartAt = StartAt.EARLIEST
    """The start position in each partition for which the consumer group has no committed offset."""
    stop_at_end: bool = False
    group_id: str | None = option(None, parse=_parse_name)
    flush_interval_ms: float = option(DEFAULT_FLUSH_INTERVAL_MS, minimum=0, maximum=1000)

    @property
    def live(self) -> bool:
        return not self.stop_at_end


@dataclass(frozen=True, kw_only=True)
class KafkaSink(KafkaOptions, FormattedSink):
    runtime = "nes_worker.connectors.kafka.sink:KafkaWriter"

    key_column: str | None = None
    compression: Compression = Compression.LZ4
    rows_per_message: int = option(1, minimum=1)

    def __post_init__(self) -> None:
        KafkaOptions.__post_init__(self)
        FormattedSink.__post_init__(self)
        if self.key_column and self.rows_per_message > 1:
            raise make_option_error(f"KEY_COLUMN requires ROWS_PER_MESSAGE 1, got {self.rows_per_message}")
