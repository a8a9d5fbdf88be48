"""The messages that a channel carries, and the packets in which its two endpoints exchange them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from nes_core.watermarks import NO_WATERMARK

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, slots=True)
class WatermarkStatus:
    """The event-time progress of the upstream sources, reported only if `sql.idle_timeout_ms` is set.

    Unlike a watermark, it guarantees nothing about later rows.
    """

    watermark: int
    """The minimum watermark of the active sources, or the maximum of all sources if none is active."""
    is_idle: bool
    """Whether every upstream source is idle or has ended."""


@dataclass(frozen=True, slots=True)
class ChannelMessage:
    """One message of a channel. Every field is optional, and they take effect in declaration order."""

    batch: pa.RecordBatch | None = None
    watermark: int | None = None
    """A lower bound on the timestamps of all later rows, or None if this message has no watermark."""
    is_end: bool = False
    watermark_status: WatermarkStatus | None = None
    barrier: int = 0
    """The id of a checkpoint that covers all earlier messages, or 0 if this message is not a barrier."""


@dataclass(frozen=True, slots=True)
class Frame:
    """A channel message with its sequence number. Sequence numbers start at 1."""

    sequence: int
    message: ChannelMessage


@dataclass(frozen=True, slots=True)
class Ack:
    """A packet that acknowledges all frames up to and including `sequence`, and frees their sender credit."""

    sequence: int
    is_closed: bool = False
    """Whether the receiver accepts no further messages."""
    idle_watermark: int = NO_WATERMARK
    """The watermark to which idle upstream sources advance."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """A packet that resets the heartbeat timeout of the receiving endpoint."""


Packet: TypeAlias = Frame | Ack | Heartbeat
