"""The metrics that each operator of a running query reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

COUNTERS = {
    "rows_in": "Rows that the operator has consumed.",
    "rows_out": "Rows that the operator has emitted.",
    "bytes_in": "Bytes consumed: measured at connectors and channels, estimated between operators.",
    "bytes_out": "Bytes emitted: measured at connectors and channels, estimated between operators.",
    "skipped_records": "Malformed records that a source has skipped.",
    "nulled_values": "Malformed values that a source has read as NULL.",
    "unfinished_records": "Records that a source has dropped because their connection or file ended first.",
    "reconnects": "Reconnections of a source or a sink.",
    "failed_commits": "Offset commits of a Kafka source that were rejected or timed out.",
    "qos0_messages": "Messages that an MQTT source with QOS 1 has received at QoS 0, which may be lost.",
    "rotations": "Replacements of a followed file.",
    "truncations": "Truncations of a followed file.",
    "late_rows": "Rows dropped because their window had already fired.",
    "outlying_rows": "Rows dropped because their timestamp jumped ahead and later rows did not confirm it.",
    "fired_windows": "Windows that have fired, from that of the earliest row to that of the latest.",
    "backpressure_ms": "Total time spent blocked by downstream operators.",
}
"""The descriptions of the monotonically increasing metrics, by name."""

GAUGES = {
    "watermark": "The event time, in milliseconds, up to which the operator's input is complete.",
    "fires_at": "The minimum watermark at which a window can fire.",
    "open_windows": "Windows that have not fired, up to that of the latest row.",
    "open_groups": "Pairs of a pane and a key in the state of an aggregation.",
    "held_rows": "Rows buffered until later rows confirm a jump in event time.",
    "idle": "1 while all sources of the operator have exceeded the idle timeout.",
    "state_bytes": "The memory used by the operator's state.",
    "opened": "1 once a sink's file or connector is open.",
    "blocked_ms": "How long the operator has currently been blocked by downstream operators.",
    "idle_ms": "How long the operator has currently been waiting for external input.",
    "ended": "1 once a source or a channel has reached the end of its stream.",
}
"""The descriptions of the metrics that report a current value, by name."""


class OperatorKind(StrEnum):
    """The values of `OperatorMetrics.kind` that the coordinator interprets. Other kinds are not listed."""

    SOURCE = "SOURCE"
    RECEIVE = "RECEIVE"
    SEND = "SEND"
    SINK = "SINK"
    RESULTS = "RESULTS"
    SELECTION = "SELECTION"
    JOIN = "JOIN"
    INGESTION_TIME = "INGESTION_TIME"


@dataclass(frozen=True)
class OperatorMetrics:
    """The metrics of one operator on one worker. In `WorkerStatus.metrics`, inputs precede their consumer."""

    operator: str
    """The kind of the operator and an optional detail, such as SELECTION or SOURCE(BIDS)."""
    counters: Mapping[str, int]
    """The values by name of the applicable `COUNTERS` and `GAUGES`, and of a plugin connector's counters."""
    id: int = 0
    """The id of this entry, which is unique among the query's operators on this worker."""
    inputs: tuple[int, ...] = ()
    """The `id` of each input operator."""
    held_by: int | None = None
    """The `id` of the upstream watermark-generating operator with the lowest watermark, or None."""
    channel: int | None = None
    """The channel id that pairs a RECEIVE with the SEND on another worker, or None for other operators."""
    declared_at: str = ""
    """The location of a source's declaration, which identifies the physical source. Otherwise empty."""
    operator_id: int | None = None
    """The `operator_id` of the plan node. Unlike `id`, it is not unique.

    An exchange has the id of the node whose output it transfers, and per-split watermark assigners share one
    id.
    """

    @property
    def kind(self) -> str:
        return self.operator.partition("(")[0]
