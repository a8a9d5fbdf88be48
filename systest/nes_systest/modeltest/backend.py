"""The interface between the `modeltest` runner and an engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from nes_systest.modeltest.definitions import ModelTest
from nes_systest.reporting.diff import RowDiff


class PreparedTest(Protocol):
    @property
    def sql(self) -> str:
        """The exact SQL text that this test executes."""

    def run_cases(self) -> Sequence[RowDiff]:
        """Executes the test, and returns one diff per case, which is empty if the case passes.

        Raises `NesError` if execution fails, which the runner reports as `Status.ERROR`.
        """


class ModelTestBackend(Protocol):
    """An engine that runs the tests of one project with one float tolerance."""

    def prepare_test(self, test: ModelTest) -> PreparedTest:
        """Compiles `test`. Raises a NesError with a source location if `test` is invalid."""
