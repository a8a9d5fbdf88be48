"""Nestream: streaming SQL from the edge to the server.

with nestream.connect() as db:
    db.register("t", table)
    db.sql("SELECT SUM(v) AS s FROM t WINDOW TUMBLING(ts, SIZE 1 SEC)").to_arrow()
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nes_coordinator.jobs.status import QueryStatus
    from nes_core.control import State
    from nes_core.errors import Code, NesError
    from nestream.connection import Connection, connect
    from nestream.result import Result

__all__ = ["Code", "Connection", "NesError", "QueryStatus", "Result", "State", "connect"]

_MODULES = {
    "Code": "nes_core.errors",
    "Connection": "nestream.connection",
    "NesError": "nes_core.errors",
    "QueryStatus": "nes_coordinator.jobs.status",
    "Result": "nestream.result",
    "State": "nes_core.control",
    "connect": "nestream.connection",
}

if not TYPE_CHECKING:
    # Exports are imported lazily, because the `nes` command is in this package and must not load Arrow.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
