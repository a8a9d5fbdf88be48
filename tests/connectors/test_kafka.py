"""Tests the Kafka connectors: partitions, consumer groups, message keys, credentials and queries."""

import importlib
import sys
from contextlib import closing

import pytest
from support.broker_queries import SELF_JOIN, format_source_sql, stream_first_column
from support.connectors import open_sink, open_source, parse_schema, write_rows
from support.kafka_harnesses import KafkaTopic, needs_mock, read_remaining_messages

from nes_core.errors import Code, NesError
from nes_systest.connectors import SCHEMA


@pytest.fixture
def topic():
    with closing(KafkaTopic(partition_count=2)) as topic:
        yield topic


def format_bounded_source_sql(topic, **options):
    return format_source_sql("Kafka", {**topic.get_options(), "STOP_AT_END": True, **options})


def read_all_and_close(readers):
    values = [value for reader in readers.values() for value in read_remaining_messages(reader)]
    for reader in readers.values():
        reader.close()
    return values


def test_lagging_partition_delays_window_output(topic):
    topic.produce_messages([b"100,1", b"9000,1"], partition=0)
    source = format_source_sql("Kafka", topic.get_options())
    with stream_first_column(
        f"SELECT SUM(n) AS total FROM {source} WINDOW TUMBLING(ts, SIZE 1 SEC)"
    ) as totals:
        topic.produce_messages([b"200,10", b"1200,20"], partition=1)
        assert next(totals) == 11
        topic.produce_messages([b"1300,30", b"2001,40"], partition=1)
        assert next(totals) == 50


def test_self_join_reads_all_messages_on_both_inputs_and_resumes_from_group(topic):
    sql = SELF_JOIN.format(format_bounded_source_sql(topic, GROUP_ID="one"))
    for numbers in range(1000), range(1000, 1500):
        topic.produce_messages([b"%d,%d" % (n, n) for n in numbers])
        with stream_first_column(sql) as values:
            assert sorted(values) == list(numbers)


@needs_mock
def test_query_waits_for_initially_unavailable_broker(topic):
    topic.produce_messages([b"%d,1" % ts for ts in range(2500)])
    topic.proxy.refuse()
    with stream_first_column(
        f"SELECT SUM(n) FROM {format_bounded_source_sql(topic)} WINDOW TUMBLING(ts, SIZE 1 SEC)"
    ) as totals:
        topic.proxy.heal()
        assert list(totals) == [1000, 1000, 500]


def test_stop_at_end_uses_end_offsets_at_open(topic):
    topic.produce_messages([b"1", b"2", None])
    readers = open_source("Kafka", SCHEMA, **topic.get_options(), stop_at_end=True)
    topic.produce_messages([b"3", b"4"])
    assert read_all_and_close(readers) == [b"1", b"2"]


def test_start_at_latest_skips_existing_messages(topic):
    topic.produce_messages([b"old"], partition=1)
    first, second = open_source("Kafka", SCHEMA, **topic.get_options(), start_at="latest").values()
    with closing(first), closing(second):
        topic.produce_messages([b"new"], partition=1)
        assert second.read_messages(100) == [b"new"]
        assert second.position()[0] == 2


@needs_mock
def test_source_fails_if_unread_messages_were_deleted(topic):
    options = {**topic.get_options(), "stop_at_end": True, "group_id": "slow"}
    topic.produce_messages([b"1"], partition=0)
    assert read_all_and_close(open_source("Kafka", SCHEMA, **options)) == [b"1"]
    for _ in range(7):
        topic.produce_messages([bytes(900_000)], partition=0)
    first, second = open_source("Kafka", SCHEMA, **options).values()
    with closing(first), closing(second), pytest.raises(NesError, match="deleted unread"):
        first.read_messages(100)


def test_key_column_assigns_one_partition_per_key_in_order(topic):
    rows = [(f"k{n % 8}", n) for n in range(80)]
    write_rows("Kafka", parse_schema("K VARSIZED, N INT32"), rows, **topic.get_options(), key_column="k")
    messages = topic.consume_messages(80, 60)
    assert len({(message.key(), message.partition()) for message in messages}) == 8
    assert [m.value() for m in messages if m.key() == b"k3"] == [b"k3,%d" % n for n in range(3, 80, 8)]
    with pytest.raises(NesError, match="not one of the columns N, ECHO"):
        open_sink("Kafka", SCHEMA, **topic.get_options(), key_column="k")


def test_oversized_message_fails_sink(topic):
    with pytest.raises(NesError, match="too large"):
        write_rows("Kafka", parse_schema("A VARSIZED"), [("x" * 1_100_000,)], **topic.get_options())


@needs_mock
def test_authentication_failure_names_credential_options(topic):
    options = {**topic.get_options(), "username": "plant", "password": "wrong"}
    with pytest.raises(NesError, match="check USERNAME, PASSWORD"):
        read_all_and_close(open_source("Kafka", SCHEMA, **options))
    with pytest.raises(NesError, match="check USERNAME, PASSWORD"):
        write_rows("Kafka", SCHEMA, [(1, 2)], **options)


def test_tls_file_paths_pass_through_resolve_path(topic):
    def reject_path(path):
        raise NesError(Code.CannotOpenSource, f"{path} is not allowed")

    with pytest.raises(NesError, match="is not allowed"):
        open_source("Kafka", SCHEMA, reject_path, **topic.get_options(), tls=True, tls_ca_file="x")


@pytest.mark.parametrize(
    ("library", "module", "extra"),
    [("confluent_kafka", "kafka.client", "kafka"), ("paho.mqtt.client", "mqtt.connection", "mqtt")],
)
def test_missing_client_library_error_names_extra(monkeypatch, library, module, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, name := f"nes_worker.connectors.{module}", raising=False)
    with pytest.raises(NesError, match=rf"pip install 'nestream\[{extra}\]'"):
        importlib.import_module(name)
