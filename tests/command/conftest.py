import signal

import pytest
from support.workers import wait_until

from nestream import cli
from nestream.cli.detached.status_file import JobStatusFile


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    """Isolates the working directory and the state directory, and stops all detached jobs afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield
    status_files = [JobStatusFile(name) for name in JobStatusFile.list_names()]
    for status_file in status_files:
        status_file.request_stop()
    wait_until(lambda: not any(status_file.is_alive() for status_file in status_files))


@pytest.fixture
def nes(monkeypatch, capfd):
    """Returns a function that runs `nes` in this process and returns `(exit status, stdout, stderr)`."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_nes(*arguments):
        try:
            status = cli.main(arguments)
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capfd.readouterr()

    return run_nes
