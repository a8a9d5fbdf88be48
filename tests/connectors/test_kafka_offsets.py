"""Tests the Kafka source's positions, and the offsets that the source commits to its consumer group."""

from collections import Counter
from contextlib import closing

import pytest
from confluent_kafka import KafkaError
from support.kafka_harnesses import (
    FIND_COORDINATOR,
    OFFSET_COMMIT,
    KafkaTopic,
    needs_mock,
    override_consumer_config,
    read_remaining_messages,
    read_values,
)

from nes_core.errors import Code, NesError
from nes_systest.distributed import wait_until

pytestmark = needs_mock


@pytest.fixture
def topic():
    with closing(KafkaTopic(partition_count=2)) as topic:
        yield topic


@pytest.fixture
def no_crc_check(monkeypatch):
    """Disables `check.crcs`, because the mock cluster writes transaction markers without a checksum."""
    override_consumer_config(monkeypatch, {"check.crcs": False})


def read_topic(topic, **options):
    with topic.open_readers(stop_at_end=True, **options) as readers:
        return [value for reader in readers for value in read_remaining_messages(reader)]


def test_latest_with_group_reads_message_sent_to_idle_partition_between_runs(topic):
    topic.produce_messages([b"old"], partition=1)
    assert read_topic(topic, group_id="group", start_at="latest") == []
    topic.produce_messages([b"new"], partition=1)
    assert read_topic(topic, group_id="group", start_at="latest") == [b"new"]


def test_latest_with_group_reads_partition_added_between_runs(topic):
    assert read_topic(topic, group_id="group", start_at="latest") == []
    topic.recreate_topic(3, "group")
    topic.produce_messages([b"new"], partition=2)
    assert read_topic(topic, group_id="group", start_at="latest") == [b"new"]


def test_unchanged_offsets_are_committed_again(topic):
    with topic.open_readers(group_id="group"):
        topic.mock.start_request_tracking()
        wait_until(lambda: topic.mock.count_requests(OFFSET_COMMIT), description="a periodic commit")
        assert topic.get_committed_offsets("group") == [0, 0]


@pytest.mark.parametrize("error", [KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.UNKNOWN_MEMBER_ID])
def test_rejected_commit_fails_bounded_query(topic, error):
    topic.produce_messages([b"1"])
    topic.mock.set_request_errors(OFFSET_COMMIT, [error] * 100)
    with pytest.raises(NesError, match='cannot commit offsets for GROUP_ID "group"') as raised:
        read_topic(topic, group_id="group")
    assert raised.value.code is Code.CannotOpenSource


def test_rejected_commit_fails_unbounded_query(topic):
    with topic.open_readers(group_id="group") as (reader, _):
        topic.mock.set_request_errors(OFFSET_COMMIT, [KafkaError.GROUP_AUTHORIZATION_FAILED] * 100)
        topic.produce_messages([b"1"], partition=0)
        with pytest.raises(NesError, match="cannot commit offsets"):
            read_remaining_messages(reader)


def test_rejected_final_commit_is_logged(topic, caplog):
    topic.produce_messages([b"1"], partition=0)
    with topic.open_readers(group_id="group", stop_at_end=True) as (reader, _):
        assert read_values(reader, 1) == [b"1"]
        topic.mock.set_request_errors(OFFSET_COMMIT, [KafkaError.GROUP_AUTHORIZATION_FAILED] * 100)
        reader.commit(reader.position())
    assert "before its last offsets were committed" in caplog.text


@pytest.mark.parametrize(
    ("checkpoint", "error"),
    [([], KafkaError.UNKNOWN_MEMBER_ID), (None, KafkaError.COORDINATOR_LOAD_IN_PROGRESS)],
    ids=["rejected under checkpoints", "transient"],
)
def test_failed_commit_is_counted_and_retried(topic, checkpoint, error):
    counters = Counter()
    with topic.open_readers(
        checkpoint, lambda name, amount: counters.update({name: amount}), group_id="group"
    ) as (reader, _):
        topic.mock.set_request_errors(OFFSET_COMMIT, [error] * 100)
        topic.produce_messages([b"1"], partition=0)
        read_values(reader, 1)
        reader.commit(reader.position())
        wait_until(lambda: counters["failed_commits"], description="a failed commit")
        topic.mock.set_request_errors(OFFSET_COMMIT, [])
        wait_until(lambda: topic.get_committed_offsets("group") == [1, 0], description="a successful commit")
        topic.produce_messages([b"2"], partition=0)
        assert read_values(reader, 1) == [b"2"]


def test_group_acl_is_required_only_with_group_id(topic):
    topic.produce_messages([b"1", b"2"])
    topic.mock.set_request_errors(FIND_COORDINATOR, [KafkaError.GROUP_AUTHORIZATION_FAILED] * 1000)
    # The latency makes the coordinator's error arrive before the messages.
    topic.mock.set_latency(20)
    assert read_topic(topic) == [b"1", b"2"]
    with pytest.raises(NesError, match=r"(?i)group authorization failed"):
        read_topic(topic, group_id="group")


@pytest.mark.parametrize("uses_checkpoint", [False, True])
def test_retention_of_last_transaction_marker_is_not_reported_as_data_loss(
    topic, no_crc_check, uses_checkpoint
):
    topic.produce_messages([b"1"], partition=0)
    topic.write_transaction_markers()
    with topic.open_readers(group_id="group", stop_at_end=True) as readers:
        assert [read_remaining_messages(reader) for reader in readers] == [[b"1"], []]
        checkpoint = [reader.position() for reader in readers] if uses_checkpoint else None
    topic.mock.delete_records(topic.name, 0, before_offset=2)
    topic.produce_messages([b"2"], partition=0)
    with topic.open_readers(checkpoint, group_id="group") as (reader, _):
        assert read_values(reader, 1) == [b"2"]


def test_unbounded_source_advances_past_transaction_marker(topic, no_crc_check):
    topic.produce_messages([b"1"], partition=0)
    with topic.open_readers() as (reader, _):
        assert reader.read_messages(100) == [b"1"]
        topic.write_transaction_markers()
        assert reader.read_messages(100) == [b""]
        assert reader.position()[0] == 2


@pytest.mark.parametrize(
    ("stop_at_end", "expected"), [(False, [[b"2", b"4"], [b"1", b"3", b"5"]]), (True, [[b"2"], [b"1"]])]
)
def test_restore_accepts_offset_and_end_pairs(topic, stop_at_end, expected):
    """Restores the position format of released versions: `[offset, end]` under the key `TOPIC[partition]`."""
    topic.produce_messages([b"%d" % n for n in range(6)])
    with topic.open_readers([[1, 2], [0, 1]], stop_at_end=stop_at_end) as readers:
        assert [reader.position() for reader in readers] == [[1, 2], [0, 1]]
        values = [
            read_remaining_messages(reader) if stop_at_end else read_values(reader, len(expected_values))
            for reader, expected_values in zip(readers, expected, strict=True)
        ]
    assert values == expected
