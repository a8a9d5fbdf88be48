"""Options of the sinks for tests and debugging: Checksum, Print and Void."""

from __future__ import annotations

from dataclasses import dataclass

from nes_core.connectors.common import DAY_MS, FormattedSink
from nes_core.connectors.file import FileBackedSink
from nes_core.options import option


@dataclass(frozen=True, kw_only=True)
class ChecksumSink(FileBackedSink):
    runtime = "nes_worker.connectors.debug_sinks:ChecksumWriter"


@dataclass(frozen=True, kw_only=True)
class PrintSink(FormattedSink):
    runtime = "nes_worker.connectors.debug_sinks:PrintWriter"

    delay_ms: int = option(0, key="INGESTION", minimum=0, maximum=DAY_MS)
    """The delay after writing each batch."""


@dataclass(frozen=True, kw_only=True)
class VoidSink(FormattedSink):
    runtime = "nes_worker.connectors.debug_sinks:VoidWriter"
