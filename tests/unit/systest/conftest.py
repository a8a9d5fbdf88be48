import re
from dataclasses import dataclass

import pytest

from nes_systest.cli import main


@dataclass
class SystestRun:
    exit_status: int
    stdout: str
    stderr: str

    @property
    def cases(self):
        """The `(name, status)` pair of each case run in `stdout`, in order of completion."""
        return re.findall(r"^ *\d+/\d+ \( *\d+%\) (.*?) \.* ?(PASSED|FAILED)", self.stdout, re.MULTILINE)

    @property
    def case_names(self):
        return [name for name, _ in self.cases]

    @property
    def failed_names(self):
        return sorted(name for name, status in self.cases if status == "FAILED")


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Changes the working directory to `tmp_path`, and returns a function `write_file(name, content)`.

    That function writes `content` to `tmp_path / name`, and returns the path.
    """
    monkeypatch.chdir(tmp_path)

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def run_systest(write_file, capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run_systest(*arguments):
        try:
            exit_status = main(arguments)
        except SystemExit as exit_:
            exit_status = exit_.code
        stdout, stderr = capsys.readouterr()
        assert "internal error" not in stdout + stderr
        return SystestRun(exit_status, stdout, stderr)

    return run_systest
