"""Options of the MQTT source and sink."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from nes_core.connectors.brokers import BrokerSecurityOptions
from nes_core.connectors.common import DAY_MS, DEFAULT_FLUSH_INTERVAL_MS, FormattedSink
from nes_core.connectors.protocols import SourceOptions
from nes_core.options import make_option_error, option

_USES_TLS_BY_SCHEME = {"mqtt": False, "tcp": False, "mqtts": True, "ssl": True, "tls": True}
_MAX_NAME_BYTES = 65_000
"""The maximum size of a topic or client id: MQTT's 65,535 bytes, minus a margin for an id's suffix."""


class BrokerAddress(NamedTuple):
    host: str
    port: int
    tls: bool

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _parse_server_uri(text: str) -> BrokerAddress:
    if "@" in text:
        # The error for a ValueError would quote `text`, and with it the password.
        raise make_option_error("SERVER_URI cannot contain credentials; set USERNAME and PASSWORD")
    uri = urlsplit(text.strip() if "://" in text else f"mqtt://{text.strip()}")
    if (
        uri.scheme not in _USES_TLS_BY_SCHEME
        or not uri.hostname
        or uri.port == 0
        or uri.path.strip("/")
        or uri.query
    ):
        raise ValueError("expected mqtt://HOST[:PORT], or mqtts://HOST[:PORT] for TLS")
    tls = _USES_TLS_BY_SCHEME[uri.scheme]
    return BrokerAddress(uri.hostname.encode("idna").decode(), uri.port or (8883 if tls else 1883), tls)


def _parse_name(text: str) -> str:
    # Brokers disconnect on a control character, which is indistinguishable from a network failure.
    if not 0 < len(text.encode()) <= _MAX_NAME_BYTES or re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError(f"expected 1 to {_MAX_NAME_BYTES:,} bytes, without control characters")
    return text


def _parse_topic(text: str) -> str:
    if "+" in text or "#" in text:
        raise ValueError("a sink's topic cannot contain the wildcards + and #")
    return _parse_name(text)


def _parse_topic_filter(text: str) -> str:
    if not re.fullmatch(r"((\+|[^+#/]*)/)*(\+|#|[^+#/]*)", _parse_name(text)):
        raise ValueError("+ must be a whole level, and # the whole last level")
    if text.startswith("$share/"):
        raise ValueError("a shared subscription would give the query only some of the messages")
    return text


def _parse_version(text: str) -> str:
    if text not in ("5", "3.1.1"):
        raise ValueError("expected 5 or 3.1.1")
    return text


@dataclass(frozen=True, kw_only=True)
class MqttOptions(BrokerSecurityOptions):
    server_uri: BrokerAddress = option(parse=_parse_server_uri)
    qos: int = option(1, minimum=0, maximum=1)
    client_id: str | None = option(None, parse=_parse_name)
    """The MQTT client identifier, or None to generate one."""
    mqtt_version: str = option("5", parse=_parse_version)
    keep_alive_seconds: int = option(30, minimum=1, maximum=65535)

    def __post_init__(self) -> None:
        self.validate_security(self.server_uri.tls, "begin SERVER_URI with mqtts://")


@dataclass(frozen=True, kw_only=True)
class MqttSource(MqttOptions, SourceOptions):
    runtime = "nes_worker.connectors.mqtt.source:open_mqtt_source"
    may_have_splits = False

    topic: str = option(parse=_parse_topic_filter)
    session_expiry_seconds: int = option(DAY_MS // 1000, minimum=1, maximum=2**32 - 1)
    flush_interval_ms: float = option(DEFAULT_FLUSH_INTERVAL_MS, minimum=0, maximum=DAY_MS)
    implicit_message_delimiter: bytes | None = option(
        None, parse=lambda text: text.replace("\\n", "\n").encode()
    )
    """The bytes to append to each message, or None for the record delimiter of the input format."""


@dataclass(frozen=True, kw_only=True)
class MqttSink(MqttOptions, FormattedSink):
    runtime = "nes_worker.connectors.mqtt.sink:MqttWriter"

    topic: str = option(parse=_parse_topic)
    retain: bool = False
    rows_per_message: int = option(1, minimum=1)

    def __post_init__(self) -> None:
        MqttOptions.__post_init__(self)
        FormattedSink.__post_init__(self)
