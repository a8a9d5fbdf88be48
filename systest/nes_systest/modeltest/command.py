"""The `modeltest` command: loads the project, selects and runs its tests, and reports the results."""

from __future__ import annotations

import time
from argparse import Namespace
from dataclasses import fields, replace
from pathlib import Path

from nes_core.errors import Code, NesError
from nes_systest.modeltest.artifacts import ArtifactStore
from nes_systest.modeltest.options import ModelTestOptions
from nes_systest.modeltest.parser import read_project_tests
from nes_systest.modeltest.report import ModelTestReport
from nes_systest.modeltest.runner import ModelTestRunner
from nes_systest.modeltest.selection import find_untested_models, select_tests
from nes_systest.reporting.junit import clear_junit, write_junit


def run_command(args: Namespace) -> int:
    start_time, report = time.perf_counter(), ModelTestReport()
    if args.junit:
        clear_junit(args.junit)
    options = ModelTestOptions(
        **{field.name: getattr(args, field.name) for field in fields(ModelTestOptions)}
    )
    if options.project_dir == Path() and args.paths and (first_path := args.paths[0]).exists():
        options = replace(options, project_dir=first_path if first_path.is_dir() else first_path.parent)
    project = options.load_project()
    parsed_tests = read_project_tests(project)
    selected_tests = select_tests(parsed_tests, project, args.paths, args.select, args.names)
    if not selected_tests and (args.paths or args.select or args.names):
        raise NesError(Code.TestException, "no test matches the paths, selectors and names")
    artifact_store = ArtifactStore(project.root / args.target_dir)
    results = []
    if selected_tests:
        with options.open_backend(project) as backend:
            runner = ModelTestRunner(project, backend, options, artifact_store, args.verbose)
            for result in map(runner.run_test, selected_tests):
                report.print_result(result)
                results.append(result)
        report.print_summary(results, time.perf_counter() - start_time)
    else:
        report.print_message("No SQL tests found.")
    if untested_models := find_untested_models(parsed_tests, project):
        report.print_message(f"Models without a test: {', '.join(untested_models)}", "yellow")
    if args.junit:
        write_junit(args.junit, results)
    return int(any(result.failure for result in results))
