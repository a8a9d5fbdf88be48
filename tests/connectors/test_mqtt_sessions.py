"""Tests stale subscriptions and retained messages when the MQTT source reuses a persistent session."""

from itertools import product
from unittest.mock import Mock

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5, MQTTv311, topic_matches_sub
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from support.mqtt_harnesses import extend_handshake_timeout, needs_mosquitto, open_reader, read_payloads

from nes_core.connectors.protocols import RestoreContext
from nes_core.errors import NesError
from nes_systest.brokers import Mosquitto, publish_messages
from nes_systest.distributed import wait_until
from nes_worker.connectors.mqtt.subscription import Subscription, generate_matching_filters

pytestmark = needs_mosquitto
for_both_versions = pytest.mark.parametrize("version", ["5", "3.1.1"])
SENTINEL = b"end"


@pytest.fixture
def broker(tmp_path):
    """Yields a broker that sends one copy of a message per matching subscription, in MQTT 5 and 3.1.1."""
    with Mosquitto(tmp_path, "allow_duplicate_messages true", "log_type all") as broker:
        yield broker


@pytest.fixture(autouse=True)
def use_long_handshake_timeout(monkeypatch):
    extend_handshake_timeout(monkeypatch)


def open_session(broker, topic, restore_context=None, **options):
    return open_reader(broker, restore_context, TOPIC=topic, CLIENT_ID="named", **options)


def subscribe_with_source(broker, topic):
    with open_session(broker, topic):
        pass


def subscribe_without_identifier(broker, topic):
    """Creates a session subscribed to `topic` without a subscription identifier, as earlier releases did."""
    client = Client(CallbackAPIVersion.VERSION2, "named", protocol=MQTTv5)
    properties = Properties(PacketTypes.CONNECT)
    properties.SessionExpiryInterval = 600
    client.on_subscribe = lambda *_: client.disconnect()
    client.connect("127.0.0.1", broker.port, clean_start=False, properties=properties)
    client.subscribe(topic, 1)
    client.loop_forever()


def read_until_sentinel(reader, broker, topic):
    """Publishes `SENTINEL` to `topic`, then commits and returns the preceding payloads from `reader`."""
    publish_messages(broker, topic, [SENTINEL])
    payloads = []
    while SENTINEL not in payloads:
        payloads += filter(None, reader.read_messages(1 << 20))
        reader.commit(reader.position())
    return payloads[: payloads.index(SENTINEL)]


def wait_for_unsubscribe(broker, topic_filter):
    wait_until(lambda: f": named {topic_filter}\n" in broker.read_log(), 20, "the UNSUBSCRIBE")


def make_payloads(count):
    return [b"%d" % number for number in range(count)]


@pytest.mark.parametrize("subscribe", [subscribe_with_source, subscribe_without_identifier])
@pytest.mark.parametrize(("old_filter", "new_filter"), [("s/a", "s/+"), ("#", "s/a"), ("s/a", "s/a")])
@pytest.mark.parametrize("payloads", [make_payloads(50), [b"on"] * 50], ids=["distinct", "equal"])
def test_changed_filter_delivers_backlog_and_new_messages_once(
    broker, subscribe, old_filter, new_filter, payloads
):
    subscribe(broker, old_filter)
    publish_messages(broker, "s/a", payloads)
    with open_session(broker, new_filter) as reader:
        publish_messages(broker, "s/a", payloads)
        assert read_until_sentinel(reader, broker, "s/a") == payloads * 2


def test_equal_messages_across_broker_restart_are_not_deduplicated(broker):
    subscribe_with_source(broker, "s/a")
    publish_messages(broker, "s/a", [b"on"] * 3)
    with open_session(broker, "s/a") as reader:
        assert read_payloads(reader, 3) == [b"on"] * 3
        broker.stop()
        broker.start()
        publish_messages(broker, "s/a", [b"on"] * 3)
        assert read_until_sentinel(reader, broker, "s/a") == [b"on"] * 3


def test_backlog_beyond_receive_maximum_is_not_deduplicated(broker):
    subscribe_without_identifier(broker, "s/a")
    publish_messages(broker, "s/a", [b"on"] * 10_050)
    with open_session(broker, "s/a") as reader:
        publish_messages(broker, "s/a", [b"on"] * 50)
        assert read_until_sentinel(reader, broker, "s/a") == [b"on"] * 10_100


@for_both_versions
def test_overlapping_stale_subscription_is_removed(broker, version):
    subscribe_without_identifier(broker, "s/a")
    publish_messages(broker, "s/a", make_payloads(50))
    with open_session(broker, "s/+", MQTT_VERSION=version) as reader:
        assert read_until_sentinel(reader, broker, "s/a") == make_payloads(50)
        wait_for_unsubscribe(broker, "s/a")
        read_until_sentinel(reader, broker, "s/b")
        publish_messages(broker, "s/a", [b"1", b"1", b"2"])
        assert read_until_sentinel(reader, broker, "s/a") == [b"1", b"1", b"2"]


@for_both_versions
def test_disjoint_stale_subscription_is_removed(broker, version):
    subscribe_without_identifier(broker, "old/+/x")
    with open_session(broker, "new", MQTT_VERSION=version) as reader:
        read_until_sentinel(reader, broker, "new")
        publish_messages(broker, "old/1/x", [b"1"])
        wait_for_unsubscribe(broker, "old/+/x")
        assert read_until_sentinel(reader, broker, "new") == []


def test_skipped_message_adds_no_implicit_delimiter(broker):
    subscribe_without_identifier(broker, "old")
    publish_messages(broker, "old", [b"1"])
    with open_session(broker, "new", IMPLICIT_MESSAGE_DELIMITER=",") as reader:
        publish_messages(broker, "new", [b"2"])
        buffer = memoryview(bytearray(10))
        assert buffer[: reader.read_into(buffer)] == b"2,"


@pytest.mark.parametrize(
    ("protocol", "topic_filter", "is_accepted"),
    [
        (MQTTv311, "$queue/s/a", True),
        (MQTTv5, "rewritten/a", True),
        (MQTTv311, "other/a", False),
        (MQTTv311, "$app/a", False),
    ],
)
def test_subscription_accepts_message_of_broker_rewritten_filter(protocol, topic_filter, is_accepted):
    client = Mock(protocol=protocol)
    subscription = Subscription(client, Mock(topic=topic_filter, qos=1))
    subscription.subscribe(Properties(PacketTypes.CONNACK), is_session_reused=False)
    message = Mock(
        topic="s/a", qos=1, payload=b"1", properties=client.subscribe.call_args.kwargs.get("properties")
    )
    assert subscription.accept_message(message) is is_accepted


def test_generate_matching_filters_yields_every_matching_filter():
    prefixes = [levels for length in range(5) for levels in product(["a", "b", "", "+"], repeat=length)]
    filters = {"/".join([*prefix, *suffix]) for prefix in prefixes for suffix in ([], ["#"])}
    expected = sorted(topic_filter for topic_filter in filters if topic_matches_sub(topic_filter, "a//b"))
    assert sorted(generate_matching_filters("a//b")) == expected


def publish_retained_messages(broker, count):
    for payload in make_payloads(count):
        publish_messages(broker, f"s/{payload.decode()}", [payload], retain=True)


@for_both_versions
@pytest.mark.parametrize(
    "restore_context", [None, RestoreContext("job")], ids=["no_checkpoints", "checkpoints"]
)
def test_later_runs_do_not_repeat_retained_messages(broker, version, restore_context):
    publish_retained_messages(broker, 3)
    for expected in make_payloads(3), [], []:
        with open_session(broker, "s/+", restore_context, MQTT_VERSION=version) as reader:
            assert sorted(read_until_sentinel(reader, broker, "s/live")) == expected
            restore_context = restore_context and RestoreContext("job", {"": reader.position()})


@for_both_versions
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_resume_delivers_uncheckpointed_retained_messages(broker, version, has_checkpoint):
    # 50 messages exceed Mosquitto's MQTT 3.1.1 in-flight limit, so some are redelivered and some are queued.
    publish_retained_messages(broker, 50)
    with open_session(broker, "s/+", RestoreContext("job"), MQTT_VERSION=version) as reader:
        restore_context = RestoreContext("job", {"": reader.position()}) if has_checkpoint else None
        read_payloads(reader, 1)
    with open_session(broker, "s/+", restore_context, MQTT_VERSION=version) as reader:
        assert sorted(read_until_sentinel(reader, broker, "s/live"), key=int) == make_payloads(50)


def test_checkpoint_of_previous_release_resumes_without_retained_messages(broker):
    publish_retained_messages(broker, 3)
    with open_session(broker, "s/+", MQTT_VERSION="3.1.1") as reader:
        read_until_sentinel(reader, broker, "s/live")
    restore_context = RestoreContext("job", {"": {"delivered": 4, "client_id": "named", "subscribed": True}})
    publish_messages(broker, "s/live", [b"backlog"])
    with open_session(broker, "s/+", restore_context, MQTT_VERSION="3.1.1") as reader:
        read_payloads(reader, 1)
    with open_session(broker, "s/+", restore_context, MQTT_VERSION="3.1.1") as reader:
        assert read_until_sentinel(reader, broker, "s/live") == [b"backlog"]


def test_source_resubscribes_on_restart_after_session_loss_error(broker):
    with open_session(broker, "t", RestoreContext("job"), MQTT_VERSION="3.1.1") as reader:
        restore_context = RestoreContext("job", {"": {**reader.position(), "client_id": "unknown"}})
    with (
        pytest.raises(NesError, match="has lost the session"),
        open_session(broker, "t", restore_context, MQTT_VERSION="3.1.1") as reader,
    ):
        read_payloads(reader, 1)
    with open_session(broker, "t", restore_context, MQTT_VERSION="3.1.1") as reader:
        publish_messages(broker, "t", [b"1"])
        assert read_payloads(reader, 1) == [b"1"]
