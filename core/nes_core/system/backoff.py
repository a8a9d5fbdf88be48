"""The delays between retries of a failed operation."""

from __future__ import annotations

RETRY_INTERVAL_SECONDS = 0.1
"""The constant delay between retries of a cheap request, such as a control call to a worker."""


class Backoff:
    """Exponential backoff: the delay grows from `initial_seconds` by `factor` up to `max_seconds`."""

    def __init__(self, initial_seconds: float, max_seconds: float, factor: float = 2) -> None:
        self._initial_seconds = initial_seconds
        self._max_seconds = max_seconds
        self._factor = factor
        self._delay_seconds = initial_seconds

    @property
    def is_first_retry(self) -> bool:
        return self._delay_seconds == self._initial_seconds

    def take_delay(self) -> float:
        """Returns the seconds to wait before this retry, and increases the delay of the next one."""
        delay_seconds = self._delay_seconds
        self._delay_seconds = min(self._factor * delay_seconds, self._max_seconds)
        return delay_seconds

    def reset(self) -> None:
        self._delay_seconds = self._initial_seconds
