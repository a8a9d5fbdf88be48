"""The contract checks, which every connector must pass without faults. Each check needs a new rig."""

from __future__ import annotations

import time
from collections.abc import Mapping
from concurrent.futures import wait

from nes_core.errors import Code, NesError
from nes_systest.connectors.drivers import make_sink_options, make_source_options
from nes_systest.connectors.records import Tally
from nes_systest.connectors.resume_checks import resumes_reading, resumes_writing
from nes_systest.connectors.rigs import SinkRig, SourceRig
from nes_systest.connectors.scenario import Scenario
from nes_systest.connectors.watchdog import ConnectorFault, assert_condition

_BLOCKED_CALL_SECONDS = 0.2
"""The duration after which a call is considered blocked.

CPU load can cause a check to miss a bug, but never causes a spurious failure.
"""
_MAX_BUFFERED_RECORDS = 10_000_000
_RECORDS_PER_WRITE = 20_000


def accepts_valid_options(rig: SourceRig | SinkRig) -> None:
    _parse_rig_options(rig, {})


def refuses_invalid_options(rig: SourceRig | SinkRig) -> None:
    """Checks that an unknown option and each entry of `rig.invalid_options` raise error 1000.

    The error message must contain the option's name.
    """
    for changes in ({"NO_SUCH_OPTION": 1}, *rig.invalid_options):
        try:
            _parse_rig_options(rig, changes)
        except NesError as error:
            assert_condition(
                error.code is Code.InvalidConfigParameter, f"{changes} should be error 1000: {error}"
            )
            names_option = any(key.upper() in error.message.upper() for key in changes)
            assert_condition(names_option, f"the error for {changes} names none of these options: {error}")
        else:
            raise ConnectorFault(f"the invalid options {changes} were accepted")


def delivers_each_record_once(rig: SourceRig | SinkRig) -> None:
    """Checks that the connector of `rig` delivers each record exactly once.

    If `rig.live` is true, a single record must also arrive without further input.
    """
    with Scenario(rig) as scenario:
        scenario.send(1)
        if rig.live:
            assert_condition(
                scenario.wait_until(lambda: not scenario.get_counts().lost),
                "a single record stayed in a buffer, or was lost",
            )
        scenario.send(3000)
        scenario.finish()
        _assert_exactly_once_delivery(scenario)


def ends_without_records(rig: SourceRig | SinkRig) -> None:
    with Scenario(rig) as scenario:
        scenario.driver.finish()
        _assert_exactly_once_delivery(scenario)


def delivers_all_before_the_end(rig: SourceRig | SinkRig) -> None:
    """Checks that the connector of `rig` loses no in-flight record at end of input or on `close`."""
    with Scenario(rig) as scenario:
        scenario.send(3000)
        if isinstance(rig, SourceRig) and not rig.ends:
            scenario.drain()
        scenario.driver.finish()
        _assert_exactly_once_delivery(scenario)


def closes_twice(rig: SourceRig | SinkRig) -> None:
    with Scenario(rig) as scenario:
        scenario.send(10)
        scenario.finish()
        scenario.driver.close()
        _assert_exactly_once_delivery(scenario)


def stops_in_mid_stream(rig: SourceRig | SinkRig) -> None:
    with Scenario(rig) as scenario:
        scenario.send(3000)
        if rig.live:
            assert_condition(
                scenario.wait_until(lambda: scenario.get_counts().lost < 3000), "no record arrived"
            )
        scenario.driver.cancel()


def stops_in_silence(rig: SourceRig) -> None:
    """Checks that the source of `rig` reports no end of input while idle, and that `close` unblocks it."""
    with Scenario(rig) as scenario:
        if rig.live:
            time.sleep(_BLOCKED_CALL_SECONDS)
        scenario.driver.cancel()


def stops_while_blocked(rig: SinkRig) -> None:
    """Checks that `write` blocks after `rig.block()`, and that `interrupt` unblocks that `write`."""
    with Scenario(rig) as scenario:
        if rig.block():
            for first in range(0, _MAX_BUFFERED_RECORDS, _RECORDS_PER_WRITE):
                write = scenario.driver.send_records(range(first, first + _RECORDS_PER_WRITE))
                if wait([write], _BLOCKED_CALL_SECONDS).not_done:
                    break
                write.result()
            else:
                raise ConnectorFault(f"the sink took {_MAX_BUFFERED_RECORDS} records that it cannot deliver")
        scenario.driver.cancel()


def _parse_rig_options(rig: SourceRig | SinkRig, changes: Mapping[str, object]) -> None:
    parse = make_source_options if isinstance(rig, SourceRig) else make_sink_options
    parse(rig.connector, {**rig.options(), **changes})


def _assert_exactly_once_delivery(scenario: Scenario) -> None:
    discarded = (
        scenario.get_counts().sent if isinstance(scenario.rig, SinkRig) and scenario.rig.discards else 0
    )
    if scenario.rig.live and isinstance(scenario.rig, SinkRig):
        # The last records may still be in flight from the service to the rig.
        scenario.wait_until(lambda: scenario.get_counts().lost <= discarded)
    counts = scenario.get_counts()
    assert_condition(counts == Tally(counts.sent, lost=discarded), f"without any fault: {counts}")


_COMMON_CHECKS = (
    accepts_valid_options,
    refuses_invalid_options,
    delivers_each_record_once,
    ends_without_records,
    delivers_all_before_the_end,
    closes_twice,
    stops_in_mid_stream,
)
SOURCE_CONTRACT = (*_COMMON_CHECKS, stops_in_silence, resumes_reading)
SINK_CONTRACT = (*_COMMON_CHECKS, stops_while_blocked, resumes_writing)
