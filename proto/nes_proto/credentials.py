"""The credentials of every gRPC and Flight call to a worker: token, protocol version and optional TLS."""

from __future__ import annotations

import hmac
import os
import re
import secrets
import ssl
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nes_core.errors import Code, NesError, SourceLocation
from nes_core.options import make_option_error
from nes_core.system.cli import TLS_VARIABLES

PROTOCOL_VERSION = 2
"""The wire protocol version. Increment it if the previous release would misinterpret a plan or a packet."""

_TOKEN_HEADER = "authorization"
_VERSION_HEADER = "nes-protocol"


def get_token_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "nestream" / "token"


def find_token() -> str:
    """Returns `NES_TOKEN`, or else the content of the token file, or else an empty string."""
    token, origin = os.environ.get("NES_TOKEN", "").strip(), "NES_TOKEN"
    if not token:
        origin = str(get_token_path())
        try:
            token = get_token_path().read_text(encoding="utf-8-sig", errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except OSError as error:
            raise NesError(
                Code.CannotLoadConfig, f"cannot read the token: {error.strerror}", SourceLocation(origin)
            ) from None
    if not re.fullmatch("[ -~]{1,1024}", token):
        raise NesError(
            Code.CannotLoadConfig, "a token is 1 to 1024 printable ASCII characters", SourceLocation(origin)
        )
    return token


def ensure_token() -> str:
    """Returns the cluster token, first creating the token file if `find_token` finds no token.

    Concurrent callers all receive the same token.
    """
    if token := find_token():
        return token
    path = get_token_path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The temporary file has mode 0600, and the hard link publishes it atomically.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=temporary_file, flush=True)
            # Without fsync, a power failure could leave an empty token file, which every worker rejects.
            os.fsync(temporary_file)
            path.hardlink_to(temporary_file.name)
    except OSError as error:
        message = f"cannot create the token: {error.strerror}; set NES_TOKEN instead"
        raise NesError(Code.CannotLoadConfig, message, SourceLocation(str(path))) from None
    return find_token()


@dataclass(frozen=True)
class TlsConfig:
    """The PEM-encoded CA certificates, certificate chain and private key for TLS.

    If `ca` is None, the system's certificate authorities are trusted.
    """

    ca: bytes | None
    cert: bytes | None
    key: bytes | None = field(repr=False)

    @staticmethod
    def load(ca: Path | None, cert: Path | None, key: Path | None) -> TlsConfig | None:
        """Reads and validates the PEM files `ca`, `cert` and `key`. Returns None if all three are None.

        gRPC itself would report an invalid file only as a failure to bind or to connect.
        """
        if not (ca or cert or key):
            return None
        if bool(cert) != bool(key):
            raise make_option_error("a TLS certificate and its key must be given together")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            contents = [path.read_bytes() if path else None for path in (ca, cert, key)]
            if ca:
                context.load_verify_locations(ca)
            if cert:
                context.load_cert_chain(cert, key, password="")
        except ssl.SSLError as error:
            file_names = ", ".join(str(path) for path in (ca, cert, key) if path)
            message = (
                f"the TLS files ({file_names}) are not PEM, or the key is encrypted or not the certificate's"
            )
            raise NesError(Code.CannotLoadConfig, message) from error
        except OSError as error:
            message = f"cannot read the TLS file: {error.strerror}"
            raise NesError(Code.CannotLoadConfig, message, SourceLocation(str(error.filename))) from None
        return TlsConfig(*contents)


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    """The cluster token, or None to look it up with `find_token` for each call.

    The lookup is deferred because a client may start before the worker that creates the token.
    """
    tls: TlsConfig | None = None

    @staticmethod
    def from_environment() -> Credentials:
        paths = {name: os.environ.get(variable) for name, variable in TLS_VARIABLES.items()}
        return Credentials(
            tls=TlsConfig.load(**{name: Path(path) if path else None for name, path in paths.items()})
        )

    def build_headers(self) -> tuple[tuple[str, str], ...]:
        token = find_token() if self.token is None else self.token
        return (_TOKEN_HEADER, f"Bearer {token}".strip()), (_VERSION_HEADER, str(PROTOCOL_VERSION))

    def validate_headers(self, headers: Mapping[str, object]) -> str | None:
        """Returns an error message if `headers` have a wrong token or protocol version, and else None."""
        authorization = str(headers.get(_TOKEN_HEADER, "")).encode(errors="replace")
        if not self.token or not hmac.compare_digest(authorization, f"Bearer {self.token}".encode()):
            return "the cluster token is wrong or missing; set NES_TOKEN to the worker's token"
        # Generic tools, such as grpcurl, send no version header.
        version = str(headers.get(_VERSION_HEADER, PROTOCOL_VERSION))
        if version != str(PROTOCOL_VERSION):
            return (
                f"the worker uses protocol version {PROTOCOL_VERSION}, and its caller {version:.10}; "
                "install the same release on both"
            )
        return None


def summarize_transport_error(details: str) -> str:
    """Returns the cause in the gRPC error text `details`, without debug context and cut to 300 characters."""
    return re.sub(
        r"(?s)^.*last error: (\w+: )?|\. (gRPC client debug|Detail:|Additionally,).*$", "", details
    )[:300]
