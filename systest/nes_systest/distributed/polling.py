"""Polls a condition with a timeout, to wait for an event in another process."""

from __future__ import annotations

import time
from collections.abc import Callable

DEFAULT_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.01


def wait_until(
    condition: Callable[[], object],
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    description: str = "the condition",
) -> None:
    """Polls `condition` until it is true.

    After `timeout_seconds`, raises a `TimeoutError` whose message includes `description`.
    """
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_seconds:g} s waiting for {description}")
        time.sleep(_POLL_SECONDS)
