import resource
import subprocess
import sys

import pytest
from support.queries import UNBOUNDED_SOURCE
from support.workers import build_environment, find_free_addresses, wait_until

SOFT_LIMIT = 256


@pytest.mark.parametrize("package", ["nes_worker", "nestream"])
def test_soft_descriptor_limit_is_raised_to_hard_limit(package):
    control_address, data_address = find_free_addresses(2)
    arguments = {
        "nes_worker": [f"--grpc={control_address}", f"--data_address={data_address}"],
        "nestream": ["run", "-c", f"SELECT n FROM {UNBOUNDED_SOURCE} INTO Void()"],
    }[package]
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with subprocess.Popen(
        [sys.executable, "-m", package, *arguments],
        env=build_environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (SOFT_LIMIT, hard_limit)),
    ) as process:
        try:
            wait_until(lambda: resource.prlimit(process.pid, resource.RLIMIT_NOFILE)[0] > SOFT_LIMIT)
            assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (hard_limit, hard_limit)
        finally:
            process.terminate()
