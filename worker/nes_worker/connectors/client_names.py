"""Prevents two readers of one source, as in a self-join, from sharing an MQTT session or a Kafka group."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable

_reserved_names: set[tuple[Hashable, str]] = set()
_lock = threading.Lock()


class ClientNameReservation:
    """Reserves `requested_name` in `scope`, with the suffix `.2`, `.3`, ... if this process already uses it.

    A query opens its sources in a fixed order, so each source gets the same name in the next run.
    """

    def __init__(self, scope: Hashable, requested_name: str) -> None:
        self._scope = scope
        suffixed_names = (f"{requested_name}.{suffix}" for suffix in itertools.count(2))
        names = itertools.chain([requested_name], suffixed_names)
        with _lock:
            self.name = next(name for name in names if (scope, name) not in _reserved_names)
            _reserved_names.add((scope, self.name))

    def release(self) -> None:
        with _lock:
            _reserved_names.remove((self._scope, self.name))
