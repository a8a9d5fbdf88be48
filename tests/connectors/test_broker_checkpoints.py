"""Tests Kafka and MQTT with checkpoints: restore errors, and delivery guarantees across SIGKILL."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.broker_queries import format_source_sql
from support.kafka_harnesses import KafkaTopic, needs_mock
from support.mqtt_harnesses import needs_mosquitto

from nes_core.connectors.protocols import RestoreContext
from nes_core.connectors.registry import open_connector
from nes_core.errors import Code, NesError
from nes_systest.brokers import Mosquitto, publish_messages
from nes_systest.connectors.drivers import create_context, make_source_options
from nes_systest.distributed import wait_until

NES = Path(sys.executable).with_name("nes")
MESSAGES_PER_ROUND = 300


@pytest.fixture
def topic():
    with closing(KafkaTopic(partition_count=2)) as topic:
        yield topic


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


def open_with_checkpoints(connector, raw_options, positions=None):
    options = make_source_options(connector, raw_options)
    return open_connector(options, create_context(options, RestoreContext("job", positions)))


class JobProcess:
    """A `nes run` process that copies column `n` of `source` to a file, with checkpoints enabled.

    Tests kill the process after it has written rows that its last checkpoint does not cover.
    """

    def __init__(self, working_directory, source):
        self._working_directory = working_directory
        self._manifest_path = working_directory / "state" / "query-1" / "manifest.json"
        self._sql = f"SELECT n FROM {source} INTO File('out.csv' AS SINK.FILE_PATH)"

    @contextmanager
    def run_until_killed(self, interval="1h"):
        (self._working_directory / "query.sql").write_text(self._sql)
        flags = "--checkpoint-dir", "state", "--checkpoint-interval", interval
        with subprocess.Popen(
            [NES, "run", "query.sql", *flags], cwd=self._working_directory
        ) as self._process:
            try:
                yield
            finally:
                self._process.kill()

    def wait_for_checkpoint(self, checkpoint_id):
        self._wait_while_running(
            lambda: self._manifest_path.exists() and self.read_checkpoint_id() >= checkpoint_id
        )

    def read_checkpoint_id(self):
        return json.loads(self._manifest_path.read_text())["checkpoint"]

    def wait_for_rows(self, row_count):
        self._wait_while_running(lambda: len(self.count_output_values()) >= row_count)

    def count_output_values(self):
        path = self._working_directory / "out.csv"
        return Counter(map(int, path.read_bytes().split(b"\n")[1:-1] if path.exists() else []))

    def _wait_while_running(self, condition):
        wait_until(lambda: condition() or self._process.poll() is not None, description="the job's progress")
        assert self._process.poll() is None


def make_messages(round_index):
    return [
        b"0,%d" % n for n in range(round_index * MESSAGES_PER_ROUND, (round_index + 1) * MESSAGES_PER_ROUND)
    ]


def run_with_two_kills(job, send):
    """Runs `job` three times, and returns a `Counter` of the values in its output.

    Calls `send` with four rounds of messages: rounds 0 and 2 while `job` runs, and rounds 1 and 3 after `job`
    was killed.
    """
    with job.run_until_killed():
        job.wait_for_checkpoint(1)
        send(make_messages(0))
        job.wait_for_rows(MESSAGES_PER_ROUND)
    send(make_messages(1))
    with job.run_until_killed("50ms"):
        job.wait_for_rows(2 * MESSAGES_PER_ROUND)
        job.wait_for_checkpoint(job.read_checkpoint_id() + 2)
        send(make_messages(2))
    send(make_messages(3))
    with job.run_until_killed():
        job.wait_for_rows(4 * MESSAGES_PER_ROUND)
    return job.count_output_values()


def test_kafka_to_file_is_exactly_once_across_kills(topic, tmp_path):
    topic.produce_messages([b"0,999999"])
    job = JobProcess(tmp_path, format_source_sql("Kafka", {**topic.get_options(), "START_AT": "LATEST"}))
    assert run_with_two_kills(job, topic.produce_messages) == Counter(range(4 * MESSAGES_PER_ROUND))


@needs_mock
def test_kafka_window_query_resumes_after_partition_count_increases(topic, tmp_path):
    source = format_source_sql("Kafka", topic.get_options())
    job = JobProcess(tmp_path, f"(SELECT SUM(n) AS n FROM {source} WINDOW TUMBLING(ts, SIZE 1 SEC))")
    first_messages = [b"100,1", b"100,2", b"1100,10", b"1100,20"]
    topic.produce_messages(first_messages)
    with job.run_until_killed("50ms"):
        job.wait_for_rows(1)
        job.wait_for_checkpoint(job.read_checkpoint_id() + 2)
    topic.recreate_topic(3)
    topic.produce_messages(first_messages[0::2], partition=0)
    topic.produce_messages(first_messages[1::2], partition=1)
    topic.produce_messages([b"1200,40"], partition=2)
    topic.produce_messages([b"2100,0"] * 3)
    with job.run_until_killed():
        job.wait_for_rows(2)
    assert job.count_output_values() == Counter([3, 70])


@needs_mosquitto
@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_mqtt_to_file_is_at_least_once_across_kills(broker, tmp_path, version):
    # Under MQTT 3.1.1, the source must request checkpoints to receive more than the 20 in-flight messages.
    options = {"SERVER_URI": broker.address, "TOPIC": "t", "MQTT_VERSION": version}
    rows = run_with_two_kills(
        JobProcess(tmp_path, format_source_sql("MQTT", options)),
        lambda messages: publish_messages(broker, "t", messages),
    )
    assert set(rows) == set(range(4 * MESSAGES_PER_ROUND))


@pytest.mark.parametrize(
    ("positions", "cause"), [([[0, 0]] * 3, "has 2 partitions, and had 3"), ([[0, 0], [5, 0]], "needs 5")]
)
def test_kafka_restore_fails_if_topic_lacks_saved_offsets(topic, positions, cause):
    with pytest.raises(NesError, match=cause) as raised, topic.open_readers(positions) as readers:
        readers[0].read_messages(1)
    assert raised.value.code is Code.CannotRestoreCheckpoint


@needs_mosquitto
def test_mqtt_restore_fails_once_after_session_loss(broker):
    raw_options = {"SERVER_URI": broker.address, "TOPIC": "t"}
    with closing(open_with_checkpoints("MQTT", raw_options)) as reader:
        wait_until(lambda: reader.position()["subscribed"], description="the subscription")
        positions = {"": {**reader.position(), "client_id": "unknown"}}
    with (
        pytest.raises(NesError, match="has lost the session") as raised,
        closing(open_with_checkpoints("MQTT", raw_options, positions)) as reader,
    ):
        reader.read_messages(1)
    assert raised.value.code is Code.CannotRestoreCheckpoint
    publish_messages(broker, "t", [b"1"], retain=True)
    with closing(open_with_checkpoints("MQTT", raw_options, positions)) as reader:
        assert reader.read_messages(1) == [b"1"]


def test_mqtt_implicit_delimiter_is_rejected_with_checkpoints():
    with pytest.raises(NesError, match="IMPLICIT_MESSAGE_DELIMITER"):
        open_with_checkpoints(
            "MQTT", {"SERVER_URI": "127.0.0.1:1", "TOPIC": "t", "IMPLICIT_MESSAGE_DELIMITER": ""}
        )
