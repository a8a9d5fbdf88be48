import re
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

SUITE = Path(__file__).parents[1] / "systests"
DOUBLES = """CREATE LOGICAL SOURCE numbers(n INT64);
CREATE PHYSICAL SOURCE FOR numbers TYPE TCP;
ATTACH INLINE
21

SELECT n * 2 AS twice FROM numbers INTO File();
----
{}
"""

# The timeout includes the image build, which runs in the first test.
pytestmark = pytest.mark.timeout(900)


def list_leaked_resources(engine, output):
    name = re.search(r"Starting the cluster (\S+)", output)[1]
    return engine.containers.list(all=True, filters={"name": name}) + engine.networks.list([name])


@pytest.mark.parametrize("topology", ["two-node", "eight-node"], ids="systest-remote-test-{}".format)
def test_systest_suite_passes_in_containers(run_command, engine, tmp_path, topology):
    cluster = ["--clusterConfig", f"{topology}.yaml", "--remote", "--docker"]
    result = run_command("systest", "-t", SUITE, *cluster, "--junit", "reports/junit.xml")
    cases = list(ElementTree.parse(tmp_path / "reports" / "junit.xml").iter("testcase"))
    assert len(cases) > 100
    assert {child.tag for case in cases for child in case} <= {"skipped"}
    assert list_leaked_resources(engine, result.stderr) == []


def test_concurrent_failed_and_interrupted_runs_remove_their_clusters(
    run_command, environment, engine, tmp_path
):
    (tmp_path / "right.test").write_text(DOUBLES.format(42))
    (tmp_path / "wrong.test").write_text(DOUBLES.format(43))
    with subprocess.Popen(
        ["systest", "-t", "right.test", "-c", "single-node", "--remote", "--docker", "--endless"],
        env=environment,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background ignores SIGINT, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as endless:
        try:
            output = ""
            while "Round 2" not in output:
                line = endless.stdout.readline()
                assert line, output
                output += line
            arguments = [
                "-t",
                "wrong.test",
                "-c",
                "single-node",
                "--remote",
                "--docker",
                "--workingDir",
                "out",
            ]
            failed = run_command("systest", *arguments, status=1)
        finally:
            endless.send_signal(signal.SIGINT)
            endless.communicate()
    assert endless.returncode == 130
    assert "systest -t wrong.test:1 --remote --docker" in failed.stdout
    assert "listening on" in failed.stderr
    log = (tmp_path / "out" / "logs" / "worker.log").read_text()
    assert "listening on" in log
    assert "compiling kernels" not in log
    assert list_leaked_resources(engine, output) == list_leaked_resources(engine, failed.stderr) == []
