"""Tests which errors the Kafka source and sink retry, and which errors fail the query."""

import math
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
from confluent_kafka import KafkaError
from support.certificates import issue_certificate
from support.connectors import make_batch, open_sink, open_source, write_rows
from support.kafka_harnesses import (
    METADATA,
    PRODUCE,
    KafkaTopic,
    needs_mock,
    override_consumer_config,
    read_values,
)

from nes_core.errors import Code, NesError
from nes_systest.connectors import SCHEMA
from nes_systest.distributed import wait_until
from nes_worker.connectors.kafka import sink as kafka_sink

pytestmark = needs_mock
MISSING_TOPIC_ERROR = KafkaError.UNKNOWN_TOPIC_OR_PART


@pytest.fixture
def topic():
    with closing(KafkaTopic(partition_count=1)) as topic:
        yield topic


@pytest.fixture
def short_missing_topic_timeout(monkeypatch):
    monkeypatch.setattr("nes_worker.connectors.kafka.metadata.MISSING_TOPIC_TIMEOUT_SECONDS", 0.5)
    for module in "kafka.metadata", "kafka.sink":
        monkeypatch.setattr(f"nes_worker.connectors.{module}.METADATA_INTERVAL_SECONDS", 0.1)


def report_topic_missing(topic):
    topic.mock.set_topic_error(topic.name, MISSING_TOPIC_ERROR)
    topic.mock.start_request_tracking()


def write_numbers(writer, numbers):
    writer.write(writer.encode(make_batch(SCHEMA, [(number, 0) for number in numbers])))


@pytest.mark.parametrize(
    ("outage_seconds", "overrides"),
    # Without its grace period for new topics, librdkafka behaves as it does after its first 30 s.
    [(12, {}), (1, {"topic.metadata.propagation.max.ms": 0, "topic.metadata.refresh.interval.ms": 100})],
    ids=["seen by the source", "seen by librdkafka"],
)
def test_source_recovers_from_transient_unknown_topic_error(topic, monkeypatch, outage_seconds, overrides):
    override_consumer_config(monkeypatch, overrides)
    with ThreadPoolExecutor() as executor, topic.open_readers() as (reader,):
        topic.produce_messages([b"1"])
        assert read_values(reader, 1) == [b"1"]
        values = executor.submit(read_values, reader, 1)
        report_topic_missing(topic)
        wait([values], outage_seconds)
        topic.mock.set_topic_error(topic.name, 0)
        topic.produce_messages([b"2"])
        assert values.result() == [b"2"]


def test_restored_source_retries_unknown_topic_error(topic):
    topic.produce_messages([b"1", b"2"])
    report_topic_missing(topic)

    def read_next_value():
        with topic.open_readers([[1, 0]]) as (reader,):
            return read_values(reader, 1)

    with ThreadPoolExecutor() as executor:
        values = executor.submit(read_next_value)
        wait_until(lambda: values.done() or topic.mock.count_requests(METADATA) >= 10)
        topic.mock.set_topic_error(topic.name, 0)
        assert values.result() == [b"2"]


def test_source_fails_on_persistent_unknown_topic_error(topic, short_missing_topic_timeout):
    with topic.open_readers() as (reader,):
        topic.mock.delete_topic(topic.name)
        with pytest.raises(NesError, match=r"Unknown topic or partition, for 0\.5 s") as raised:
            reader.read_messages(1)
    assert raised.value.code is Code.CannotOpenSource


def test_source_fails_immediately_on_initial_unknown_topic_error(topic):
    topic.mock.set_topic_error(topic.name, MISSING_TOPIC_ERROR)
    with pytest.raises(NesError, match=r"Unknown topic or partition$"), topic.open_readers() as readers:
        readers[0].read_messages(1)


def test_sink_preserves_order_across_transient_unknown_topic_error(topic, monkeypatch):
    grace_seconds = 5
    monkeypatch.setitem(
        kafka_sink._PRODUCER_CONFIG, "topic.metadata.propagation.max.ms", grace_seconds * 1000
    )
    with closing(open_sink("Kafka", SCHEMA, **topic.get_options())) as writer:
        write_numbers(writer, range(5))
        writer.flush()
        time.sleep(grace_seconds)  # librdkafka's grace period for a new topic must have expired.
        write_numbers(writer, range(5, 10))
        writer.flush()
        # The sink has replaced its producer. A second replacement, due after half the grace period, would
        # flush and so block until the topic reappears. `writer` uses its own copy of the grace period.
        monkeypatch.setitem(kafka_sink._PRODUCER_CONFIG, "topic.metadata.propagation.max.ms", math.inf)
        report_topic_missing(topic)
        # This error makes librdkafka refresh its metadata.
        topic.mock.set_request_errors(PRODUCE, [MISSING_TOPIC_ERROR])
        write_numbers(writer, range(10, 20))
        wait_until(lambda: topic.mock.count_requests(METADATA) >= 2)
        write_numbers(writer, range(20, 30))
        topic.mock.set_topic_error(topic.name, 0)
    assert [message.value() for message in topic.consume_messages(30, 60)] == [b"%d,0" % n for n in range(30)]


def test_sink_fails_on_persistent_unknown_topic_error(topic, short_missing_topic_timeout):
    topic.mock.set_topic_error(topic.name, MISSING_TOPIC_ERROR)
    with pytest.raises(NesError, match=r"Unknown topic or partition, for 0\.5 s") as raised:
        write_rows("Kafka", SCHEMA, [(1, 2)], **topic.get_options())
    assert raised.value.code is Code.CannotOpenSink


@pytest.fixture(params=["untrusted certificate", "no certificate"])
def rejected_tls_options(request, tmp_path):
    """Starts a TLS 1.3 server, and yields Kafka options whose client certificate is untrusted or absent.

    The server replaces the mock cluster, which does not support TLS.
    """
    certificate, key = issue_certificate(tmp_path, "broker", "-addext", "subjectAltName=IP:127.0.0.1")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    context.load_cert_chain(certificate, key)

    class Handler(BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                context.wrap_socket(self.request.dup(), server_side=True).close()
            # Closing with unread input would reset the connection, which can discard the alert.
            with suppress(OSError):
                self.request.shutdown(socket.SHUT_WR)
                self.request.settimeout(5)
                while self.request.recv(4096):
                    pass

    options = {"topic": "t", "tls": True, "tls_ca_file": certificate}
    if request.param == "untrusted certificate":
        options["tls_cert_file"], options["tls_key_file"] = issue_certificate(tmp_path, "client")
    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor() as executor:
        executor.submit(server.serve_forever, 0.01)
        yield {**options, "bootstrap_servers": f"127.0.0.1:{server.server_address[1]}"}
        server.shutdown()


def test_rejected_client_certificate_fails_source(rejected_tls_options):
    with pytest.raises(NesError, match=r"alert.*check TLS_CERT_FILE") as raised:
        for reader in open_source("Kafka", SCHEMA, **rejected_tls_options).values():
            reader.read_messages(1)
    assert raised.value.code is Code.CannotOpenSource


def test_rejected_client_certificate_fails_sink(rejected_tls_options):
    with pytest.raises(NesError, match=r"alert.*check TLS_CERT_FILE") as raised:
        write_rows("Kafka", SCHEMA, [(1, 2)], **rejected_tls_options)
    assert raised.value.code is Code.CannotOpenSink
