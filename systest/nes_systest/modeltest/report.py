"""The terminal report of `modeltest`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from nes_systest.reporting.console import STATUS_STYLES, ConsoleReport
from nes_systest.reporting.diff import escape_invisible_characters
from nes_systest.reporting.results import Result, Status

_STATUS_LABELS = {Status.PASSED: "PASS", Status.FAILED: "FAIL", Status.ERROR: "ERROR"}


class ModelTestReport(ConsoleReport):
    """A console report in the output format of `stb test`, which scripts may parse."""

    def format_headline(self, result: Result, prefix: str) -> Text:
        labels = filter(None, (result.subject, result.suite, f"[{result.name}]"))
        line = Text.assemble(
            (_STATUS_LABELS[result.status], STATUS_STYLES[result.status]),
            "  ",
            "  ".join(map(escape_invisible_characters, labels)),
        )
        if result.note:
            line.append(f"\n  warning: {escape_invisible_characters(result.note)}", "yellow")
        return line

    def print_summary(self, results: Sequence[Result], seconds: float) -> None:
        counts = Counter(result.status for result in results)
        summary = f"{counts[Status.PASSED]} passed, {counts[Status.FAILED]} failed"
        if error_count := counts[Status.ERROR]:
            summary += f", {error_count} error{'s' * (error_count > 1)}"
        self.print_failures(results)
        self.print_message(f"\nResults: {summary} in {seconds:.2f} s")
