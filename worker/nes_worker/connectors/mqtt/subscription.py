"""Manages the MQTT source's subscription, and removes stale subscriptions of earlier runs from its session.

A broker may send one copy of a message for each matching subscription, and MQTT cannot list a session's
subscriptions. A clean start would remove them, but also the queued messages. So when a message indicates a
stale subscription, the source unsubscribes from every other filter that matches the message's topic.

Until that takes effect, subscription identifiers distinguish a copy from a message that was published twice.
A message that only a stale subscription delivered is backlog, and is accepted. Without identifiers, as under
MQTT 3.1.1, every copy is accepted.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import combinations, islice

from nes_core.connectors.mqtt import MqttSource
from nes_worker.connectors.extras import require_extra

with require_extra("paho-mqtt", "mqtt"):
    from paho.mqtt.client import Client, MQTTMessage, MQTTv5, topic_matches_sub
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties
    from paho.mqtt.subscribeoptions import SubscribeOptions

_BROKER_PREFIX = re.compile(r"^\$(queue|exclusive)/")
"""The filter prefix that selects a subscription type on some brokers. Message topics do not contain it."""
_MAX_IDENTIFIER = 268_435_455
_NO_IDENTIFIER = (0,)
_CACHED_TOPIC_COUNT = 4096
_MAX_FILTER_COUNT = 1024
"""The maximum number of filters to unsubscribe per topic. It suffices for a topic of up to 8 levels."""


def generate_matching_filters(topic: str) -> Iterator[str]:
    """Yields the topic filters that match `topic`, in ascending order of their number of `+` wildcards."""
    levels = topic.split("/")
    patterns = [levels, *([*levels[:length], "#"] for length in range(len(levels) + 1))]
    for wildcard_count in range(len(levels) + 1):
        for pattern in patterns:
            literal_indices = [index for index, level in enumerate(pattern) if level != "#"]
            for indices in combinations(literal_indices, wildcard_count):
                yield "/".join("+" if index in indices else level for index, level in enumerate(pattern))


class Subscription:
    """The source's subscription in its session. Only the connection thread may call its methods."""

    def __init__(self, client: Client, options: MqttSource) -> None:
        self._client = client
        self._options = options
        topic_filter = _BROKER_PREFIX.sub("", options.topic)
        self._matches_filter = lru_cache(_CACHED_TOPIC_COUNT)(partial(topic_matches_sub, topic_filter))
        self._unsubscribe_once = lru_cache(_CACHED_TOPIC_COUNT)(self._unsubscribe_other_filters)
        self._identifier: int | None = None
        self._is_session_reused = False
        self._is_delivering = False
        self._follows_suback = False
        self._pending_unsuback_count = 0
        self._previous_content: tuple[str, int, bytes | bytearray] | None = None
        self._previous_identifiers: set[int] = set()
        client.on_unsubscribe = self._on_unsubscribe

    def subscribe(self, connack_properties: Properties, *, is_session_reused: bool) -> None:
        topic_filter, qos = self._options.topic, self._options.qos
        self._is_session_reused, self._is_delivering = is_session_reused, False
        if self._client.protocol != MQTTv5:
            self._client.subscribe(topic_filter, qos)
            return
        properties, self._identifier = Properties(PacketTypes.SUBSCRIBE), None
        if getattr(connack_properties, "SubscriptionIdentifierAvailable", True):
            # Derived from the filter, so that it also identifies the backlog of an earlier run.
            self._identifier = zlib.crc32(topic_filter.encode()) % _MAX_IDENTIFIER + 1
            properties.SubscriptionIdentifier = self._identifier
        options = SubscribeOptions(qos, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
        self._client.subscribe(topic_filter, options=options, properties=properties)

    def on_connect(self) -> None:
        """Resets the UNSUBSCRIBE state, because a packet may have been lost with the previous connection."""
        self._pending_unsuback_count = 0
        self._unsubscribe_once.cache_clear()

    def on_suback(self) -> None:
        self._follows_suback = True

    def accept_message(self, message: MQTTMessage) -> bool:
        """Returns whether to deliver `message`: False if it does not match the filter or is a duplicate.

        A duplicate is a copy of the previous message for another subscription. If `message` indicates a stale
        subscription, unsubscribes from the other filters that match its topic.
        """
        topic = message.topic
        content = topic, message.qos, message.payload
        is_repeat = content == self._previous_content
        self._previous_content = content
        is_match = self._matches_filter(topic)
        if self._identifier is None:
            if self._is_session_reused and (is_repeat or not is_match):
                self._remove_stale_subscriptions(topic)
            return is_match

        identifiers = getattr(message.properties, "SubscriptionIdentifier", _NO_IDENTIFIER)
        is_copy = is_repeat and self._previous_identifiers.isdisjoint(identifiers)
        if not is_copy:
            self._previous_identifiers.clear()
        self._previous_identifiers.update(identifiers)
        self._is_delivering |= self._identifier in identifiers
        if self._is_delivering:
            if is_copy or identifiers != [self._identifier]:
                self._remove_stale_subscriptions(topic)
        elif not (self._follows_suback or is_copy):
            # This may be backlog from before the subscription. An equal message after it is then no copy.
            self._previous_content = None
        self._follows_suback = False
        return (is_match or self._identifier in identifiers) and not is_copy

    def _remove_stale_subscriptions(self, topic: str) -> None:
        # One topic per round trip bounds the cost of a backlog that has many topics.
        if not self._pending_unsuback_count:
            self._unsubscribe_once(topic)

    def _unsubscribe_other_filters(self, topic: str) -> None:
        # One filter per packet stays within the broker's maximum packet size.
        for topic_filter in islice(generate_matching_filters(topic), _MAX_FILTER_COUNT):
            if topic_filter != self._options.topic:
                self._client.unsubscribe(topic_filter)
                self._pending_unsuback_count += 1

    def _on_unsubscribe(self, *_: object) -> None:
        self._pending_unsuback_count -= 1
