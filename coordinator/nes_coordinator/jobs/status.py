"""The status of a job, as the Python API returns it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nes_core.control import State
from nes_core.errors import NesError
from nes_core.metrics import OperatorMetrics


@dataclass(frozen=True)
class QueryStatus:
    state: State
    error: NesError | None
    metrics: Mapping[str, tuple[OperatorMetrics, ...]]
    """The operator metrics of the latest attempt by host, as last reported if a host is unresponsive."""
    unresponsive_hosts: tuple[str, ...] = ()
    """The hosts that did not respond to this status request."""
    checkpoint: int = 0
    """The id of the last completed checkpoint, or 0 if there is none."""
    recoveries: int = 0
    """The number of attempts that ended in a recoverable worker or connection failure."""
