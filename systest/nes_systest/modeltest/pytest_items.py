"""The pytest collector for the SQL test files of a model project."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest

from nes_coordinator.project.layout import NESTREAM_FILE
from nes_core.errors import NesError
from nes_systest.defaults import DEFAULT_TOPOLOGY
from nes_systest.modeltest.options import ModelTestOptions
from nes_systest.modeltest.parser import ParsedTest, read_project_tests
from nes_systest.modeltest.runner import ModelTestRunner
from nes_systest.reporting.pytest_item import ResultItem
from nes_systest.reporting.results import Result, make_load_failure


class _ProjectSuite:
    """Loads the project at `root` and opens its backend once, for all test files of that project."""

    def __init__(self, root: Path, config: pytest.Config) -> None:
        option = config.option
        uses_cluster = (root / NESTREAM_FILE).is_file() and (
            option.systest_remote or option.systest_topology != DEFAULT_TOPOLOGY
        )
        self._options = ModelTestOptions(
            root,
            option.modeltest_vars,
            option.modeltest_target,
            option.modeltest_tolerance,
            topology=option.systest_topology if uses_cluster else None,
            remote=uses_cluster and option.systest_remote,
        )
        self._project = self._options.load_project()
        self._exit_stack = ExitStack()
        config.add_cleanup(self._exit_stack.close)
        self.tests_by_path: dict[Path, list[ParsedTest]] = defaultdict(list)
        for parsed_test in read_project_tests(self._project):
            self.tests_by_path[parsed_test.path.resolve()].append(parsed_test)

    @cached_property
    def _runner(self) -> ModelTestRunner:
        return ModelTestRunner(
            self._project,
            self._exit_stack.enter_context(self._options.open_backend(self._project)),
            self._options,
        )

    def run_test(self, parsed_test: ParsedTest) -> Result:
        try:
            return self._runner.run_test(parsed_test)
        except NesError as error:
            return make_load_failure(parsed_test.name, parsed_test.path, error, "")


_SUITES_KEY = pytest.StashKey[dict[Path, _ProjectSuite]]()


class ModelTestFile(pytest.File):
    def __init__(self, *, project_root: Path, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._project_root = project_root

    def collect(self) -> Iterator[pytest.Item]:
        suites = self.config.stash.setdefault(_SUITES_KEY, {})
        try:
            if self._project_root not in suites:
                suites[self._project_root] = _ProjectSuite(self._project_root, self.config)
        except NesError as error:
            run_test = partial(make_load_failure, self.path.stem, self.path, error, "")
            yield ResultItem.from_parent(self, name="load", run_test=run_test, line=1)
            return
        suite = suites[self._project_root]
        for test in suite.tests_by_path[self.path.resolve()]:
            run_test = partial(suite.run_test, test)
            yield ResultItem.from_parent(self, name=test.name, run_test=run_test, line=test.location.line)
