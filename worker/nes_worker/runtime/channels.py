"""The channel endpoints of one query on one worker."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from nes_core.config.settings import Settings
from nes_core.control import RESULTS_CHANNEL
from nes_core.plan import ExchangeSink, ExchangeSource, Plan, Sink
from nes_core.plan.validation import require_well_formed
from nes_proto.transport.channel import ChannelEndpoint, InputChannel, OutputChannel

EndpointT = TypeVar("EndpointT", bound=ChannelEndpoint)


class TaskChannels:
    """Creates an endpoint for each exchange node of `roots`, and for a sink that sends to the client."""

    def __init__(self, roots: Iterable[Plan], settings: Settings) -> None:
        self._input_channels: dict[int, InputChannel] = {}
        self._output_channels: dict[int, OutputChannel] = {}
        heartbeat_timeout = settings.network_timeout_ms / 1000

        def add_output_channel(channel_id: int, receiver_name: str) -> None:
            description = f"the channel to {receiver_name}"
            channel = OutputChannel(description, heartbeat_timeout, settings.max_unacknowledged_bytes)
            _add_endpoint(self._output_channels, channel_id, channel)

        for node in (node for root in roots for node in root.iter_nodes()):
            if isinstance(node, ExchangeSource):
                channel = InputChannel(f"the channel from {node.host}", heartbeat_timeout)
                _add_endpoint(self._input_channels, node.channel_id, channel)
            elif isinstance(node, ExchangeSink):
                add_output_channel(node.channel_id, node.host)
            elif isinstance(node, Sink) and node.config is None:
                add_output_channel(RESULTS_CHANNEL, "the client")

    def get_input_channel(self, channel_id: int) -> InputChannel:
        return self._input_channels[channel_id]

    def get_output_channel(self, channel_id: int) -> OutputChannel:
        return self._output_channels[channel_id]

    def find_passive_endpoint(self, channel_id: int) -> ChannelEndpoint | None:
        """Returns the endpoint of `channel_id` that accepts a connection, or None if there is none.

        This is an input channel, because the sending worker connects to the receiving worker. For
        `RESULTS_CHANNEL` it is the output channel, because the client connects to the worker.
        """
        endpoints = self._output_channels if channel_id == RESULTS_CHANNEL else self._input_channels
        return endpoints.get(channel_id)

    def close(self) -> None:
        for input_channel in self._input_channels.values():
            input_channel.close()
        for output_channel in self._output_channels.values():
            output_channel.close()


def _add_endpoint(endpoints: dict[int, EndpointT], channel_id: int, endpoint: EndpointT) -> None:
    require_well_formed(channel_id not in endpoints, f"channel {channel_id} is used twice")
    endpoints[channel_id] = endpoint
