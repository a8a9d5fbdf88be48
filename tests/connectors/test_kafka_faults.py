"""Runs the connector contract and the fault scenarios on the Kafka connectors."""

from contextlib import closing

import pytest
from support.kafka_harnesses import (
    REAL_BROKER,
    BoundedKafkaSourceHarness,
    KafkaSinkHarness,
    KafkaSourceHarness,
)

from nes_systest.connectors import SCENARIOS, SINK_CONTRACT, SOURCE_CONTRACT, Scenario, Tally, play

for_source_and_sink = pytest.mark.parametrize("harness_class", [KafkaSourceHarness, KafkaSinkHarness])
needs_proxy = pytest.mark.skipif(bool(REAL_BROKER), reason="a real broker's clients would bypass the proxy")
CHECKS = {
    KafkaSourceHarness: SOURCE_CONTRACT,
    BoundedKafkaSourceHarness: SOURCE_CONTRACT,
    KafkaSinkHarness: SINK_CONTRACT,
}


@pytest.mark.parametrize(
    ("harness_class", "check"),
    [(harness_class, check) for harness_class in CHECKS for check in CHECKS[harness_class]],
)
def test_kafka_connector_satisfies_contract(harness_class, check):
    with closing(harness_class()) as harness:
        check(harness)


@needs_proxy
@for_source_and_sink
@pytest.mark.parametrize("script", SCENARIOS)
def test_kafka_connector_passes_fault_scenario(harness_class, script):
    with closing(harness_class()) as harness:
        play(harness, script)


@needs_proxy
@for_source_and_sink
def test_connection_resets_lose_none_of_100_000_messages(harness_class):
    with closing(harness_class()) as harness, Scenario(harness) as run:
        for _ in range(5):
            run.cut(after=50_003)
            run.send(20_000)
            run.await_fault()
            run.drain()
        print(counts := run.finish())
    assert counts == Tally(100_000, repeated=counts.repeated if harness.may_repeat else 0)


@needs_proxy
def test_sink_waits_for_initially_unavailable_broker():
    with closing(KafkaSinkHarness()) as harness:
        harness.proxy.refuse()
        with Scenario(harness) as run:
            run.send(50)
            run.driver.send_records(range(0)).result()
            harness.proxy.heal()
            assert run.finish() == Tally(50)
