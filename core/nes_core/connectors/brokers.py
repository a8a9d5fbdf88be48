"""Options that the MQTT and Kafka connectors share."""

from __future__ import annotations

from dataclasses import dataclass

from nes_core.connectors.common import parse_path
from nes_core.options import make_option_error, option


@dataclass(frozen=True, kw_only=True)
class BrokerSecurityOptions:
    """The authentication and TLS options of a broker client."""

    username: str | None = None
    password: str | None = option(None, secret=True)
    tls_ca_file: str | None = option(None, parse=parse_path)
    """The path of the trusted CA certificates, or None for the system's CA certificates."""
    tls_cert_file: str | None = option(None, parse=parse_path)
    tls_key_file: str | None = option(None, parse=parse_path)
    tls_key_password: str | None = option(None, secret=True)

    def validate_security(self, uses_tls: bool, tls_hint: str) -> None:
        """Raises error 1000 if the options are inconsistent with one another or with `uses_tls`.

        `tls_hint` is the part of the error message that explains how to enable TLS.
        """
        if self.password is not None and not self.username:
            raise make_option_error("PASSWORD requires a USERNAME")
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise make_option_error("TLS_CERT_FILE and TLS_KEY_FILE must be set together")
        if (self.tls_ca_file or self.tls_cert_file) and not uses_tls:
            raise make_option_error(f"TLS_CA_FILE or TLS_CERT_FILE is set, but TLS is disabled; {tls_hint}")
