"""Tests that the connector kit detects injected defects: loss, duplication, corruption and hangs."""

import re
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.tcp_harnesses import TcpSinkHarness, TcpSourceHarness

from nes_core.connectors.protocols import Interrupted
from nes_systest.connectors import ConnectorFault, Tally, contract, lines, play, scripts
from nes_systest.connectors.records import DeliveryTracker
from nes_worker.connectors.tcp.sink import TcpWriter
from nes_worker.connectors.tcp.source import TcpReader

ORIGINAL_READ_INTO, ORIGINAL_WRITE = TcpReader.read_into, TcpWriter.write


@pytest.fixture
def block_until_teardown():
    teardown_started = threading.Event()
    yield lambda *_: teardown_started.wait()
    teardown_started.set()


def assert_check_fails(harness_class, message_pattern, check, **attributes):
    with closing(harness_class()) as rig, pytest.raises(ConnectorFault, match=message_pattern):
        vars(rig).update(attributes)
        check(rig)


def test_tracker_counts_lost_duplicate_and_corrupt_records():
    tracker = DeliveryTracker()
    first, second, third, _ = lines(tracker.allocate_numbers(4))
    tracker.track_records(
        b"N,ECHO\n" + first * 3 + second + third[:-2] + b"\n" + third[:5] + first + lines([4])[0]
    )
    assert tracker.get_counts() == Tally(sent=4, lost=2, repeated=2, garbled=3)


def test_kit_detects_sink_that_drops_records(monkeypatch):
    encode = TcpWriter.encode
    monkeypatch.setattr(TcpWriter, "encode", lambda self, batch: encode(self, batch[1:]))
    assert_check_fails(
        TcpSinkHarness, r"3000 records, \d+ lost", contract.delivers_all_before_the_end, patience_seconds=1
    )


def test_kit_detects_sink_that_duplicates_records(monkeypatch):
    monkeypatch.setattr(
        TcpWriter, "write", lambda self, text: [ORIGINAL_WRITE(self, text), ORIGINAL_WRITE(self, text)]
    )
    assert_check_fails(TcpSinkHarness, "0 lost, 3001 repeated", contract.delivers_each_record_once)
    assert_check_fails(
        TcpSinkHarness, "were repeated", lambda rig: play(rig, scripts.slow_link), may_repeat=False
    )


def test_kit_detects_sink_without_backpressure(monkeypatch):
    monkeypatch.setattr(contract, "_MAX_BUFFERED_RECORDS", 100_000)
    monkeypatch.setattr(contract, "_BLOCKED_CALL_SECONDS", 60)
    monkeypatch.setattr(TcpWriter, "write", lambda self, text: None)
    assert_check_fails(TcpSinkHarness, "records that it cannot deliver", contract.stops_while_blocked)


def test_kit_detects_uninterruptible_write(monkeypatch, block_until_teardown):
    monkeypatch.setattr(TcpWriter, "write", block_until_teardown)
    assert_check_fails(
        TcpSinkHarness, "a write of a stopped query hangs", contract.stops_while_blocked, patience_seconds=1
    )


def test_kit_detects_read_that_blocks_after_close(monkeypatch, block_until_teardown):
    monkeypatch.setattr(TcpReader, "read_into", lambda *_: block_until_teardown() * 0)
    assert_check_fails(
        TcpSourceHarness, "a read of a closed source hangs", contract.stops_in_silence, patience_seconds=1
    )


def test_kit_detects_record_loss_when_may_lose_is_false():
    assert_check_fails(
        TcpSourceHarness,
        "records were lost",
        lambda rig: play(rig, scripts.outage),
        may_lose=False,
        patience_seconds=1,
    )


def test_kit_detects_connection_reset_reported_as_end_of_input(monkeypatch):
    def read_into(self, buffer):
        with suppress(Interrupted):
            return ORIGINAL_READ_INTO(self, buffer)
        return 0

    monkeypatch.setattr(TcpReader, "read_into", read_into)
    assert_check_fails(
        TcpSourceHarness,
        "the stream ended, but its input had not",
        lambda rig: play(rig, scripts.cut_while_idle),
    )


def test_kit_detects_partial_record_retained_across_reconnect(monkeypatch):
    def read_into(self, buffer):
        while True:
            with suppress(Interrupted):
                return ORIGINAL_READ_INTO(self, buffer)

    monkeypatch.setattr(TcpReader, "read_into", read_into)
    assert_check_fails(TcpSourceHarness, "were garbled", lambda rig: play(rig, scripts.cut_in_mid_stream))


def test_kit_detects_accepted_invalid_option():
    assert_check_fails(
        TcpSourceHarness,
        "were accepted",
        contract.refuses_invalid_options,
        invalid_options=[{"SOCKET_PORT": 80}],
    )


def test_documented_examples_pass(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "connector-tests.md").read_text()
    (tmp_path / "test_manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    command = [sys.executable, "-m", "pytest", "-q"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
