"""Formats status reports as text. Diagnostics precede the operator table, to fit a short terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from nes_core.system.terminal import escape_control_characters
from nestream.cli.detached.status_file import StatusReport
from nestream.cli.listing import format_records

_COUNTERS = ("rows_in", "rows_out", "watermark", "open_windows", "state_bytes")


def format_overview(reports: Sequence[StatusReport]) -> str:
    rows = [
        {key: report[key] for key in ("name", "state", "started")}
        | {key: f"{sum(query[key] for query in report['queries']):,}" for key in ("rows_in", "rows_out")}
        for report in reports
    ]
    diagnostics = [
        f"{report['name']}: {diagnostic}" for report in reports for diagnostic in _list_diagnostics(report)
    ]
    return escape_control_characters(
        "\n".join([format_records(rows), *([""] if diagnostics else []), *diagnostics])
    )


def format_details(report: StatusReport) -> str:
    lines = [f"{report['name']}: {report['state']}, started {report['started']}", f"log: {report['log']}"]
    if report["error"]:
        lines.append(report["error"])
    for query in report["queries"]:
        lines += ["", *_format_query(query)]
    return escape_control_characters("\n".join(lines))


def _list_diagnostics(report: StatusReport) -> list[str]:
    if report["error"]:
        return [report["error"]]
    return [
        diagnostic
        for query in report["queries"]
        if query["state"] == "RUNNING"
        for diagnostic in query["obstacles"]
    ]


def _format_query(query: dict[str, Any]) -> Iterator[str]:
    title = f"query {query['id']}: {query['state']}, rows in {query['rows_in']:,}, out {query['rows_out']:,}"
    yield title + "".join(f", {key} {query[key]}" for key in ("checkpoint", "recoveries") if query[key])
    diagnostics = query["obstacles"] or ["nothing blocks its output"]
    yield from (f"  - {diagnostic}" for diagnostic in diagnostics)
    yield ""
    yield format_records(
        [{key: each.get(key) for key in ("worker", "operator", *_COUNTERS)} for each in query["operators"]]
    )
