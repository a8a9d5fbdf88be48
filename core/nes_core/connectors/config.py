"""The declaration of a physical source or sink, as it appears in a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from nes_core.errors import SourceLocation


@dataclass(frozen=True, eq=False)
class ConnectorConfig:
    """The connector name, unparsed options and host of one physical source or sink. Compared by identity."""

    connector: str
    """The connector name in upper case, such as FILE."""
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The option values by upper-case key, such as SOURCE.FILE_PATH. Excludes HOST and SCHEMA."""
    host: str | None = None
    """The worker that the connector is pinned to, or None for the default of the topology."""
    location: SourceLocation | None = None
    """The location of the declaration in the SQL text, for error messages."""
