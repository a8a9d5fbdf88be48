"""Defines `StreamElement`, the unit of data and control information in a pipeline."""

from __future__ import annotations

from dataclasses import dataclass

from nes_core.watermarks import NO_WATERMARK
from nes_proto.transport.messages import WatermarkStatus
from nes_worker.batch import Batch
from nes_worker.formats.base import DecodeTask


@dataclass(slots=True)
class StreamElement:
    """A pipeline message with an error, rows, a watermark, a barrier, the end of the stream, or several.

    The fields take effect in declaration order. The rows are stored successively in `decode_task`, `batch`
    and `prepared`, and the step that sets one of these fields clears the previous field. All three are None
    in an element without rows.
    """

    error: BaseException | None = None
    decode_task: DecodeTask | None = None
    """The undecoded rows from a connector source, which the pipeline's first step decodes into `batch`."""
    batch: Batch | None = None
    """The non-empty batch that the pipeline's stateless steps transform, or None."""
    prepared: object = None
    """The result of the consumer's `prepare_batch`, the pipeline's last step. Only the consumer reads it."""
    watermark: int = NO_WATERMARK
    watermark_status: WatermarkStatus | None = None
    barrier: int = 0
    """The barrier's checkpoint id, or 0 for none. A barrier element has no rows, and `is_end` is false."""
    is_end: bool = False

    row_count: int = 0
    """The number of rows in the batch that `prepared` was computed from."""
    is_ready: bool = False
    """Whether all steps of the pipeline have run."""
