"""The values of the properties that each plan node derives from its inputs."""

from __future__ import annotations

from enum import Enum, auto

__all__ = ["Boundedness", "ChangelogMode", "Partitioning", "Statefulness"]


class Boundedness(Enum):
    """Whether the output of a node is guaranteed to end."""

    BOUNDED = auto()
    UNBOUNDED = auto()
    """An upstream source may never end, or may stay idle for any length of time."""


class ChangelogMode(Enum):
    """Which kinds of change the output of a node contains."""

    INSERT_ONLY = auto()
    UPDATING = auto()
    """A row may retract an earlier row."""


class Partitioning(Enum):
    """How the output of a node is divided into streams, each with its own row order and watermark."""

    SINGLE = auto()
    BY_SPLIT = auto()
    """Possibly one stream per split (file or partition) of one source."""
    BY_BRANCH = auto()
    """One or more streams per branch of a union."""


class Statefulness(Enum):
    """Whether an operator has checkpointed state, in which case recovery must place it on the same worker."""

    STATELESS = auto()
    STATEFUL = auto()
    SETTINGS_DEPENDENT = auto()
    """Stateful if and only if `Settings.needs_stateful_watermarks` is true."""
