"""Runs `modeltest` on the external StreamBuild projects in the directory NES_MODEL_TESTS_DIR.

The expected statuses and counts are those of StreamBuild's `stb test`.
"""

import os
import re
from pathlib import Path

import pytest
from support.streambuild import run_modeltest

SAMPLES_DIRECTORY = os.environ.get("NES_MODEL_TESTS_DIR")

pytestmark = pytest.mark.skipif(
    not SAMPLES_DIRECTORY, reason="NES_MODEL_TESTS_DIR does not name the sample projects"
)


@pytest.mark.parametrize(
    ("arguments", "passed_count", "failed_count"),
    [
        ("", 13, 0),
        ("-s power_samples", 4, 0),
        ("-s +power_samples", 5, 0),
        ("-s power_samples+", 7, 0),
        ("-s +power_samples+", 8, 0),
        ("-s overheat_alarms", 2, 0),
        ("-s pipeline:pl__operations", 3, 0),
        ("-s +pipeline:pl__operations", 11, 0),
        ("tests/telemetry/", 8, 0),
        ("tests/telemetry/test_power_samples.sql", 3, 0),
        ("tests/macros -s work_orders", 3, 0),
        ('--vars {"rated_kw":1000}', 10, 3),
    ],
)
def test_sample_result_counts_match_streambuild(tmp_path, arguments, passed_count, failed_count):
    process = run_modeltest(Path(SAMPLES_DIRECTORY, "windfarm"), *arguments.split(), "--target-dir", tmp_path)
    assert f"Results: {passed_count} passed, {failed_count} failed in" in process.stdout, (
        process.stdout + process.stderr
    )
    assert process.returncode == bool(failed_count)


def test_failing_sample_statuses_and_diffs_match_streambuild(tmp_path):
    process = run_modeltest(Path(SAMPLES_DIRECTORY, "windfarm-failing"), "--target-dir", tmp_path)
    assert process.returncode == 1
    assert re.findall("^(PASS|FAIL|ERROR) ", process.stdout, re.MULTILINE) == [*["FAIL"] * 5, "ERROR", "PASS"]
    rows = [" ".join(line.split()) for line in process.stdout.splitlines() if line.startswith(("  -", "  +"))]
    assert rows == ["- south 18", "+ south 72", "+ north 36", "- north 0", "+ north NULL", "+ south 180"]
    assert re.search("Code: 47.*speed_ms", process.stdout)
