"""A subclass of paho's client with a faster decoder for PUBLISH packets.

paho spends most of its decoding time on the `Properties` object, and a subscription identifier increases that
time by a third. paho has no public hook for the decoder, so a private method is overridden. The override
affects only performance.
"""

from __future__ import annotations

from functools import lru_cache

from nes_worker.connectors.extras import require_extra

with require_extra("paho-mqtt", "mqtt"):
    from paho.mqtt.client import Client, MQTTMessage, MQTTv5
    from paho.mqtt.enums import MQTTErrorCode
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties, VariableByteIntegers

_SUBSCRIPTION_IDENTIFIER = 11
_FIXED_PROPERTY_SIZES = {1: 1, 2: 4, 35: 2}
"""The size in bytes by property id, for payload format indicator, message expiry interval and topic alias."""
_PROPERTY_STRING_COUNTS = {3: 1, 8: 1, 9: 1, 38: 2}
"""The number of length-prefixed strings in a property, by property id.

The ids are content type, response topic, correlation data and user property.
"""


class FastClient(Client):
    """A paho client that decodes only the subscription identifiers of a PUBLISH packet's properties.

    It must be created with `manual_ack=True`.
    """

    def _handle_publish(self) -> MQTTErrorCode:
        header, packet = self._in_packet["command"], bytes(self._in_packet["packet"])
        qos = header >> 1 & 3
        if qos > 1 or not self.on_message:
            return super()._handle_publish()
        offset = _skip_string(packet, 0)
        message = MQTTMessage(topic=packet[2:offset])
        message.qos, message.dup, message.retain = qos, bool(header & 8), bool(header & 1)
        if qos:
            message.mid = int.from_bytes(packet[offset : offset + 2])
            offset += 2
        if self.protocol == MQTTv5:
            identifiers, offset = _decode_subscription_identifiers(packet, offset)
            message.properties = _make_properties(identifiers)
        message.payload = packet[offset:]
        self.on_message(self, None, message)
        return MQTTErrorCode.MQTT_ERR_SUCCESS


def _decode_subscription_identifiers(packet: bytes, offset: int) -> tuple[tuple[int, ...], int]:
    """Returns the subscription identifiers and the payload offset of the PUBLISH `packet`.

    `offset` is the start of the packet's properties.
    """
    length, offset = _decode_varint(packet, offset)
    identifiers, payload_offset = [], offset + length
    while offset < payload_offset:
        property_id = packet[offset]
        offset += 1
        if property_id == _SUBSCRIPTION_IDENTIFIER:
            identifier, offset = _decode_varint(packet, offset)
            identifiers.append(identifier)
        elif property_id in _FIXED_PROPERTY_SIZES:
            offset += _FIXED_PROPERTY_SIZES[property_id]
        elif property_id in _PROPERTY_STRING_COUNTS:
            for _ in range(_PROPERTY_STRING_COUNTS[property_id]):
                offset = _skip_string(packet, offset)
        else:
            raise ValueError(f"a PUBLISH packet has the invalid property id {property_id}")
    return tuple(identifiers), payload_offset


def _decode_varint(packet: bytes, offset: int) -> tuple[int, int]:
    value, size = VariableByteIntegers.decode(packet[offset : offset + 4])
    return value, offset + size


def _skip_string(packet: bytes, offset: int) -> int:
    return offset + 2 + int.from_bytes(packet[offset : offset + 2])


@lru_cache
def _make_properties(identifiers: tuple[int, ...]) -> Properties:
    properties = Properties(PacketTypes.PUBLISH)
    if identifiers:
        properties.SubscriptionIdentifier = list(identifiers)
    return properties
