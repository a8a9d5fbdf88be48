"""Runs `nes` on a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
import time

from support.workers import build_environment

# Ctrl-C raises SIGINT only on a controlling terminal, and a background test runner may ignore SIGINT.
_LAUNCH_PROGRAM = """import os, signal, sys
os.login_tty(os.dup(0))
signal.signal(signal.SIGINT, signal.default_int_handler)
from nestream.cli import main
sys.exit(main())"""
_NOT_INHERITED = dict.fromkeys(["NO_COLOR", "COLUMNS", "LINES"])
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


class Terminal:
    def __init__(self, *arguments, **variables):
        self._master_descriptor, slave_descriptor = pty.openpty()
        termios.tcsetwinsize(slave_descriptor, (40, 200))
        env = build_environment(TERM="xterm", PROMPT_TOOLKIT_NO_CPR=1, **{**_NOT_INHERITED, **variables})
        self._process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH_PROGRAM, *arguments], stdin=slave_descriptor, env=env
        )
        os.close(slave_descriptor)
        self.raw = b""
        self._search_offset = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._master_descriptor)

    @property
    def text(self):
        return _ESCAPE.sub("", self.raw.decode(errors="replace"))

    def send_keys(self, keys):
        os.write(self._master_descriptor, keys.encode())

    def expect_output(self, pattern):
        """Waits until the output after the previous match contains the regular expression `pattern`."""
        deadline = time.monotonic() + 200
        while not (match := re.compile(pattern).search(self.text, self._search_offset)):
            assert self._read_output(deadline), f"{pattern!r} is not in:\n{self.text}"
        self._search_offset = match.end()

    def wait(self):
        deadline = time.monotonic() + 200
        while self._read_output(deadline):
            pass
        return self._process.wait(10)

    def _read_output(self, deadline):
        if not select.select([self._master_descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
            return False
        try:
            data = os.read(self._master_descriptor, 65536)
        except OSError:  # Linux raises EIO when the slave side has closed.
            return False
        self.raw += data
        return bool(data)
