"""The librdkafka configuration and error classification that the Kafka source and sink share."""

from __future__ import annotations

import logging
import re
from typing import Any

from nes_core.connectors.kafka import KafkaOptions
from nes_core.connectors.protocols import Context
from nes_core.errors import Code, NesError
from nes_worker.connectors.extras import require_extra

with require_extra("confluent-kafka", "kafka"):
    import confluent_kafka as confluent_kafka
    from confluent_kafka import KafkaError, KafkaException
    from confluent_kafka.admin import AdminClient as AdminClient

POLL_TIMEOUT_SECONDS = 0.1
"""The maximum timeout of a poll. It is short, because a call into librdkafka cannot be interrupted."""

_log = logging.getLogger("nes_worker")
_library_log = logging.getLogger("nes_worker.librdkafka")
# A connection that is lost during a handshake is reported with the handshake's error code.
_CONNECTION_LOSS_PATTERN = re.compile(
    r"disconnected|transport failure|timed out|reset by peer|unexpected eof", re.I
)
# Under TLS 1.3 the client's handshake ends before the server checks its certificate. The server's alert then
# arrives as a transport error. RFC 8446 numbers the alerts about certificates 42 to 46, 48, 49 and 116.
_CERTIFICATE_ALERT_PATTERN = re.compile(r"SSL alert number (4[2-689]|116)\b")


class KafkaCluster:
    """Creates the clients of one cluster, and records their first non-retriable error."""

    def __init__(self, options: KafkaOptions, context: Context, code: Code) -> None:
        self.name = f'the Kafka topic "{options.topic}" at {options.bootstrap_servers}'
        self.is_down = False
        self.were_all_brokers_down = False
        self._error_code = code
        self._error: NesError | None = None
        self._config = _build_security_config(options, context) | {
            "bootstrap.servers": options.bootstrap_servers,
            "client.id": "nestream",
            "reconnect.backoff.ms": 50,
            "reconnect.backoff.max.ms": 1000,
            "socket.keepalive.enable": True,
            "enable.metrics.push": False,
            "error_cb": self._on_error,
            "logger": _library_log,
            "log_level": 2,
        }

    def create_client(self, client_class: Any, config: dict[str, Any]) -> Any:
        try:
            return client_class(self._config | config)
        except KafkaException as error:
            raise self.make_error(error.args[0].str()) from None

    def make_error(self, cause: str) -> NesError:
        verb = "read" if self._error_code is Code.CannotOpenSource else "write to"
        return NesError(self._error_code, f"cannot {verb} {self.name}: {cause}")

    def record_error(self, cause: str | NesError) -> None:
        self._error = self._error or (cause if isinstance(cause, NesError) else self.make_error(cause))

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _on_error(self, error: KafkaError) -> None:
        code, cause = error.code(), error.str()
        self.were_all_brokers_down |= code == KafkaError._ALL_BROKERS_DOWN
        if _CERTIFICATE_ALERT_PATTERN.search(cause):
            self.record_error(f"{cause}; check TLS_CERT_FILE and TLS_KEY_FILE")
        elif code == KafkaError._AUTHENTICATION and not _CONNECTION_LOSS_PATTERN.search(cause):
            self.record_error(f"{cause}; check USERNAME, PASSWORD and SASL_MECHANISM")
        elif error.fatal() or (code == KafkaError._SSL and not _CONNECTION_LOSS_PATTERN.search(cause)):
            self.record_error(cause)
        elif not self.is_down:
            self.is_down = True
            _log.warning("waiting for %s: %s", self.name, cause)


def _build_security_config(options: KafkaOptions, context: Context) -> dict[str, Any]:
    transport = "ssl" if options.tls else "plaintext"
    config: dict[str, Any] = {"security.protocol": f"sasl_{transport}" if options.username else transport}
    if options.username:
        config["sasl.mechanism"] = options.sasl_mechanism
        config["sasl.username"], config["sasl.password"] = options.username, options.password
    files = {"ca": options.tls_ca_file, "certificate": options.tls_cert_file, "key": options.tls_key_file}
    config |= {
        f"ssl.{file_role}.location": str(context.resolve_path(path))
        for file_role, path in files.items()
        if path
    }
    if options.tls_key_file:
        # Without a password, OpenSSL would ask for one on the worker's terminal.
        config["ssl.key.password"] = options.tls_key_password or "none"
    return config
