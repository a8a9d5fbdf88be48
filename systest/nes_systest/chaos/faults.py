"""Defines the faults of a chaos round, and injects them into a cluster."""

from __future__ import annotations

import time
from dataclasses import dataclass
from enum import Enum
from typing import assert_never

from nes_core.errors import Code
from nes_systest.distributed import ProcessCluster

SHORT_TIMEOUT_SECONDS = 1.0
_OUTAGE_SECONDS = 1.4 * SHORT_TIMEOUT_SECONDS
_DELAY_SECONDS = 0.05


class FaultKind(Enum):
    CUT = "cut the link into"
    CUT_CONTROL = "cut the calls to"
    STALL = "stall the link into"
    DELAY = "delay the link into"
    PAUSE = "pause"
    PARTITION = "partition"
    OUTAGE = "partition, past the network timeout,"
    RESTART = "kill and restart"
    LOSS = "kill"
    KILL_CLIENT = "kill and restart nes run"


DATA_LINK_FAULTS = (FaultKind.CUT, FaultKind.STALL, FaultKind.DELAY)
TRANSIENT_FAULTS = (*DATA_LINK_FAULTS, FaultKind.CUT_CONTROL, FaultKind.PAUSE, FaultKind.PARTITION)
"""The faults that a query tolerates even without checkpoints."""


class PoisonPill(Enum):
    """The kinds of poison pill. Each value is the query's expected error code, or None for no error."""

    SKIPPED_RECORD = None
    MALFORMED_RECORD = Code.CannotFormatMalformedStringValue
    FAILING_OPERATOR = Code.ArithmeticalError


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    worker: str
    progress: float
    """The fraction of the result that the sink has written when the fault is injected."""
    duration_seconds: float
    """The duration of a DELAY, PAUSE or PARTITION fault, or the downtime of a RESTART fault."""

    def __str__(self) -> str:
        target = "" if self.kind is FaultKind.KILL_CLIENT else f" {self.worker}"
        return f"{self.kind.value}{target} at {self.progress:.0%}"

    def inject_into(self, cluster: ProcessCluster) -> None:
        """Injects this fault into `cluster`, and blocks for its duration.

        STALL, DELAY and LOSS remain in effect after the call. KILL_CLIENT is a no-op here.
        """
        name = self.worker
        match self.kind:
            case FaultKind.CUT:
                cluster.link(name).cut()
            case FaultKind.CUT_CONTROL:
                cluster.link(name, "control").cut()
            case FaultKind.STALL:
                cluster.link(name).stall()
            case FaultKind.DELAY:
                cluster.link(name).delay(_DELAY_SECONDS)
                time.sleep(self.duration_seconds)
            case FaultKind.PAUSE:
                cluster.pause(name)
                time.sleep(self.duration_seconds)
                cluster.resume(name)
            case FaultKind.PARTITION | FaultKind.OUTAGE:
                cluster.partition(name)
                time.sleep(_OUTAGE_SECONDS if self.kind is FaultKind.OUTAGE else self.duration_seconds)
                cluster.heal(name)
            case FaultKind.RESTART:
                cluster.kill(name)
                time.sleep(self.duration_seconds)
                cluster.restart(name)
            case FaultKind.LOSS:
                cluster.kill(name)
            case FaultKind.KILL_CLIENT:
                pass  # The runner restarts the client.
            case _:
                assert_never(self.kind)
