"""Defines the test harnesses that provide a connector's options, guarantees and external service."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from nes_systest.fault_proxy import FaultProxy


class Rig(ABC):
    """The harness of a connector for one check or scenario.

    The test that creates a `Rig` must start and stop the external service.
    """

    connector: str
    """The connector's name in SQL."""
    invalid_options: Sequence[Mapping[str, object]] = ()
    """Overrides of `options`, each of which must be rejected. A value of None omits the option."""
    live = True
    """Whether records are transferred while the connector is open.

    If false, a source's records are sent before it opens, and a sink's are collected after it closes.
    """
    may_lose = False
    """Whether a connection failure may lose records. Without a fault, no record may be lost."""
    may_repeat = False
    """Whether a connection failure may duplicate records. Without a fault, duplicates are errors."""
    resumes = True
    """Whether the connector restores from checkpoints without loss. If false, it must reject checkpoints."""
    proxy: FaultProxy | None = None
    """The proxy between the connector and its service, or None if they do not communicate over TCP."""
    patience_seconds = 30.0
    """The timeout without progress, after which a call is reported as hung and a missing record as lost."""

    @abstractmethod
    def options(self) -> Mapping[str, object]:
        """Returns valid options for the connector, without the prefix `SOURCE.` or `SINK.`."""


class SourceRig(Rig):
    ends = True
    """Whether the source can reach end of input, which `end` triggers."""

    @abstractmethod
    def send(self, numbers: range) -> None:
        """Sends `lines(numbers)` or `batch(numbers)` to the source. Implementations may block."""

    def ready(self) -> None:
        """Waits until the source, which has just been opened, can receive records."""

    def end(self) -> None:
        """Signals end of input to the source. Called only if `ends` is true."""


class SinkRig(Rig):
    discards = False
    """Whether the sink discards all records by design."""

    @abstractmethod
    def received(self) -> Iterable[bytes | pa.RecordBatch]:
        """Returns the record batches or complete CSV lines received since the last call, without blocking."""

    def block(self) -> bool:
        """Makes the service stop accepting data. Returns False if this rig does not support that."""
        if self.proxy:
            self.proxy.partition()
        return self.proxy is not None
