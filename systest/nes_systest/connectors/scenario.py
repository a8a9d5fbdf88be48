"""Runs a connector under the control of a test script, which sends records and injects faults."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Self

from nes_systest.connectors.drivers import Driver, SinkDriver, SourceDriver
from nes_systest.connectors.records import DeliveryTracker, Tally
from nes_systest.connectors.rigs import SinkRig, SourceRig
from nes_systest.connectors.watchdog import assert_condition
from nes_systest.fault_proxy import FaultProxy, Toward

_POLL_SECONDS = 0.005
_PROBE_INTERVAL_SECONDS = 0.05
_RECORDS_PER_SEND = 1000


class Scenario:
    """Controls the source or sink of `rig` through one interface, so that one script can test either."""

    def __init__(self, rig: SourceRig | SinkRig) -> None:
        self.rig = rig
        self._tracker = DeliveryTracker()
        self.driver: Driver = (
            SourceDriver(rig, self._tracker) if isinstance(rig, SourceRig) else SinkDriver(rig, self._tracker)
        )
        self.toward = Toward.CLIENT if isinstance(rig, SourceRig) else Toward.SERVER
        """The direction in which records pass through the proxy."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.driver.cancel()
        except Exception as cancel_error:
            if not error:
                raise
            error.add_note(f"Cancelling failed too: {cancel_error}")
        finally:
            self.driver.stop_executor()

    @property
    def proxy(self) -> FaultProxy:
        if not self.rig.proxy:
            raise ValueError(f"{type(self.rig).__name__} has no proxy")
        return self.rig.proxy

    def send(self, count: int) -> None:
        """Sends the next `count` records, in the background."""
        numbers = self._tracker.allocate_numbers(count)
        for first in range(0, count, _RECORDS_PER_SEND):
            self.driver.send_records(numbers[first : first + _RECORDS_PER_SEND])

    def cut(self, after: int = 0) -> None:
        """Resets the proxy's connections after `after` more bytes are forwarded in the direction `toward`."""
        self.proxy.cut(after, self.toward)

    def stall(self, after: int = 0) -> None:
        self.proxy.stall(after, self.toward)

    def await_fault(self) -> None:
        """Waits until the pending `cut` or `stall` has been injected."""
        assert_condition(
            self.wait_until(lambda: not self.proxy.has_pending_fault),
            "the bytes before the fault were never sent",
        )

    def drain(self) -> None:
        """Waits until all sent records have arrived or, if `rig.may_lose`, until a later probe has."""
        if self.rig.may_lose:
            self._send_probes()
        else:
            self.wait_until(lambda: not self.get_counts().lost)

    def finish(self) -> Tally:
        """Drains the records, ends the stream gracefully and returns the delivery counts."""
        if self.rig.live:
            self.drain()
            # Duplicates may follow the last record, but they precede a probe that is sent later.
            if not self.rig.may_lose and not self.get_counts().lost:
                self._send_probes()
        self.driver.finish()
        return self.get_counts()

    def get_counts(self) -> Tally:
        self.driver.poll_results()
        return self._tracker.get_counts()

    def wait_until(self, condition: Callable[[], bool]) -> bool:
        """Polls `condition`, and returns True once it is true.

        Returns False after `rig.patience_seconds` without a new record. Re-raises any exception of the
        connector.
        """
        last_lost_count, deadline = -1, 0.0
        while not condition():
            if (lost_count := self.get_counts().lost) != last_lost_count:
                last_lost_count, deadline = lost_count, time.monotonic() + self.rig.patience_seconds
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _send_probes(self) -> None:
        """Sends a probe record and waits for its delivery, with retries if `rig.may_lose`.

        Once a probe arrives, every earlier record has either arrived or been lost.
        """
        first_probe = self._tracker.allocate_probe()
        send_future, send_time = self.driver.send_records(first_probe), time.monotonic()

        def has_probe_arrived() -> bool:
            nonlocal send_future, send_time
            is_retry_due = time.monotonic() > send_time + _PROBE_INTERVAL_SECONDS
            if self.rig.may_lose and send_future.done() and is_retry_due:
                send_future = self.driver.send_records(self._tracker.allocate_probe())
                send_time = time.monotonic()
            return self._tracker.has_probe_since(first_probe)

        assert_condition(self.wait_until(has_probe_arrived), f"records no longer arrive: {self.get_counts()}")
