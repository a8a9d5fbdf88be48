"""Tests the Kafka source with many partitions: resource usage, backpressure and partition discovery."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from support.broker_queries import format_source_sql
from support.kafka_harnesses import (
    FETCH,
    LIST_OFFSETS,
    METADATA,
    KafkaTopic,
    needs_mock,
    read_remaining_messages,
    read_values,
)

from nes_coordinator.sql import parse_script
from nes_core.errors import SourceLocation
from nestream.session import Session

pytestmark = needs_mock


@pytest.fixture
def topic():
    with closing(KafkaTopic(partition_count=2)) as topic:
        # These API versions have no topic ids, so clients observe `recreate_topic` as added partitions.
        topic.mock.set_maximum_api_version(METADATA, 9)
        topic.mock.set_maximum_api_version(FETCH, 12)
        yield topic


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr("nes_worker.connectors.kafka.split_buffers._MAX_PARTITION_CAPACITY_BYTES", 200_000)


def encode_numbers(numbers):
    return [b"%d" % number for number in numbers]


def count_process_entries(directory):
    return len(list(Path("/proc/self", directory).iterdir()))


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it reads the /proc file system")
def test_thread_and_descriptor_counts_do_not_grow_with_partition_count():
    values = encode_numbers(range(48))
    with closing(KafkaTopic(partition_count=48, broker_count=6)) as topic:
        topic.produce_messages(values)
        thread_count, descriptor_count = count_process_entries("task"), count_process_entries("fd")
        with topic.open_readers() as readers:
            assert [read_values(reader, 1)[0] for reader in readers] == values
            assert count_process_entries("task") - thread_count < 48
            # This includes the mock cluster's end of each connection.
            assert count_process_entries("fd") - descriptor_count < 96


def test_source_batches_offset_requests_for_100_partitions():
    values = encode_numbers(range(100))
    with closing(KafkaTopic(partition_count=100)) as topic:
        topic.produce_messages(values)
        topic.mock.set_latency(60)
        topic.mock.start_request_tracking()
        with topic.open_readers(stop_at_end=True) as readers:
            assert len(readers) == 100
            assert [value for reader in readers for value in read_remaining_messages(reader)] == values
        assert 0 < topic.mock.count_requests(LIST_OFFSETS) < 20


def test_unread_split_has_bounded_buffer_and_does_not_block_others(topic, small_buffers):
    values = encode_numbers(range(100_000))
    topic.produce_messages(values, partition=0)
    with topic.open_readers() as (first, second):
        received = first.read_messages(1)
        topic.produce_messages(values, partition=1)
        assert read_values(second, len(values)) == values
        received += first.read_messages(1 << 30)
        assert len(received) < len(values) // 4
        assert received + read_values(first, len(values) - len(received)) == values


def test_skewed_partitions_with_full_buffers_finish_under_checkpoints(topic, small_buffers, tmp_path):
    topic.produce_messages([b"%d,1" % (n // 10) for n in range(100_000)], partition=0)
    topic.produce_messages([b"%d,1" % (n * 10) for n in range(100_000)], partition=1)
    source = format_source_sql("Kafka", {**topic.get_options(), "STOP_AT_END": True})
    output_path = tmp_path / "out.csv"
    query = f"SELECT SUM(n) FROM {source} WINDOW TUMBLING(ts, SIZE 100 SEC)"
    (statement,) = parse_script(
        f"{query} INTO File('{output_path}' AS SINK.FILE_PATH)", SourceLocation("q.sql", 1, 1)
    )
    with Session(checkpoint_dir=tmp_path / "state", checkpoint_interval=0.005) as session:
        assert session.execute(statement).wait(120)
    assert output_path.read_text().split()[1:] == ["110000", *["10000"] * 9]


def test_closing_finished_split_does_not_close_other_splits(topic):
    topic.produce_messages([b"1"], partition=1)
    with topic.open_readers(stop_at_end=True) as (first, second):
        assert read_remaining_messages(first) == []
        first.close()
        assert read_remaining_messages(second) == [b"1"]


@pytest.mark.parametrize("is_broker_down", [False, True])
def test_added_partitions_are_read_from_first_offset(topic, is_broker_down):
    if is_broker_down:
        topic.proxy.refuse()
    with topic.open_readers() as readers:
        topic.proxy.heal()
        # A split without a partition ends once the source has found the first two partitions.
        assert [reader.read_messages(1) for reader in readers[2:]] == [[]] * (62 if is_broker_down else 0)
        topic.recreate_topic(5)
        topic.produce_messages(encode_numbers(range(5)))
        assert sorted(read_values(readers[0], 3)) == [b"0", b"2", b"4"]
        assert sorted(read_values(readers[1], 2)) == [b"1", b"3"]


@pytest.mark.parametrize("is_broker_down", [False, True])
def test_added_partitions_are_restored_with_or_without_saved_offsets(topic, is_broker_down):
    with topic.open_readers([], start_at="latest") as (first, second):
        checkpoint = [first.position()]
        topic.recreate_topic(4)
        topic.produce_messages([b"unread"], partition=2)
        topic.produce_messages([b"read"], partition=3)
        assert read_values(second, 1) == [b"read"]
        checkpoint.append(second.position())
    topic.produce_messages(encode_numbers(range(4)))
    if is_broker_down:
        topic.proxy.refuse()
    with topic.open_readers(json.loads(json.dumps(checkpoint)), start_at="latest") as readers:
        topic.proxy.heal()
        expected = [[b"0"], [b"1"], [b"unread", b"2"], [b"3"]]
        assert [
            read_values(readers[n], len(expected_values)) for n, expected_values in enumerate(expected)
        ] == expected


def test_partitions_of_one_split_are_merged_by_timestamp():
    with closing(KafkaTopic(partition_count=65)) as topic:
        topic.produce_messages(encode_numbers(range(1, 40_000, 2)), partition=0, get_timestamp=int)
        topic.produce_messages(encode_numbers(range(2, 40_000, 2)), partition=64, get_timestamp=int)
        topic.proxy.refuse()
        with topic.open_readers() as readers:
            topic.proxy.heal()
            assert read_values(readers[0], 39_999) == encode_numbers(range(1, 40_000))
