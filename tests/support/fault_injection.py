"""Functions that inject bugs into forked processes, to verify that a test harness detects the bugs."""

import subprocess
import sys

from nes_proto.transport.channel import InputChannel


def disable_deduplication():
    InputChannel._is_duplicate = lambda *_: False


def leak_process():
    """Starts a child process that runs until the working directory is removed, if this process is `nes`."""
    if sys.argv[0] == "nestream":
        subprocess.Popen(["sh", "-c", 'while [ -d "$PWD" ]; do sleep 0.1; done'])
