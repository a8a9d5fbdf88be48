"""Tests the MQTT connectors: sessions, credentials, limits and queries."""

import json
import ssl
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest
from paho.mqtt import publish as paho_publish
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from support.broker_queries import SELF_JOIN, format_source_sql, stream_first_column
from support.certificates import issue_certificate, issue_certificate_from_minimal_ca
from support.connectors import open_sink, write_rows
from support.mqtt_harnesses import (
    Subscriber,
    extend_handshake_timeout,
    needs_mosquitto,
    open_reader,
    read_payloads,
)
from support.queries import iter_first_column, plan_sql

from nes_coordinator.diagnosis import OperatorGraph, why_no_output
from nes_core.errors import Code, NesError
from nes_core.topology import load_topology
from nes_systest.brokers import Mosquitto, publish_messages
from nes_systest.connectors import SCHEMA
from nes_systest.fault_proxy import FaultProxy
from nestream.cluster import Cluster

pytestmark = needs_mosquitto
EXAMPLE = Path(__file__).parents[2] / "examples" / "mqtt"
NES = Path(sys.executable).with_name("nes")


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


@pytest.fixture(autouse=True)
def use_long_handshake_timeout(monkeypatch):
    extend_handshake_timeout(monkeypatch)


def test_persistent_session_redelivers_uncommitted_messages(broker):
    with open_reader(broker, client_id="named") as reader:
        publish_messages(broker, "t", [b"1"])
        assert read_payloads(reader, 1) == [b"1"]
        reader.commit(reader.position())
        publish_messages(broker, "t", [b"2"])
        assert read_payloads(reader, 1) == [b"2"]
    publish_messages(broker, "t", [b"3"])
    with open_reader(broker, client_id="named") as reader:
        assert read_payloads(reader, 2) == [b"2", b"3"]


def test_reused_session_skips_messages_of_previous_topic(broker):
    with open_reader(broker, client_id="named", topic="old"):
        publish_messages(broker, "old", [b"1"])
    with open_reader(broker, client_id="named") as reader:
        publish_messages(broker, "t", [b"2"])
        assert read_payloads(reader, 1) == [b"2"]


def test_reconnect_does_not_duplicate_unacknowledged_or_retained_messages(broker):
    publish_messages(broker, "t", [b"retained"], retain=True)
    with FaultProxy(broker.address) as proxy, open_reader(proxy) as reader:
        publish_messages(broker, "t", [b"1", b"1"])
        assert read_payloads(reader, 3) == [b"retained", b"1", b"1"]
        proxy.cut()
        publish_messages(broker, "t", [b"2"])
        assert read_payloads(reader, 1) == [b"2"]


def test_source_resubscribes_after_broker_loses_session(tmp_path):
    broker = Mosquitto(tmp_path, "persistence false")
    with open_reader(broker) as reader:
        for payload in b"1", b"2":
            with broker:
                publish_messages(broker, "t", [payload], retain=True)
                assert set(read_payloads(reader, 1)) == {payload}


def test_slow_reader_applies_backpressure_to_broker(broker):
    payloads = [b"%d" % number * 100_000 for number in range(10)] * 40
    with open_reader(broker) as reader:
        publish_messages(broker, "t", payloads)
        first = reader.read_messages(1 << 40)
        assert len(first) < 200
        assert first + read_payloads(reader, len(payloads) - len(first)) == payloads


def test_receive_maximum_prevents_loss_when_burst_exceeds_broker_queue(tmp_path):
    payloads = [b"%d" % number for number in range(10_000)]
    with Mosquitto(tmp_path, "max_queued_messages 1000") as broker, open_reader(broker) as reader:
        publish_messages(broker, "t", payloads)
        assert read_payloads(reader, len(payloads)) == payloads


def test_empty_implicit_delimiter_allows_record_across_messages(broker):
    publish_messages(broker, "t", [b"0,1"], retain=True)
    with open_reader(broker, implicit_message_delimiter="") as reader:
        publish_messages(broker, "t", [b"", b"2\n"])
        data, buffer = b"", memoryview(bytearray(2))
        while len(data) < 5:
            data += bytes(buffer[: reader.read_into(buffer)])
    assert data == b"0,12\n"


def test_self_join_reads_all_messages_on_both_inputs(broker):
    table = format_source_sql("MQTT", {"SERVER_URI": broker.address, "TOPIC": "t", "CLIENT_ID": "one"})
    with stream_first_column(SELF_JOIN.format(table)) as values:
        publish_messages(broker, "t", [b"%d,%d" % (n, n) for n in range(1002)])
        assert sorted(islice(values, 1000)) == list(range(1000))


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_password_authentication_accepts_only_valid_password(tmp_path, version):
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "users", "plant", "right"], check=True)
    with Mosquitto(tmp_path, f"password_file {tmp_path}/users", anonymous=False) as broker:
        options = {"server_uri": broker.address, "topic": "t", "username": "plant", "mqtt_version": version}
        with open_reader(broker, **options, password="right") as reader:
            write_rows("MQTT", SCHEMA, [(1, 2)], **options, password="right")
            assert read_payloads(reader, 1) == [b"1,2"]
        with (
            pytest.raises(NesError, match="check USERNAME and PASSWORD"),
            open_reader(broker, **options) as reader,
        ):
            read_payloads(reader, 1)
        with pytest.raises(NesError, match="check USERNAME and PASSWORD") as raised:
            write_rows("MQTT", SCHEMA, [(1, 2)], **options, password="wrong")
        assert raised.value.code is Code.CannotOpenSink


def test_unauthorized_or_oversized_message_fails_sink(tmp_path):
    (tmp_path / "acl").write_text("topic readwrite open\n")
    with Mosquitto(tmp_path, f"acl_file {tmp_path}/acl", "max_packet_size 100") as broker:
        with pytest.raises(NesError, match='refused a message for "denied": Not authorized'):
            write_rows("MQTT", SCHEMA, [(1, 2)], server_uri=broker.address, topic="denied")
        with pytest.raises(NesError, match="accepts at most 86"):
            write_rows(
                "MQTT", SCHEMA, [(1, 2)] * 50, server_uri=broker.address, topic="open", rows_per_message=50
            )


def test_query_delivers_all_rows_after_sink_broker_becomes_available(broker, tmp_path):
    (tmp_path / "in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(20_000)))
    with FaultProxy(broker.address) as proxy, closing(Subscriber(broker, "t")) as subscriber:
        proxy.refuse()
        sink = f"'{proxy.address}' AS SINK.SERVER_URI, 't' AS SINK.TOPIC, 50 AS SINK.ROWS_PER_MESSAGE"
        (tmp_path / "q.sql").write_text(f"SELECT n FROM 'in.csv' INTO MQTT({sink})")
        with subprocess.Popen([NES, "run", "q.sql"], cwd=tmp_path, stderr=subprocess.PIPE) as query:
            try:
                assert any(b"waiting for the MQTT broker" in line for line in query.stderr)
                proxy.heal()
                assert query.wait(60) == 0
            finally:
                query.kill()
        received = []
        while len(received) < 20_000:
            received += map(int, subscriber.take_payloads(1)[0].split())
    assert received == list(range(20_000))


def test_sink_batches_rows_per_message_at_qos_0(broker):
    with closing(Subscriber(broker, "t")) as subscriber:
        options = {"server_uri": broker.address, "topic": "t", "qos": 0, "rows_per_message": 2}
        write_rows("MQTT", SCHEMA, [(1, 2)] * 501, **options)
        assert subscriber.take_payloads(251) == [b"1,2\n1,2"] * 250 + [b"1,2"]


def test_mutual_tls_requires_trusted_ca_and_client_certificate(tmp_path):
    cert, key = issue_certificate(tmp_path, "broker", "-addext", "subjectAltName=IP:127.0.0.1")
    settings = f"cafile {cert}", f"certfile {cert}", f"keyfile {key}", "require_certificate true"
    with Mosquitto(tmp_path, *settings) as broker:
        server = {"server_uri": f"mqtts://{broker.address}", "topic": "t"}
        trusted = {**server, "tls_ca_file": cert, "tls_cert_file": cert, "tls_key_file": key}
        with open_reader(broker, **trusted) as reader:
            write_rows("MQTT", SCHEMA, [(1, 2)] * 500, **trusted)
            assert read_payloads(reader, 500) == [b"1,2"] * 500
        with pytest.raises(NesError, match="certificate verify failed"):
            write_rows("MQTT", SCHEMA, [(1, 2)], **server)
        with pytest.raises(NesError, match="CERTIFICATE_REQUIRED"):
            write_rows("MQTT", SCHEMA, [(1, 2)], **server, tls_ca_file=cert)


def test_tls_ca_file_accepts_ca_without_key_usage(tmp_path, monkeypatch):
    create_default_context = ssl.create_default_context

    def create_strict_context(**arguments):
        """Returns an SSL context with Python 3.13's default `verify_flags`, on any Python version."""
        context = create_default_context(**arguments)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    ca_cert, cert, key = issue_certificate_from_minimal_ca(tmp_path, "localhost")
    other_ca_cert, _ = issue_certificate(tmp_path, "other")
    with Mosquitto(tmp_path, f"certfile {cert}", f"keyfile {key}") as broker:
        options = {"server_uri": f"mqtts://localhost:{broker.port}", "topic": "t", "tls_ca_file": ca_cert}
        with open_reader(broker, **options) as reader:
            write_rows("MQTT", SCHEMA, [(1, 2)], **options)
            assert read_payloads(reader, 1) == [b"1,2"]
        for override in {"server_uri": f"mqtts://{broker.address}"}, {"tls_ca_file": other_ca_cert}:
            with pytest.raises(NesError, match="certificate verify failed"):
                write_rows("MQTT", SCHEMA, [(1, 2)], **options | override)


@pytest.mark.parametrize(("source_qos", "expected_count"), [(1, 2), (0, 0)])
def test_status_reports_messages_below_source_qos(broker, source_qos, expected_count):
    publish_messages(broker, "t", [b"0,0"], retain=True)
    table = format_source_sql("MQTT", {"SERVER_URI": broker.address, "TOPIC": "t", "QOS": source_qos})
    topology = load_topology("single-node")
    with Cluster(topology, False) as cluster:
        query = cluster.submit(plan_sql(f"SELECT n FROM {table}", topology), {}, None)
        values = iter_first_column(query)
        assert next(values) == 0
        messages = [("t", b"0,1", 0), ("t", b"0,2", 1), ("t", b"0,3", 0)]
        paho_publish.multiple(messages, "127.0.0.1", broker.port)
        assert sorted(islice(values, 3)) == [1, 2, 3]
        status = query.status()
    assert OperatorGraph(status).sources[0]["qos0_messages"] == expected_count
    assert any("2 messages at QoS 0" in reason for reason in why_no_output(status)) == bool(expected_count)


def test_publish_properties_are_not_part_of_payload(broker):
    properties = Properties(PacketTypes.PUBLISH)
    properties.PayloadFormatIndicator, properties.MessageExpiryInterval = 1, 600
    properties.ContentType, properties.ResponseTopic = "text/csv", "replies"
    properties.CorrelationData, properties.UserProperty = b"\x0b" * 300, [("a", "b"), ("c", "")]
    client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5)
    client.on_connect = lambda *_: client.publish("kühler", b"1,2", 1, properties=properties)
    client.on_publish = lambda *_: client.disconnect()
    with open_reader(broker, topic="kühler") as reader:
        client.connect("127.0.0.1", broker.port)
        client.loop_forever()
        assert read_payloads(reader, 1) == [b"1,2"]


def test_tls_file_paths_pass_through_resolve_path(broker):
    def reject_path(path):
        raise NesError(Code.CannotOpenSink, f"{path} is not allowed")

    with pytest.raises(NesError, match="is not allowed"):
        open_sink(
            "MQTT",
            SCHEMA,
            None,
            reject_path,
            server_uri=f"mqtts://{broker.address}",
            topic="t",
            tls_ca_file="x",
        )


def test_example_emits_alerts_for_sensor_above_threshold(broker, tmp_path):
    script = tmp_path / "alerts.sql"
    script.write_text((EXAMPLE / "alerts.sql").read_text().replace(":1883", f":{broker.port}"))
    simulator_command = [sys.executable, EXAMPLE / "plant.py", f"--port={broker.port}", "--alerts=2"]
    with subprocess.Popen([NES, "run", script, "--topology", EXAMPLE / "topology.yaml"]) as query:
        try:
            output = subprocess.run(simulator_command, check=True, capture_output=True, timeout=120).stdout
        finally:
            query.terminate()
    first, second = (
        {key.lower(): value for key, value in json.loads(line).items()} for line in output.split()
    )
    assert (first["sensor"], second["sensor"], query.returncode) == ("boiler", "boiler", 143)
    assert 92 <= first["average"] <= 98
    assert first["start"] < second["start"]


def test_example_runs_aggregation_on_edge_worker():
    script = (EXAMPLE / "alerts.sql").read_text().replace("\nSELECT", "\nEXPLAIN SELECT")
    command = [NES, "run", "-", "--topology", EXAMPLE / "topology.yaml"]
    plan = subprocess.run(command, input=script, check=True, capture_output=True, text=True).stdout
    edge, server = plan.partition("on edge:8080")[2].split("on server:8080")
    assert ("WINDOW AGG" in edge, "SELECTION" in edge, "SINK(MQTT)" in server) == (True, True, True)
