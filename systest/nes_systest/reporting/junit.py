"""Writes results as JUnit XML: a suite per file, and a test case per run."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from nes_systest.reporting.results import Result, Status

_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def clear_junit(path: Path) -> None:
    """Truncates `path`, so that an unwritable path fails early and an aborted run leaves no stale report."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"")


def write_junit(path: Path, results: Sequence[Result]) -> None:
    suites = defaultdict(list)
    for result in sorted(results, key=lambda result: (result.suite, result.location.line, result.name)):
        suites[result.suite].append(result)
    root = ElementTree.Element("testsuites", _compute_totals(results))
    for name, suite_results in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", {"name": name, **_compute_totals(suite_results)})
        suite.extend(map(_build_testcase_element, suite_results))
    ElementTree.indent(root)
    # XML cannot represent most control characters, and ElementTree does not escape them.
    text = _INVALID_XML_CHARACTER.sub(
        lambda match: ascii(match[0])[1:-1], ElementTree.tostring(root, encoding="unicode")
    )
    path.write_text(f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n', encoding="utf-8")


def _compute_totals(results: Sequence[Result]) -> dict[str, str]:
    return {
        "tests": str(len(results)),
        "failures": str(sum(result.status is Status.FAILED for result in results)),
        "errors": str(sum(result.status in (Status.ERROR, Status.UNLOADABLE) for result in results)),
        "skipped": str(sum(result.status is Status.SKIPPED for result in results)),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }


def _build_testcase_element(result: Result) -> ElementTree.Element:
    element = ElementTree.Element(
        "testcase",
        classname=result.suite,
        name=result.name,
        file=result.location.file,
        line=str(result.location.line),
        time=f"{result.seconds:.3f}",
    )
    if result.failure:
        tag = "failure" if result.status is Status.FAILED else "error"
        ElementTree.SubElement(element, tag, message=result.failure.summary).text = result.format_failure()
    elif result.status is Status.SKIPPED:
        ElementTree.SubElement(element, "skipped", message=result.note)
    return element
