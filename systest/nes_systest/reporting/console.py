"""The terminal report: one line per finished test, a progress bar and a summary."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

from nes_core.system.terminal import escape_control_characters
from nes_systest.reporting.results import Result, Status

_LINE_WIDTH = 88
STATUS_STYLES = dict.fromkeys(Status, "bold red") | {Status.PASSED: "green", Status.SKIPPED: "yellow"}
_DIFF_STYLES = {"  -": "red", "  +": "green"}


class ConsoleReport:
    def __init__(self, show_times: bool = False) -> None:
        self._console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        self._show_times = show_times

    def print_message(self, text: str, style: str = "") -> None:
        self._console.print(Text(escape_control_characters(text), style))

    @contextmanager
    def show_progress(self, total_count: int) -> Iterator[Callable[[Result], None]]:
        """Displays a progress bar, and yields the callback that reports each of the `total_count` results."""
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        progress_bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        task = progress_bar.add_task("", total=total_count)

        def report_result(result: Result) -> None:
            progress_bar.advance(task)
            completed_count = int(progress_bar.tasks[0].completed)
            width, percent = len(str(total_count)), 100 * completed_count // total_count
            self.print_result(result, f"{completed_count:>{width}}/{total_count} ({percent:3}%) ")

        with progress_bar:
            yield report_result

    def format_headline(self, result: Result, prefix: str) -> Text:
        line = Text(f"{prefix}{escape_control_characters(result.name)} ".ljust(_LINE_WIDTH, ".") + " ")
        line.append(result.status.value, STATUS_STYLES[result.status])
        if self._show_times:
            line.append(f" in {result.seconds:.3f} s")
        if result.note:
            line.append(f" ({escape_control_characters(result.note)})", "yellow")
        return line

    def print_result(self, result: Result, prefix: str = "") -> None:
        line = self.format_headline(result, prefix)
        for text in escape_control_characters(_map_to_host_path(result).format_failure()).splitlines():
            line.append(f"\n{text}", _DIFF_STYLES.get(text[:3], ""))
        self._console.print(line)

    def print_failures(self, results: Sequence[Result]) -> None:
        if rerun_commands := dict.fromkeys(
            f"  {result.rerun_command}" for result in results if result.failure
        ):
            self.print_message("\nFailed:", "bold red")
            self.print_message("\n".join(rerun_commands))

    def print_summary(self, results: Sequence[Result], seconds: float) -> None:
        counts = Counter(result.status for result in results)
        self.print_failures(results)
        if counts[Status.PASSED] + counts[Status.SKIPPED] == len(results):
            self.print_message("\nAll queries passed.", "bold green")
        summary = f"{counts[Status.PASSED]} passed, {counts[Status.FAILED]} failed"
        if counts[Status.UNLOADABLE]:
            summary += f", {counts[Status.UNLOADABLE]} file(s) not loaded"
        if counts[Status.SKIPPED]:
            summary += f", {counts[Status.SKIPPED]} file(s) skipped"
        self.print_message(f"{summary} in {seconds:.2f} s")


def _map_to_host_path(result: Result) -> Result:
    """Returns `result` with `location.file` translated from a container path to a host path.

    HOST_NEBULASTREAM_ROOT is the host path of the working directory. Returns `result` unchanged if that
    variable is unset, or if the file is outside the working directory.
    """
    host_root, path = os.environ.get("HOST_NEBULASTREAM_ROOT"), Path(result.location.file).absolute()
    if not host_root or not path.is_relative_to(Path.cwd()):
        return result
    return replace(
        result, location=replace(result.location, file=str(host_root / path.relative_to(Path.cwd())))
    )
