"""Runs the external conformance suites in the directory NES_CONFORMANCE_DIR."""

import os
from pathlib import Path

import pytest
from support.extras import requires_onnx_runtime
from support.workers import run_command, run_topology

CONFORMANCE_DIRECTORY = os.environ.get("NES_CONFORMANCE_DIR")
NEBULASTREAM = [
    *("-t", "nebulastream", "--profile", "nebulastream"),
    *("--ignoreDisableConfigFile", "--data", "nebulastream/testdata"),
]
SUITES = [
    pytest.param([*NEBULASTREAM, "--exclude-groups", "Inference"], id="nebulastream"),
    pytest.param([*NEBULASTREAM, "--groups", "Inference"], id="inference", marks=requires_onnx_runtime),
    pytest.param(["-t", "right-answers"], id="right-answers"),
]

pytestmark = pytest.mark.skipif(
    not CONFORMANCE_DIRECTORY, reason="NES_CONFORMANCE_DIR does not name the conformance suites"
)


@pytest.fixture(scope="module", params=["embedded", "remote"])
def cluster_flags(request, tmp_path_factory):
    if request.param == "embedded":
        yield ["--clusterConfig", "two-node.yaml"]
    else:
        with run_topology("two-node", tmp_path_factory.mktemp("workers")) as topology:
            yield ["--clusterConfig", topology.file, "--remote"]


@pytest.mark.parametrize("suite_flags", SUITES)
def test_conformance_suite_passes(suite_flags, cluster_flags):
    process = run_command("nes_systest", *suite_flags, *cluster_flags, cwd=Path(CONFORMANCE_DIRECTORY))
    failures = "\n".join(line for line in process.stdout.splitlines() if not line.endswith("PASSED"))
    assert process.returncode == 0, failures + process.stderr
