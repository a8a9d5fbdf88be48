"""The operators that generate watermarks."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nes_core.caching import cached_property
from nes_core.expressions import Column, Expr
from nes_core.plan.base import LabelStyle, UnaryNode
from nes_core.plan.properties import Partitioning, Statefulness
from nes_core.plan.validation import validate_window
from nes_core.types import DataType, Field, Schema
from nes_core.windows import Window

__all__ = ["INGESTION_TIME", "AssignIngestionTime", "AssignWatermark"]

# A name with a dot cannot collide with a user-defined column name.
INGESTION_TIME = Field("NES.INGESTION_TIME", DataType.UINT64, nullable=False)


@dataclass(frozen=True, eq=False)
class AssignWatermark(UnaryNode):
    """Replaces the watermarks of its input by watermarks derived from the integer column `time_column`.

    Rows with a NULL or negative timestamp pass through: a later filter may drop them, and otherwise the
    window operator rejects them.
    """

    time_column: str
    window: Window
    """The window of the downstream operator, which defines late rows under `sql.late_rows = DROP`."""

    statefulness = Statefulness.SETTINGS_DEPENDENT

    @cached_property
    def event_time_column(self) -> str | None:
        return self.time_column

    @cached_property
    def partitioning(self) -> Partitioning:
        """The partitioning of the input, because each input stream has separate watermarks."""
        return self.input.partitioning

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (Column.from_field(self.input.schema[self.time_column]),)

    def format_label(self, style: LabelStyle) -> str:
        return "WATERMARK_ASSIGNER(Event time)"

    def format_details(self, style: LabelStyle) -> list[str]:
        return [f"time: {self.time_column}", f"delay: {self.window.watermark_delay} ms"]

    def _validate_fields(self) -> None:
        validate_window(self.window, self.time_column, self.input.schema)


@dataclass(frozen=True, eq=False)
class AssignIngestionTime(UnaryNode):
    """Appends the wall-clock arrival time of each row as `time_column`, and derives watermarks from it."""

    window: Window
    """The window of the downstream operator. The watermark only needs to advance at its boundaries."""
    time_column: str = INGESTION_TIME.name

    @cached_property
    def schema(self) -> Schema:
        return Schema((*self.input.schema, replace(INGESTION_TIME, name=self.time_column)))

    @cached_property
    def event_time_column(self) -> str | None:
        return self.time_column

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def format_label(self, style: LabelStyle) -> str:
        return "INGESTION_TIME_WATERMARK_ASSIGNER"

    def _validate_fields(self) -> None:
        validate_window(self.window, self.time_column, self.schema)
