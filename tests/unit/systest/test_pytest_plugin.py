import subprocess
import sys

from support.scripts import FAILING, PASSING, READINGS


def test_plugin_collects_one_item_per_case_and_settings(write_file):
    write_file("a.test", f"{READINGS}{PASSING}GlobalConfiguration sql.sum_type: [WIDE, INPUT]\n{FAILING}")
    write_file("bad.test", "nonsense")
    write_file("big.test", f"# groups: [large]\n{READINGS}{FAILING}")
    write_file("slow.test", f"# groups: [Tedious]\n{READINGS}{FAILING}")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-rA",
        "-k",
        "not tedious",
        "--systest-topology=single-node.yaml",
    ]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "3 failed, 1 passed, 1 skipped, 1 deselected" in run.stdout
    assert "PASSED a.test::01" in run.stdout
    assert "FAILED a.test::02 [sql.sum_type=INPUT]" in run.stdout
    assert "a.test:13: the rows differ" in run.stdout
    assert "a.test:2 --clusterConfig single-node.yaml" in run.stdout
    assert "bad.test:1:1: error 1002" in run.stdout
