"""Prints the results of statements to standard output."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Self

from nes_coordinator.script_runner import is_background_query
from nes_coordinator.session import ShowResult, StatementResult
from nes_core.config.settings import Settings
from nes_core.connectors.formats import Format, OutputFormat
from nestream.cli.listing import format_records
from nestream.cli.output import write_to_stdout
from nestream.cli.progress import ProgressLine

if TYPE_CHECKING:
    from nes_coordinator.jobs.handle import QueryHandle


class ResultPrinter:
    def __init__(self, format: str | None, settings: Settings, *, local_files: bool) -> None:
        """Creates a printer for `format`: "table", "csv" or "json".

        A `format` of None selects "table" on a terminal, and otherwise "csv". `local_files` is whether the
        workers share this process's file system.
        """
        self._format = format or ("table" if sys.stdout.isatty() else "csv")
        self._settings = settings
        self._progress = ProgressLine(local_files)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.close()

    def print_result(self, result: StatementResult) -> None:
        """Prints `result` to standard output. If `result` is a foreground query, blocks until it ends."""
        if isinstance(result, str):
            self._print_line(json.dumps({"explain": result}) if self._format == "json" else result)
        elif isinstance(result, ShowResult):
            as_json = result.format == "JSON" or self._format == "json"
            records = result.records
            self._print_line(json.dumps(records, ensure_ascii=False) if as_json else format_records(records))
        elif result and not is_background_query(result.plan):
            with self._progress.track_query(result):
                if result.has_results:
                    (self._print_table if self._format == "table" else self._print_encoded_rows)(result)
                result.wait()

    def _print_table(self, query: QueryHandle) -> None:
        from nestream.cli.table import TableFormatter

        table = TableFormatter(query.schema)
        for batch in query.iter_batches():
            self._write_output(table.encode_batch(batch))
        self._write_output(table.encode_footer())

    def _print_encoded_rows(self, query: QueryHandle) -> None:
        from nes_worker.formats.text_encoder import TextEncoder

        options = OutputFormat.parse({}, self._settings.format_defaults)
        encoder = TextEncoder(query.schema, Format[self._format.upper()], options)
        self._write_output(encoder.header)
        for batch in query.iter_batches():
            self._write_output(encoder.encode(batch))

    def _print_line(self, text: str) -> None:
        self._write_output(f"{text}\n".encode(errors="backslashreplace"))

    def _write_output(self, data: bytes | memoryview) -> None:
        with self._progress.suspend_progress():
            write_to_stdout(data)
