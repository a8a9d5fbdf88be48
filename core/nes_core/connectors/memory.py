"""Options of the source that reads an in-memory table of the client process."""

from __future__ import annotations

from dataclasses import dataclass

from nes_core.connectors.protocols import SourceOptions
from nes_core.options import option

CONNECTOR_NAME = "NES.MEMORY"
"""The name of the memory connector. It contains a dot, so that no SQL statement can reference it."""


@dataclass(frozen=True, kw_only=True)
class MemorySource(SourceOptions):
    runtime = "nes_worker.connectors.memory:open_memory_source"
    may_have_splits = False

    table_id: str
    """The random id of the registered table.

    It is never sent to another process, so that a remote client cannot reference the table.
    """
    is_unbounded: bool = option(False, key="STREAMED")

    @property
    def live(self) -> bool:
        return self.is_unbounded
