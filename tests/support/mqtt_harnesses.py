"""Test harnesses for the MQTT connectors."""

import itertools
import queue
import threading
from contextlib import closing

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from nes_core.connectors.registry import open_connector
from nes_systest.brokers import find_mosquitto, publish_messages
from nes_systest.connectors import SinkRig, SourceRig, lines
from nes_systest.connectors.drivers import create_context, make_source_options
from nes_systest.fault_proxy import FaultProxy

needs_mosquitto = pytest.mark.skipif(not find_mosquitto(), reason="Mosquitto is not installed")


def extend_handshake_timeout(monkeypatch):
    """Raises `HANDSHAKE_TIMEOUT_SECONDS` of the MQTT connectors to 60.

    Opening a source then waits for the SUBACK, and closing waits for the client thread, even on a slow host.
    Otherwise a test could publish before the subscription exists, or reuse a client id that is still
    reserved.
    """
    for module in "connection", "source":
        monkeypatch.setattr(f"nes_worker.connectors.mqtt.{module}.HANDSHAKE_TIMEOUT_SECONDS", 60)


def open_reader(server, restore_context=None, **options):
    parsed = make_source_options("MQTT", {"SERVER_URI": server.address, "TOPIC": "t", **options})
    return closing(open_connector(parsed, create_context(parsed, restore_context)))


def read_payloads(reader, count):
    """Reads from `reader` until at least `count` non-empty payloads have arrived, and returns them all."""
    payloads = []
    while len(payloads) < count:
        payloads += filter(None, reader.read_messages(1 << 20))
    return payloads


class Subscriber:
    """An MQTT client subscribed to `topic` in a persistent session, which survives a restart of `broker`."""

    _client_indices = itertools.count()

    def __init__(self, broker, topic):
        self.payloads = queue.SimpleQueue()
        subscribed = threading.Event()
        name = f"subscriber{next(self._client_indices)}"
        self._client = client = Client(CallbackAPIVersion.VERSION2, name, clean_session=False)
        client.on_message = lambda _, __, message: self.payloads.put(message.payload)
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", broker.port)
        client.subscribe(topic, 1)
        client.loop_start()
        assert subscribed.wait(60)

    def take_payloads(self, count):
        return [self.payloads.get(timeout=60) for _ in range(count)]

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


class _MqttHarness:
    connector = "MQTT"
    may_repeat = True

    def __init__(self, broker, **options):
        self.broker = broker
        self.proxy = FaultProxy(broker.address)
        self._options = options

    def options(self):
        return {"SERVER_URI": f"mqtt://{self.proxy.address}", "TOPIC": "numbers", **self._options}

    def close(self):
        self.proxy.close()


_INVALID_OPTIONS = (
    {"SERVER_URI": None},
    {"SERVER_URI": "http://127.0.0.1"},
    {"SERVER_URI": "mqtt://127.0.0.1:99999"},
    {"SERVER_URI": "mqtt://me:secret@127.0.0.1"},
    {"TOPIC": None},
    {"TOPIC": ""},
    {"QOS": 2},
    {"MQTT_VERSION": 4},
    {"PASSWORD": "without a name"},
    {"TLS_CERT_FILE": "without.key"},
)


class MqttSourceHarness(_MqttHarness, SourceRig):
    ends = False
    invalid_options = (*_INVALID_OPTIONS, {"TOPIC": "a/#/b"}, {"TOPIC": "a+"}, {"TOPIC": "$share/group/a"})

    def send(self, numbers):
        publish_messages(self.broker, "numbers", lines(numbers))


class MqttSinkHarness(_MqttHarness, SinkRig):
    invalid_options = (*_INVALID_OPTIONS, {"TOPIC": "a/+"}, {"ROWS_PER_MESSAGE": 0})

    def __init__(self, broker, **options):
        super().__init__(broker, **options)
        self._subscriber = Subscriber(broker, "numbers")

    def received(self):
        return [b"\n".join(self._subscriber.take_payloads(self._subscriber.payloads.qsize()))]

    def close(self):
        self._subscriber.close()
        super().close()
