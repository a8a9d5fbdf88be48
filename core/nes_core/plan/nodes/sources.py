"""The leaves of a plan: connector sources, constant rows, and the receiving end of an exchange."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nes_core.caching import cached_property
from nes_core.connectors.config import ConnectorConfig
from nes_core.connectors.protocols import SourceOptions
from nes_core.connectors.registry import parse_source_options
from nes_core.expressions import Literal
from nes_core.plan.base import LabelStyle, LeafNode
from nes_core.plan.properties import Boundedness, Partitioning, Statefulness
from nes_core.plan.validation import require_well_formed

__all__ = ["ExchangeSource", "Source", "Values"]


@dataclass(frozen=True, eq=False)
class Source(LeafNode):
    """Reads the physical sources in `configs`. In an optimized plan, `configs` has exactly one element."""

    name: str | None
    """The name of the logical source, or None for an inline source."""
    configs: tuple[ConnectorConfig, ...]
    reader_group_id: int | None = None
    """The operator id of the first of the sources that read the same input, or None for a single source.

    A pipe cannot be opened twice, and only the worker can detect that a path is a pipe. So the sources of a
    group share one reader if that reader blocks, and otherwise each opens the input. The value is also None
    if the fragment contains no other source of the group.
    """
    unused_columns: tuple[str, ...] = ()
    """The columns that no operator of the source's fragment reads."""
    has_downstream_assigner: bool = False
    """Whether the fragment derives watermarks from this source, whose splits must then not be merged."""

    @property
    def required_columns(self) -> frozenset[str]:
        return frozenset(self.columns.names).difference(self.unused_columns)

    @property
    def can_be_shared(self) -> bool:
        """Whether the source is unbounded.

        A bounded source is read once per consumer, so that no consumer blocks another.
        """
        return self.boundedness is Boundedness.UNBOUNDED

    @property
    def reuse_id(self) -> int | None:
        return super().reuse_id if self.reader_group_id is None else self.reader_group_id

    @cached_property
    def boundedness(self) -> Boundedness:
        is_unbounded = any(options.live for options in self._iter_options())
        return Boundedness.UNBOUNDED if is_unbounded else Boundedness.BOUNDED

    @cached_property
    def partitioning(self) -> Partitioning:
        has_splits = len(self.configs) > 1 or any(options.may_have_splits for options in self._iter_options())
        return Partitioning.BY_SPLIT if has_splits else Partitioning.SINGLE

    def format_label(self, style: LabelStyle) -> str:
        operator_name = "INLINE_SOURCE" if style.is_logical and self.name is None else "SOURCE"
        return f"{operator_name}({self.name or self.configs[0].connector})"

    def format_details(self, style: LabelStyle) -> list[str]:
        connectors = (
            f"{config.connector} on {config.host}" if config.host else config.connector
            for config in self.configs
        )
        return [f"from: {', '.join(connectors)}"]

    def _validate_fields(self) -> None:
        config_count = len(self.configs)
        require_well_formed(config_count == 1, f"a source has {config_count} connectors; expected 1")

    def _iter_options(self) -> Iterator[SourceOptions]:
        return map(parse_source_options, self.configs)


@dataclass(frozen=True, eq=False)
class Values(LeafNode):
    """Emits the constant `rows`, whose literals have the types of their columns."""

    rows: tuple[tuple[Literal, ...], ...]

    def format_label(self, style: LabelStyle) -> str:
        return f"VALUES(rows: {len(self.rows)})"

    def _validate_fields(self) -> None:
        column_types = [column.type for column in self.columns]
        for row_number, row in enumerate(self.rows, 1):
            require_well_formed(
                [literal.type for literal in row] == column_types,
                f"row {row_number} of VALUES differs from its columns in length or types",
            )


@dataclass(frozen=True, eq=False)
class ExchangeSource(LeafNode):
    """Emits the stream that the `ExchangeSink` with the same `channel_id` sends.

    The fields after `host` are the properties of that stream, which the receiving worker cannot derive.
    """

    channel_id: int
    host: str
    """The host of the sending worker."""
    is_unbounded: bool
    event_time_column: str | None = None
    has_window_watermarks: bool = False
    has_partial_aggregates: bool = False

    statefulness = Statefulness.STATELESS

    @cached_property
    def boundedness(self) -> Boundedness:
        return Boundedness.UNBOUNDED if self.is_unbounded else Boundedness.BOUNDED

    def format_label(self, style: LabelStyle) -> str:
        return "SOURCE(NETWORK)"

    def format_details(self, style: LabelStyle) -> list[str]:
        return [f"channel: {self.channel_id}", f"from: {self.host}"]
