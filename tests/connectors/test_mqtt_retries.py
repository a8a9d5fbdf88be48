"""Tests which disconnects and rejections the MQTT connectors retry, and which fail the query."""

import socket
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from support.connectors import make_batch, open_sink, write_rows
from support.mqtt_harnesses import extend_handshake_timeout, needs_mosquitto, open_reader, read_payloads
from support.mqtt_quota_broker import run_quota_broker

from nes_core.errors import Code, NesError
from nes_systest.brokers import Mosquitto, publish_messages
from nes_systest.connectors import SCHEMA
from nes_systest.distributed import wait_until
from nes_systest.fault_proxy import FaultProxy

TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def use_long_handshake_timeout(monkeypatch):
    extend_handshake_timeout(monkeypatch)


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr("nes_worker.connectors.mqtt.connection._MAX_RETRY_DELAY_SECONDS", 0.1)


def close_and_await_reconnect(client):
    """Shuts down the read side of `client`'s socket, and waits until `client` has a new socket.

    This simulates a FIN from a tunnel.
    """
    connection = client.socket()
    connection.shutdown(socket.SHUT_RD)
    # Linux still delivers data after SHUT_RD, so the next message could otherwise arrive on `connection`.
    wait_until(lambda: client.socket() not in (None, connection), TIMEOUT_SECONDS, "a new connection")


def read_until_closed(reader):
    while reader.read_messages(1 << 20):
        reader.commit(reader.position())


@needs_mosquitto
@pytest.mark.usefixtures("short_backoff")
@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_duplicate_client_id_fails_source(tmp_path, version):
    # The readers use different host names, or this process would assign the second reader another client id.
    options = {"CLIENT_ID": "shared", "MQTT_VERSION": version}
    with (
        Mosquitto(tmp_path) as broker,
        ThreadPoolExecutor() as pool,
        open_reader(broker, **options) as first_reader,
        # The conflict begins when the second reader connects, so opening it may already raise.
        pytest.raises(NesError, match=r"client .* CLIENT_ID") as raised,
        open_reader(broker, **options, SERVER_URI=f"localhost:{broker.port}") as second_reader,
    ):
        futures = [pool.submit(read_until_closed, reader) for reader in (first_reader, second_reader)]
        done, _ = wait(futures, TIMEOUT_SECONDS, FIRST_COMPLETED)
        assert done, "neither reader failed"
        done.pop().result()
    assert raised.value.code is Code.CannotOpenSource
    connection_count = broker.read_log().count(" as shared ")
    assert connection_count >= 8, "the source must fail only after the broker has closed 8 connections"


@needs_mosquitto
@pytest.mark.usefixtures("short_backoff")
@pytest.mark.parametrize("row_count", [100, 100_000], ids=["one_segment", "many_segments"])
def test_oversized_message_fails_sink_under_mqtt_311(tmp_path, row_count):
    options = {"topic": "t", "mqtt_version": "3.1.1", "rows_per_message": row_count}
    with Mosquitto(tmp_path, "max_packet_size 100") as broker, ThreadPoolExecutor() as pool:
        writer = open_sink("MQTT", SCHEMA, server_uri=broker.address, **options)
        writer.write(writer.encode(make_batch(SCHEMA, [(1, 2)] * row_count)))
        try:
            with pytest.raises(NesError, match="maximum packet size") as raised:
                pool.submit(writer.close).result(TIMEOUT_SECONDS)
        finally:
            writer.interrupt()
    assert raised.value.code is Code.CannotOpenSink


@needs_mosquitto
def test_repeated_network_resets_do_not_fail_source(tmp_path):
    with Mosquitto(tmp_path) as broker, FaultProxy(broker.address) as proxy, open_reader(proxy) as reader:
        for number in range(20):
            proxy.cut()
            publish_messages(broker, "t", [b"%d" % number])
            assert read_payloads(reader, 1) == [b"%d" % number]


@needs_mosquitto
def test_repeated_orderly_closes_do_not_fail_source_with_generated_client_id(tmp_path):
    with Mosquitto(tmp_path) as broker, open_reader(broker) as reader:
        for number in range(20):
            publish_messages(broker, "t", [b"%d" % number])
            assert read_payloads(reader, 1) == [b"%d" % number]
            close_and_await_reconnect(reader._client)


@pytest.mark.usefixtures("short_backoff")
def test_sink_retries_in_order_after_quota_exceeded():
    with run_quota_broker(range(30, 52)) as broker:
        write_rows("MQTT", SCHEMA, [(n, n) for n in range(100)], server_uri=broker.address, topic="t")
    assert len(broker.rejected) == 22
    assert broker.accepted == [b"%d,%d" % (n, n) for n in range(100)]


def test_sink_delivers_each_message_once_under_intermittent_quota():
    with run_quota_broker(range(0, 100, 7)) as broker:
        write_rows("MQTT", SCHEMA, [(n, n) for n in range(100)], server_uri=broker.address, topic="t")
    assert sorted(broker.accepted) == sorted(b"%d,%d" % (n, n) for n in range(100))


def test_interrupt_cancels_retries_after_quota_exceeded(caplog):
    with (
        run_quota_broker(range(1000)) as broker,
        closing(open_sink("MQTT", SCHEMA, server_uri=broker.address, topic="t")) as writer,
    ):
        writer.write(writer.encode(make_batch(SCHEMA, [(1, 2)])))
        try:
            wait_until(lambda: len(broker.rejected) > 1, TIMEOUT_SECONDS, "a retry")
        finally:
            writer.interrupt()
    assert "had acknowledged the last 1 messages" in caplog.text


def test_source_retries_subscription_after_quota_exceeded():
    with run_quota_broker(range(2)) as broker, open_reader(broker) as reader:
        wait_until(lambda: reader.position()["subscribed"], TIMEOUT_SECONDS, "the subscription")
    assert (broker.rejected, broker.accepted) == (["SUBSCRIBE"] * 2, ["SUBSCRIBE"])
