"""The pytest collector for `.test` files, which yields one item per case and combination of settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial

import pytest

from nes_core.errors import NesError
from nes_systest.driver.discovery import SHIPPED_DISABLE_FILE, FileFilter, get_skip_reason, read_groups
from nes_systest.driver.engine import Engine, EngineSession
from nes_systest.driver.parser import load_script
from nes_systest.driver.records import Script
from nes_systest.driver.runner import CaseRun, execute_run
from nes_systest.driver.target import Target
from nes_systest.reporting.pytest_item import ResultItem
from nes_systest.reporting.results import Result, make_load_failure

_ENGINE_KEY = pytest.StashKey[Engine]()


class ScriptFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        self.extra_keyword_matches.update(read_groups(self.path))
        default_filter = FileFilter.from_options((), (), SHIPPED_DISABLE_FILE)
        if not self.session.isinitpath(self.path) and not default_filter.is_selected(self.path):
            self.add_marker(pytest.mark.skip(reason="its group runs only if the file is named"))
        if reason := get_skip_reason(self.path):
            self.add_marker(pytest.mark.skip(reason=reason))
        try:
            script = self._script
        except NesError as error:
            # Report the error as a failing item: a collection error would stop pytest from running any file.
            yield ResultItem.from_parent(
                self, name="load", run_test=partial(self._make_load_failure, error), line=1
            )
            return
        for case in script.cases:
            for settings in case.variants:
                run = CaseRun(script, case, settings)
                line = case.query.location.line
                yield ResultItem.from_parent(
                    self, name=run.label, run_test=partial(self._execute_run, run), line=line
                )

    @cached_property
    def _target(self) -> Target:
        option = self.config.option
        return Target(
            topology=option.systest_topology,
            remote=option.systest_remote,
            profile=option.systest_profile,
            data=option.systest_data,
            timeout=option.systest_timeout,
        )

    @cached_property
    def _script(self) -> Script:
        # The name is the absolute path, since all files share the engine's directory of inline data.
        name = self.path.relative_to(self.path.anchor).with_suffix("").as_posix()
        return load_script(self.path, name, self._target.data)

    @cached_property
    def _engine_session(self) -> EngineSession:
        if _ENGINE_KEY not in self.config.stash:
            stack = ExitStack()
            self.config.add_cleanup(stack.close)
            self.config.stash[_ENGINE_KEY] = stack.enter_context(self._target.open())
        return self.config.stash[_ENGINE_KEY].load_script(self._script)

    def _execute_run(self, run: CaseRun) -> Result:
        try:
            session = self._engine_session
        except NesError as error:
            return self._make_load_failure(error)
        outcome = execute_run(run, session, self._target.timeout)
        return outcome.to_result(self._target.format_command(run.location))

    def _make_load_failure(self, error: NesError) -> Result:
        return make_load_failure(
            self.path.stem, self.path, error, self._target.format_command(str(self.path))
        )
