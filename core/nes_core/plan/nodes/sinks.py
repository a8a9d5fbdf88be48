"""The roots of a plan: the sink of the query, and the sending end of an exchange."""

from __future__ import annotations

from dataclasses import dataclass, field

from nes_core.caching import cached_property
from nes_core.connectors.config import ConnectorConfig
from nes_core.expressions import Column, Expr
from nes_core.plan.base import LabelStyle, UnaryNode
from nes_core.plan.properties import Statefulness
from nes_core.types import Schema

__all__ = ["ExchangeSink", "Sink"]


@dataclass(frozen=True, eq=False)
class Sink(UnaryNode):
    """The root of a query. Writes the input columns that `columns` names, in that order."""

    columns: Schema
    name: str | None
    """The name of the declared sink, or None for an inline sink."""
    config: ConnectorConfig | None
    """The declaration of the connector, or None for a SELECT without INTO, which sends rows to the client."""
    query_text: str = field(default="", repr=False, compare=False)
    """The SQL text of the query, for the checkpoint fingerprint. It may contain secrets."""

    @cached_property
    def schema(self) -> Schema:
        return self.columns

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(map(Column.from_field, self.columns))

    def format_label(self, style: LabelStyle) -> str:
        return f"SINK({self.name or (self.config.connector if self.config else 'CLIENT')})"

    def format_details(self, style: LabelStyle) -> list[str]:
        return [f"to: {self.config.connector}"] if self.config else []


@dataclass(frozen=True, eq=False)
class ExchangeSink(UnaryNode):
    """The root of a fragment. Sends its input over one link, to the `ExchangeSource` of `channel_id`."""

    channel_id: int
    """The id of the channel, which is unique within the query."""
    host: str
    """The host of the receiving worker."""
    data_address: str

    statefulness = Statefulness.STATELESS

    @cached_property
    def has_partial_aggregates(self) -> bool:
        return self.input.has_partial_aggregates

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def format_label(self, style: LabelStyle) -> str:
        return "SINK(NETWORK)"

    def format_details(self, style: LabelStyle) -> list[str]:
        return [f"channel: {self.channel_id}", f"to: {self.host}"]
