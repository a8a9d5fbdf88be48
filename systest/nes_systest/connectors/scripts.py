"""The fault scenarios that every connector with a network link must tolerate."""

from __future__ import annotations

import time
from collections.abc import Callable

from nes_systest.connectors.records import Tally
from nes_systest.connectors.rigs import SinkRig, SourceRig
from nes_systest.connectors.scenario import Scenario
from nes_systest.connectors.watchdog import assert_condition

_FAULT_SECONDS = 0.3
"""The duration of an outage or a stall."""
_RECORD_COUNT = 200


def cut_while_idle(scenario: Scenario) -> None:
    scenario.cut()


def cut_in_mid_stream(scenario: Scenario) -> None:
    for after in 1, 10, 1000:
        scenario.cut(after)
        scenario.send(_RECORD_COUNT)
        scenario.await_fault()
        scenario.drain()


def outage(scenario: Scenario) -> None:
    scenario.proxy.refuse()
    scenario.cut()
    scenario.send(_RECORD_COUNT)
    time.sleep(_FAULT_SECONDS)
    scenario.proxy.heal()


def stall_in_mid_record(scenario: Scenario) -> None:
    scenario.stall(after=10)
    scenario.send(_RECORD_COUNT)
    scenario.await_fault()
    time.sleep(_FAULT_SECONDS)
    scenario.proxy.heal()


def slow_link(scenario: Scenario) -> None:
    scenario.proxy.delay(0.02)


def split_at_every_byte(scenario: Scenario) -> None:
    scenario.proxy.split(1)
    scenario.send(5)
    scenario.drain()
    scenario.proxy.heal()


_DISCONNECTING_SCRIPTS = (cut_while_idle, cut_in_mid_stream, outage)
_LOSSLESS_SCRIPTS = (stall_in_mid_record, slow_link, split_at_every_byte)
SCENARIOS = _DISCONNECTING_SCRIPTS + _LOSSLESS_SCRIPTS


def play(rig: SourceRig | SinkRig, script: Callable[[Scenario], None]) -> Tally:
    """Runs the fault `script` on the connector of `rig`, and returns the final delivery counts.

    Raises `ConnectorFault` if a delivery guarantee of `rig` is violated. All records sent after the
    connection has recovered must arrive, even if `rig.may_lose`.
    """
    with Scenario(rig) as scenario:
        scenario.send(_RECORD_COUNT)
        scenario.drain()
        script(scenario)
        scenario.send(_RECORD_COUNT)
        scenario.drain()
        counts_after_fault = scenario.get_counts()
        assert_condition(
            not counts_after_fault.lost or (rig.may_lose and script not in _LOSSLESS_SCRIPTS),
            f"records were lost: {counts_after_fault}",
        )
        scenario.send(_RECORD_COUNT)
        final_counts = scenario.finish()
    assert_condition(
        final_counts.lost <= counts_after_fault.lost,
        f"records were lost after the link had recovered: {final_counts}",
    )
    assert_condition(not final_counts.repeated or rig.may_repeat, f"records were repeated: {final_counts}")
    assert_condition(not final_counts.garbled, f"records were garbled: {final_counts}")
    return final_counts
