"""Runs commands and worker processes with the test suite's token."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial

from nes_proto.credentials import Credentials
from nes_systest.distributed import ProcessCluster, WorkerProcess, find_free_addresses, launcher, wait_until

__all__ = ["find_free_addresses", "wait_until"]

TOKEN = "token-of-the-tests"
CREDENTIALS = Credentials(TOKEN)

build_environment = partial(launcher.build_environment, TOKEN)
run_topology = partial(ProcessCluster, token=TOKEN)


def run_command(package, *arguments, cwd=None, input="", timeout=280, **variables):
    """Runs `python -m package` with `arguments`, and returns the `CompletedProcess`.

    `timeout` is in seconds. `variables` are set in the environment, where None unsets a variable. Asserts
    that stderr contains no traceback.
    """
    result = subprocess.run(
        [sys.executable, "-m", package, *map(str, arguments)],
        cwd=cwd,
        env=build_environment(**variables),
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


@contextmanager
def run_worker(directory, flags=(), **variables):
    with WorkerProcess(directory, find_free_addresses(2), TOKEN, flags, **variables) as worker:
        yield worker.wait_until_listening()
