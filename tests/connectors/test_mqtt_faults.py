"""Runs the connector contract and the fault scenarios on the MQTT connectors, against Mosquitto."""

from contextlib import closing

import pytest
from support.mqtt_harnesses import MqttSinkHarness, MqttSourceHarness, needs_mosquitto

from nes_systest.brokers import Mosquitto
from nes_systest.connectors import SCENARIOS, SINK_CONTRACT, SOURCE_CONTRACT, Scenario, play
from nes_systest.connectors.scripts import cut_in_mid_stream

pytestmark = needs_mosquitto
for_source_and_sink = pytest.mark.parametrize("harness_class", [MqttSourceHarness, MqttSinkHarness])


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


@pytest.mark.parametrize(
    ("harness_class", "check"),
    [
        *((MqttSourceHarness, check) for check in SOURCE_CONTRACT),
        *((MqttSinkHarness, check) for check in SINK_CONTRACT),
    ],
)
def test_mqtt_connector_satisfies_contract(broker, harness_class, check):
    with closing(harness_class(broker)) as harness:
        check(harness)


@for_source_and_sink
@pytest.mark.parametrize("script", SCENARIOS)
def test_mqtt_connector_passes_fault_scenario(broker, harness_class, script):
    with closing(harness_class(broker)) as harness:
        play(harness, script)


@for_source_and_sink
def test_connection_resets_lose_no_messages_under_mqtt_311(broker, harness_class):
    with closing(harness_class(broker, MQTT_VERSION="3.1.1")) as harness:
        play(harness, cut_in_mid_stream)


@for_source_and_sink
def test_resets_and_broker_restart_lose_none_of_100_000_messages(broker, harness_class):
    with closing(harness_class(broker)) as harness, Scenario(harness) as run:
        for round_index in range(10):
            (run.stall if round_index == 5 else run.cut)(after=100_003)
            run.send(10_000)
            run.await_fault()
            if round_index == 5:
                restart_broker_during_transfer(run, broker, harness_class)
            run.drain()
        counts = run.finish()
        print(counts)
        assert harness.proxy.connections > 10
    assert (counts.sent, counts.lost, counts.garbled) == (100_000, 0, 0)


def restart_broker_during_transfer(run, broker, harness_class):
    if harness_class is MqttSourceHarness:
        # The harness's publisher does not reconnect, so it must finish before the restart.
        run.driver.send_records(range(0)).result()
    assert run.get_counts().lost
    broker.stop()
    run.cut()
    broker.start()


def test_sink_waits_for_initially_unavailable_broker(broker):
    with closing(MqttSinkHarness(broker)) as harness:
        harness.proxy.refuse()
        with Scenario(harness) as run:
            run.send(50)
            run.driver.send_records(range(0)).result()
            harness.proxy.heal()
            assert run.finish().lost == 0
