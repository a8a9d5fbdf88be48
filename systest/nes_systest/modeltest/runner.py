"""Runs one parsed test on a backend and builds its result."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nes_coordinator.project.graph import Project
from nes_coordinator.project.text import format_path
from nes_core.errors import NesError
from nes_systest.modeltest.artifacts import ArtifactStore
from nes_systest.modeltest.backend import ModelTestBackend
from nes_systest.modeltest.definitions import Case
from nes_systest.modeltest.options import ModelTestOptions
from nes_systest.modeltest.parser import ParsedTest
from nes_systest.modeltest.resolver import resolve_test
from nes_systest.reporting.diff import DEFAULT_ROW_LIMIT, RowDiff
from nes_systest.reporting.results import Failure, Result, Status

_MAX_MESSAGE_LENGTH = 600


@dataclass(frozen=True)
class ModelTestRunner:
    project: Project
    backend: ModelTestBackend
    options: ModelTestOptions
    artifact_store: ArtifactStore | None = None
    verbose: bool = False

    def run_test(self, parsed_test: ParsedTest) -> Result:
        start_time, artifact_note = time.perf_counter(), ""
        suite = parsed_test.path.relative_to(self.project.root).as_posix()
        result = Result(suite, parsed_test.name, parsed_test.location, Status.PASSED)
        try:
            test = resolve_test(parsed_test, self.project)
            labels = ", ".join(case.label for case in test.cases)
            result = replace(result, subject=labels, note="; ".join(test.warnings))
            prepared = self.backend.prepare_test(test)
            if self.artifact_store:
                artifact_note = f"SQL: {format_path(self.artifact_store.write_sql(test, prepared.sql))}"
            if failure := self._summarize_diffs(test.cases, prepared.run_cases()):
                result = replace(result, status=Status.FAILED, failure=failure)
        except NesError as error:
            truncated_error = NesError(error.code, self._truncate_message(error.message), worker=error.worker)
            failure = Failure.from_error(truncated_error, artifact_note)
            result = replace(
                result, location=error.position or parsed_test.location, status=Status.ERROR, failure=failure
            )
        rerun_command = self.options.format_rerun_command(self.project, parsed_test) if result.failure else ""
        return replace(result, seconds=time.perf_counter() - start_time, rerun_command=rerun_command)

    def _summarize_diffs(self, cases: Sequence[Case], diffs: Sequence[RowDiff]) -> Failure | None:
        row_limit = None if self.verbose else DEFAULT_ROW_LIMIT
        failed_cases = [(case.label, diff) for case, diff in zip(cases, diffs, strict=True) if diff]
        failures = [
            Failure(f"{label}: {diff.summary}", diff.format_table(row_limit)) for label, diff in failed_cases
        ]
        if len(failures) <= 1:
            return failures[0] if failures else None
        return Failure(
            f"the rows differ in {', '.join(label for label, _ in failed_cases)}",
            "\n".join(f"{failure.summary}\n{failure.details}" for failure in failures),
        )

    def _truncate_message(self, message: str) -> str:
        """Returns `message` as one line, shortened to about `_MAX_MESSAGE_LENGTH` unless `verbose`.

        The middle is removed, because ClickHouse quotes the whole query between an error's cause and its
        name.
        """
        line = re.sub(r"\s*\n\s*", " ", message)
        if self.verbose or len(line) <= _MAX_MESSAGE_LENGTH:
            return line
        return f"{line[: _MAX_MESSAGE_LENGTH * 2 // 3]} ... {line[-_MAX_MESSAGE_LENGTH // 3 :]}"
