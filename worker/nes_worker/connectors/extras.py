"""Reports a missing optional client library with the command that installs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nes_core.options import make_option_error


@contextmanager
def require_extra(package: str, extra: str) -> Iterator[None]:
    """Converts a failed import of `package` into error 1000, which names the pip `extra` to install."""
    try:
        yield
    except ModuleNotFoundError:
        raise make_option_error(
            f"{package} is not installed on the worker; run: pip install 'nestream[{extra}]'"
        ) from None
