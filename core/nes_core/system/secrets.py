"""Redacts secrets from errors, logs and listings.

A connector marks an option with `option(secret=True)`. As a fallback, options whose key matches `_SECRET_KEY`
and the credentials in a URI are also secret.
"""

from __future__ import annotations

import json
import logging
import re
import threading
from collections.abc import Collection, Iterable, Mapping
from urllib.parse import quote, quote_plus, unquote
from weakref import WeakSet

from nes_core.errors import NesError
from nes_core.system.terminal import escape_control_characters

MASK = "***"

_SECRET_KEY = re.compile("PASSWORD|PASSWD|PASSPHRASE|SECRET|TOKEN|CREDENTIAL|JAAS|API_?KEY|PRIVATE_?KEY")
_URI_CREDENTIALS = re.compile(r"(?<=://).*(?=@)", re.DOTALL)

_active_redactors: WeakSet[SecretRedactor] = WeakSet()
_active_redactors_lock = threading.Lock()


def mask_options(options: Mapping[str, str], secret_keys: Collection[str]) -> dict[str, str]:
    """Returns a copy of `options` with secret values and URI credentials replaced by `MASK`.

    A value is secret if its key is in `secret_keys` or matches `_SECRET_KEY`.
    """
    return {
        key: MASK if _is_secret(key, secret_keys) else _URI_CREDENTIALS.sub(MASK, value)
        for key, value in options.items()
    }


def find_secret_values(options: Mapping[str, str], secret_keys: Collection[str]) -> list[str]:
    """Returns the values and URI credentials in `options` that `mask_options` masks, given `secret_keys`."""
    values = []
    for key, value in options.items():
        if _is_secret(key, secret_keys):
            values.append(value)
        if credentials := _URI_CREDENTIALS.search(value):
            password = credentials[0].partition(":")[2]
            values += credentials[0], password, unquote(password)
    return values


def _is_secret(key: str, secret_keys: Collection[str]) -> bool:
    return key in secret_keys or bool(_SECRET_KEY.search(key))


class SecretRedactor:
    """Replaces the secret `values` by `MASK` in text and in errors.

    `RedactingFormatter` also masks `values` in the log, until this instance is garbage-collected.
    """

    def __init__(self, values: Iterable[str]) -> None:
        representations = {
            representation
            for value in values
            if value.strip()
            for representation in _list_representations(value)
        }
        # Longest first, or a secret that contains another secret would be only partly masked.
        self._representations = sorted(representations, key=len, reverse=True)
        if representations:
            with _active_redactors_lock:
                _active_redactors.add(self)

    def redact_text(self, text: str) -> str:
        return _redact_text(text, self._representations)

    def redact_error(self, error: BaseException) -> NesError:
        """Returns a copy of `error` with a redacted message and no traceback."""
        nes_error = NesError.from_exception(error)
        return NesError(
            nes_error.code, self.redact_text(nes_error.message), nes_error.position, nes_error.worker
        )


def _redact_text(text: str, representations: Iterable[str]) -> str:
    for representation in representations:
        text = text.replace(representation, MASK)
    return text


def _list_representations(value: str) -> set[str]:
    """Returns `value` and the escaped and URL-quoted forms in which a library may print it."""
    data = value.encode(errors="backslashreplace")
    escaped = repr(value)[1:-1], repr(data)[2:-1], json.dumps(value)[1:-1]
    return {value, value.strip(), *escaped, quote(data), quote(data, safe=""), quote_plus(data)}


class RedactingFormatter(logging.Formatter):
    """A log formatter that masks the secrets of every existing `SecretRedactor`.

    It also indents continuation lines and escapes control characters, to prevent log injection.
    """

    def format(self, record: logging.LogRecord) -> str:
        with _active_redactors_lock:
            representations = {
                representation
                for redactor in _active_redactors
                for representation in redactor._representations
            }
        text = _redact_text(super().format(record), sorted(representations, key=len, reverse=True))
        return escape_control_characters("\n    ".join(text.splitlines()))


def configure_redacted_logging(format: str) -> None:
    """Sends the log to standard error through a `RedactingFormatter` with `format`."""
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter(format))
    logging.basicConfig(handlers=[handler])
