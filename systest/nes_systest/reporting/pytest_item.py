"""Reports a `Result` as a pytest item."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from nes_systest.reporting.results import Result


class ResultItem(pytest.Item):
    """A pytest item for the test at `line`. It calls `run_test`, and reports failures without a traceback."""

    def __init__(self, *, run_test: Callable[[], Result], line: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._run_test = run_test
        self._line = line

    def runtest(self) -> None:
        result = self._run_test()
        if result.failure:
            pytest.fail(result.format_failure(), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._line - 1, f"{self.path.name}:{self.name}"
